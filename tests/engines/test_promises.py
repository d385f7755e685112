"""The GPU engines take all that the tests promise for them, and the tests promise all that they take."""

import itertools

import pytest

from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Masked, Packed, Padded, Paged, View

OPTIONS = {
    "f16": {"dtype": "f16"},
    "f32": {"dtype": "f32"},
    "e4m3": {"dtype": "e4m3"},
    "e5m2-cache": {"kv_dtype": "e5m2"},
    **{f"dim-{dim}": {"dim": dim} for dim in (8, 36, 72, 256, 264, 576, 584)},
    "dim-v": {"dim_v": 176},
    "strided": {"views": {"q": View(offset=1)}},
    "softcap": {"softcap": 30.0},
    "bias": {"bias": "f32"},
    "d-bias": {"bias": "f32", "d_bias": True},
    "alibi": {"alibi": "h"},
    "dropout": {"dropout": 0.1},
    "mask": {"mask": Masked()},
    "sinks": {"sinks": True, "d_sinks": True, "d_lse": True},
    "padded": {"q": Padded(100, (70,))},
    "packed": {"q": Packed((100,))},
    "paged": {"kv": Paged((300,))},
    "batch-invariant": {"batch_invariant": True},
    "deterministic": {"deterministic": True},
}


def mixes():
    """Every legal mix of up to three options."""
    for count in range(4):
        for names in itertools.combinations(OPTIONS, count):
            case = Case(q=100, kv=300).but(**{key: value for name in names for key, value in OPTIONS[name].items()})
            lacks_batch_axis = isinstance(case.q, Packed) or isinstance(case.kv, Paged)
            if not (case.bias and lacks_batch_axis) and not (case.dtype == "f32" and case.kv_dtype):
                yield case


@pytest.mark.parametrize("name", ["sim-hopper", "sim-mma-80", "sim-mma-120"])
def test_the_promises_are_the_routes(name):
    backend = BACKENDS[name]
    wrong = [
        f"{which} of {case} is {'taken' if route.engine else 'declined'}"
        for case in mixes()
        for which, route in backend.routes(case).items()
        if bool(route.engine) != backend.must_serve(case, which)
    ]
    assert wrong == []
