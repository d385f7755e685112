"""The simulator notices each mistake of kernels/mistakes.cu, and its report says what went wrong and where."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim import rig, simulator
from tests.sim.formats import noise

pytestmark = pytest.mark.sim

SHARED = 8192 + 8
WORDS = noise(32)


def run(name, timing="random", seed=0, *, words=WORDS, pose=None, **options):
    with rig.simulated(timing, seed, **pose or {}) as device:
        return device.run(f"mistakes.{name}", 32, np.uint32, words, **{"shared": SHARED, **options})


def report_on(name, **options):
    with pytest.raises(rig.DeviceError, match=f"test_{name}"):
        run(name, **options)
    return simulator.last_fault()


def line_of(text):
    lines = (rig.KERNELS / "mistakes.cu").read_text().splitlines()
    return f"mistakes.cu:{1 + [text in line for line in lines].index(True)}"


@pytest.mark.parametrize(
    ("name", "legal", "illegal", "expected"),
    [
        ("load", 124, 128, r"a load of 4 bytes at \w+ \(byte 128 of an allocation, which has 128\) is outside"),
        ("load", 0, -4, r"\(byte -4 of an allocation"),
        ("load", 4, 2, "is misaligned"),
        ("store", 124, 128, "a store of 4 bytes .* is outside every writable buffer"),
        ("store_words", 112, 120, "global_store_words of 16 bytes .* is outside"),
        ("store_words", 16, 8, "is misaligned"),
        ("atomic", 124, 128, "is outside every writable buffer"),
        ("shared_load", SHARED - 128, SHARED - 124, f"a load of 4 bytes at shared offset {SHARED} is outside"),
        ("shared_store", 0, -4, f"a store of 4 bytes at shared offset -4 is outside the block's {SHARED} bytes"),
        ("load_matrices", 16, 8, "load_matrices at shared offset 8 is misaligned"),
        ("copy_async", None, 128, "copy_async of 16 bytes .* is outside every buffer"),
        ("bulk_store", None, 112, "bulk_store of 32 bytes .* is outside every writable buffer"),
        ("index", 3, 4, "an index outside its array: 4"),
        ("shift", 31, 32, "a shift by too many bits: 32"),
        ("divide", 1, 0, "a division by zero"),
    ],
)
def test_illegal_operands(name, legal, illegal, expected):
    report = report_on(name, n=[illegal])
    assert re.search(expected, report)
    assert re.search(rf"block 0, warp 0, lane \d+\n +mistakes.cu:\d+ in kernel_test_{name}", report)
    if legal is not None:
        run(name, n=[legal])


def test_a_refused_store_writes_nothing():
    memory = np.zeros(8, np.uint32)
    with rig.simulated("random") as device:
        simulator.register(memory.ctypes.data, 16, "q", writable=False)
        array = rig.Array(device, memory.ctypes.data, memory)
        with pytest.raises(rig.DeviceError, match="byte 4 of q, which has 16 and is read-only"):
            device.launch("mistakes.store", array, array, n=[4])
    assert not memory.any()


def test_shared_memory_starts_as_nan():
    run("shared_store")  # leaves nothing behind for the next launch
    with rig.simulated("random") as device:
        out = device.upload(np.zeros(32, np.uint32))
        device.launch("mistakes.shared_load", out, shared=SHARED)
        assert all(np.isnan(out.download().view(dtype)).all() for dtype in (np.float32, np.float16))


ASYNCHRONOUS = {"no_copy_wait": {}, "no_mbarrier_wait": {}, "no_bulk_wait": {}, "no_wgmma_wait": {"threads": 128}}
RACES = {**ASYNCHRONOUS, "no_sync_cta": {"threads": 64}, "no_sync_warp": {}, "no_order_of_blocks": {"blocks": 2}}


@pytest.mark.parametrize("name", ASYNCHRONOUS)
def test_a_missing_wait_shows_when_work_completes_late(name):
    assert_array_equal(run(name, "earliest", **RACES[name]), WORDS)
    assert (run(name, "latest", **RACES[name]) != WORDS).all()


@pytest.mark.parametrize("name", RACES)
def test_the_seed_decides_a_race(name):
    first, again = ([np.array_equal(run(name, seed=seed, **RACES[name]), WORDS) for seed in range(40)] for _ in "12")
    assert set(first) == {False, True}
    assert again == first


@pytest.mark.parametrize(
    ("name", "threads", "expected"),
    [
        ("no_async_fence", 128, "which a thread has written with no fence_async_shared since"),
        ("no_wgmma_fence", 128, "needs a wgmma_fence"),
        ("changed_operand", 128, "has changed the A registers of a wgmma"),
        ("exit_in_wgmma", 128, "exits with wgmma in flight"),
        ("exit_in_load", 32, "exits with a load in flight"),
        ("copy_async", 32, "exits with cp.async copies in flight"),
        ("bulk_store", 32, "exits with bulk stores in flight"),
        ("diverged", 32, "(?s)the warp has diverged.*(warp_any.*warp_exchange|warp_exchange.*warp_any)"),
        ("partial_warp", 32, "warp_any needs the whole warp"),
        ("overwritten_barrier", 32, "offset 8192 of block 0 is not initialised, or has been overwritten"),
        ("over_arrival", 32, "over-arrival at the mbarrier at shared offset 8192"),
        ("barrier_counts", 96, "barrier 1 is given (64|96) threads here, but (96|64)"),
        ("too_many_registers", 384, "(?s)deadlock.*wait to grow from 168 registers to 240"),
    ],
)
def test_broken_rules(name, threads, expected):
    assert re.search(expected, report_on(name, timing="latest", threads=threads))


def test_a_deadlock_report_says_who_waits_for_what():
    report = re.sub(r"0x\w+", "ADDRESS", report_on("deadlock", threads=96, words=np.uint32([0, 0, 0, 7])))
    assert [line.strip() for line in report.splitlines()] == [
        "test_deadlock: deadlock",
        "block 0, warp 0, lanes ffffffff wait for parity 0 of the mbarrier at shared offset 8192, "
        "whose phase 0 lacks 0 of 1 arrivals and 48 bytes",
        f"{line_of('the report names this line')} in await_bytes",
        f"{line_of('await_bytes(barrier)')} in kernel_test_deadlock",
        "block 0, warp 1, lanes ffffffff wait at barrier 5, which has 32 of 64 threads",
        f"{line_of('barrier_sync(5')} in kernel_test_deadlock",
        "block 0, warp 2, lanes 00000004 poll ADDRESS (byte 12 of an allocation, which has 16), which holds 7",
        f"{line_of('thread_index() == 66')} in kernel_test_deadlock",
    ]


def test_a_wait_for_a_block_that_cannot_start_is_a_deadlock():
    options = {"blocks": 3, "words": np.uint32([0])}
    run("wait_for_last_block", **options)
    assert "before all blocks have started" in report_on("wait_for_last_block", pose={"resident_blocks": 2}, **options)


def test_an_endless_loop_is_stopped():
    simulator.watchdog(0.05)
    try:
        assert "an endless loop" in report_on("endless")
    finally:
        simulator.watchdog()


def test_an_overlapped_kernel_must_wait_for_the_one_before():
    with rig.simulated("random") as device:
        source, between, out = device.upload(WORDS), device.blank(32), device.blank(32)
        device.launch("threads.write_late", between, source)
        with pytest.raises(rig.DeviceError, match="comes before wait_for_previous_kernel"):
            device.launch("mistakes.load", out, between, overlap=True)


def test_an_overlapped_kernel_s_end_must_stand_for_that_of_the_one_before():
    with rig.simulated("random") as device:
        source, first, second = device.upload(WORDS), device.blank(32), device.blank(32)
        device.launch("threads.write_late", first, source)
        with pytest.raises(rig.DeviceError, match="no block has waited for the previous kernel"):
            device.launch("threads.write_late", second, source, overlap=True)


def test_a_store_for_the_next_kernel_must_come_before_that_starts():
    with rig.simulated("random") as device, pytest.raises(rig.DeviceError, match="may meet one that is running"):
        device.launch("threads.write_early", device.blank(32), device.upload(WORDS), n=[1])


@pytest.mark.parametrize(("target", "kib"), [(80, 163), (86, 99), (90, 227), (100, 227), (120, 99)])
def test_each_target_has_its_limit_of_shared_memory(target, kib):
    with rig.simulated("random", target=target) as device:
        assert device.run("threads.indices", (32, 3), np.uint32, shared=1024 * kib)[:, 0].tolist() == list(range(32))
        with pytest.raises(rig.DeviceError, match=f"sm_{target} allows {1024 * kib}"):
            device.run("threads.indices", (32, 3), np.uint32, shared=1024 * kib + 1)
