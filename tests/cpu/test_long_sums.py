"""Sums of millions of terms. Equal terms are the hard case, since their roundings all go the same way.

Unfused attention is itself far off on these, so the accuracy rule is applied without its allowance for that.
"""

import math

import pytest
import torch

from tests.cpu.builds import PATHS, has_path
from tests.cpu.test_threads import Rerun
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Data, Masked, Packed, View
from tests.harness.memory import TORCH_TYPES
from tests.harness.problem import Problem, check

BEST = BACKENDS[f"cpu-{next(filter(has_path, PATHS))}"]
ONE_ROW = View(broadcast="s")
BASE = Case(heads=1, dim=32, dtype="f32", scale=1.0)


def prepared(case, **values):
    problem = Problem(case, BEST)
    for name, value in values.items():
        problem.tensors[name].fill_(value)
    return problem


def run(problem):
    for which in problem.case.passes:
        problem.prepare(which)
        problem.launch(which)


def assert_near(problem, name, exact):
    eps = max(torch.finfo(TORCH_TYPES[problem.case.dtype]).eps, 1e-5)
    for extreme in problem.tensors[name].aminmax():
        assert extreme.item() == pytest.approx(exact, rel=eps, abs=eps), name


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("rows", [1, 65], ids=["few-queries", "many-queries"])
@pytest.mark.parametrize("value", [1.0, 1.7])
def test_o_of_equal_values(dtype, rows, value):
    """One key outweighs each of the others by e^17."""
    case = BASE.but(q=rows, kv=2**22, dtype=dtype, bias="f32", bias_axes="d", backward=False)
    problem = prepared(case.but(views={"k": ONE_ROW, "v": ONE_ROW}), q=0.0, v=value, bias=-17.0)
    problem.tensors["bias"][..., 0] = 0
    run(problem)
    assert_near(problem, "o", problem.tensors["v"].max().item())
    assert_near(problem, "lse", math.log1p((case.kv - 1) * math.exp(-17)))


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_dk_and_dv_of_equal_queries(dtype):
    """With v = 0 and a dLSE of 1, each score's gradient is its probability."""
    shared = dict.fromkeys(("q", "d_o"), ONE_ROW)
    case = BASE.but(q=2**21, kv=3, dim=1, dim_v=1, dtype=dtype, d_lse=True, views=shared)
    problem = prepared(case, q=0.011, k=0.0, v=0.0, d_o=0.007, d_lse=1.0)
    run(problem)
    assert_near(problem, "dk", case.q / 3 * problem.tensors["q"].max().item())
    assert_near(problem, "dv", case.q / 3 * problem.tensors["d_o"].max().item())


def test_dq_of_equal_keys():
    case = BASE.but(q=1, kv=3 * 2**18, dim=1, d_lse=True, views={"k": ONE_ROW, "v": ONE_ROW})
    problem = prepared(case, q=0.0, k=1.7, v=0.0, d_lse=1.0)
    run(problem)
    assert_near(problem, "dq", 1.7)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
@pytest.mark.parametrize("rows", [1, 65], ids=["few-queries", "many-queries"])
@pytest.mark.parametrize("heavy", [0, 2**16, 2**17])
def test_one_heavy_fp8_key_among_light_ones(dtype, rows, heavy):
    problem = prepared(BASE.but(q=rows, kv=2**17 + 1, dtype=dtype), q=0.0, v=1.0)
    q, k, v, o = (problem.tensors[name] for name in "qkvo")
    q[..., 0], k[:, heavy], v[:, heavy] = 1.0, 12.0, 0.0
    run(problem)
    exact = 1 - k[0, :, 0, 0].double().softmax(0)[heavy].item()
    assert (o.double() - exact).abs().max() <= torch.finfo(o.dtype).eps / 2


LONG = {
    "keys": BASE.but(q=270, kv=17000, scale=None, data=Data(slope=1e-3), sinks=True),
    "window": BASE.but(q=700, kv=16800, scale=None, causal=True, left=8200, views={"all": View(step=2)}),
    "rows": BASE.but(q=Packed((5, 8300)), kv=Packed((9, 260)), heads=8, heads_kv=1, dim=7, scale=None),
    "masked-keys": BASE.but(q=270, kv=17000, dim=4, scale=None, mask=Masked(pattern="tiles")),
    "masked-rows": BASE.but(q=20000, kv=130, heads=4, heads_kv=1, dim=4, mask=Masked("blocks", block=(128, 64))),
    "few-queries": BASE.but(q=2, kv=140000, heads=2, scale=None, data=Data(slope=1e-4), backward=False),
    "keys-f16": BASE.but(q=2, kv=140000, dim=8, dtype="f16", scale=None, data=Data(q=3.0)),
    "rows-bf16": BASE.but(q=530000, kv=2, dim=2, dtype="bf16"),
}


@pytest.mark.parametrize("name", LONG)
def test_carried_sums_are_right_and_the_same_for_any_thread_count(name):
    check(LONG[name], BEST)
    assert not Rerun(LONG[name], BEST).differences(threads=5)


@over_backends(prefixes="cpu")
def test_a_carry_may_pass_the_range_of_f16(backend):
    """dQ is summed without its scale."""
    case = BASE.but(q=1, kv=2**17 + 64, dtype="f16", scale=2.0**-10, d_lse=True, views={"k": ONE_ROW, "v": ONE_ROW})
    problem = Problem(case, backend)
    for name, value in {"q": 0.0, "k": 1024.0, "v": 0.0, "d_lse": 1000.0}.items():
        problem.tensors[name].fill_(value)
    run(problem)
    assert_near(problem, "dq", 1000.0)
