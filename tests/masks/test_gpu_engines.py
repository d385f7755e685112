"""What only the GPU engines do with a mask, on the simulator and on a GPU."""

from unittest import mock

import pytest
import torch

from tests.engines.spoiling import BAD_LENGTHS, check_spoilt, refused
from tests.engines.support import over_backends
from tests.harness import binding, functions, layout, masks
from tests.harness.case import Case, Masked, Packed, Padded, Paged
from tests.harness.problem import Problem, check

ENGINES = ("gpu-", "sim-hopper", "sim-mma-80")


def shows(function):
    """Makes `function(q, k)` the source of every case's mask."""

    def source(case):
        return masks.function_source(function(*functions.indices()[2:]), (1, 1, *layout.mask_shape(case)[2:]))

    return mock.patch.object(masks, "draw_source", source)


def over(**cases):
    return over_backends("name", lambda backend: [(name,) for name in cases], ENGINES)


SKIPPING = {"prefill": Case(q=300, kv=700), "wide": Case(q=130, kv=700, dim=256), "decode": Case(q=2, kv=700)}


@over(**SKIPPING)
def test_hidden_cells_are_not_computed(backend, name):
    """Their NaN would reach every row if they were. A backward takes 128 keys at a time."""
    with shows(lambda q, k: (k // 128 % 2).equals(0) & ((q + k) % 7 < 6)):
        problem = Problem(SKIPPING[name].but(mask=Masked()), backend)
    expected, hidden = problem.expect(["forward", "backward"]), torch.arange(700) // 128 % 2 == 1
    for tensor in "kv":
        problem.tensors[tensor][:, hidden] = torch.nan
    for which in ("forward", "backward"):
        problem.run(which)
        problem.judge(which, expected)


# Each sum has more than one run, and passes hidden cells at its end.
LONG = {
    "forward": (Case(q=17, kv=40_000, heads=1, backward=False), lambda q, k: k // 64 % 7 < 6),
    "decode": (Case(q=1, kv=300_000, heads=1, dim=8, backward=False), lambda q, k: k // 64 % 7 < 2),
    "few-of-many": (Case(q=17, kv=135_000, heads=1, dim=8, deterministic=True), lambda q, k: (k + q) % 44_000 < 100),
    "backward": (Case(q=40_000, kv=70, heads=1, dtype="f16"), lambda q, k: (q // 64 % 7 < 6) & (k < q)),
}


@over(**LONG)
def test_long_walks(backend, name):
    case, function = LONG[name]
    with shows(function):
        assert check(case.but(mask=Masked()), backend) == list(case.passes)


@over_backends("deterministic", lambda backend: [(False,), (True,)], ENGINES)
def test_first_keys_that_every_query_sees(backend, deterministic):
    """Many key blocks take turns at each tile's dQ, and one at all of them."""
    with shows(lambda q, k: (k < 4) | ((k <= q) & (q - k < 300)) | (k // 128 % 3).equals(q // 64 % 3)):
        check(Case(q=900, heads=2, heads_kv=1, mask=Masked(), deterministic=deterministic), backend)


@over_backends("heads", lambda backend: [(100 if backend.device == "cuda" else 3,)], ("gpu-hopper", "sim-hopper"))
def test_key_blocks_of_very_different_lengths(backend, heads):
    """Some move to the front of the order. On a GPU there are more of them than threads to order them."""
    with shows(lambda q, k: (k // 128 % 5).equals(3) | ((k <= q) & (q - k < 70))):
        check(Case(q=1400, heads=heads, heads_kv=heads, mask=Masked()), backend)


@over_backends("dim", lambda backend: [(64,), (128,), (256,)], ("gpu-hopper", "sim-hopper"))
def test_key_blocks_that_are_too_long_for_one_cta(backend, dim):
    """They are cut. On a GPU, more of them are too long than can be."""
    heads = 40 if backend.device == "cuda" else 1
    with shows(lambda q, k: (k < 4) | (q // 64).equals(k // 64)):
        check(Case(q=1400, dim=dim, heads=heads, heads_kv=heads, mask=Masked()), backend)
        check(Case(q=Packed((1300, 70)), dim=dim, heads=2 * heads, heads_kv=heads, mask=Masked()), backend)


INVARIANT = {
    "rows": (Case(q=70, kv=500, dropout=0.1), lambda q, k: (q + k) % 7 < 6),
    "cells": (
        Case(q=70, kv=9000, heads=1, dropout=0.1),
        lambda q, k: (k < 8900) & (k // 64 % 30 < 29) | (q < 70).equals(0),
    ),
    "keys": (Case(q=20, kv=9000, heads=1, dim=256), lambda q, k: (k < 8900) | ((k < 9000) & (q < 20)).equals(0)),
}


@over_backends("name", lambda backend: [(n,) for n in INVARIANT if backend.engine == "mma" or n == "keys"], ENGINES)
def test_batch_invariance_holds_whatever_lies_past_a_sequence(backend, name):
    case, function = INVARIANT[name]
    case = case.but(mask=Masked(), batch_invariant=True, backward=False)
    longer = {side: Padded(size + 130, (size, size + 130)) for side, size in (("q", case.q), ("kv", case.kv))}
    with shows(function):
        alone, in_batch = Problem(case, backend), Problem(case.but(**longer), backend)
    for tensor, size in zip("qkv", (case.q, case.kv, case.kv), strict=True):
        in_batch.tensors[tensor][0, :size] = alone.tensors[tensor][0]
    for problem in (alone, in_batch):
        problem.run("forward")
    alone.judge("forward", alone.expect(["forward"]))
    for output in ("o", "lse"):
        assert torch.equal(alone.tensors[output][0], in_batch.tensors[output][0, : case.q]), output


def assert_spoilt(problem, words):
    for which in problem.case.passes:
        problem.run(which)
        for name in problem.outputs(which):
            assert problem.tensors[name].isnan().all(), name
        assert words in refused(problem, which, binding.INVALID, "in an earlier call on this GPU")


EVERY_OUTPUT = Case(q=150, kv=200, batch=2, bias="f32", d_bias=True, bias_axes="hsd", sinks=True, d_sinks=True)


@over_backends("rows", lambda backend: [(2,), (150,)], ENGINES)
def test_a_mask_that_has_spilled_fails_the_call(backend, rows):
    case = EVERY_OUTPUT.but(mask=Masked(bitmaps=2, may_fail=True), q=rows)
    if backend.engine == "hopper" or rows == 2:
        case = case.but(bias=None, d_bias=False)
    with shows(lambda q, k: (k % 2).equals(0)):
        problem = Problem(case, backend)
    assert_spoilt(problem, f"room for 2 bitmaps; on a GPU, `bitmaps` must be at least its {4 * -(-rows // 64)} partly")


UNCOVERED = {
    "queries": (Case(q=Packed((70, 300)), kv=40), "mask.seq_q is 100; it must cover sequence 1, which has 300 queries"),
    "keys": (Case(q=70, kv=Packed((5, 90, 300))), "mask.seq_kv is 100; it must cover sequence 2, which has 300 keys"),
    "pages": (Case(q=1, kv=Paged((300, 20))), "mask.seq_kv is 100; it must cover sequence 0, which has 300 keys"),
}


@over(**UNCOVERED)
def test_a_sequence_that_is_longer_than_the_mask_fails_the_call(backend, name):
    case, words = UNCOVERED[name]
    assert_spoilt(Problem(case.but(mask=Masked(pattern="prefix", spare=-200)), backend), words)


@over_backends(
    "kind", lambda backend: [(kind,) for kind in BAD_LENGTHS][:: 3 if backend.marker == "sim" else 1], ENGINES
)
def test_bad_lengths_and_pages_are_as_without_a_mask(backend, kind):
    bad = BAD_LENGTHS[kind]
    if not backend.serves(bad.case.but(mask=Masked()), bad.case.passes[-1]):
        pytest.skip("this engine does not take the case")
    check_spoilt(bad.on(bad.case.but(mask=Masked(pattern="tiles"))), backend)
