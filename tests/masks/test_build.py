"""Every field of a built mask, against torch's evaluation of its source."""

import math
import random

import pytest
import torch

from tests.engines.suites import SCALE
from tests.engines.support import over_backends
from tests.harness import functions, masks
from tests.harness.case import Masked
from tests.harness.functions import Term, load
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
def test_a_line_of_more_than_512_records(backend):
    """A GPU's warp holds the guesses about that many patches."""
    _, _, q, k = functions.indices()
    for shape, index in (((1, 1, 1, 1_060_000), k), ((1, 1, 1_060_000, 1), q)):
        result = (index % 524_000 < 5000) | (index * -1 < -1_056_000)
        cells.check(masks.function_source(result, shape), "function", backend=backend)


@every_builder
@pytest.mark.parametrize("terms", [1, 10, 40, 80])
def test_long_functions(backend, terms):
    """On a GPU, lanes take turns at bounding the longer ones."""
    _, _, q, k = functions.indices()
    total = q
    for i in range(terms):
        total = total + k % (i + 70)
    cells.check(masks.function_source((total % 9 < 4) & (k <= q), (1, 1, 130, 140)), "function", backend=backend)


@every_builder
@pytest.mark.parametrize("terms", [3, 60])
def test_many_values_held_at_once(backend, terms):
    """With too many of them, a GPU evaluates a cell in quarters."""
    _, _, q, k = functions.indices()
    held = [q - k]
    for i in range(terms):
        held.append(held[-1] + (k if i % 3 else q))
    total = held[-1]
    for term in reversed(held[:-1]):
        total = total * term if term is held[1] else total + term
    result = ((total % 9 < 4) & (k % 5 < 4) & (k <= q + 70)) | (q % 50 < 2)
    cells.check(masks.function_source(result, (1, 1, 170, 140)), "function", backend=backend)


@every_builder
@pytest.mark.parametrize("dtype", ["i32", "i64", "f32", "bool"])
def test_comparisons_of_a_querys_value_with_a_keys(backend, dtype):
    """A GPU has a loop for each. The results are then read as words, as values, or as both."""
    numbers = {
        "i32": [-(2**31), -1, 0, 5, 2**31 - 1],
        "i64": [-(2**63), -(2**32), 0, 5, 2**32 + 5],
        "f32": [-math.inf, -0.0, 0.0, 1.5, math.nan],
        "bool": [0, 1, 1, 0, 1],
    }
    values = torch.tensor(numbers[dtype], dtype=functions.TYPES[dtype])
    generator, (_, _, q, k) = torch.Generator().manual_seed(0), functions.indices()
    of_q, of_k = (load(values[torch.randint(5, (100,), generator=generator)], index) for index in (q, k))
    for op in ("less", "less_equal", "equal"):
        one, other = Term(op, "bool", of_q, of_k), Term(op, "bool", of_k, of_q)
        for result in (one, other, Term("xor", "bool", one, Term("select", "bool", one, k < 30, other))):
            cells.check(masks.function_source(result, (1, 1, 70, 100)), "function", backend=backend)


@every_builder
def test_one_pair_makes_a_cell_partial(backend):
    """A GPU first tries some of a cell's keys."""
    _, _, q, k = functions.indices()
    one = (q * 7 % 1000).equals(k * 13 % 1000 + 500) & ((k + 63) % 64 < 2)
    for result in (one, one.equals(0)):
        assert cells.check(masks.function_source(result, (1, 1, 640, 400)), "function", backend=backend)[2]


@every_builder
@pytest.mark.parametrize("keys", [5, 17, 128, 203])
def test_dense_rows_at_every_alignment(backend, keys):
    """The bytes between the rows are not 0."""
    stored = torch.ones(1, 1, 70, (keys + 16) | 1, dtype=torch.bool)
    seen = stored[..., 3 : 3 + keys]
    seen.copy_(torch.rand(seen.shape, generator=torch.Generator().manual_seed(keys)) < 0.5)
    cells.check(masks.Source(seen, {"seen": seen}), "dense", backend=backend)


@every_builder
@pytest.mark.parametrize("count", [2, 5, 32, 33, 100, 2100])
def test_lists_of_blocks_of_many_lengths(backend, count):
    """A GPU sorts several short ones at once, and a very long one outside shared memory."""
    shape = (1, 1, 3 if count > 100 else 37, 2 * count + 64)
    cells.check(masks.source_of(Masked("blocks", count=count, block=(1, 1)), shape, count), "blocks", backend=backend)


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
