"""Compiles the kernels of bench's score patterns, and of a few more, for an H100, into the cache, with no GPU.

It needs the simulator as the driver, and a real NVRTC. The simulator cannot load what that makes, so each call ends
once it has compiled. It takes patterns with their head dims, as in forgetting:128, and prints the processor time
of each pass, summed over the threads that compile its kernels.
"""

import sys
import time

import pytest
import torch

from bench import patterns
from regard._binding import launch
from regard._binding.call import Call, Extras
from regard._function.score import trace_score
from tests.python.posed_gpu_job import pose_as_gpu

TOKENS, HEADS = 1024, 2
SLOPES, LEFT, RIGHT = torch.ones(HEADS), torch.ones(TOKENS, 32), torch.ones(HEADS, TOKENS, 32)
PATTERNS = {
    "capped_alibi": patterns.capped_alibi(TOKENS, HEADS, "cpu", 30),
    "relative_table": patterns.relative_table(TOKENS, HEADS, "cpu", 128),
    "forgetting": patterns.forgetting(TOKENS, HEADS, "cpu"),
    "second_product": ([LEFT, RIGHT], lambda left, right: lambda s, b, h, q, k: s + torch.dot(left[q], right[h, k])),
    "steep": ([], lambda: lambda s, b, h, q, k: (s.abs() + 1).log() * s.sin() + torch.nn.functional.gelu(s)),
    "alibi": ([], lambda: lambda s, b, h, q, k: s + SLOPES[h] * (k - q)),
}


def compile_passes(learned, make, dim, **options):
    q, lse = torch.zeros(1, TOKENS, HEADS, dim, dtype=torch.bfloat16), torch.zeros(1, HEADS, TOKENS)
    score, call = trace_score(make(*learned), q, q), Call(q, q, q, **options)
    d_arrays = [torch.empty_like(x) if learned else None for x in score.arrays]
    extras = Extras(list(score.arrays), score.nodes, [*score.integers, *score.reals], None, None, d_arrays)
    passes = {
        "forward": lambda: launch.forward(call, False, extras),
        "backward": lambda: launch.backward(call, launch.BackwardArgs(False, False, q, lse, q), extras),
    }
    for name, run in passes.items():
        start = time.process_time()
        with pytest.raises(RuntimeError, match="cannot load"):
            run()
        print(f"{name}: {time.process_time() - start:.1f} s", flush=True)


if __name__ == "__main__":
    posed = pose_as_gpu()
    for pattern, dim in (argument.split(":") for argument in sys.argv[1:]):
        compile_passes(*PATTERNS[pattern], int(dim))
