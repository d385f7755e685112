"""Accuracy on the problems that reach each way of dealing out work, and of blocking a few queries."""

import pytest

from tests.cpu.suites import schedules_of
from tests.engines.support import over_backends
from tests.harness.backends import BF16_PATHS
from tests.harness.case import Case, Padded, Paged
from tests.harness.problem import check


@over_backends(prefixes="cpu")
def test_schedules(backend):
    for case in schedules_of(backend):
        check(case, backend)


@over_backends(prefixes="cpu")
@pytest.mark.parametrize("heads_kv", [1, 5, 12])
def test_every_count_of_a_few_queries(backend, heads_kv):
    dtype = "bf16" if backend.path in BF16_PATHS else "f32"
    for group in (1, 3):
        most = 18 // group
        rows = Padded(most, tuple(range(1, most + 1)))
        keys = Paged(tuple(61 + 5 * count for count in rows.lengths), page_size=5)
        case = Case(q=rows, kv=keys, heads=group * heads_kv, heads_kv=heads_kv, dim=32, dim_v=64, dtype=dtype)
        check(case.but(causal=True, left=70, sinks=True, softcap=4.0), backend)
        check(case.but(kv=131, bias="f32", dropout=0.2, top_left=True, right=90, backward=False), backend)
