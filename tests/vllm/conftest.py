"""A process of vLLM has one platform. With a GPU it runs the tests marked gpu, and without one the others."""

import os

import pytest
import torch

from tests.sim import simulator
from tests.vllm.cpu_platform import run_vllm_on_the_cpu

HAS_GPU = torch.cuda.is_available()

# The engine runs in this process, reports to nobody, and listens only on the loopback.
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
if not HAS_GPU:
    os.environ |= simulator.environment()
    run_vllm_on_the_cpu()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")


def pytest_runtest_setup(item):
    if bool(item.get_closest_marker("gpu")) != HAS_GPU:
        pytest.skip("vLLM has taken the GPU: hide it, as make test-vllm does" if HAS_GPU else "there is no GPU")


@pytest.fixture
def simulated_gpu():
    """Meanwhile Regard takes the CPU's tensors for those of the simulated H100, and runs its GPU kernels on them."""
    # Not at the top: they load Triton, which must first be told to interpret.
    from regard import _C
    from regard._binding import torch_objects
    from tests.python.posed_gpu_job import pose_as_gpu

    objects = dict(vars(torch_objects))
    yield pose_as_gpu()
    vars(torch_objects).update(objects)
    _C.bind_torch(torch_objects)
    simulator.clear()


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "sim":
        request.getfixturevalue("simulated_gpu")
    return "cuda" if request.param == "cuda" else "cpu"
