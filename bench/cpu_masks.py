"""Masks on one CPU thread, against torch's attention with the same mask as bools: python -m bench.cpu_masks

Times are the least CPU time of a few runs, so other work on the machine matters little.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import regard
from bench import patterns

HEADS = 4


def masks(tokens: int) -> dict[str, patterns.Mask]:
    """Only the first differs between heads."""
    return {
        "a tenth of the blocks": patterns.chosen_blocks(tokens, HEADS, "cpu", 64, round(tokens / 640)),
        "documents": patterns.documents(tokens, HEADS, "cpu", 512),
        "window and first keys": patterns.sink_window(tokens, HEADS, "cpu", 4, 512),
        "13 x 13 neighbours": patterns.neighbourhood(tokens, HEADS, "cpu", 64, 6),
        "prefix LM": patterns.prefix_lm(tokens, HEADS, "cpu", tokens // 4),
    }


def milliseconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def both_passes(attend: Callable[..., Tensor], inputs: list[Tensor], runs: int) -> tuple[float, float]:
    o = attend(*inputs)
    backward = partial(torch.autograd.grad, o, inputs, torch.randn_like(o), retain_graph=True)
    return milliseconds(partial(attend, *inputs), runs), milliseconds(backward, runs)


def compare(tokens: int, dim: int, dtype: torch.dtype, runs: int) -> None:
    """Each library gets its own layout."""
    ours = [torch.randn(1, tokens, HEADS, dim, dtype=dtype, requires_grad=True) for _ in range(3)]
    theirs = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in ours]
    print("| Mask | Density | Build | Forward | torch's | Lead | Backward | torch's | Lead |\n|" + "---|" * 9)
    for index, (name, function) in enumerate(masks(tokens).items()):
        build = partial(regard.Mask.from_function, function, None, HEADS, tokens, tokens)
        mask, seen = build(), patterns.evaluate(function, 1 if index else HEADS, tokens, "cpu")
        own = both_passes(partial(regard.attention, mask=mask), ours, runs)
        peer = both_passes(partial(F.scaled_dot_product_attention, attn_mask=seen), theirs, runs)
        passes = " | ".join(f"{a:.1f} | {b:.0f} | {b / a:.1f}" for a, b in zip(own, peer, strict=True))
        print(f"| {name} | {mask.density():.2f} | {milliseconds(build, runs):.1f} | {passes} |", flush=True)


def long_builds(runs: int) -> None:
    for tokens in (2**17, 2**20):
        function = patterns.documents(tokens, 1, "cpu", 512)
        build = partial(regard.Mask.from_function, function, None, None, tokens, tokens)
        print(f"documents, {tokens} tokens: {milliseconds(build, runs):.0f} ms, {build().nbytes / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    compare(options.tokens, options.dim, getattr(torch, options.dtype), options.runs)
    long_builds(options.runs)


if __name__ == "__main__":
    main()
