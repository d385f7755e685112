"""REGARD_ALLOW_TF32. The random problems of fp32 draw it too."""

import pytest
import torch

from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS
from tests.harness.binding import RegardError
from tests.harness.case import Case
from tests.harness.problem import Problem, check

CASE = Case(q=70, kv=100, dtype="f32", tf32=True)
MMA = ("sim-mma-80", "gpu-mma")


def test_only_fp32_on_a_gpu_has_kernels_for_it():
    def names(case):
        return [name for route in BACKENDS["sim-mma-80"].routes(case).values() for name in route.variants.split()]

    assert [name for name in names(CASE.but(bias="f32", d_bias=True)) if b".tf32" not in name] == [b"gpu.sum_bias.f32"]
    assert not any(b".tf32" in name for name in names(CASE.but(tf32=False)))
    assert names(CASE.but(dtype="bf16")) == names(CASE.but(dtype="bf16", tf32=False))
    check(CASE, BACKENDS["cpu-plain"])


@over_backends(prefixes=MMA)
def test_it_meets_its_own_rule_and_not_that_of_fp32(backend):
    check(CASE, backend)
    problem = Problem(CASE, backend)
    problem.has_tf32 = False
    problem.run("forward")
    with pytest.raises(AssertionError, match="elements are off"):
        problem.judge("forward", problem.expect(["forward"]))


@over_backends(prefixes=MMA)
def test_the_rounding_keeps_a_nan(backend):
    problem = Problem(CASE, backend)
    problem.tensors["q"].view(torch.int32)[0, 3:5, :, 9] = torch.tensor([[2**31 - 1], [-1]])
    problem.run("forward")
    assert problem.tensors["o"].isnan().any(3).any(2).nonzero().tolist() == [[0, 3], [0, 4]]


@over_backends(prefixes="sim-mma-80")
def test_a_plan_serves_one_setting(backend):
    rounding = Problem(CASE, backend)
    rounding.prepare("forward")
    with pytest.raises(RegardError, match="REGARD_ALLOW_TF32 is 0; the plan was made for 1"):
        Problem(CASE.but(tf32=False), backend).prepare("forward", rounding.plans["forward"])
