"""The source of a case's mask, what it shows by torch alone, and its build through the C interface."""

import ctypes
import random
from dataclasses import dataclass

import torch

from tests.harness import binding, functions
from tests.harness.functions import Term, load
from tests.harness.layout import Place, mask_shape
from tests.harness.memory import GUARD_BYTES, Buffer


class Canvas:
    """What a pattern draws on: the sizes of the mask's planes, its four indices, and random numbers."""

    def __init__(self, shape, seed):
        self.shape, self.rng = shape, random.Random(f"pattern {seed}")
        self.generator = torch.Generator().manual_seed(seed)
        self.b, self.h, self.q, self.k = functions.indices(self.rng.choice(("i32", "i64")))
        # An axis with one plane may be shared, and then its index must not be read.
        zero = Term("scalar", self.q.dtype, constant=0)
        self.b, self.h = (index if size != 1 else zero for index, size in zip((self.b, self.h), shape, strict=False))

    def uniform(self, *sizes):
        """Some for each plane. No axis is empty, so that there is something to index."""
        return torch.rand(*(max(size, 1) for size in (*self.shape[:2], *sizes)), generator=self.generator)

    def integers(self, low, high, *sizes):
        return torch.randint(low, high + 1, (*self.shape[:2], *sizes), generator=self.generator)

    def at(self, tensor, *indices):
        return load(tensor, self.b, self.h, *indices)


def documents(c):
    document = (c.uniform(max(c.shape[2:])) < 1 / c.rng.choice((10, 100, 300))).cumsum(2)
    document = document * c.rng.choice((1, 37)) % 101  # in order, or not
    return c.at(document, c.q).equals(c.at(document, c.k))


def prefix(c):
    return (c.k <= c.q) | (c.k < c.at((c.uniform() * c.shape[3]).to(functions.TYPES[c.k.dtype])))


def neighbours(c):
    width, reach = c.rng.choice((16, 50, 128)), c.rng.randint(0, 3)
    return (abs(c.q // width - c.k // width) <= reach) & (abs(c.q % width - c.k % width) <= c.h + reach)


def dilated(c):
    return ((c.q - c.k + c.b) % c.rng.randint(2, 5)).equals(0) & (abs(c.q - c.k) < c.rng.randint(1, 200))


def tiles(c):
    """Whole tiles, so that there are full cells, rows that see nothing, and keys that nothing sees."""
    rows, keys = (c.rng.choice((32, 64, 64, 128)) for _ in "qk")
    chosen = c.uniform(-(-c.shape[2] // rows), -(-c.shape[3] // keys)) < c.rng.choice((0.15, 0.5))
    return c.at(chosen, c.q // rows, c.k // keys)


def noise(c):
    return c.at(c.uniform(*c.shape[2:]), c.q, c.k) < c.rng.choice((0.0, 0.001, 0.5, 0.9999))


PATTERNS = {pattern.__name__: pattern for pattern in (documents, prefix, neighbours, dilated, tiles, noise)}


@dataclass
class Source:
    seen: torch.Tensor  # bool [batch or 1, heads or 1, queries, keys]
    parts: dict  # by their names in regard_mask_args: tensors, numbers, or a Term


def function_source(result, shape):
    return Source(functions.evaluate(result, shape), {"function": result})


def interval_source(c, count):
    """Short and long ones, which overlap, are empty or reversed, and leave the keys at both ends."""
    _, _, rows, keys = c.shape
    reach, step = c.rng.choice((5, 70, keys + 1)), c.rng.choice((1, 1, 64, 100))
    begin, length = (
        c.integers(low, high, -(-rows // step), count).repeat_interleave(step, 2)[:, :, :rows]
        for low, high in ((-reach, keys), (-reach // 4, reach))
    )
    end, key = begin + length, torch.arange(keys)
    seen = ((begin[..., None] <= key) & (key < end[..., None])).any(3)
    return Source(seen, {"begin": begin.int(), "end": end})


def block_source(c, count, block):
    """In no order, with repeats, with -1, and with blocks that the mask does not have."""
    _, _, rows, keys = c.shape
    chosen = c.integers(-2, keys // block[1] + 1, -(-rows // block[0]), count)
    seen = (chosen[..., None] == torch.arange(keys) // block[1]).any(3)[:, :, torch.arange(rows) // block[0]]
    chosen = chosen.to(functions.TYPES[c.q.dtype])
    return Source(seen, {"chosen": chosen, "block_rows": block[0], "block_keys": block[1]})


def source_of(mask, shape, seed):
    """For planes of this shape."""
    canvas = Canvas(shape, seed)
    if mask.kind == "intervals":
        return interval_source(canvas, mask.count)
    if mask.kind == "blocks":
        return block_source(canvas, mask.count, mask.block)
    source = function_source(PATTERNS[mask.pattern](canvas), shape)
    if mask.kind == "function":
        return source
    return Source(source.seen, {"seen": source.seen.mT.contiguous().mT if seed % 3 == 0 else source.seen})


def draw_source(case):
    batch, heads, *lengths = mask_shape(case)
    shape = (batch if "b" in case.mask.axes else 1, heads if "h" in case.mask.axes else 1, *lengths)
    return source_of(case.mask, shape, case.seed)


def describe(source, mask, address_of=torch.Tensor.data_ptr):
    def field(part):
        if isinstance(part, Term):
            return functions.describe(part, address_of)
        return functions.describe_array(part, address_of) if isinstance(part, torch.Tensor) else part

    return binding.MaskArgs(mask=mask, **{name: field(part) for name, part in source.parts.items()})


def count_partial_cells(seen):
    if not seen.numel():
        return 0
    shown, hidden = (torch.nn.functional.max_pool2d(x.float(), 64, ceil_mode=True) for x in (seen, ~seen))
    return int((shown * hidden).sum())


def build(source, mask, backend, threads=1, seed=0):
    """Points `mask` at new memory of exactly the size that it needs, builds it there, and returns the Buffer."""
    buffers = {}

    def address_of(tensor):
        """Of a copy on the backend's device."""
        stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        buffer = buffers[f"source {len(buffers)}"] = Buffer(len(stored), backend.device)
        buffer.raw[GUARD_BYTES : GUARD_BYTES + len(stored)] = stored
        return buffer.address + tensor.storage_offset() * tensor.element_size()

    args, size = describe(source, mask, address_of), ctypes.c_size_t()
    backend.library.call("mask_size", ctypes.byref(args), ctypes.byref(size))
    buffer = buffers["mask"] = Buffer(size.value, backend.device)
    mask.data, mask.bytes = buffer.address, buffer.size
    args.mask, args.device_type = mask, backend.device_type
    args.run.threads, args.run.stream = threads, backend.stream()
    for each in buffers.values():
        each.remember()
    faults = backend.watch(lambda: backend.build_mask(args), buffers, seed)
    assert not faults, f"the build of the mask: {faults[0]}"
    buffer.allow(Place("mask", "bool", (1, 1, 1, buffer.size), (0, 0, 0, 1)))
    for name, each in buffers.items():
        assert not each.changed(), f"the build wrote outside the mask, in the {name}: {each.describe_change()}"
    return buffer
