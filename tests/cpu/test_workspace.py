"""Memory is linear in the length."""

import pytest

from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Packed
from tests.harness.layout import describe, lay_out


def workspace_bytes(case, which):
    problem, args = describe(case, lay_out(case), **BACKENDS["cpu-plain"].fields)
    return BACKENDS["cpu-plain"].plan(problem, args[which]).workspace_size(problem)


@pytest.mark.parametrize("which", ["forward", "backward"])
@pytest.mark.parametrize("side", [int, lambda length: Packed((length, 7))], ids=["dense", "packed"])
@pytest.mark.parametrize("options", [{}, {"causal": True, "left": 511, "dropout": 0.1}], ids=["full", "window"])
def test_ten_times_the_length_needs_at_most_ten_times_the_workspace(which, side, options):
    sizes = [workspace_bytes(Case(q=side(length), heads=8, **options), which) for length in (4096, 40960, 409600)]
    assert 0 < sizes[1] <= 10 * sizes[0] and sizes[2] <= 10 * sizes[1]


@pytest.mark.parametrize("which", ["forward", "backward"])
@pytest.mark.parametrize("lengths", [(4,) * 100000, (8192, 8192) + (0,) * 4096], ids=["tiny", "unused"])
def test_a_sequence_costs_bytes(which, lengths):
    """Against the same tokens in 256 sequences, which is enough for every thread."""
    few = (sum(lengths),) + (0,) * 255
    sizes = [workspace_bytes(Case(q=Packed(side), heads=8), which) for side in (few, lengths)]
    assert sizes[1] - sizes[0] <= 16 * len(lengths)
