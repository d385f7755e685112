"""Counts what a built mask shows. This reads it on the host."""

from collections import Counter

import torch
from torch import Tensor

from regard import _C
from regard._binding.call import Call
from regard._mask.size import BY_BATCH, BY_HEAD, Shape, divide_up

_NO_BAND = (False, False, None, None)


def has_values(data: Tensor) -> bool:
    """Not a meta tensor, nor the subclass of a tracer."""
    return type(data) is Tensor and not data.is_meta


def _heads(shape: Shape) -> range:
    return range(shape.heads if shape.flags & BY_HEAD else 1)


def density(data: Tensor, shape: Shape) -> float:
    batches = range(shape.batch if shape.flags & BY_BATCH else 1)
    pairs = len(batches) * len(_heads(shape)) * shape.seq_q * shape.seq_kv
    data, lengths = data.cpu(), (shape.seq_q, shape.seq_kv)
    counts = (_C.survey_mask(data, shape, (b, h, *lengths), _NO_BAND, None) for b in batches for h in _heads(shape))
    return sum(visible for visible, _ in counts) / pairs if pairs else 0.0


def picture(data: Tensor, shape: Shape, batch: int, head: int, tile: tuple[int, int]) -> Tensor:
    """The visible share of each tile."""
    lengths = shape.seq_q, shape.seq_kv
    heights, widths = (
        (length - side * torch.arange(divide_up(length, side), device="cpu")).clamp(max=side)
        for length, side in zip(lengths, tile, strict=True)
    )
    counts = heights.new_empty(len(heights), len(widths))
    _C.survey_mask(data.cpu(), shape, (batch, head, *lengths), _NO_BAND, (*tile, counts))
    return (counts.double() / (heights[:, None] * widths)).float()


def _lengths(offsets: Tensor | None, used: Tensor | None, room: int, batch: int) -> list[int]:
    if used is not None:
        return used.tolist()
    return [room] * batch if offsets is None else offsets.diff().tolist()


def visible_share(call: Call) -> float:
    """Of the pairs in the cells that a call with a mask must compute. It is 1 if there are none."""
    assert call.mask is not None and call.mask_shape is not None
    data, shape = call.mask.cpu(), Shape(*call.mask_shape)
    batch = len(call.q) if call.cu_seqlens_q is None else len(call.cu_seqlens_q) - 1
    rows = _lengths(call.cu_seqlens_q, call.seqlens_q, call.q.shape[-3], batch)
    keys = _lengths(call.cu_seqlens_kv, call.seqlens_kv, call.k.shape[-3], batch)
    sequences = Counter((b if shape.flags & BY_BATCH else 0, rows[b], keys[b]) for b in range(batch))
    band = (bool(call.causal), call.align == "top_left", call.window_left, call.window_right)
    visible = computed = 0
    for (b, *lengths), count in sequences.items():
        for h in _heads(shape):
            own_visible, own_computed = _C.survey_mask(data, shape, (b, h, *lengths), band, None)
            visible += count * own_visible
            computed += count * own_computed
    return visible / computed if computed else 1.0
