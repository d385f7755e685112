"""kernels/ptx/threads.h, on the simulator and on a GPU."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.sim.formats import noise


def test_indices(device):
    result = device.run("threads.indices", (7, 96, 3), np.uint32, blocks=7, threads=96)
    assert result.tolist() == [[[thread, block, 7] for thread in range(96)] for block in range(7)]


def test_shuffles_and_votes(device):
    x, thread = noise(64), np.arange(64)
    result = device.run("threads.shuffles", (64, 11), np.uint32, x, threads=64, shared=256).T
    ballots = np.packbits(x & 6 != 0, bitorder="little").view(np.uint32)
    exchanged = [x[thread ^ 1 << bit] for bit in range(5)]
    warp = thread // 32
    assert_array_equal(result[:10], [*exchanged, x[32 * warp + x % 32], warp, ballots[warp], warp == 1, x[thread ^ 31]])
    bits = np.where(x % 4, 0, np.uint32(1) << x // 4 % 32)
    assert_array_equal(result[10], np.bitwise_or.reduce(bits.reshape(2, 32), 1)[warp])


def test_sync_cta(device):
    x = noise(256)
    assert_array_equal(device.run("threads.sync_cta", 256, np.uint32, x, threads=256, shared=1024), x[::-1])


def test_named_barriers(device):
    x = noise(9, 64)
    result = device.run("threads.named_barriers", x.shape, np.uint32, x, n=[9], threads=160, shared=256)
    assert_array_equal(result, x[:, ::-1])


def test_an_overlapped_kernel_waits_for_the_one_before(hopper):
    x = noise(32)
    source, between, out = hopper.upload(x), hopper.blank(32), hopper.blank(32)
    hopper.launch("threads.write_late", between, source)
    hopper.launch("threads.read_after_wait", out, between, overlap=True)
    assert_array_equal(out.download(), x)


def test_an_overlapped_kernel_finds_what_was_stored_for_it(hopper):
    x = noise(32)
    source, between, out = hopper.upload(x), hopper.blank(32), hopper.blank(32)
    hopper.launch("threads.write_early", between, source)
    hopper.launch("threads.read_at_once", out, between, overlap=True)
    assert_array_equal(out.download(), x)


def test_each_warp_elects_its_first_lane(hopper):
    assert hopper.run("threads.elect", (4, 32), np.uint32, threads=64).tolist() == 4 * [[1] + 31 * [0]]


def test_registers_move_between_warpgroups(hopper):
    x = noise(384)
    assert_array_equal(
        hopper.run("threads.registers", 384, np.uint32, x, threads=384), x + np.repeat([24, 240, 240], 128)
    )
