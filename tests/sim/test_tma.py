"""kernels/ptx/tma.h and the ragged tensor map, on the simulator and on a GPU."""

from ctypes import byref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim.formats import noise, swizzled
from tests.sim.rig import MapShape, View

SHARED = 16384 + 8


def test_mbarriers_pace_bulk_loads(hopper):
    x = noise(11, 64)
    assert_array_equal(hopper.run("tma.ring", x.shape, x.dtype, x, n=[11], threads=96, shared=272), x)


def test_an_mbarrier_hears_of_copies(hopper):
    x = noise(128)
    assert_array_equal(hopper.run("tma.copies_arrive", x.shape, x.dtype, x, threads=64, shared=520), x)


def test_bulk_stores_and_additions(hopper):
    x = np.random.default_rng(0).normal(size=64).astype(np.float32)
    expected = x + np.pad(x[:60], (4, 0))
    assert_array_equal(hopper.run("tma.bulk_stores", (2, 64), np.float32, x, shared=256), [expected, expected])


def load(device, kernel, tensor_map, n, expected, swizzle, view=(0,)):
    n = [*n[:5], expected.nbytes, False, *n[5:]]
    result = device.run(kernel, expected.nbytes, np.uint8, [0], view, n=n, map=tensor_map, shared=SHARED)
    assert_array_equal(result, swizzled(expected, swizzle), err_msg=f"n is {n}")


def store(device, kernel, tensor_map, n, box, swizzle, view=(0,)):
    n = [*n[:5], box.nbytes, True, *n[5:]]
    device.run(kernel, 1, np.uint8, swizzled(box, swizzle), view, n=n, map=tensor_map, shared=SHARED)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_boxes(hopper, swizzle, dtype):
    """The tensor lies within a larger array, which must be neither read nor written."""
    piece = 16 // np.dtype(dtype).itemsize
    whole, sizes = noise(4, 5, 20, 4, 20 * piece, dtype=dtype), np.array([2, 3, 11, 2, 11 * piece])
    box = np.array([1, 2, 8, 2, (swizzle or 48) // 16 * piece])
    array = hopper.upload(whole)
    axes = (tuple(map(int, values[::-1])) for values in (sizes, whole.strides, box))
    tensor_map = hopper.encode("map", byref(MapShape(array.address, whole.itemsize, 5, *axes, swizzle)))
    corners = [(0, 0, 0, 0, 0), (1, 1, 2, 0, piece), (1, 2, 7, 1, 10 * piece), (2, 0, 0, 0, 0)]

    def parts(corner):
        """Where the box and the tensor meet, in each of them."""
        first, end = np.maximum(corner, 0), np.minimum(corner + box, sizes)
        return tuple(map(slice, first - corner, end - corner)), tuple(map(slice, first, end))

    for corner in [*corners, (0, -1, -3, 0, -piece)]:
        expected, (in_box, in_tensor) = np.zeros(box, dtype), parts(corner)
        expected[in_box] = whole[in_tensor]
        load(hopper, "tma.box", tensor_map, corner[::-1], expected, swizzle)
    for corner in corners:
        values, (in_box, in_tensor) = noise(*box, dtype=dtype), parts(corner)
        whole[in_tensor] = values[in_box]
        store(hopper, "tma.box", tensor_map, corner[::-1], values, swizzle)
        assert_array_equal(array.download(), whole, err_msg=f"the corner is {corner}")


BATCH, TOKENS, HEADS, DIM = 3, 150, 3, 72
LAYOUTS = {  # strides of the batch, the tokens and the heads, in elements
    "bshd": (TOKENS * HEADS * DIM, HEADS * DIM, DIM),
    "bhsd": (TOKENS * HEADS * DIM, DIM, TOKENS * DIM),
    "sbhd": (HEADS * DIM, BATCH * HEADS * DIM, DIM),
    "packed": (0, HEADS * 80 + 8, 80),
    "far-tokens": (DIM, 16392, BATCH * DIM),
    "one-head-for-all": (TOKENS * DIM, DIM, 0),
}
BOXES = [  # sequence, start, length, head, row, column
    (0, 0, 150, 0, 0, 0),
    (2, 0, 150, 2, 140, 64),  # runs past the tensor's last element
    (1, 37, 70, 1, 60, 0),  # runs into the next sequence
    (1, 37, 70, 2, 70, 0),  # begins just past the end
    (0, 0, 1, 0, 0, 0),
    (2, 150, 0, 0, 0, 0),
    (0, 0, 0, 1, 128, 64),
]


@pytest.mark.parametrize("rows", [16, 128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_map(hopper, layout, rows):
    shape, strides = (BATCH, TOKENS, HEADS, DIM), [2 * stride for stride in (*LAYOUTS[layout], 1)]
    memory = noise(int(np.dot(np.subtract(shape, 1), strides)) // 2 + 1, dtype=np.uint16)
    tensor, array = np.lib.stride_tricks.as_strided(memory, shape, strides), hopper.upload(memory)
    view = np.int64([array.address, *strides])
    tensor_map = hopper.encode("ragged_map", byref(View(*view.tolist())), HEADS, DIM, rows)
    for n in BOXES:
        sequence, start, length, head, row, column = n
        part = tensor[sequence, start : start + length, head][row : row + rows, column : column + 64]
        expected = np.pad(part, [(0, rows - len(part)), (0, 64 - part.shape[1])])
        load(hopper, "tma.ragged_box", tensor_map, n, expected, 128, view)

        values = noise(rows, 64, dtype=np.uint16) + row
        part[:] = values[: len(part), : part.shape[1]]
        store(hopper, "tma.ragged_box", tensor_map, n, values, 128, view)
        assert np.array_equal(array.download(), memory), f"the store of {n} is wrong"
