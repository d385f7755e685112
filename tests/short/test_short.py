"""The path for large batches of short sequences. tests/engines draws its random problems."""

import itertools

import pytest

from tests.engines import suites
from tests.engines.support import over_backends
from tests.engines.test_large_lse import HUGE, equal_logits, filled, merged, with_zero_logits
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Masked, Padded, View
from tests.harness.layout import describe, lay_out
from tests.harness.problem import Problem, check, run_and_judge_problem
from tests.sim import simulator

ENGINES = ("sim-hopper", "gpu-hopper", "gpu-mma")
SWIN = Case(q=49, batch=44, heads=3, dim=32, bias="bf16", bias_axes="hsd", d_bias=True)
TINY = SWIN.but(q=13, kv=11, bias="f32", scale=0.125, d_lse=True)


def is_short(case, backend):
    return {f"gpu.short_{which}".encode() in route.variants for which, route in backend.routes(case).items()}


@pytest.mark.parametrize("name", ["sim-hopper", "sim-mma-80"])
def test_which_calls_it_gets(name):
    taken = [{}, {"q": 64, "dim": 128}, {"q": 1}, {"q": 13, "kv": 52}, {"dropout": 0.1}, {"causal": True}]
    passed = [{"q": 65}, {"kv": 65}, {"q": 12, "kv": 49}, {"batch": 42}, {"dim_v": 136}, {"heads_kv": 1}]
    passed += [{"softcap": 2.0}, {"sinks": True}, {"mask": Masked()}, {"q": Padded(49, (9,) * 44)}]
    passed += [{"views": {"q": View(offset=1)}}]
    for changes in taken + passed:
        assert is_short(SWIN.but(**changes), BACKENDS[name]) == {changes in taken}, changes


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_its_random_problems_reach_it(backend):
    drawn = [suites.drawn(backend, kind, seed) for kind, seed in suites.draws(backend) if kind == "short"]
    assert drawn and all(is_short(case, backend) == {True} for case in drawn)


@over_backends(prefixes=ENGINES)
def test_swin(backend):
    check(SWIN.but(deterministic=True), backend)


@over_backends(prefixes=ENGINES)
def test_d_bias_is_summed_along_any_axes(backend):
    for kept in itertools.product(*(("", axis) for axis in "bhsd")):
        check(TINY.but(bias_axes="".join(kept)), backend)


@over_backends(prefixes=ENGINES)
def test_large_lse(backend):
    for case, fill in (
        (TINY, filled(bias=-1e9)),
        (TINY.but(causal=True), equal_logits(HUGE)),
        (TINY.but(merged=True, bias=None, d_bias=False), merged(HUGE, HUGE + 2**12)),
        (TINY.but(merged=True, bias=None, d_bias=False), merged(4096.0, 4096.0)),
    ):
        problem = with_zero_logits(case, backend)
        if case.bias:
            problem.tensors["bias"].zero_()
        fill(problem)
        run_and_judge_problem(problem, case.passes)


@over_backends(prefixes=ENGINES)
def test_its_plans_serve_every_length(backend):
    problem, args = describe(TINY, lay_out(TINY), **backend.fields)
    plans = {which: backend.plan(problem, args[which]) for which in args}
    for changes in ({"q": 17}, {"kv": 70}, {"batch": 1, "q": 3}, {"kv": 0}, {"batch": 0, "bias_axes": "bhsd"}):
        problem = Problem(TINY.but(**({"batch": 2} | changes)), backend)
        for which, plan in plans.items():
            problem.prepare(which, plan)
        run_and_judge_problem(problem, list(plans))


@over_backends(prefixes="sim-hopper")
def test_only_d_bias_needs_a_workspace_and_no_more_for_a_larger_batch(backend):
    def workspace_bytes(case):
        problem, args = describe(case, lay_out(case), **backend.fields)
        return backend.plan(problem, args["backward"]).workspace_size(problem)

    assert workspace_bytes(TINY.but(d_bias=False)) == 0
    assert 0 < workspace_bytes(TINY) == workspace_bytes(TINY.but(batch=100000))


@pytest.mark.sim
@pytest.mark.parametrize(
    ("path", "pattern", "fault"),
    [
        ("short/items.h", r"finish_loads\(THREADS\);", "copy_commit();"),
        ("short/backward.cu", r"barrier_sync\(CTA_BARRIER, THREADS\);", ""),
    ],
)
def test_a_dropped_wait_is_noticed(path, pattern, fault):
    with simulator.patched(path, pattern, fault), pytest.raises(AssertionError):
        check(SWIN, BACKENDS["sim-hopper"], wanted=("backward",))
