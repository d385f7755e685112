"""Times a jitted causal call beside JAX's own attention and the same kernels from C: python -m tests.jax.timing"""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from tests.harness.binding import BUILD

TURNS = 3
SECONDS_A_TURN = 0.1
PAUSE = 0.02
CHAIN = 20  # each backward shrinks the gradient that it hands on, so a much longer chain would compute with zeros
SHAPES = {  # batch, tokens, heads and dim
    "cpu": [(1, 1, 1, 64), (1, 512, 8, 64), (1, 2048, 8, 64)],
    "gpu": [(1, 128, 2, 64), (4, 2048, 16, 128), (1, 8192, 16, 128)],
}


def seconds(call, queued):
    start = time.perf_counter()
    for _ in range(queued):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - start


def milliseconds(call, count):
    """Of one of the `count` attentions in a call. The CPU's calls are timed singly, as C's are.

    On a GPU it is what a further call adds to a queue, as in a training loop. That leaves out the one wait at the
    end, which takes as long after any program. A pause then keeps the card from its power limit, as C's flushes do.
    """
    times, end = [], time.perf_counter() + SECONDS_A_TURN
    while not times or time.perf_counter() < end:
        if jax.default_backend() == "cpu":
            times.append(seconds(call, 1) / count)
        else:
            further = -(-CHAIN // count)
            times.append((seconds(call, 1 + further) - seconds(call, 1)) / (further * count))
            time.sleep(PAUSE)
    return median(times) * 1000


def compiled(function, inputs, count):
    """The forward and the backward, not yet run. Each makes `count` calls, and hands one's result to the next."""
    attend = partial(function, is_causal=True)

    def forward(q, k, v):
        for _ in range(count):
            q = attend(q, k, v)
        return q

    def backward(pull_back, d_o):
        for _ in range(count):
            d_o, *others = pull_back(d_o)
        return d_o, *others

    prepare = jax.jit(partial(jax.vjp, attend)).lower(*inputs)
    lowered = prepare, jax.jit(forward).lower(*inputs), jax.jit(backward).lower(prepare.out_info[1], inputs[0])
    return *(program.compile() for program in lowered), count


def bound(programs, inputs):
    """The two calls, each run once, and their count."""
    prepare, forward, backward, count = programs
    calls = partial(forward, *inputs), partial(backward, prepare(*inputs)[1], inputs[0])
    jax.block_until_ready([call() for call in calls])
    return calls, count


def from_c(shape):
    sizes = [f"--{name}={size}" for name, size in zip(("batch", "seq", "heads", "dim"), shape, strict=True)]
    place = ("--device=cpu", "--dtype=f32") if jax.default_backend() == "cpu" else ("--device=cuda", "--dtype=bf16")
    command = BUILD / "regard", "bench", "--causal", "--forward", "--backward", *place, *sizes
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(re.search(rf"^{name} +(\S+) ms", report, re.MULTILINE)[1]) for name in ("forward", "backward")]


def compile_all(ours, backend):
    """For each shape, what `bound` gives for each contender.

    They compile side by side, and only then run: XLA's autotuner spoils the graph that another thread is capturing.
    """
    dtype, peers = (jnp.float32, ["xla"]) if backend == "cpu" else (jnp.bfloat16, ["xla", "cudnn"])
    contenders = {"in a chain": (ours, CHAIN), "regard.jax": (ours, 1)}
    contenders |= {name: (partial(jax.nn.dot_product_attention, implementation=name), 1) for name in peers}
    generator, inputs, jobs = np.random.default_rng(0), {}, {}
    with ThreadPoolExecutor(1 if backend == "cpu" else None) as pool:
        for shape in SHAPES[backend]:
            inputs[shape] = jax.device_put(list(generator.standard_normal((3, *shape), np.float32).astype(dtype)))
            jobs[shape] = {
                name: pool.submit(compiled, call, inputs[shape], n) for name, (call, n) in contenders.items()
            }
    return {
        shape: {name: bound(job.result(), inputs[shape]) for name, job in row.items()} for shape, row in jobs.items()
    }


def main():
    start = time.perf_counter()
    sys.path.insert(0, str(BUILD / "python"))
    import regard.jax

    print(
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; ms for a call, the median of {TURNS} turns", flush=True
    )
    programs = compile_all(regard.jax.dot_product_attention, jax.default_backend())
    print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
    for shape, row in programs.items():
        for index, (which, in_c) in enumerate(zip(("forward", "backward"), from_c(shape), strict=True)):
            turns = [{name: milliseconds(calls[index], n) for name, (calls, n) in row.items()} for _ in range(TURNS)]
            usual = (f"{name} {median(turn[name] for turn in turns):.4g}" for name in row)
            lone = median(seconds(row["regard.jax"][0][index], 1) for _ in range(TURNS)) * 1000
            print(f"{shape!s:20}{which:10}C {in_c:.4g}, {', '.join(usual)}; alone and awaited {lone:.4g}", flush=True)
    print(f"{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
