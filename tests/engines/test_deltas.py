"""dQ meets the accuracy rule where k and v both have a mean, which magnifies the rounding of a 16-bit o."""

import math

from tests.engines.support import over_backends
from tests.harness.case import Case, Data, Masked, Packed, View
from tests.harness.problem import Problem, check, run_and_judge_problem

PREFIXES = "cpu", "reference", "sim-hopper", "sim-mma-80", "gpu"
BASE = Case(q=33, kv=600, heads=2, heads_kv=1, data=Data(q=0.1, kv_mean=4.0))

CASES = {
    "plain": BASE,
    "f16": BASE.but(dtype="f16", dim=128),
    "one-query": BASE.but(q=1, heads=8),
    "small-keys": BASE.but(scale=1.0, data=Data(q=0.01, k=0.1, kv_mean=4.0)),
    "wide": BASE.but(dim=256, dim_v=192),
    "strided": BASE.but(dim=40, views={"all": View(offset=1)}),
    "packed-window": BASE.but(q=Packed((17, 0, 40)), kv=Packed((700, 5, 500)), causal=True, left=400),
    "sinks": BASE.but(sinks=True, d_sinks=True, d_lse=True, deterministic=True),
    "dropout": BASE.but(dropout=0.1, causal=True, left=500),
    "causal": BASE.but(q=600, heads=1, causal=True),
    "softcap": BASE.but(softcap=20.0),
    "mask": BASE.but(mask=Masked("blocks", count=6)),
    "empty-rows": BASE.but(bias="bool", bias_values="runs"),
    "merged": BASE.but(merged=True, data=Data(kv_mean=1.0)),
    "short": BASE.but(q=64, kv=64, heads_kv=None, batch=4, plan_batch=512, d_lse=True),
}


def served(backend):
    return [(name,) for name, case in CASES.items() if backend.serves(case, "backward")]


@over_backends("name", served, PREFIXES)
def test_keys_and_values_with_a_mean(backend, name):
    check(CASES[name], backend)


@over_backends(prefixes=PREFIXES)
def test_a_few_keys_before_much_padding(backend):
    problem = Problem(
        BASE.but(q=16, kv=10_000, heads=1, bias="bool", bias_axes="d", data=Data(q=0.1, kv_mean=4.0)), backend
    )
    problem.tensors["bias"].fill_(1)[..., 300:] = 0
    problem.tensors["k"][:, 300:] = 0
    run_and_judge_problem(problem, ("forward", "backward"))


@over_backends("name", lambda backend: [("plain",), ("short",)], PREFIXES)
def test_light_keys_elsewhere_are_not_taken_for_rounding(backend, name):
    """They weigh too little for lse to show them, and have large values."""
    problem = Problem(CASES[name].but(dtype="f16", merged=True, data=Data(q=0.1, kv_mean=0.5)), backend)
    problem.other_keys["other_lse"].fill_(math.log(problem.case.kv * 1e-5))
    problem.other_keys["other_o"].fill_(3e4)
    run_and_judge_problem(problem, ("backward",))
