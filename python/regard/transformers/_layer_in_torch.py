"""A model's layer on torch's own kernels, for when no engine takes it."""

import operator
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard._ops import engine_checks
from regard._sdpa.use_in_torch import in_torch

_warned: set[tuple[Any, ...]] = set()


def warn_once(device: torch.device, tensors: tuple[Any, ...], reason: str) -> None:
    if (device, tensors) not in _warned:
        _warned.add((device, tensors))
        warnings.warn(f"a layer runs on torch's own kernels, since Regard declines it: {reason}", stacklevel=2)


@torch.compiler.assume_constant_result
def _is_declined(device: torch.device, tensors: tuple[Any, ...]) -> bool:
    reason = engine_checks.refusal(device, *tensors)
    if reason:
        warn_once(device, tensors, reason)
    return bool(reason)


def kinds(*tensors: Tensor) -> tuple[tuple[torch.dtype, int, int], ...]:
    return tuple([(x.dtype, operator.index(x.shape[2]), operator.index(x.shape[3])) for x in tensors])


def is_declined(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Asks ahead of the call, because a graph would refuse only when it runs."""
    if not is_dynamo_compiling() and type(q) is Tensor and (q.is_cuda or q.is_cpu):
        return False  # the call itself will tell
    return _is_declined(q.device, kinds(q, k, v))


def join(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Each is a float that is added to the scores, or else keeps the keys where it is true."""
    if a is None or b is None:
        return b if a is None else a
    if a.is_floating_point():
        return a + b if b.is_floating_point() else a.where(b.bool(), -torch.inf)
    return b.where(a.bool(), -torch.inf) if b.is_floating_point() else a.bool() & b.bool()


class _Places(NamedTuple):
    """Where the tokens of one side lie."""

    sequence: Tensor  # [batch, tokens], as the next two
    index_in_sequence: Tensor
    used: Tensor
    lengths: Tensor  # of each sequence


def _places(x: Tensor, offsets: Tensor | None, lengths: Tensor | None) -> _Places:
    batch, tokens = x.shape[:2]
    if offsets is None:
        offsets = torch.arange(batch + 1, device=x.device) * tokens
    if lengths is None:
        lengths = offsets.diff()
    flat = torch.arange(batch * tokens, device=x.device, dtype=offsets.dtype).view(batch, tokens)
    sequence = torch.bucketize(flat, offsets[1:-1], right=True)
    index = flat - offsets[sequence]
    return _Places(sequence, index, (index >= 0) & (index < lengths[sequence]), lengths)


def _visible(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Lengths, packing and the band, as a bool [batch, 1, queries, keys]."""
    rows = _places(q, options.get("cu_seqlens_q"), options.get("seqlens_q"))
    columns = _places(k, options.get("cu_seqlens_kv"), options.get("seqlens_kv"))
    visible = (rows.sequence[..., None] == columns.sequence[:, None]) & rows.used[..., None] & columns.used[:, None]
    diagonal = rows.index_in_sequence
    if options.get("align") != "top_left":
        diagonal = diagonal + (columns.lengths - rows.lengths)[rows.sequence]
    left, right = options.get("window") or (None, None)
    if left is not None:
        visible = visible & (columns.index_in_sequence[:, None] >= diagonal[..., None] - left)
    if right is not None:
        visible = visible & (columns.index_in_sequence[:, None] <= diagonal[..., None] + right)
    return visible[:, None]


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: list[Tensor], options: dict[str, Any]
) -> Tensor:
    """torch's attention has neither softcap nor sinks."""
    scale = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if options["softcap"]:
        scores = (scores / options["softcap"]).tanh() * options["softcap"]
    logits: Any = join(scores, bias)
    # The lowest sink takes the weight of a row that sees no key, and none of any other's.
    sinks = [*sinks, scores.new_full((), torch.finfo(scores.dtype).min)]
    weights = torch.cat([logits, *(x.to(scores.dtype).expand(*scores.shape[:3], 1) for x in sinks)], -1).softmax(-1)
    return torch.nn.functional.dropout(weights[..., : k.shape[2]], options["dropout_p"]).to(v.dtype) @ v


def attend_in_torch(q: Tensor, k: Tensor, v: Tensor, query_sinks: Tensor | None, options: dict[str, Any]) -> Tensor:
    """The tensors are [batch, tokens, heads, dim], even if `options`, those of regard.attention, pack them."""
    bias, window, causal = options["bias"], tuple(options.get("window") or (None, None)), False
    sinks = [] if options["sinks"] is None else [options["sinks"][:, None, None]]
    sinks += [] if query_sinks is None else [query_sinks]
    fused = not sinks and not options["softcap"]
    ragged = any(options.get(name) is not None for name in ("cu_seqlens_q", "seqlens_q", "seqlens_kv"))
    if fused and not ragged and bias is None and window == (None, 0) and q.shape[1] == k.shape[1]:
        causal = True
    elif ragged or window != (None, None):
        bias = join(bias, _visible(q, k, options))
    # With grouped heads, torch has no fused kernel for most of the layers that come here.
    group = q.shape[2] // k.shape[2]
    k, v = (x.to(q.dtype) if group == 1 else x.to(q.dtype).repeat_interleave(group, 2) for x in (k, v))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if not fused:
        return _unfused(q, k, v, bias, sinks, options).transpose(1, 2)
    if bias is not None and bias.is_floating_point():
        bias = bias.to(q.dtype)
    with nullcontext() if is_dynamo_compiling() else in_torch():  # the switch would warn a second time
        o = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, options["dropout_p"], causal, scale=options["scale"]
        )
    return o.transpose(1, 2)
