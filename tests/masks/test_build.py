"""Every field of a built mask, against torch's evaluation of its source."""

import math
import random

import pytest
import torch

from tests.engines.suites import SCALE
from tests.engines.support import over_backends
from tests.harness import functions, masks
from tests.harness.case import Masked
from tests.harness.functions import load
from tests.harness.random_cases import draw_mask
from tests.masks import cells
from tests.masks.random_functions import random_function

SOURCES = [
    *(Masked("function", pattern=name) for name in masks.PATTERNS),
    Masked("dense", pattern="tiles"),
    Masked("intervals", count=3),
    Masked("blocks", count=9, block=(64, 128)),
    Masked("blocks", count=30, block=(48, 16)),
]


BUILDERS = ("reference", "sim-mma-80", "gpu-mma")
every_builder = over_backends(prefixes=BUILDERS)


def count_for(backend, count):
    """The simulator takes a sample."""
    return math.ceil(count * max(SCALE, 1) / (10 if backend.marker == "sim" else 1))


@over_backends(
    "index", lambda backend: [(i,) for i in range(0, len(SOURCES), 7 if backend.marker == "sim" else 1)], BUILDERS
)
def test_several_patches(backend, index):
    """A patch is 2048 tokens a side."""
    mask = SOURCES[index]
    cells.check(masks.source_of(mask, (1, 1, 2100, 4160), seed=1), mask.kind, threads=3, backend=backend)


@every_builder
def test_a_line_of_more_than_64_records(backend):
    for shape in ((1, 1, 2, 270_000), (1, 1, 140_000, 2)):
        cells.check(masks.source_of(Masked("blocks", count=3, block=(4096, 96)), shape, 1), "blocks", backend=backend)


@every_builder
@pytest.mark.parametrize("terms", [1, 4, 10, 80])
def test_long_functions(backend, terms):
    """On a GPU, each of these lengths gets another width of strips."""
    _, _, q, k = functions.indices()
    total = q
    for i in range(terms):
        total = total + k % (i + 70)
    cells.check(masks.function_source((total % 9 < 4) & (k <= q), (1, 1, 130, 140)), "function", backend=backend)


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 1, 0, 70), (1, 2, 70, 0), (1, 1, 1, 1)])
@every_builder
def test_empty_and_tiny(backend, shape):
    for mask in (*SOURCES, Masked("intervals", count=0), Masked("blocks", count=0)):
        cells.check(masks.source_of(mask, shape, seed=2), mask.kind, backend=backend)


@every_builder
def test_random_sources(backend):
    found = 0
    for seed in range(count_for(backend, 300 if backend.marker else 150)):
        rng = random.Random(seed)
        mask, lengths = draw_mask(rng), (rng.choice((64, 128, rng.randint(1, 500))) for _ in "qk")
        source = masks.source_of(mask, (rng.randint(1, 2), rng.randint(1, 3), *lengths), seed)
        found += cells.check(source, mask.kind, mask.bitmaps, threads=rng.randint(1, 3), backend=backend)
    assert (found > count_for(backend, 300)).all()


@every_builder
def test_random_functions(backend):
    """A wrong bound makes a cell hidden or full that is not, so this tests the range arithmetic too."""
    found, ops = 0, set()
    for seed in range(count_for(backend, 300)):
        shape = (2, 2, 130, 129) if seed % 5 == 0 else (1, 1, 200, 321) if seed % 5 < 4 else (1, 1, 2, 2200)
        result = random_function(seed, shape)
        found += cells.check(masks.function_source(result, shape), "function", backend=backend)
        ops |= {term.op for term in functions.in_order(result)}
    assert (found > count_for(backend, 500)).all()
    assert ops == set(functions.OPS) or backend.marker == "sim"


@every_builder
def test_a_bool_is_any_byte_but_0(backend):
    values = torch.arange(256, dtype=torch.uint8).repeat(3).view(1, 1, 6, 128)
    cells.check(masks.Source(values != 0, {"seen": values.view(torch.bool)}), "dense", backend=backend)
    _, _, q, k = functions.indices()
    result = load(values[0, 0].view(torch.bool), q, k).equals(1)
    cells.check(masks.Source(values != 0, {"function": result}), "function", backend=backend)


@every_builder
def test_lists_of_int64_do_not_wrap(backend):
    begin, end = (torch.tensor(pair).view(1, 1, 2, 1) for pair in ((-(2**32) + 5, 2**32), (2**32 + 9, 2**32 + 9)))
    seen = torch.tensor([True, False]).view(1, 1, 2, 1).expand(1, 1, 2, 100)
    cells.check(masks.Source(seen, {"begin": begin, "end": end}), "intervals", backend=backend)
    chosen = torch.tensor([0, 2**32]).view(1, 1, 2, 1)
    cells.check(masks.Source(seen, {"chosen": chosen, "block_rows": 1, "block_keys": 2**29}), "blocks", backend=backend)


@pytest.mark.parametrize("axis", range(4))
@every_builder
def test_a_source_with_a_stride_of_0(backend, axis):
    def repeated(tensor):
        return tensor.narrow(axis, 0, 1).expand(tensor.shape)

    generator, key = torch.Generator().manual_seed(axis), torch.arange(200)
    seen = repeated(torch.rand(2, 2, 70, 200, generator=generator) < 0.5)
    cells.check(masks.Source(seen, {"seen": seen}), "dense", backend=backend)
    begin, end = torch.randint(0, 200, (2, 2, 2, 70, 3), generator=generator)
    seen = ((repeated(begin)[..., None] <= key) & (key < end[..., None])).any(3)
    cells.check(masks.Source(seen, {"begin": repeated(begin), "end": end}), "intervals", backend=backend)
    chosen = repeated(begin // 10)
    seen = (chosen[..., None] == key // 10).any(3)
    cells.check(masks.Source(seen, {"chosen": chosen, "block_rows": 1, "block_keys": 10}), "blocks", backend=backend)
