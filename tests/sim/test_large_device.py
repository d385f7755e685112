"""The other simulated tests have 3 SMs. With as many as a real GPU has, hopper splits small problems to fill them."""

import functools

import pytest

from tests.engines import suites
from tests.engines.cases import CASES
from tests.harness.backends import BACKENDS, Simulated
from tests.harness.problem import Problem, check

pytestmark = pytest.mark.sim

NAMES = ("heads-6-2", "heads-5-1-deterministic", "packed-gaps", "empty-keys", "logits-rise-large-values", "paged")


@functools.cache
def large():
    backend = Simulated("sim-hopper", "hopper", 90)
    backend.multiprocessors = 132
    return backend


def test_the_large_device_splits_what_the_small_one_does_not():
    """The parts' sums need a workspace."""
    sizes = []
    for backend in (BACKENDS["sim-hopper"], large()):
        problem = Problem(CASES["heads-6-2"], backend)
        problem.prepare("backward")
        sizes.append(problem.args["backward"].run.workspace_bytes)
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    assert "forward" in check(CASES[name], large())


@pytest.mark.parametrize("seed", range(round(8 * suites.SCALE)))
@pytest.mark.parametrize("kind", ["dense", "packed", "masked"])
def test_random(kind, seed):
    case = suites.drawn(BACKENDS["sim-hopper"], kind, seed)
    assert check(case, large()) == list(case.passes)
