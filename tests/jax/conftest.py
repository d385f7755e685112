import os

import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers share one GPU
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)
# Most of these tests' time goes to compiling JAX's own attention, on problems that run in no time.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Makes that platform's first device the default."""
    try:
        first = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("needs JAX's CUDA plugin: pip install 'jax[cuda13]'")
    with jax.default_device(first):
        yield request.param
