"""kernels/ptx/pair.h and tcgen05.h, on the simulator and on a GPU. The descriptors share no code with the engine's."""

from contextlib import nullcontext
from ctypes import byref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim import formats, rig, simulator, test_tma

TARGETS = (100, 103, 107)
SWIZZLE_CODES = {128: 2, 64: 4}
STEPS = np.dtype([("descriptors", "2u8"), ("numbers", "6u4"), ("b_at", "i4", (2, 5))])


@pytest.fixture(
    params=[
        *(pytest.param(timing, marks=pytest.mark.sim, id=f"sim-{timing}") for timing in simulator.TIMINGS),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def blackwell(request):
    with rig.gpu() if request.param == "gpu" else rig.simulated(request.param, target=107) as device:
        if device.target.value not in TARGETS:
            pytest.skip("needs a GPU with tcgen05")
        yield device


def test_hopper_s_pairs_load_for_each_other(hopper):
    x = formats.noise(32, 32)
    shape = rig.MapShape(hopper.upload(x).address, 4, 5, (32, 32, 1, 1, 1), (0, *[128] * 4), (32, 8, 1, 1, 1), 0)
    options = {"map": hopper.encode("map", byref(shape)), "blocks": 2, "threads": 32, "shared": 2080, "cluster": 2}
    result = hopper.run("pairs.pair_loads", (2, 1026), np.uint32, **options)
    assert_array_equal(result, [[*x.flat, 71 - rank, 0] for rank in range(2)])


def descriptor(row_bytes):
    return (8 * row_bytes // 16) << 32 | 1 << 46 | SWIZZLE_CODES[row_bytes] << 61


def multiply(device, a, b, dtype, k, a_in_cells, transposed, *, form_bits=0, cluster=2):
    """a[256, 128] b[128, 128], in steps of k."""
    a, b = formats.encode(a, dtype), formats.encode(b if transposed else b.T, dtype)
    box = (64, 128) if transposed else (128, 64)
    shape = rig.MapShape(device.upload(b).address, 1, 5, (128, 128, 1, 1, 1), (0, *[128] * 4), (*box, 1, 1, 1), box[0])
    kind = formats.FP8.index(dtype)
    form = 1 << 4 | kind << 7 | kind << 10 | transposed << 16 | 128 // 8 << 17 | 256 // 16 << 24 | (k == 64) << 29
    steps = np.zeros(1, STEPS)
    steps["descriptors"] = np.array([descriptor(128), descriptor(box[0])], np.uint64)
    steps["numbers"] = (form ^ form_bits, 128 // k, k, k * 64 if transposed else k, a_in_cells, 64 * 128)
    steps["b_at"][0, 1, 0 if transposed else 1] = 64
    options = {"map": device.encode("map", byref(shape)), "blocks": 2, "threads": 128, "shared": 32768 + 32}
    a = a if a_in_cells else formats.swizzled(a, 128)
    return device.run("pairs.pair_product", (256, 128), np.float32, a, steps, cluster=cluster, **options)


def operands():
    """Small integers, whose sums are exact however they are added."""
    return np.split(np.random.default_rng(0).integers(-4, 5, (384, 128)).astype(np.float32), [256])


def skip_without_k(device, k):
    if k == 64 and device.target.value != 107:
        pytest.skip("needs sm_107")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("a_in_cells", [False, True])
@pytest.mark.parametrize(("dtype", "k"), [("e4m3", 32), ("e5m2", 32), ("e4m3", 64), ("e5m2", 64)])
def test_products(blackwell, dtype, k, a_in_cells, transposed):
    skip_without_k(blackwell, k)
    a, b = operands()
    assert_array_equal(multiply(blackwell, a, b, dtype, k, a_in_cells, transposed), a @ b)


@pytest.mark.parametrize("k", [32, 64])
@pytest.mark.parametrize("dtype", formats.FP8)
def test_sums_keep_the_bits_of_a_float(blackwell, dtype, k):
    """The engine sums whole rows in the tensor cores. Hopper's would lose the small term."""
    skip_without_k(blackwell, k)
    a, b = np.zeros((256, 128)), np.zeros((128, 128))
    a[:, 0], b[0], a[:, 127], b[127] = 256, 256, 0.25, 0.25
    assert_array_equal(multiply(blackwell, a, b, dtype, k, True, True), 2**16 + 2**-4)


def test_two_floats_at_once(blackwell):
    x = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)
    fused = (x[:, :2].astype(np.float64) * x[:, 2:3] + x[:, 3:4]).astype(np.float32)
    assert_array_equal(blackwell.run("pairs.two_floats", (32, 2), np.float32, x), fused + x[:, 4:])


@pytest.mark.sim
@pytest.mark.parametrize(
    ("k", "options", "report"),
    [
        (64, {}, "sets k_dim, which sm_100 lacks"),
        (32, {"form_bits": 1 << 6}, "instruction descriptor .* is not simulated"),
        (32, {"form_bits": 1 << 17}, "n is 136, not a multiple of 32"),
        (32, {"cluster": 0}, "sync_pair needs a launch with clusters of two"),
    ],
)
def test_illegal_products(k, options, report):
    with rig.simulated("random", target=100) as device, pytest.raises(rig.DeviceError, match=report):
        multiply(device, *operands(), "e4m3", k, True, True, **options)


@pytest.mark.sim
@pytest.mark.parametrize(("buffer_rows", "row", "faults"), [(1023, 1, True), (1024, 1, False), (1023, 0, False)])
def test_a_load_out_of_bounds_needs_128_kib_behind_a_large_map(buffer_rows, row, faults):
    with rig.simulated("random", target=100) as device:
        view = np.int64([device.upload(np.ones((buffer_rows, 64), np.uint16)).address, 0, 128, 128])
        tensor_map = device.encode("ragged_map", byref(rig.View(*view.tolist())), 1, 64, 64)
        expected = np.pad(np.ones((64 - row, 64), np.uint16), [(0, row), (0, 0)])
        with pytest.raises(rig.DeviceError, match="bit 85") if faults else nullcontext():
            test_tma.load(device, "tma.ragged_box", tensor_map, (0, 0, 64, 0, row, 0), expected, 128, view)
