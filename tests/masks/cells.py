"""Reads a built mask as kernels/mask/cells.h describes it, and compares every field with the source's pairs."""

import numpy as np

from tests.harness import binding, masks
from tests.harness.memory import GUARD_BYTES

CELL, RECORD_CELLS, HEAD_BYTES = 64, 32, 8192

# Bit j of quarter t, which a thread with lane % 4 == t gives to keep_scores.
COLUMN_OF_BIT = np.array([8 * (j // 2) + 2 * t + j % 2 for t in range(4) for j in range(16)])


def divide_up(count, step):
    return -(-count // step)


def in_groups(values, axis, size, fill=0):
    """Splits an axis into groups of this size."""
    padding = [(0, -length % size if i == axis else 0) for i, length in enumerate(values.shape)]
    padded = np.pad(values, padding, constant_values=fill)
    return padded.reshape(*values.shape[:axis], padded.shape[axis] // size, size, *values.shape[axis + 1 :])


def as_cells(pairs, fill):
    """[plane, row, column, query, key]"""
    return in_groups(in_groups(pairs, 2, CELL, fill), 1, CELL, fill).transpose(0, 1, 3, 2, 4)


def packed(bits, dtype):
    return np.packbits(np.ascontiguousarray(bits), axis=-1, bitorder="little").view(dtype)[..., 0]


def before(counts):
    return np.cumsum(counts).reshape(counts.shape) - counts


def expected_fields(pairs, slots):
    """The bitmaps that have a slot, the records, the lines' slots and the columns' counts."""
    cells = as_cells(pairs, False)
    seen = cells.any((3, 4))
    partial = seen & ~as_cells(pairs, True).all((3, 4))
    seen_bits, partial_bits = in_groups(seen, 2, RECORD_CELLS), in_groups(partial, 2, RECORD_CELLS)
    records = [packed(seen_bits, "<u4"), packed(partial_bits, "<u4"), np.minimum(before(partial_bits.sum(3)), slots)]
    words = packed(cells[partial][:slots, :, COLUMN_OF_BIT], "<u8")
    return words, np.stack(records, -1), np.minimum(before(partial.sum(2)), slots), seen.sum(1)


def check(source, kind, bitmaps=0, threads=1):
    """Builds the source, and returns how many of its cells are hidden, full and partial."""
    batch, heads, rows, keys = source.seen.shape
    flags = binding.BY_BATCH * (batch != 1) + binding.BY_HEAD * (heads != 1)
    mask = binding.Mask(None, 0, binding.MASK_KINDS[kind], flags, batch, heads, rows, keys, bitmaps)
    memory = masks.build(source, mask, threads).raw.numpy()[GUARD_BYTES + HEAD_BYTES :]
    pairs = source.seen.reshape(batch * heads, rows, keys).numpy()
    cells = len(pairs) * divide_up(rows, CELL) * divide_up(keys, CELL)
    slots = min(bitmaps or cells, cells)
    words, records, line_slots, column_cells = expected_fields(pairs, slots)
    for name, values, dtype, room in (
        ("bitmaps", words, "<u8", 8 * CELL * slots),
        ("records", records, "<u4", 4 * records.size),
        ("line slots", line_slots, "<u4", 4 * line_slots.size),
        ("column counts", column_cells, "<u4", 4 * column_cells.size),
    ):
        found, memory = memory[:room].view(dtype)[: values.size].reshape(values.shape), memory[room:]
        np.testing.assert_array_equal(found, values, f"the {name} of {source.parts}")
    seen, partial = (
        column_cells.sum(),
        np.unpackbits(records[..., 1].astype("<u4", order="C").view("u1")).sum(dtype=int),
    )
    return np.array([cells - seen, seen - partial, partial])
