"""Reads a built mask as kernels/mask/cells.h describes it, and compares every field with the source's pairs."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.harness import binding, masks
from tests.harness.backends import BACKENDS
from tests.harness.memory import GUARD_BYTES

CELL, RECORD_CELLS, HEAD_BYTES, COUNTS_AT = 64, 32, 8192, 48
LINE = np.dtype([("seen", "<u4"), ("slot", "<u4"), ("busy", "<u8")])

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
    """[plane, line, cell, token of the line, other token]"""
    return in_groups(in_groups(pairs, 2, CELL, fill), 1, CELL, fill).transpose(0, 1, 3, 2, 4)


def packed(bits, dtype):
    return np.packbits(np.ascontiguousarray(bits), axis=-1, bitorder="little").view(dtype)[..., 0]


def before(counts):
    return np.cumsum(counts).reshape(counts.shape) - counts


def check_side(memory, pairs, slots, in_order, name):
    """Returns the memory that follows the side, and its counts of seen and partial cells."""
    cells = as_cells(pairs, False)
    seen = cells.any((3, 4))
    partial = seen & ~as_cells(pairs, True).all((3, 4))
    seen_bits, partial_bits = in_groups(seen, 2, RECORD_CELLS), in_groups(partial, 2, RECORD_CELLS)
    shape = seen_bits.shape[:3]
    *found, memory = np.split(memory, np.cumsum([16 * np.prod(shape), 16 * np.prod(shape[:2]), 8 * CELL * slots]))
    records, lines = found[0].view("<u4").reshape(*shape, 4), found[1].view(LINE).reshape(shape[:2])

    # A GPU gives the lines their slots in any order.
    counts = partial.sum(2).flatten()
    order = np.arange(counts.size) if in_order else np.lexsort((counts, lines["slot"].flatten()))
    assert_array_equal(lines["slot"].flatten()[order], np.minimum(before(counts[order]), slots), f"the slots {name}")
    assert_array_equal(lines["seen"], seen.sum(2), f"the lines {name}")
    grain = 1 << max(shape[2] - 1, 0).bit_length() >> 6 or 1
    busy = np.zeros((*shape[:2], 64), bool)
    busy[..., : divide_up(shape[2], grain)] = in_groups(seen_bits.any(3), 2, grain).any(3)
    assert_array_equal(lines["busy"], packed(busy, "<u8"), f"the busy records {name}")

    couples, each = in_groups(seen_bits, 3, 2).any(4).sum(3), partial_bits.sum(3)
    first_slots = np.minimum(lines["slot"][..., None] + each.cumsum(2) - each, slots)
    expected = [packed(seen_bits, "<u4"), packed(partial_bits, "<u4"), first_slots, couples.cumsum(2) - couples]
    assert_array_equal(records, np.stack(expected, -1), f"the records {name}")

    own_slots = (lines["slot"][..., None] + partial.cumsum(2) - 1)[partial]
    words = packed(cells[partial][own_slots < slots][:, :, COLUMN_OF_BIT], "<u8")
    bitmaps = found[2].view("<u8").reshape(slots, CELL)
    assert_array_equal(bitmaps[own_slots[own_slots < slots]], words, f"the bitmaps {name}")
    return memory, seen.sum(), partial.sum()


def check(source, kind, bitmaps=0, threads=1, backend=BACKENDS["reference"]):
    """Builds the source, and returns how many of its cells are hidden, full and partial."""
    batch, heads, rows, keys = source.seen.shape
    flags = binding.BY_BATCH * (batch != 1) + binding.BY_HEAD * (heads != 1)
    mask = binding.Mask(None, 0, binding.MASK_KINDS[kind], flags, batch, heads, rows, keys, bitmaps)
    memory = masks.build(source, mask, backend, threads, seed=rows + keys).raw.cpu().numpy()[GUARD_BYTES:]
    counts, memory = memory[COUNTS_AT:].view("<u4")[:3], memory[HEAD_BYTES:]
    pairs = source.seen.reshape(batch * heads, rows, keys).numpy()
    cells = len(pairs) * divide_up(rows, CELL) * divide_up(keys, CELL)
    slots = min(bitmaps or cells, cells)
    for side, own in (("by query", pairs), ("by key", pairs.transpose(0, 2, 1))):
        memory, seen, partial = check_side(memory, own, slots, not backend.target, f"{side} of {source.parts}")
    assert list(counts) == [partial, partial, partial > slots]
    return np.array([cells - seen, seen - partial, partial])
