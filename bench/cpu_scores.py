"""Score functions on one CPU thread, against torch's compiled FlexAttention: python -m bench.cpu_scores

Times are the least CPU time of a few runs. torch has no backward on the CPU, so only its forward is timed.
"""

import argparse
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs

from bench.cpu_masks import HEADS, both_passes, milliseconds
from regard import flex


def functions(tokens: int) -> dict[str, tuple[Any, list[Tensor]]]:
    """Each with the tensors that it learns."""
    table, gate, dense = torch.randn(HEADS, 2 * tokens), torch.randn(HEADS, tokens), torch.randn(tokens, tokens)
    return {
        "none": (None, []),
        "ALiBi": (lambda s, b, h, q, k: s + torch.exp2(-8 * (h + 1) / HEADS) * (k - q), []),
        "softcap": (lambda s, b, h, q, k: 30 * torch.tanh(s / 30), []),
        "logarithmic decay": (lambda s, b, h, q, k: s - 0.5 * torch.log(1 + 0.1 * (q - k).abs()), []),
        "a learned gate for each key": (lambda s, b, h, q, k: s * torch.sigmoid(gate[h, k]), [gate]),
        "a learned table of distances": (lambda s, b, h, q, k: s + table[h, q - k + tokens], [table]),
        "a learned dense bias": (lambda s, b, h, q, k: s + dense[q, k], [dense]),
    }


def first_call(attend: Any) -> tuple[Tensor, float]:
    """By the wall clock, since a compiler is another process."""
    start = time.perf_counter()
    return attend(), time.perf_counter() - start


def compare(tokens: int, dim: int, dtype: torch.dtype, runs: int) -> None:
    q, k, v = inputs = [torch.randn(1, HEADS, tokens, dim, dtype=dtype) for _ in range(3)]
    own_mask, peer_mask = (
        module.create_block_mask(lambda b, h, q, k: k <= q, None, None, tokens, tokens, "cpu")
        for module in (flex, theirs)
    )
    print("| Score function | Forward | torch's | Lead | Backward | First call, s | torch's |\n|" + "---|" * 7)
    for name, (function, learned) in functions(tokens).items():
        torch.compiler.reset()
        own = partial(flex.flex_attention, q, k, v, function, own_mask)
        peer = partial(torch.compile(theirs.flex_attention), q, k, v, function, peer_mask)
        (o, own_first), (expected, peer_first) = first_call(own), first_call(peer)
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-3)
        torch.testing.assert_close(o, expected, rtol=tolerance, atol=tolerance)
        forward, peer_forward = milliseconds(own, runs), milliseconds(peer, runs)
        leaves = [x.detach().requires_grad_() for x in inputs] + [x.requires_grad_() for x in learned]
        _, backward = both_passes(
            lambda *x, fn=function: flex.flex_attention(x[0], x[1], x[2], fn, own_mask), leaves, runs
        )
        times = f"{forward:.1f} | {peer_forward:.1f} | {peer_forward / forward:.1f} | {backward:.1f}"
        print(f"| {name} | {times} | {own_first:.2f} | {peer_first:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    compare(options.tokens, options.dim, getattr(torch, options.dtype), options.runs)


if __name__ == "__main__":
    main()
