"""Inputs that take more than one ordinary call: stale state, NaN, streams, graphs and fork."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.cpu.children import passes_after_fork
from tests.engines.spoiling import refused
from tests.engines.suites import DENSE, PACKED, VARIATIONS
from tests.engines.support import over_backends
from tests.harness import binding
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Packed, Padded, View
from tests.harness.memory import bits
from tests.harness.problem import Problem, check

PASSES = ("forward", "backward")
HOST, DEVICE = ("reference", "cpu"), ("gpu", "sim")


def either_mode(backend):
    return [("atomic",), ("deterministic",)]


def run_and_judge(problem):
    expected = problem.expect(PASSES)
    for which in PASSES:
        problem.run(which)
        problem.judge(which, expected)


@over_backends()
def test_same_shapes_with_other_strides_or_dtype(backend):
    for case in (DENSE, *VARIATIONS):
        check(case, backend)


@over_backends("mode", either_mode)
def test_one_plan_serves_other_lengths_strides_and_masks(backend, mode):
    """A plan's size class and band class guide tuning alone."""
    first = Problem(DENSE.but(deterministic=mode == "deterministic"), backend)
    run_and_judge(first)
    for changes in (
        {"q": 3, "kv": 520, "causal": False, "scale": 0.3},
        {"q": 530, "kv": 200, "batch": 1, "left": 9, "top_left": True, "views": {"all": View("bhsd", gap=8)}},
    ):
        other = Problem(first.case.but(**changes), backend)
        for which in PASSES:
            other.prepare(which, first.plans[which])
        run_and_judge(other)


@over_backends("mode", either_mode)
def test_stale_workspace(backend, mode):
    problem = Problem(PACKED.but(deterministic=mode == "deterministic"), backend)
    run_and_judge(problem)
    run_and_judge(problem)
    for place in problem.workspaces.values():
        problem.buffers[place.buffer].view(place).random_(0, 3)
    run_and_judge(problem)


@over_backends("name", lambda backend: [("q",), ("k",), ("v",)])
def test_nan_reaches_its_rows_and_no_other_sequence_or_head(backend, name):
    problem = Problem(Case(q=Packed((70, 150, 40)), causal=True), backend)
    expected, token = problem.expect(PASSES), 70 + 135
    problem.tensors[name][0, token, 1, 3] = torch.nan
    problem.run("forward")
    reached = problem.tensors["o"][0, token : token + 1 if name == "q" else 220, 1]
    assert (reached[:, 3] if name == "v" else reached).isnan().all()
    problem.run("backward")
    for which in PASSES:
        for output in problem.outputs(which):
            problem.tensors[output][0, 70:220, 1] = expected.exact[output][0, 70:220, 1]
        problem.judge(which, expected)


@over_backends()
def test_refused_calls_write_nothing(backend):
    problem = Problem(PACKED, backend)
    for which in PASSES:
        problem.prepare(which)
        problem.struct.heads_kv = 3
        refused(problem, which, binding.INVALID, "heads_.*3")
        problem.struct.heads_kv = PACKED.heads_kv
        if (run := problem.args[which].run).workspace_bytes:
            run.workspace_bytes -= 1
            refused(problem, which, binding.INVALID, f"workspace.*{run.workspace_bytes}")
            run.workspace_bytes += 1
    problem.args["backward"].dv.data = problem.args["backward"].dk.data
    refused(problem, "backward", binding.INVALID, "d[kv].*d[kv]")


def invariant_backends():
    return tuple(name for name, backend in BACKENDS.items() if "batch_invariant" in backend.support.options)


@over_backends(prefixes=invariant_backends())
def test_batch_invariance(backend):
    case = Case(q=1, kv=Padded(3000, (2500, 3000, 700)), heads=4, heads_kv=1, batch_invariant=True)
    problem = Problem(case, backend)
    problem.run("forward")
    together = problem.results("forward")
    problem.struct.batch = 1
    problem.prepare("forward")
    problem.run("forward")
    assert all(torch.equal(alone[0], together[name][0]) for name, alone in problem.results("forward").items())


@over_backends(prefixes=HOST)
def test_call_after_fork(backend):
    problem = Problem(DENSE, backend)
    problem.run("forward")
    o = bits(problem.tensors["o"]).numpy()
    expected = o.copy()

    def child():
        o.fill(-1)
        problem.launch("forward")
        assert (o == expected).all()

    assert passes_after_fork(child, 20)


def prepared(case, backend):
    problem = Problem(case, backend)
    for which in PASSES:
        problem.prepare(which)
    return problem


@over_backends(prefixes="gpu")
def test_side_stream(backend):
    """q arrives late on the side stream, so work on any other stream would read NaN."""
    problem = prepared(PACKED, backend)
    expected, q = problem.expect(PASSES), problem.tensors["q"].clone()
    problem.tensors["q"].fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        problem.tensors["q"].copy_(q)
        for which in PASSES:
            problem.launch(which)
    torch.cuda.synchronize()
    for which in PASSES:
        problem.judge(which, expected)


@over_backends(prefixes=DEVICE)
def test_backward_is_a_new_thread_s_first_call(backend):
    problem = Problem(DENSE, backend)
    problem.run("forward")
    problem.prepare("backward")

    def in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(problem.plans["backward"].run, problem.struct, problem.args["backward"]).result()

    problem.require(backend.watch(in_new_thread, problem.buffers, 0))
    problem.judge("backward", problem.expect(PASSES))


def with_lengths(case, lengths, seed):
    """Other sequences and data in tensors of the same shapes."""
    side = Packed(lengths, gaps=(seed % 3,) * len(lengths), first=seed)
    return case.but(q=side.but(spare=case.q.tokens - side.tokens), seed=seed)


@over_backends("mode", either_mode, "gpu")
def test_graphs_share_a_workspace_and_replay_with_new_lengths(backend, mode):
    case, graphs = PACKED.but(deterministic=mode == "deterministic", hints=(100, 100)), {}
    problems = {batch: prepared(with_lengths(case, (100,) * batch, 0), backend) for batch in range(5, 0, -1)}
    for which in PASSES:
        largest = max((problem.args[which].run for problem in problems.values()), key=lambda run: run.workspace_bytes)
        for problem in problems.values():
            problem.args[which].run = largest
    for batch, problem in problems.items():
        graphs[batch] = problem, torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graphs[batch][1].capture_begin()
            for which in PASSES:
                problem.launch(which)
            graphs[batch][1].capture_end()
    replays = ((200, 0, 300), (1, 2, 3, 400, 129), (560,), (0, 0), (64, 128, 193, 5), (0, 500, 0, 0, 1), (7,))
    for seed, lengths in enumerate(replays, 1):
        (captured, graph), fresh = graphs[len(lengths)], Problem(with_lengths(case, lengths, seed), backend)
        for name, buffer in fresh.buffers.items():
            captured.buffers[name].raw.copy_(buffer.raw)
        graph.replay()
        expected = fresh.expect(PASSES)
        for which in PASSES:
            for name in fresh.outputs(which):
                fresh.tensors[name].copy_(captured.tensors[name])
            fresh.judge(which, expected)
