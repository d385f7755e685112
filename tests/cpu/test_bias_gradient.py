"""dBias in every broadcast form, at a cost in proportion to the visible pairs and its own size."""

import itertools

import numpy as np
import pytest

from tests.cpu.children import passes_after_fork
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Padded, View
from tests.harness.problem import Problem, check

FORMS = ["".join(axes) for count in range(5) for axes in itertools.combinations("bhsd", count)]
WINDOWED = Case(heads=2, heads_kv=1, dim=8, dtype="f32", bias="f32", d_bias=True, left=16, right=3)


@over_backends(prefixes=("reference", "cpu"))
def test_every_form_under_a_window(backend):
    ragged = WINDOWED.but(q=Padded(300, (300, 0, 140)), kv=Padded(330, (200, 50, 330)))
    for axes in FORMS:
        check(ragged.but(bias_axes=axes), backend)
        check(WINDOWED.but(q=5, kv=7, batch=3, top_left=True, bias_axes=axes), backend)


def test_a_bias_by_key_takes_linear_time():
    """It needs seconds. A walk over all the queries for each tile of keys would need ten minutes."""
    tokens, left = 5 * 2**20, 1
    shared = dict.fromkeys(("q", "k", "v", "o", "d_o", "d_lse"), View(broadcast="s"))
    case = WINDOWED.but(q=tokens, heads=1, dim=1, left=left, right=0, bias_axes="d", d_lse=True, views=shared)
    problem = Problem(case, BACKENDS["cpu-plain"])
    for name, value in {"q": 0.0, "o": 0.0, "d_o": 0.0, "bias": 0.0, "d_lse": 1.0, "lse": np.log(left + 1)}.items():
        problem.tensors[name].fill_(value)
    problem.tensors["lse"][0, 0] = 0
    problem.prepare("backward")
    d_bias = problem.tensors["d_bias"].numpy().ravel()

    def child():
        """Each key's gradient is the sum of its probabilities."""
        problem.launch("backward")
        assert np.abs(d_bias[1:-1] - 1).max() < 1e-5
        assert (d_bias[0], d_bias[-1]) == pytest.approx((1.5, 0.5))

    assert passes_after_fork(child, 90)
