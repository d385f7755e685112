"""kernels/ptx/memory.h, on the simulator and on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim.formats import noise, pieces

ROWS = np.random.default_rng(0).permutation(32).astype(np.uint32)


def registers_of(rows):
    """Four matrices of 8 x 8, one below the other, as [lane, matrix, pair]."""
    return pieces(rows)[:, 0].transpose(1, 0, 2)


def test_vector_loads_and_stores(device):
    x = noise(32, 4)
    assert_array_equal(
        device.run("memory.vectors", (32, 8), np.uint32, x, shared=768), x[::-1, [0, 1, 2, 3, 3, 2, 3, 2]]
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_load_matrices(device, transposed):
    x = noise(32, 8, dtype=np.uint16)
    result = device.run("memory.load_matrices", (32, 4, 2), np.uint16, x, ROWS, n=[transposed], shared=512)
    rows = x[ROWS].reshape(4, 8, 8).transpose(0, 2, 1).reshape(32, 8) if transposed else x[ROWS]
    assert_array_equal(result, registers_of(rows))


def test_store_matrices(hopper):
    x = noise(32, 8, dtype=np.uint16)
    assert_array_equal(
        hopper.run("memory.store_matrices", x.shape, x.dtype, registers_of(x[ROWS]), ROWS, shared=512), x
    )


def test_copy_async(device):
    x, valid = noise(64, 4), noise(64, 1) % 3
    assert_array_equal(device.run("memory.copy_async", x.shape, x.dtype, x, valid, shared=1024), x * (valid > 0))


def test_atomics(device):
    out, sums = device.blank((5, 64, 3)), device.upload(np.zeros(3, np.uint32))
    device.launch("memory.atomics", out, sums, blocks=5, threads=64, shared=8)
    tickets, shared_tickets, shared_sums = out.download().transpose(2, 0, 1)
    assert sorted(tickets.flat) == list(range(0, 640, 2))
    assert np.sort(shared_tickets).tolist() == 5 * [list(range(64))]
    assert_array_equal(shared_sums.view(np.float32), 32)
    assert sums.download()[0] == 640
    assert sums.download()[1:].view(np.float32).tolist() == [320, 0]


def test_wide_atomics_carry(device):
    words, sums = noise(5, 128), device.upload(np.zeros(4, np.uint32))
    device.launch("memory.wide_atomics", device.blank(1), sums, device.upload(words), blocks=5, threads=64)
    expected = [words.view(np.uint64).sum(), words[:, 1::2].astype(np.uint64).sum()]
    assert sums.download().view(np.uint64).tolist() == expected


def test_only_wanted_stores_happen(device):
    choices, words = np.arange(32, dtype=np.uint32), device.upload(np.zeros((32, 4), np.uint32))
    device.launch("memory.store_if", device.blank(1), words, device.upload(choices))
    assert words.download().tolist() == 8 * [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 2, 3], [1, 0, 2, 3]]


def test_atomic_max_is_unsigned(device):
    values, largest = noise(5, 64) * np.uint32(4), device.upload(np.zeros(1, np.uint32))
    device.launch("memory.atomic_max", device.blank(1), largest, device.upload(values), blocks=5, threads=64)
    assert largest.download()[0] == values[:, 1::2].max() >= 2**31


def test_vector_atomics(hopper):
    terms = (noise(5, 128) % 1000).astype(np.float32)
    sums = hopper.upload(np.ones(128, np.float32))
    hopper.launch("memory.vector_atomics", hopper.blank(1), sums, hopper.upload(terms), blocks=5)
    assert_array_equal(sums.download(), 1 + terms.sum(0))


def test_blocks_wait_for_each_other(device):
    result = device.run("memory.chain", 20, np.uint32, np.zeros(2, np.uint32), blocks=20)
    assert result.tolist() == [3**power for power in range(20)]


def test_discard_spares_the_neighbouring_lines(device):
    x = noise(3, 32)
    lines = device.upload(x)
    device.launch("memory.discard", lines)
    assert_array_equal(lines.download()[::2], x[::2])
