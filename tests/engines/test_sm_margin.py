"""sm_margin, on the simulator. The random problems draw it too."""

import pytest
import torch

from tests.blackwell.engines import BACKENDS as BLACKWELL
from tests.harness.backends import BACKENDS
from tests.harness.binding import RegardError
from tests.harness.case import Case, Paged
from tests.harness.problem import Problem, check
from tests.sim import simulator

pytestmark = pytest.mark.sim

HOPPER = BACKENDS["sim-hopper"]
PERSISTENT = {"hopper": ("hopper_forward", "hopper_backward"), "mma": ("mma_dqdkdv",)}
TRAINING = Case(q=130, heads=2, batch=2, causal=True)
DECODE = Case(q=1, kv=Paged((900, 700)), heads=4, heads_kv=1)


def launches_of(case, backend):
    """Also checks the results."""
    with simulator.launches() as launches:
        assert check(case, backend) == list(case.passes)
    return launches


def grids_of(launches):
    return {launch.name.removeprefix("regard_"): launch.blocks for launch in launches}


@pytest.mark.parametrize(("name", "margin"), [("sim-hopper", 1), ("sim-hopper", 2), ("sim-mma-80", 1)])
def test_a_persistent_grid_leaves_the_margin(name, margin):
    backend = BACKENDS[name]
    grids = grids_of(launches_of(TRAINING.but(sm_margin=margin), backend))
    assert {grids[kernel] for kernel in PERSISTENT[backend.engine]} == {backend.multiprocessors - margin}


def test_a_decode_shrinks_and_its_combine_does_not_wait_on_the_free_sms():
    whole, third = (launches_of(DECODE.but(sm_margin=margin), HOPPER) for margin in (0, 2))
    assert grids_of(whole)["decode"] == 3 * grids_of(third)["decode"]
    assert [launch.name for launch in whole] == [launch.name for launch in third]
    assert whole[-1].overlaps and not any(launch.overlaps for launch in third)


def test_one_sm_still_gets_a_pair():
    case = Case(q=130, dim=128, dtype="e4m3", sm_margin=3)
    assert [launch.blocks for launch in launches_of(case, BLACKWELL["sim-blackwell-100"])] == [2]


def test_it_changes_no_bit_of_a_batch_invariant_call():
    problems = [Problem(DECODE.but(batch_invariant=True, sm_margin=margin), HOPPER) for margin in (0, 2)]
    for problem in problems:
        problem.run("forward")
    assert all(torch.equal(*(problem.tensors[name] for problem in problems)) for name in ("o", "lse"))


def test_it_must_leave_an_sm():
    with pytest.raises(RegardError, match="sm_margin is 3; it must be less than the device's 3 SMs"):
        Problem(TRAINING.but(sm_margin=3), HOPPER).prepare("forward")


def test_a_plan_serves_one_margin():
    planned = Problem(TRAINING.but(sm_margin=1), HOPPER)
    planned.prepare("forward")
    with pytest.raises(RegardError, match="sm_margin is 0; the plan was made for 1"):
        Problem(TRAINING, HOPPER).prepare("forward", planned.plans["forward"])
