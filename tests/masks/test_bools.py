"""A boolean bias on a GPU, which a run packs into cells. tests/engines draws its random problems."""

import pytest
import torch

from tests.engines import suites
from tests.engines.support import over_backends
from tests.engines.test_costs import workspace_bytes
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Masked, View
from tests.harness.problem import Problem, check

ENGINES = ("sim-hopper", "sim-mma-80", "gpu")
BASE = Case(q=150, kv=330, batch=2, heads=2, heads_kv=1, bias="bool", bias_values="runs")
LONG = 64 * 32 + 130  # two records


def variants(case, backend):
    return [route.variants.decode() for route in backend.routes(case).values()]


@pytest.mark.parametrize("name", ["sim-hopper", "sim-mma-80"])
def test_which_calls_it_gets(name):
    backend = BACKENDS[name]
    for names in variants(BASE, backend) + variants(BASE.but(dropout=0.1), backend):
        assert "gpu.pack_mask" in names and "bias" not in names and "build_mask" not in names
    assert name == "sim-hopper" or all("gpu.pack_mask" in names for names in variants(BASE.but(dtype="f32"), backend))
    assert "gpu.decode" in variants(BASE.but(q=1), backend)[0]
    for changes in ({"bias": "bf16"}, {"mask": Masked()}, {"alibi": "h"}, {"views": {"q": View(offset=1)}}):
        assert not any("pack_mask" in names for names in variants(BASE.but(**changes), backend))


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_its_random_problems_reach_it(backend):
    drawn = [suites.drawn(backend, kind, seed) for kind, seed in suites.draws(backend) if kind == "bools"]
    assert drawn and all("gpu.pack_mask" in names for case in drawn for names in variants(case, backend))


@over_backends("axes", lambda backend: [("bhsd",), ("bd",), ("hs",), ("",)], prefixes=ENGINES)
def test_broadcast_axes(backend, axes):
    check(BASE.but(bias_axes=axes, views={"bias": View(offset=3)}), backend)


@over_backends("axes", lambda backend: [("sd",), ("d",), ("s",)], prefixes=("sim-hopper", "gpu"))
def test_lines_of_several_records(backend, axes):
    for q, kv in ((70, LONG), (LONG, 200)):
        check(BASE.but(q=q, kv=kv, batch=1, heads=1, bias_axes=axes, deterministic=True), backend)


@over_backends(prefixes=ENGINES)
def test_empty_problems(backend):
    for changes in ({"q": 0}, {"kv": 0}, {"batch": 0}):
        check(BASE.but(bias_values="holes", **changes), backend)


@over_backends("queries", lambda backend: [(1,), (150,)], prefixes=ENGINES)
def test_left_padding_is_not_read(backend, queries):
    """A NaN in v would reach o through a weight of 0. Hopper pairs cells, and decode's blocks straddle them."""
    problem = Problem(BASE.but(q=queries, kv=700, bias_axes="bd"), backend)
    problem.tensors["bias"].fill_(1)[0, ..., :450] = 0
    expected = problem.expect(["forward"])
    problem.tensors["v"][0, :384] = torch.nan
    problem.run("forward")
    problem.judge("forward", expected)


@over_backends(prefixes="sim-hopper")
def test_the_workspace_is_a_fraction_of_the_pairs(backend):
    def added(axes, which):
        case = BASE.but(q=32768, kv=None, batch=1, bias_axes=axes)
        built = case.but(bias=None, mask=Masked())
        return workspace_bytes(case, backend, which) - workspace_bytes(built, backend, which)

    assert added("sd", "forward") < 32768**2 / 7
    assert added("d", "forward") < 32768 * 16
    assert added("d", "backward") < 32768 * 600
