"""The same bits from any threads: the library's own, a host's, many callers', and a forked child's."""

import ctypes
import ctypes.util
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cpu.builds import ON_X86
from tests.cpu.children import passes_after_fork
from tests.cpu.suites import SCHEDULES, schedules_of
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS, BF16_PATHS
from tests.harness.memory import bits
from tests.harness.problem import Problem
from tests.harness.random_cases import random_case

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, TASK, ctypes.c_void_p)
ROUND_UPWARD = 0x800 if ON_X86 else 0x400000
PLAIN = BACKENDS["cpu-plain"]
libm = ctypes.CDLL(ctypes.util.find_library("m"))


class Rerun:
    """A case that has run on one thread. `differences` uses no operator of torch, so a forked child may call it."""

    def __init__(self, case, backend, plans=None):
        self.problem = problem = Problem(case.but(threads=1), backend)
        for which in case.passes:
            problem.prepare(which, plans and plans[which])
            problem.run(which)
        self.outputs = {name: bits(problem.tensors[name]).numpy() for w in case.passes for name in problem.outputs(w)}
        self.expected = {name: values.copy() for name, values in self.outputs.items()}

    def differences(self, **resources):
        for values in self.outputs.values():
            values.fill(-1)
        for which in self.problem.case.passes:
            for name, value in resources.items():
                setattr(self.problem.args[which].run, name, value)
            self.problem.launch(which)
        return [name for name, values in self.outputs.items() if (values != self.expected[name]).any()]


@over_backends(prefixes="cpu")
def test_same_bits_for_any_thread_count(backend):
    kind = "bf16" if backend.path in BF16_PATHS else "any"
    drawn = (random_case(backend, seed, kind).but(merged=False) for seed in range(12))
    for case in (*schedules_of(backend), *drawn):
        rerun = Rerun(case, backend)
        for threads in (0, 2, 3, 5, 8, 1000):
            assert not rerun.differences(threads=threads), f"with {threads} threads: {case}"


def one_range(count, run):
    run(0, count)


def last_first(count, run):
    for index in reversed(range(count)):
        run(index, index + 1)


def with_empty_ranges(count, run):
    for begin, end in ((count, count), (count // 2, count), (0, 0), (0, count // 2)):
        run(begin, end)


def on_new_threads(count, run):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count), range(1, count + 1)))


@pytest.mark.parametrize("deal", [one_range, last_first, with_empty_ranges, on_new_threads])
def test_a_host_s_parallel_for(deal):
    calls = []

    @PARALLEL_FOR
    def parallel_for(pool, count, task, context):
        calls.append((pool, count))
        deal(count, lambda begin, end: task(context, begin, end))

    for name, case in SCHEDULES.items():
        calls.clear()
        address = ctypes.cast(parallel_for, ctypes.c_void_p)
        assert not Rerun(case, PLAIN).differences(threads=3, parallel_for=address, pool=1234), name
        assert calls, f"{name} is too small to be shared"
        assert set(calls) <= {(1234, 2), (1234, 3)}


@over_backends(prefixes="cpu")
def test_the_cases_named_for_a_schedule_of_the_backward_get_it(backend):
    """Diagonals take a round each. The others take one, which only parts can share if there is one KV head."""
    counts = []

    @PARALLEL_FOR
    def parallel_for(pool, count, task, context):
        counts.append(count)
        task(context, 0, count)

    for name, case in SCHEDULES.items():
        if name.startswith(("diagonals", "parts")):
            problem = Problem(case.but(dtype="bf16") if backend.path in BF16_PATHS else case, backend)
            problem.run("forward")
            problem.args["backward"].run.parallel_for = ctypes.cast(parallel_for, ctypes.c_void_p)
            counts.clear()
            problem.run("backward")
            assert len(counts) > 3 if name.startswith("diagonals") else counts[-1:] == [3], (name, counts)


def test_the_host_s_rounding_mode_changes_no_bit_and_is_kept():
    rerun = Rerun(SCHEDULES["diagonals-in-a-band"], PLAIN)
    before = libm.fegetround()
    assert libm.fesetround(ROUND_UPWARD) == 0
    try:
        differences, after = rerun.differences(threads=3), libm.fegetround()
    finally:
        libm.fesetround(before)
    assert (differences, after) == ([], ROUND_UPWARD)
    assert (torch.tensor(1e-37) / 100).item() > 0, "the caller's thread now flushes subnormals"


def test_many_callers_share_plans_and_the_pool():
    reruns = [Rerun(case, PLAIN) for case in SCHEDULES.values()]
    reruns += [Rerun(first.problem.case.but(seed=1), PLAIN, first.problem.plans) for first in reruns]
    start = threading.Barrier(len(reruns))

    def call(rerun):
        start.wait()
        return [name for threads in (4, 2, 7) for name in rerun.differences(threads=threads)]

    with ThreadPoolExecutor(len(reruns)) as pool:
        assert not any(pool.map(call, reruns))


def test_fork_while_other_threads_are_in_a_call():
    mine, *others = (Rerun(SCHEDULES["blocks-and-parts"], PLAIN) for _ in range(3))
    done = threading.Event()

    def keep_calling(rerun):
        while not done.is_set():
            assert not rerun.differences(threads=4)

    def child():
        assert not mine.differences(threads=4)

    with ThreadPoolExecutor(len(others)) as pool:
        callers = pool.map(keep_calling, others)
        try:
            assert all(passes_after_fork(child) for _ in range(8))
        finally:
            done.set()
        list(callers)
