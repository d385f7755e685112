"""A float bias that may be a mask, on a GPU. tests/engines draws its random problems."""

import pytest
import torch

from tests.engines import suites
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, View
from tests.harness.problem import Problem, check, run_and_judge_problem
from tests.harness.random_cases import HUGE_BATCH

ENGINES = ("sim-hopper", "gpu")
BASE = Case(q=70, kv=328, heads=4, heads_kv=1, bias="bf16", bias_axes="bsd", bias_values="mask", plan_batch=HUGE_BATCH)
LOWEST = torch.finfo(torch.bfloat16).min
LONG = 64 * 32 + 130  # two records


def packs(case, backend):
    return ["gpu.pack_floats" in route.variants.decode() for route in backend.routes(case).values()]


@pytest.mark.parametrize("name", ["sim-hopper", "sim-mma-80"])
def test_which_calls_it_gets(name):
    backend, large = BACKENDS[name], BASE.but(q=1024, kv=1024, heads=12, heads_kv=None, batch=16, plan_batch=0)
    for changes in ({}, {"bias_axes": "bhd"}, {"bias": "f32"}, {"dropout": 0.1}, {"q": 1, "kv": 8192}):
        assert packs(large.but(**changes), backend) == [True, True], changes
    for changes in ({"bias_axes": "hsd"}, {"batch": 2}, {"bias": "bool"}, {"alibi": "h"}, {"heads": 3, "batch": 64}):
        assert packs(large.but(**changes), backend) == [False, False], changes
    assert packs(large.but(d_bias=True), backend) == [True, False]
    assert "gpu.decode" in backend.routes(large.but(q=1, kv=8192))["forward"].variants.decode()


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_its_random_problems_reach_it(backend):
    drawn = [suites.drawn(backend, kind, seed) for kind, seed in suites.draws(backend) if kind == "floats"]
    assert any(all(packs(case, backend)) for case in drawn)


def left_padded(case, backend, hidden):
    problem = Problem(case, backend)
    problem.tensors["bias"].fill_(0)[0, ..., :450] = hidden
    return problem


def check_padding_is_not_read(case, backend, hidden):
    """A NaN in v would reach the results through a weight of 0."""
    problem = left_padded(case.but(kv=704), backend, hidden)
    expected = problem.expect(case.passes)
    problem.tensors["v"][0, :384] = torch.nan
    for which in case.passes:
        problem.run(which)
        problem.judge(which, expected)


@over_backends("queries hidden", lambda _: [(70, -torch.inf), (70, LOWEST), (1, LOWEST)], prefixes=ENGINES)
def test_left_padding_is_not_read(backend, queries, hidden):
    check_padding_is_not_read(BASE.but(q=queries, backward=queries > 1), backend, hidden)


@over_backends("tf32", lambda _: [(False,), (True,)], prefixes=("sim-mma-80", "gpu-mma"))
def test_nor_is_it_in_fp32(backend, tf32):
    case = BASE.but(dtype="f32", bias="f32", heads=1, bias_axes="bd", tf32=tf32, backward=not tf32)
    check_padding_is_not_read(case, backend, torch.finfo(torch.float32).min)


@over_backends("queries", lambda _: [(1,), (70,)], prefixes=ENGINES)
def test_what_is_no_mask_is_added(backend, queries):
    case = BASE.but(q=queries, kv=520, backward=queries > 1)
    for at, value in (((0, -1, 0, -1), 5.0), ((0, -1), LOWEST), ((0, 0, 0, slice(450, None)), -torch.inf)):
        problem = left_padded(case, backend, LOWEST)
        problem.tensors["bias"][at] = value
        run_and_judge_problem(problem, case.passes)


@over_backends(prefixes=ENGINES)
def test_under_a_band_the_lowest_value_does_not_hide(backend):
    """The first rows see only that value."""
    run_and_judge_problem(left_padded(BASE.but(kv=480, causal=True), backend, LOWEST), ["forward"])


@over_backends(prefixes=ENGINES)
def test_a_rows_zero_may_be_in_another_record(backend):
    case = BASE.but(q=20, kv=LONG, heads=1, bias_axes="d", backward=False, views={"bias": View(step=2, offset=1)})
    problem = Problem(case, backend)
    problem.tensors["bias"].fill_(LOWEST)[..., -1] = 0
    expected = problem.expect(["forward"])
    problem.tensors["v"][0, :2048] = torch.nan
    problem.run("forward")
    problem.judge("forward", expected)


@over_backends(prefixes=ENGINES)
def test_an_empty_batch(backend):
    check(BASE.but(batch=0, bias_values="holes"), backend)
