"""A row's tensors, and the plain formula that every contender's result is checked against."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from bench import patterns
from bench.shapes import MASKS, PADDINGS, SCORES, Shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
DTYPES["fp32"] = torch.float32

# Of the error's norm over the result's. Rounding to bf16 gives about 0.004; a window of 512 that is off by one, 0.04.
TOLERANCES = {"bf16": 0.015, "fp16": 0.015, "fp32": 0.015, "e4m3": 0.1, "e5m2": 0.2}

# Where a few keys take most of the weight, dP - sum(dO * o) nearly cancels, and rounding gives 0.009 in dq.
PEAKED_TOLERANCE = 0.03

FORMULA_ROWS = 2048  # queries at a time, which bounds the formula's memory
STEEP_DEVIATION = 30
RISE = 0.25  # of the logits, for each key
OFFSET = 10_000
SOFTCAP = 5.0  # low enough to change the result by more than the tolerance


@cache
def read_tensors(path: Path) -> dict[str, Tensor]:
    """q, k and v, each [S, H, D], as bench.tensors saves them."""
    try:
        tensors = torch.load(path, weights_only=True)
        if all(tensors[name].ndim == 3 and tensors[name].shape == tensors["q"].shape for name in "qkv"):
            return dict(tensors)
    except (UnpicklingError, EOFError, RuntimeError, LookupError, TypeError, AttributeError):
        pass
    raise ValueError(f"{path} is not a file that python -m bench.tensors wrote")


def fits_tensors(shape: Shape, path: Path) -> bool:
    tokens, _, dim = read_tensors(path)["q"].shape
    dense = not (shape.lengths or shape.page_size or shape.mla)
    return dense and max(shape.seq_q, shape.seq_kv) <= tokens and shape.dim_qk % dim == shape.dim_v % dim == 0


def int32(values: Sequence[int], device: torch.device | str) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths: Sequence[int], device: torch.device | str) -> Tensor:
    return int32([0, *accumulate(lengths)], device)


class Problem:
    """Normal random data in BSHD order, unless the row's variation says otherwise."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size: int, deviation: float = 1) -> Tensor:
            return torch.empty(size, device=device).normal_(0, deviation, generator=generator).to(DTYPES[shape.dtype])

        rows_q: tuple[int, ...] = (shape.batch, shape.seq_q)
        rows_kv: tuple[int, ...] = (shape.batch, shape.seq_kv)
        self.cu_seqlens: Tensor | None = None
        self.page_table: Tensor | None = None
        self.seqlens_kv: Tensor | None = None
        if shape.lengths:
            rows_q = rows_kv = (shape.tokens_q,)
            self.cu_seqlens = offsets(shape.lengths, device)
        if shape.page_size:
            rows_kv = (shape.page_count, shape.page_size)
            self.seqlens_kv = int32(shape.key_lengths, device)
            used = torch.arange(0, shape.seq_kv, shape.page_size, device=device) < self.seqlens_kv[:, None]
            pages = torch.randperm(shape.page_count, device=device, generator=generator).int()
            self.page_table = torch.zeros_like(used, dtype=torch.int32).masked_scatter(used, pages)
        self.q = normal(
            *rows_q, shape.heads_q, shape.dim_qk, deviation=STEEP_DEVIATION if shape.variation == "steep" else 1
        )
        self.k = normal(*rows_kv, shape.heads_kv, shape.dim_qk)
        self.v = normal(*rows_kv, shape.heads_kv, shape.dim_v)
        self.d_o = normal(*rows_q, shape.heads_q, shape.dim_v)
        if shape.variation in ("rising", "offset"):
            self._shift_logits()
        if shape.cache_dtype:
            self.k, self.v = (tensor.to(DTYPES[shape.cache_dtype]) for tensor in (self.k, self.v))
        if shape.mla:
            self.v = self.k[..., : shape.dim_v]
        if shape.tensors:
            self._fill({name: tensor.to(device).float() for name, tensor in read_tensors(shape.tensors).items()})
        heads = torch.arange(1, shape.heads_q + 1, device=device)
        self.alibi_slopes = 2 ** (-8 * heads / shape.heads_q) if shape.variation == "alibi" else None
        self.sinks = 4 * heads / shape.heads_q if shape.variation == "sinks" else None
        self.softcap = SOFTCAP if shape.variation == "softcap" else None
        self.bias: Tensor | None = None  # broadcasts to [B, H, Sq, Sk]; a boolean one is true where a key is seen
        self.learned: list[Tensor] = []  # what has a gradient besides q, k and v
        self.score: patterns.ScoreMaker | None = None
        if shape.flexible:
            self._add_function(device)
        elif shape.pattern in PADDINGS:
            self.bias = getattr(patterns, shape.pattern)(shape.seq_kv, shape.batch, device)
        elif shape.pattern:
            self.bias = normal(1, shape.heads_q, shape.seq_q, shape.seq_kv)
            self.bias = self.bias.bfloat16() if shape.fp8 else self.bias
            self.learned = [self.bias]

    def _shift_logits(self) -> None:
        """Takes over two columns of q and k. A key's place goes in as two digits, since bf16 has only eight bits."""
        place = torch.arange(self.k.shape[-3], device=self.k.device)[:, None]
        digits = torch.stack((place // 256, place % 256 / 256), -1)
        rises = self.shape.variation == "rising"
        self.q[..., :2] = (RISE * 256 if rises else OFFSET / 8) * self.shape.dim_qk**0.5
        self.k[..., :2] = digits if rises else 4

    def _add_function(self, device: str) -> None:
        """Sets `visible`, a mask function, and `seen`, its value at every pair."""
        shape = self.shape
        made = getattr(patterns, shape.pattern)(shape.seq_q, shape.heads_q, device, *shape.numbers)
        self.visible: patterns.Mask = made
        if shape.pattern in SCORES:
            self.learned, self.score = made
            self.visible = patterns.causal if shape.causal else patterns.everything
        heads = shape.heads_q if shape.pattern in patterns.PER_HEAD else 1
        self.seen = patterns.evaluate(self.visible, heads, shape.seq_q, device)
        if shape.pattern in MASKS:
            self.bias = self.seen

    def counted(self) -> Shape:
        """The row, with the shares of pairs and keys that its mask leaves."""
        if self.bias is None or self.bias.dtype != torch.bool:
            return self.shape
        seen = sum(int(part.count_nonzero()) for part in self.bias.flatten().split(1 << 26))
        keys = float(self.bias.any(2).float().mean()) if self.shape.pattern in PADDINGS else 1
        return replace(self.shape, seen_pairs=seen / self.bias.numel(), seen_keys=keys)

    def _fill(self, real: dict[str, Tensor]) -> None:
        """The recorded heads take turns. A wider head repeats their columns, with q scaled to keep their logits."""
        shape, (_, count, dim) = self.shape, real["q"].shape
        turns = torch.arange(shape.batch * shape.heads_kv).view(shape.batch, -1) % count
        real["q"] = real["q"] * (dim / shape.dim_qk) ** 0.5
        end = max(shape.seq_q, shape.seq_kv)
        for name, target in zip("qkv", (self.q, self.k, self.v), strict=True):
            source = real[name][end - shape.seq_q : end] if name == "q" else real[name][: shape.seq_kv]
            heads = turns.repeat_interleave(target.shape[2] // shape.heads_kv, 1)
            target.copy_(source[:, heads].transpose(0, 1).repeat(1, 1, 1, target.shape[3] // dim))

    def tolerance(self, pass_: str) -> float:
        peaked = pass_ != "fwd" and self.shape.variation in ("steep", "rising", "real")
        return PEAKED_TOLERANCE if peaked else TOLERANCES[self.shape.dtype]

    def error(self, pass_: str, results: Sequence[Tensor]) -> float:
        """Against the formula, on the last sequence's last KV head. `results` is (o,) or (dq, dk, dv)."""
        samples = [self._sample_q(results[0]), *map(self._sample_kv, results[1:])]
        return difference(samples, self._formula[:1] if pass_ == "fwd" else self._formula[1:])

    def _last_sequence(self, tensor: Tensor) -> Tensor:
        return tensor[-self.shape.lengths[-1] :] if self.shape.lengths else tensor[-1]

    def _sample_q(self, tensor: Tensor) -> Tensor:
        group = self.shape.heads_q // self.shape.heads_kv
        return self._last_sequence(tensor)[:, -group:].float().transpose(0, 1)

    def _sample_kv(self, tensor: Tensor) -> Tensor:
        if self.page_table is not None:
            return tensor[:, :, -1].float()[self.page_table[-1].long()].flatten(0, 1)[: self.shape.key_lengths[-1]]
        return self._last_sequence(tensor)[:, -1].float()

    @cached_property
    def _formula(self) -> list[Tensor]:
        """o, dq, dk and dv of the sample, in fp32."""
        q, d_o = self._sample_q(self.q), self._sample_q(self.d_o)
        k, v = self._sample_kv(self.k), self._sample_kv(self.v)
        o, dq, dk, dv = (torch.zeros_like(tensor) for tensor in (d_o, q, k, v))
        scale = self.shape.dim_qk**-0.5
        shift, (left, right) = len(k) - q.shape[1], self.shape.window
        for first in range(0, q.shape[1], FORMULA_ROWS):
            end = min(first + FORMULA_ROWS, q.shape[1])
            rows = slice(first, end)
            band = slice(
                0 if left is None else max(0, first + shift - left),
                len(k) if right is None else min(len(k), max(1, end + shift + right)),
            )
            scores, slope = self._scores(q[:, rows] @ k[band].T * scale, rows, band, shift)
            p = scores.softmax(-1).nan_to_num_(0)  # a row that sees no key
            if self.sinks is not None:
                p *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - self.sinks[-len(q) :, None, None])
            o[:, rows] = p @ v[band]
            if self.shape.training:
                d_p = d_o[:, rows] @ v[band].T
                d_scores = p * (d_p - (d_o[:, rows] * o[:, rows]).sum(-1, keepdim=True)) * (slope * scale)
                dq[:, rows] = d_scores @ k[band]
                dk[band] += (d_scores.mT @ q[:, rows]).sum(0)
                dv[band] += (p.mT @ d_o[:, rows]).sum(0)
        return [o, dq, dk, dv]

    def _scores(self, scores: Tensor, rows: slice, band: slice, shift: int) -> tuple[Tensor, Tensor | float]:
        """What the row's features and masks make of the sample's scaled products, and the derivative of that."""
        shape, group = self.shape, len(scores)
        heads = torch.arange(shape.heads_q - group, shape.heads_q, device=scores.device)[:, None, None]
        queries = torch.arange(rows.start, rows.stop, device=scores.device)[:, None]
        keys, diagonal = torch.arange(band.start, band.stop, device=scores.device), queries + shift
        slope: Tensor | float = 1
        if self.score:
            changed = self.score(*self.learned)(scores.requires_grad_(), 0, heads, queries, keys)
            scores, slope = changed.detach(), torch.autograd.grad(changed.sum(), scores)[0]
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
            slope = 1 - (scores / self.softcap) ** 2
        if self.alibi_slopes is not None:
            scores -= self.alibi_slopes[heads] * (keys - diagonal).abs()
        if self.bias is not None:
            bias = self.bias.expand(shape.batch, shape.heads_q, shape.seq_q, shape.seq_kv)[-1, -group:, rows, band]
            scores = scores.masked_fill_(~bias, -torch.inf) if bias.dtype == torch.bool else scores + bias
        if shape.window_left >= 0:
            scores.masked_fill_(keys < diagonal - shape.window_left, -torch.inf)
        if shape.window_right >= 0:
            scores.masked_fill_(keys > diagonal + shape.window_right, -torch.inf)
        return scores, slope


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of the pairs, by norm; infinite if a result is not finite."""
    errors = [
        # The floor is for gradients that cancel to nothing, as with a single visible key.
        (a.float() - b.float()).norm() / b.float().norm().clamp_min(1e-4 * b.numel() ** 0.5)
        for a, b in zip(results, expected, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())
