"""Every option reaches the library as the caller meant it, and every result comes back in its place."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import regard
from regard._ops.autograd import attention_backward
from tests.cpu.children import passes_after_fork
from tests.engines.cases import CASES, FAR_CASES
from tests.engines.suites import DENSE, PACKED, VARIATIONS
from tests.harness.case import Case, Packed, View
from tests.harness.random_cases import random_case
from tests.python.support import (
    arguments,
    as_argument,
    assert_same,
    backend_on,
    check,
    judge,
    normal,
    problem_on,
    step,
)

NAMED = (
    "no-lse",
    "dtype-f16",
    "dims-192-128",
    "dims-33-7",
    "everything",
    "bias-bool",
    "bias-scalar",
    "lse-token-major",
    "sinks-packed",
    "packed-gaps",
    "packed-rows-dense-keys",
    "dense-rows-packed-keys",
    "hint-low",
    "paged-packed-rows",
    "fp8-e4m3-saturates",
    "fp8-e5m2-cache",
    "fused-kv-halves",
    "fused-qkv",
    "view-gaps",
    "view-offset-1",
    "view-offset-2",
    "view-offset-3",
    "view-kv-share-bsh",
    "view-gradient-of-sum",
    "view-junk-strides",
    "spare-capacity-small",
    "unused-cache",
    "unused-page-slots",
    "empty-sequences-small",
    "empty-all-sequences",
    "empty-packed-tensors",
    "empty-batch",
    "empty-packed-batch",
    "empty-queries",
    "sinks-without-keys",
    f"bound-{2**31}",
    f"bound-{2**63 - 1}",
    "scale-0",
    "scale--1",
)


@pytest.mark.parametrize("name", NAMED)
def test_case(device, name):
    check(CASES[name], device)


@pytest.mark.parametrize("seed", range(40))
def test_random(device, seed):
    case = random_case(backend_on(device), 5000 + seed, profiles=0 if device == "cpu" else 8)
    check(case.but(merged=False), device)


def test_float64():
    check(CASES["dtype-f64"], "cpu")


def test_strides_past_2_31(device):
    check(FAR_CASES["far-batch-stride"], device)


def test_same_shapes_with_other_strides_or_dtype(device):
    for case in (DENSE, *VARIATIONS, DENSE):
        check(case, device)


def test_a_bound_past_64_bits_is_no_bound(device):
    q, k, v = normal(device, 1, 70, 2, 64)
    assert_same(regard.attention(q, k, v, window=(2**80, 2**80)), regard.attention(q, k, v, window=None))


def test_small_arrays_in_other_dtypes_are_converted(device):
    q, k, v = normal(device, 1, 70, 2, 64)
    sinks = torch.randn(2, 3, device=device).bfloat16()[:, 1].requires_grad_()
    plain = sinks.detach().float().requires_grad_()
    results = [regard.attention(q, k, v, sinks=x) for x in (sinks, plain)]
    assert_same(*results)
    gradient, exact = (torch.autograd.grad(o.sum(), x)[0] for o, x in zip(results, (sinks, plain), strict=True))
    torch.testing.assert_close(gradient, exact.bfloat16())


@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("view", [View("sbhd"), View("bhsd", gap=8, token_gap=24, offset=8)])
def test_out_is_written_in_its_own_layout(device, view, dim):
    problem = problem_on(device, DENSE.but(dim=dim, views={"o": view}, backward=False, lse=False))
    out = as_argument(problem, "o")
    problem.clear("forward")
    assert regard.attention(**arguments(problem), out=out) is out
    problem.require(problem.stray_writes([problem.places["o"]]))
    judge(problem, {})


def test_gradients_are_written_into_the_thirds_of_one_buffer(device):
    problem = problem_on(device, Case(q=Packed((70, 130), spare=20), fused="qkv", causal=True))
    given, places = arguments(problem), {name: as_argument(problem, name) for name in ("d_o", "dq", "dk", "dv")}
    with torch.no_grad():
        o, lse = regard.attention(**given)
        results = attention_backward(o=o, lse=lse, **places, **given)
    assert all(result is places[name] for name, result in zip(("dq", "dk", "dv"), results, strict=False))
    judge(problem, {"o": o, "lse": lse})


def test_threads_call_at_once(device):
    """Their head counts are new to the process, so they also race to make the same plans."""
    problems = [problem_on(device, PACKED.but(heads=(7, 11)[seed % 2], seed=seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: step(problem, arguments(problem)), problems))
    for problem, result in zip(problems, results, strict=True):
        judge(problem, result)


def test_call_after_fork():
    """The parent has used torch's threads, which a child does not inherit."""
    q, k, v = normal("cpu", 2, 300, 4, 64)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = regard.attention(q, k, v).numpy()

        def child():
            assert (regard.attention(q, k, v).numpy() == expected).all()

        assert passes_after_fork(child, 30)
    finally:
        torch.set_num_threads(threads)
