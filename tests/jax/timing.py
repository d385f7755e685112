"""Times a jitted causal call beside JAX's own attention and the same kernels from C: python -m tests.jax.timing"""

import re
import subprocess
import sys
import time
from functools import partial
from statistics import median

import jax
import jax.numpy as jnp

from tests.harness.binding import BUILD

TURNS = 5
SECONDS_A_TURN = 0.3
SHAPES = {  # batch, tokens, heads and dim
    "cpu": [(1, 1, 1, 64), (1, 512, 8, 64), (1, 2048, 8, 64)],
    "gpu": [(1, 128, 2, 64), (4, 2048, 16, 128), (1, 8192, 16, 128)],
}


def milliseconds(call):
    """A GPU's calls are queued ten at a time, as a training loop's are. The CPU's are timed singly, as C's are."""
    queued = 1 if jax.default_backend() == "cpu" else 10
    times, end = [], time.perf_counter() + SECONDS_A_TURN
    while time.perf_counter() < end or len(times) < 3:
        start = time.perf_counter()
        for _ in range(queued):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) * 1000 / queued)
    return median(times)


def jitted(function, inputs):
    """A function that times the forward and the backward."""
    attend = partial(function, is_causal=True)
    o, pull_back = jax.vjp(attend, *inputs)
    calls = partial(jax.jit(attend), *inputs), partial(jax.jit(lambda back, d_o: back(d_o)), pull_back, o)
    jax.block_until_ready([call() for call in calls])
    return lambda: [milliseconds(call) for call in calls]


def from_c(shape):
    sizes = [f"--{name}={size}" for name, size in zip(("batch", "seq", "heads", "dim"), shape, strict=True)]
    place = ("--device=cpu", "--dtype=f32") if jax.default_backend() == "cpu" else ("--device=cuda", "--dtype=bf16")
    command = BUILD / "regard", "bench", "--causal", "--forward", "--backward", *place, *sizes
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(re.search(rf"^{name} +(\S+) ms", report, re.MULTILINE)[1]) for name in ("forward", "backward")]


def main():
    sys.path.insert(0, str(BUILD / "python"))
    import regard.jax

    backend = jax.default_backend()
    dtype, peers = (jnp.float32, ["xla"]) if backend == "cpu" else (jnp.bfloat16, ["xla", "cudnn"])
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; ms, the best of {TURNS} turns")
    for shape in SHAPES[backend]:
        inputs = list(jax.random.normal(jax.random.key(0), (3, *shape), dtype))
        timers = {"C": partial(from_c, shape), "regard.jax": jitted(regard.jax.dot_product_attention, inputs)}
        timers |= {name: jitted(partial(jax.nn.dot_product_attention, implementation=name), inputs) for name in peers}
        turns = [{name: timer() for name, timer in timers.items()} for _ in range(TURNS)]
        for index, which in enumerate(("forward", "backward")):
            best = (f"{name} {min(turn[name][index] for turn in turns):.4g}" for name in timers)
            print(f"{shape!s:20}{which:10}{', '.join(best)}", flush=True)


if __name__ == "__main__":
    main()
