"""Bad lengths, offsets and page ids: an error on the CPU; on a GPU, NaN, and an error from the next call."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.decode.test_merge import Merge
from tests.engines.spoiling import BAD_LENGTHS, WHOLE_CALL, Bad, Watched, check_spoilt, judge_spoilt, refused
from tests.engines.suites import DENSE, PACKED, PADDED
from tests.engines.support import over_backends
from tests.engines.test_hazards import DEVICE, HOST, PASSES, prepared
from tests.harness import binding
from tests.harness.case import Case, Packed, Padded, View
from tests.harness.problem import Problem, check

EARLIER = "in an earlier call on this GPU, "
ONE_ENGINE = ("gpu-hopper", "gpu-mma", "sim-hopper")


@over_backends("kind", lambda backend: [(kind,) for kind in BAD_LENGTHS], HOST)
def test_they_are_an_error_on_the_cpu(backend, kind):
    bad = BAD_LENGTHS[kind]
    problem = Problem(bad.case, backend)
    bad.plant(problem)
    for which in problem.case.passes:
        problem.prepare(which)
        assert refused(problem, which, binding.INVALID, bad.name).startswith(bad.name + bad.words)


def kinds_and_modes(backend):
    """The engines share the kernel that finds the faults, so each simulated one takes the modes in turn."""
    pairs = enumerate(itertools.product(BAD_LENGTHS, ("atomic", "deterministic")))
    turns = {"sim-mma-80": (0, 3), "sim-mma-120": (1, 2)}.get(backend.name, range(4))
    return [pair for index, pair in pairs if index % 4 in turns]


@over_backends("kind mode", kinds_and_modes, DEVICE)
def test_they_give_nan_and_the_next_call_is_refused(backend, kind, mode):
    bad = BAD_LENGTHS[kind]
    check_spoilt(bad.on(bad.case.but(deterministic=mode == "deterministic")), backend)


@over_backends("kind", lambda backend: [("under-dense-queries",), ("past-the-end",), ("falling-keys",)], ONE_ENGINE)
def test_they_reach_the_gradient_of_sinks(backend, kind):
    bad = BAD_LENGTHS[kind]
    check_spoilt(bad.on(bad.case.but(sinks=True, d_sinks=True)), backend)


@over_backends(prefixes=("gpu-mma", "sim-mma-80"))
def test_nan_is_written_through_any_strides(backend):
    bad = BAD_LENGTHS["long-keys"]
    check_spoilt(bad.on(PADDED.but(dim=64, views={"all": View("bdhs", step=2, offset=1)})), backend)


@over_backends("axes", lambda backend: [("bhsd",), ("hd",)], ("gpu-mma", "sim-mma-80"))
def test_they_reach_the_gradient_of_a_bias(backend, axes):
    for bad in (BAD_LENGTHS["under-dense-queries"], BAD_LENGTHS["over-dense-keys"]):
        check_spoilt(bad.on(bad.case.but(dim=64, bias="f32", bias_axes=axes, d_bias=True)), backend)


MANY = tuple(i * 7 % 5 + (i % 500 == 3) * 90 for i in range(1100))
CROWD = Case(q=Packed(MANY + (0,) * 1000, first=3, spare=2), heads=1, causal=True, sinks=True, d_sinks=True)


@over_backends(prefixes=ONE_ENGINE)
def test_more_sequences_than_a_block_has_threads(backend):
    case = CROWD if backend.marker == "gpu" else CROWD.but(q=CROWD.q.but(lengths=(0,) * 1000 + MANY[:40] + (0,) * 1060))
    check(case, backend)
    check_spoilt(Bad(case, "cu_seqlens_kv", {2099: 0}, WHOLE_CALL, "[2099] is 0;"), backend)


@over_backends(prefixes=ONE_ENGINE)
def test_the_one_offset_of_an_empty_batch_is_checked(backend):
    problem = Problem(Case(q=Packed((), spare=40)), backend)
    problem.tensors["cu_seqlens_q"].fill_(41)
    problem.run("forward")
    refused(problem, "forward", binding.INVALID, EARLIER + r"cu_seqlens_q\[0\] is 41; it must be from 0 to 40")
    problem.tensors["cu_seqlens_q"].fill_(0)
    problem.run("forward")


def leave_fault(backend, value=-1):
    problem = Problem(Case(q=Padded(40, (40, 3))), backend)
    problem.tensors["seqlens_q"].view(-1)[1] = value
    problem.run("forward")


@over_backends("taker", lambda backend: [("forward",), ("backward",), ("merge",)], ONE_ENGINE)
def test_any_call_of_any_thread_is_told_once(backend, taker):
    problem, merge = prepared(DENSE, backend), Merge(backend)
    problem.run("forward")
    merge.check()
    leave_fault(backend)
    if taker == "merge":
        with pytest.raises(binding.RegardError, match=EARLIER):
            merge.call()
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(refused, problem, taker, binding.INVALID, EARLIER + r"seqlens_q\[1\] is -1").result()
    merge.check()
    problem.run("forward")


@over_backends(prefixes=ONE_ENGINE)
def test_calls_on_the_cpu_and_calls_that_break_a_rule_leave_the_fault_waiting(backend):
    problem = prepared(DENSE, backend)
    leave_fault(backend, 41)
    merge = Merge(backend)
    merge.args.device_type, merge.args.batch = binding.CPU, 0
    merge.call()
    problem.struct.heads_kv = 3
    refused(problem, "forward", binding.INVALID, "heads_.*3")
    problem.struct.heads_kv = DENSE.heads
    refused(problem, "forward", binding.INVALID, EARLIER + r"seqlens_q\[1\] is 41")


@over_backends(prefixes="gpu")
def test_each_bad_replay_of_a_graph_is_reported(backend):
    problem, graph = Watched(PACKED, backend), torch.cuda.CUDAGraph()
    expected, other = problem.expect(PASSES), prepared(DENSE, backend)
    for which in PASSES:
        problem.prepare(which)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for which in PASSES:
            problem.launch(which)
        graph.capture_end()
    for kind in ("past-the-gap", "past-the-gap", "past-the-end", "before-the-start"):
        bad = BAD_LENGTHS[kind]
        good = problem.tensors[bad.name].clone()
        for is_bad in (True, False):
            bad.plant(problem) if is_bad else problem.tensors[bad.name].copy_(good)
            for which in PASSES:
                problem.clear(which)
            graph.replay()
            torch.cuda.synchronize()
            if is_bad:
                assert bad.name + bad.words in refused(other, "forward", binding.INVALID, EARLIER)
            other.run("forward")
            for which in PASSES:
                judge_spoilt(problem, which, expected, bad) if is_bad else problem.judge(which, expected)
