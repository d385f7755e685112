"""Times the first forward and backward of score functions that no cache has seen, beside compiled FlexAttention's."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention

import regard.flex
from bench import patterns
from bench.arguments import positive
from bench.shapes import SCORES

SHAPE = 1, 16, 2048, 128  # batch, heads, tokens and dim
NUMBER = 32  # for each pattern that takes one
CONTENDERS = ("regard", "flex")


def first_seconds(pattern: str, contender: str) -> tuple[float, float]:
    """For a fresh process. torch's own start-up is paid first."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(dict.fromkeys(("REGARD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cache))
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        inputs = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        torch.autograd.grad(inputs[0] * 2, inputs[0], inputs[1])
        learned, make = getattr(patterns, pattern)(SHAPE[2], SHAPE[1], "cuda", *[NUMBER] * SCORES[pattern])
        learned = [x.detach().requires_grad_() for x in learned]
        attention: Any = regard.flex.flex_attention if contender == "regard" else torch.compile(flex_attention)
        torch.cuda.synchronize()
        start = time.perf_counter()
        o = attention(*inputs, make(*learned))
        middle = time.perf_counter()
        torch.autograd.grad(o, inputs + learned, inputs[0])
        return middle - start, time.perf_counter() - middle


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.first_scores", description=__doc__)
    parser.add_argument("--patterns", choices=SCORES, nargs="+", default=list(SCORES))
    parser.add_argument("--contenders", choices=CONTENDERS, nargs="+", default=CONTENDERS)
    parser.add_argument("--jobs", type=positive, default=1, help="how many processes run at once")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; seconds for the forward and the backward")

    def in_fresh_process(pattern: str, contender: str) -> str:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(first_seconds, pattern, contender)
        error = job.exception()
        times = f"failed: {type(error).__name__}" if error else "".join(f"{seconds:6.1f}" for seconds in job.result())
        return f"{pattern:16}{contender:8}{times}"

    with ThreadPoolExecutor(options.jobs) as threads:
        jobs = [threads.submit(in_fresh_process, x, y) for x in options.patterns for y in options.contenders]
        for job in jobs:
            print(job.result(), flush=True)


if __name__ == "__main__":
    main()
