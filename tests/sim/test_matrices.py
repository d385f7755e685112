"""mma and wgmma, on the simulator and on a GPU. Small integers make every product exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim import formats

STEPS = 4
SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def problem(m, n, steps, dtype):
    """The codes of a[m, k] and b[n, k], an accumulator, and their product. One row of a has a NaN."""
    random, k = np.random.default_rng(n), steps * (32 if dtype in formats.FP8 else 16)
    a, b, d = (random.integers(-4, 5, shape).astype(np.float64) for shape in ((m, k), (n, k), (m, n)))
    a[5, 3] = np.nan
    return formats.encode(a, dtype), formats.encode(b, dtype), d, a @ b.T


def lay_out(matrix, transposed, swizzle, address):
    """The bytes of matrix[mn, k] as panels that are one swizzle wide, and the descriptor of each step."""
    width, rows = swizzle or 16, np.ascontiguousarray(matrix.T if transposed else matrix).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % width)])
    image = formats.swizzled(rows.reshape(len(rows), -1, width).transpose(1, 0, 2), swizzle)
    panel, group = len(rows) * width, 8 * width
    leading, stride = (group, panel) if transposed and not swizzle else (panel, group)
    offsets = [
        16 * step * width if transposed else 32 * step // width * panel + 32 * step % width for step in range(STEPS)
    ]
    fixed = leading // 16 << 16 | stride // 16 << 32 | SWIZZLE_CODES[swizzle] << 62
    return image, [fixed | (address + offset) // 16 for offset in offsets]


def run_wgmma(device, kernel, a, b, d, dtype, transposed=(0, 0), swizzle=128):
    """Returns a b from shared memory, and d + a b from registers."""
    a_image, a_descriptors = lay_out(a, transposed[0], swizzle, 0)
    b_image, b_descriptors = lay_out(b, transposed[1], swizzle, len(a_image))
    image = np.concatenate([a_image, b_image])
    out = device.upload(np.tile(formats.accumulators(d), 2))
    inputs = map(device.upload, (image, np.uint64(a_descriptors + b_descriptors), formats.a_fragments(a)))
    device.launch(f"matrices.{kernel}", out, *inputs, n=[len(image) // 4], dtype=dtype, threads=128, shared=len(image))
    return np.hsplit(out.download(), 2)


def check_wgmma(device, kernel, n, dtype, *layout):
    a, b, d, product = problem(64, n, STEPS, dtype)
    from_shared, from_registers = run_wgmma(device, kernel, a, b, d, dtype, *layout)
    assert_array_equal(from_shared, formats.accumulators(product))
    assert_array_equal(from_registers, formats.accumulators(product + d))


def test_mma_tf32(device):
    """The last 13 bits of each operand are noise, which must count for nothing."""
    random = np.random.default_rng(0)
    a, b, d = (random.integers(1, 9, shape).astype(np.float32) for shape in ((16, 8), (8, 8), (16, 8)))
    a_bits, b_bits = (x.view(np.uint32) | random.integers(0, 2**13, x.shape, dtype=np.uint32) for x in (a, b))
    a_registers = np.ascontiguousarray(a_bits.reshape(2, 8, 2, 4).transpose(1, 3, 2, 0))
    b_registers = np.ascontiguousarray(b_bits.reshape(8, 2, 4).transpose(0, 2, 1))
    out = device.upload(formats.accumulators(d))
    device.launch("matrices.mma_tf32", out, device.upload(a_registers), device.upload(b_registers))
    assert_array_equal(out.download(), formats.accumulators(a @ b.T + d))


@pytest.mark.parametrize("dtype", formats.BITS)
def test_mma(device, dtype):
    if dtype in formats.FP8 and device.target.value < 89:
        pytest.skip("needs a GPU with FP8")
    a, b, d, product = problem(16, 8, 1, dtype)
    out, b_registers = device.upload(formats.accumulators(d)), formats.pieces(b)[0].transpose(1, 0, 2)
    device.launch("matrices.mma", out, device.upload(formats.a_fragments(a)), device.upload(b_registers), dtype=dtype)
    assert_array_equal(out.download(), formats.accumulators(product + d))


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("swizzle", SWIZZLE_CODES)
@pytest.mark.parametrize("form", ["128_00", "128_01", "128_10", "128_11", "80_11"])
def test_wgmma_layouts(hopper, form, swizzle, dtype):
    n, transposed = form.split("_")
    check_wgmma(hopper, f"wgmma_{form}", int(n), dtype, [int(flag) for flag in transposed], swizzle)


def test_wgmma_widths(hopper):
    for n in range(16, 257, 16):
        check_wgmma(hopper, f"wgmma_{n}_00", n, "bf16")


def test_wgmma_groups_finish_in_order(hopper):
    check_wgmma(hopper, "wgmma_groups", 64, "bf16")


@pytest.mark.parametrize("dtype", formats.FP8)
@pytest.mark.parametrize("swizzle", SWIZZLE_CODES)
def test_wgmma_fp8(hopper, swizzle, dtype):
    check_wgmma(hopper, "wgmma_128_00", 128, dtype, (0, 0), swizzle)


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 23), ("e4m3", 13)])
def test_wgmma_keeps_so_many_bits_of_a_sum(hopper, dtype, bits):
    """Adds 1 to each power of two."""
    a, b = (np.zeros_like(matrix) for matrix in problem(64, 128, STEPS, dtype)[:2])
    a[:, 0] = b[:, 0] = formats.encode([1], dtype)
    d = np.tile(2.0 ** np.arange(32), (64, 4))
    sums = run_wgmma(hopper, "wgmma_128_00", a, b, d, dtype)[1]
    start = formats.accumulators(d)
    assert sorted({int(np.log2(value)) for value in start[sums - start == 1]}) == list(range(bits + 1))


@pytest.mark.parametrize("dtype", formats.FP8)
def test_wgmma_fp8_cuts_each_term_before_it_adds(hopper, dtype):
    """Adds 32 times 1.5 to each power of two, in one instruction."""
    a, b = (np.zeros_like(matrix) for matrix in problem(64, 128, STEPS, dtype)[:2])
    a[:, :32], b[:, :32] = formats.encode([1.5], dtype), formats.encode([1], dtype)
    d = np.tile(2.0 ** np.arange(32), (64, 4))
    gained = np.select([d <= 2**12, d == 2**13], [48, 32], 0)
    assert_array_equal(run_wgmma(hopper, "wgmma_128_00", a, b, d, dtype)[1], formats.accumulators(d + gained))
