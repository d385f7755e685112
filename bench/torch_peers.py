"""torch's scaled_dot_product_attention and compiled FlexAttention."""

import importlib
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from bench.contenders import Call, Contender, heads_first
from bench.problem import Problem
from bench.shapes import Shape


@lru_cache(maxsize=1)
def _start_row(shape: Shape) -> None:
    """Forgets the code of earlier rows: after eight versions of a function, torch stops compiling it."""
    torch.compiler.reset()
    config: Any = importlib.import_module("torch._functorch.config")
    config.donated_buffer = False  # one forward serves many backwards


class Sdpa(Contender):
    """With torch's own choice of kernel."""

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape = problem.shape
        if problem.score and problem.learned and shape.fits_sdpa:
            return self._as_dense_bias(problem, pass_)
        if shape.flexible or not shape.fits_sdpa:
            raise NotImplementedError("it has no form for windows, packing, pages, FP8 or functions")
        # The kernel that takes a bias, fp32 and wide heads takes no groups.
        grouped = problem.bias is None and shape.dtype != "fp32" and shape.dim_qk <= 256
        repeats = 1 if grouped else shape.heads_q // shape.heads_kv

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = problem.bias) -> Tensor:
            if repeats > 1:
                k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
            gqa = q.shape[1] != k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=shape.causal, enable_gqa=gqa)

        return heads_first(problem, pass_, attend)

    def _as_dense_bias(self, problem: Problem, pass_: str) -> Call:
        """The learned score patterns only add to a score. Each call makes the bias anew."""
        _start_row(problem.shape)
        seen, score, dtype = problem.seen, problem.score, problem.q.dtype
        assert score
        at = torch.arange(problem.shape.seq_q, device=seen.device)
        heads = torch.arange(problem.shape.heads_q, device=seen.device)[:, None, None]

        @torch.compile(dynamic=False)
        def bias(*learned: Tensor) -> Tensor:
            return torch.where(seen, score(*learned)(0, 0, heads, at[:, None], at), -torch.inf).to(dtype)

        def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, bias(*learned), enable_gqa=True)

        return heads_first(problem, pass_, attend)


def block_mask(problem: Problem, size: int) -> BlockMask:
    """On these rows a compiled create_block_mask takes ptxas minutes, and an eager one needs tens of GB."""
    lengths = problem.shape.seq_q, problem.shape.seq_kv
    cells = F.pad(problem.seen, (0, -lengths[1] % size, 0, -lengths[0] % size))
    cells = cells.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    full = cells.all(5).all(3)
    lists: list[Any] = []
    for kind in (cells.any(5).any(3) & ~full, full):
        lists += [kind.sum(-1).int(), kind.int().argsort(descending=True, stable=True).int()]
    options: dict[str, Any] = {"BLOCK_SIZE": size, "mask_mod": problem.visible, "seq_lengths": lengths}
    return BlockMask.from_kv_blocks(*lists, **options)


class Flex(Contender):
    """Without autotuning. The block mask is built beforehand."""

    def __init__(self, **kernel_options: Any) -> None:
        self._options = kernel_options

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape, size = problem.shape, 128
        if not shape.flexible:
            raise NotImplementedError("it is timed on mask and score functions")
        options: Any = dict(self._options)
        if not options and shape.pattern == "chosen_blocks" and shape.numbers[0] == 64:
            size, options = 64, {"BLOCK_M": 64, "BLOCK_N": 64}
        elif not options and shape.pattern == "relative_table":  # its default needs more shared memory than there is
            options = {"num_stages": 1}
        _start_row(shape)
        blocks, compiled = block_mask(problem, size), torch.compile(flex_attention, dynamic=False)

        def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Any:
            score = problem.score(*learned) if problem.score else None
            return compiled(q, k, v, score, blocks, enable_gqa=True, kernel_options=options)

        return heads_first(problem, pass_, attend)
