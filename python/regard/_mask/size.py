"""regard_mask_size again, since under torch.compile the sizes are symbols, which C cannot take.

A build refuses memory that is too small, and tests/masks/test_mask.py holds the two equal.
"""

from typing import Any, NamedTuple

from torch import Tensor

FUNCTION, DENSE, INTERVALS, BLOCKS = range(1, 5)  # regard_mask_kind
BY_BATCH, BY_HEAD = 1, 2  # regard_mask_flag

_CELL, _RECORD_CELLS, _GROUP = 64, 32, 64
_HEAD_BYTES, _RECORD_BYTES, _BITMAP_BYTES, _BOUNDS_BYTES = 8192, 16, 512, 24
_USUAL_BITMAPS, _BITMAPS_FOR_A_LINE, _MOST_BITMAPS = 2**16, 8, 2**30


class Shape(NamedTuple):
    """These fields of a regard_mask."""

    kind: int
    flags: int
    batch: int
    heads: int
    seq_q: int
    seq_kv: int
    bitmaps: int = 0


def divide_up(count: int, step: int) -> int:
    return (count + step - 1) // step


def _array_bytes(kind: int, array: Tensor) -> int:
    sizes: list[Any] = [
        min(size, 1) if step == 0 else size for size, step in zip(array.shape, array.stride(), strict=True)
    ]
    if kind == DENSE:
        sizes[3] = divide_up(array.shape[3], _CELL)
    count = 1
    for size in sizes:
        count = count * size
    element_bytes = array.element_size() if kind == FUNCTION else 8 if kind == DENSE else 4
    return divide_up(count, _GROUP) * (_GROUP * element_bytes + _BOUNDS_BYTES)


def mask_bytes(shape: Shape, arrays: list[Tensor]) -> int:
    planes = (shape.batch if shape.flags & BY_BATCH else 1) * (shape.heads if shape.flags & BY_HEAD else 1)
    rows, columns = divide_up(shape.seq_q, _CELL), divide_up(shape.seq_kv, _CELL)
    records = rows * (divide_up(columns, _RECORD_CELLS) + 1) + columns * (divide_up(rows, _RECORD_CELLS) + 1)
    bitmaps = min(planes * rows * columns, _MOST_BITMAPS)
    if shape.bitmaps:
        bitmaps = min(bitmaps, shape.bitmaps)
    elif shape.kind != DENSE:
        bitmaps = min(bitmaps, max(_USUAL_BITMAPS, _BITMAPS_FOR_A_LINE * planes * max(rows, columns)))
    total: int = _HEAD_BYTES + planes * records * _RECORD_BYTES + 2 * bitmaps * _BITMAP_BYTES
    for array in arrays:
        total = total + _array_bytes(shape.kind, array)
    return total
