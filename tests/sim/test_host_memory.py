"""The host memory of kernels/ptx/memory.h, on the simulator and on a GPU."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.sim.formats import noise


def test_eight_bytes_move_as_one(device):
    x = noise(32, 2)
    assert_array_equal(device.run("host_memory.host_words", x.shape, np.uint32, x, threads=32), x[::-1])
