"""The GPU engines' forward for an FP8 q.

The accuracy rule allows an FP8 o an error of 1/8 or more, which zeros would often meet. So these tests also hold the
error's norm to what rounding P can explain.
"""

import math

import pytest
import torch

from tests.engines import suites
from tests.engines.cases import CASES, FAR_CASES
from tests.engines.spoiling import BAD_LENGTHS, check_spoilt
from tests.engines.support import over_backends
from tests.harness import binding
from tests.harness.case import FORWARD_OUTPUTS, FP8, Case, Data, Packed, Paged, View
from tests.harness.memory import TORCH_TYPES
from tests.harness.problem import Problem
from tests.harness.random_cases import random_case
from tests.sim import simulator

BACKENDS = ("gpu-hopper", "gpu-mma", "sim-hopper", "sim-mma-120")
OUT_DTYPES = ("bf16", "f16", *FP8)
WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256))
BASE = Case(q=150, kv=270, batch=2, heads=2, heads_kv=1, dim=128, dtype="e4m3", causal=True, lse=False, out_amax=True)


def over(names="", values=((),), gpu_values=None):
    return over_backends(names, lambda backend: (backend.device == "cuda" and gpu_values) or values, BACKENDS)


@pytest.fixture(autouse=True)
def _needs_fp8(backend):
    if backend.device == "cuda" and backend.target < 89:
        pytest.skip("needs sm_89 or later")


def judge(problem):
    """Runs the forward, and returns the error's norm over o's."""
    case, expected = problem.case, problem.expect(["forward"])
    problem.run("forward")
    problem.judge("forward", expected)
    if expected is None or "o" in case.only_finite:
        return 0
    o, exact = problem.tensors["o"], expected.exact["o"]
    half_step = torch.finfo(TORCH_TYPES[case.dtype]).eps / 2
    error, size = float((o.double() - exact).norm()), float(exact.norm())
    allowed = half_step * size + 2 * float((exact.to(o.dtype).double() - exact).norm())
    problem.require([f"o: the error's norm is {error:.3g}, above {allowed:.3g}"] * (not error <= allowed))
    if case.out_amax:
        amax = float(expected.exact["out_amax"])
        assert float(problem.tensors["out_amax"]) == pytest.approx(amax, rel=2 * half_step, abs=0)
    return error / size if size else 0


def seeds(count):
    return [(seed,) for seed in range(math.ceil(count * suites.SCALE))]


@over("seed", seeds(4), seeds(300))
def test_random(backend, seed):
    judge(Problem(random_case(backend, seed, "fp8-q", 0 if backend.device == "cuda" else 2), backend))


@over_backends(prefixes="sim-hopper")
def test_random_problems_cover_every_type_and_kernel(backend):
    cases = [random_case(backend, seed, "fp8-q") for seed in range(100)]
    assert {(case.dtype, case.o_type) for case in cases} == {(a, b) for a in FP8 for b in OUT_DTYPES}
    assert {(case.dim > 128, case.lse) for case in cases} == {(a, b) for a in (False, True) for b in (False, True)}


@over("dim dim_v lse", [(*dims, lse) for dims in WIDTHS for lse in (False, True)])
def test_every_kernel(backend, dim, dim_v, lse):
    for dtype in FP8 if backend.device == "cuda" else FP8[:1]:
        case = BASE.but(q=Packed((200, 0, 70)), kv=Packed((430, 9, 0)), batch=1, sinks=True, descale="bh")
        judge(Problem(case.but(dim=dim, dim_v=dim_v, dtype=dtype, lse=lse), backend))


FEATURES = {"softcap": {"softcap": 2.0}, "alibi": {"alibi": "bh"}, "both": {"softcap": 30.0, "alibi": "h"}}


@over(
    "feature dim dim_v lse",
    [("softcap", 64, 64, True), ("alibi", 128, 128, False), ("both", 192, 128, False), ("both", 256, 256, True)],
    [(feature, *dims, lse) for feature in FEATURES for dims in WIDTHS for lse in (False, True)],
)
def test_score_features(backend, feature, dim, dim_v, lse):
    base = BASE.but(dim=dim, dim_v=dim_v, lse=lse, descale="bh", **FEATURES[feature])
    for case in (
        base.but(q=70, heads=8, heads_kv=2, sinks=True),
        base.but(q=Packed((200, 0, 70)), kv=Packed((430, 9, 0)), batch=1, causal=False, top_left=True, scale=-0.1),
        base.but(q=20, kv=2500, batch=1, causal=False, left=2200, right=5),
        base.but(q=40, kv=130, batch=1, scale=0.0),
    ):
        judge(Problem(case, backend))


@over_backends("softcap", lambda backend: [(2.0,), (1000.0,)], "sim-mma-120")
def test_lse_does_not_rest_on_the_approximate_tanh(backend, softcap):
    """The simulator's is exact, so it gets the error that a GPU's may have."""
    with simulator.patched("score/hook.h", r"\bfast_tanh\(", r"(1 + 0x1p-11f) * \g<0>"):
        judge(Problem(BASE.but(dim=64, lse=True, softcap=softcap, data=Data(q=3.0)), backend))


@over("dtype", [(dtype,) for dtype in OUT_DTYPES])
def test_output_types_and_narrow_heads(backend, dtype):
    judge(Problem(BASE.but(dim=48, dim_v=16, out_dtype=dtype, out_scale=20.0), backend))


SMALL_HAZARDS = (
    *("spare-capacity-small", "unused-cache", "empty-sequences-small", "keyless-tiles-small", "fused-kv-halves-small"),
    *("empty-all-sequences", "empty-packed-tensors", "empty-batch", "empty-packed-batch", "empty-queries"),
    *("sinks-of-empty-rows", "sinks-without-keys", "scale-0", "scale--1", "bound-2147483647", "edge-packed-128"),
)
LARGE_HAZARDS = (
    *("spare-capacity-1793", "empty-sequences", "empty-keys", "keyless-tiles", "fused-kv-halves", "edge-padded-64"),
    *("grid-batch-65536", "grid-heads-71280", "grid-sequences-80000", "scores-past-2^32", "fp8-split-tail"),
)


@over("name", [(name,) for name in SMALL_HAZARDS], [(name,) for name in SMALL_HAZARDS + LARGE_HAZARDS])
def test_hazard(backend, name):
    for lse in (False, True) if backend.device == "cuda" else (False,):
        judge(Problem(CASES[name].but(dtype="e4m3", d_sinks=False, lse=lse, out_amax=True), backend))


@over_backends(prefixes=BACKENDS[:2])
def test_offsets_past_2_31(backend):
    cases = [case.but(dtype="e4m3") for case in FAR_CASES.values() if not (isinstance(case.keys, Paged) or case.bias)]
    served = [case for case in cases if backend.serves(case, "forward")]
    assert served
    for case in served:
        judge(Problem(case, backend))
        torch.cuda.empty_cache()


@over("dtype", [(dtype,) for dtype in FP8])
def test_weights_that_outgrow_their_type(backend, dtype):
    """Each block's logits lie far above those of the block before."""
    for data in (Data(slope=0.05), Data(q=6.0)):
        judge(Problem(BASE.but(q=70, kv=440, batch=1, dim=64, dtype=dtype, causal=False, data=data), backend))


@over()
def test_huge_logits_stay_finite(backend):
    problem = Problem(BASE.but(descale="", only_finite=FORWARD_OUTPUTS), backend)
    problem.tensors["q_descale"].fill_(1e11)
    judge(problem)
    assert 1 < float(problem.tensors["out_amax"]) < 8


@over()
def test_descales_of_either_sign_or_zero(backend):
    problem = Problem(BASE.but(heads=4, heads_kv=2, q=70, descale="bh"), backend)
    for name, signs in (("q", (1, -1, -1, 0)), ("k", (1, 1, -1, 1)), ("v", (-1, 1, 1, 1))):
        values = problem.tensors[f"{name}_descale"]
        values.mul_(torch.tensor(signs, device=backend.device).view(values.shape))
    judge(problem)


@over("dim", [(64,)], [(64,), (128,), (256,)])
def test_one_key_in_128k_is_found(backend, dim):
    case = CASES["fp8-one-key-in-128k"].but(dim=dim, lse=False, kv=2**17 if backend.device == "cuda" else 2**14)
    assert judge(Problem(case, backend)) < 0.02


@over("dim", [(64,), (256,)], [(64,), (128,), (256,)])
def test_long_sums_do_not_wear_away(backend, dim):
    """Every term has the same sign, so the tensor cores' rounding towards zero adds up."""
    keys = 2**17 if backend.device == "cuda" else 2**14
    problem = Problem(BASE.but(q=3, kv=keys, batch=1, heads=1, dim=dim, causal=False), backend)
    problem.tensors["v"].copy_(problem.tensors["v"].float() + 1)
    assert judge(problem) < 0.015


@over("name", [("q",), ("k",), ("v",)])
def test_nan_reaches_its_rows_and_out_amax_and_no_other_sequence_or_head(backend, name):
    problem = Problem(Case(q=Packed((70, 150, 40)), dtype="e4m3", causal=True, lse=False, out_amax=True), backend)
    judge(problem)
    o, clean, token = problem.tensors["o"], problem.tensors["o"].clone(), 70 + 135
    problem.tensors[name].view(torch.uint8)[0, token, 1, 3] = 0x7F
    problem.run("forward")
    reached = o[0, token : token + 1 if name == "q" else 220, 1]
    assert (reached[:, 3] if name == "v" else reached).isnan().all()
    assert problem.tensors["out_amax"].isnan().all()
    o[0, 70:220, 1] = clean[0, 70:220, 1]
    assert torch.equal(o, clean)


@over()
def test_one_plan_serves_runs_with_and_without_lse_and_they_repeat(backend):
    first = Problem(BASE, backend)
    judge(first)
    first.run_again("forward")
    other = Problem(BASE.but(q=400, kv=100, lse=True, out_amax=False, left=9, views={"all": View("bhsd")}), backend)
    other.prepare("forward", first.plans["forward"])
    judge(other)


@over("kind", [(kind,) for kind, bad in BAD_LENGTHS.items() if not isinstance(bad.case.keys, Paged)])
def test_bad_lengths_give_nan_and_an_error(backend, kind):
    bad = BAD_LENGTHS[kind]
    out_dtype = OUT_DTYPES[list(BAD_LENGTHS).index(kind) % len(OUT_DTYPES)]
    check_spoilt(bad.on(bad.case.but(dtype="e4m3", out_dtype=out_dtype, lse=False, out_amax=True)), backend)


DECLINED = {
    "multiples of 16": {"dim": 72},
    "k and v of the same type": {"kv_dtype": "e5m2"},
    "does not support dropout": {"dropout": 0.1},
    "the layout of k is strided": {"views": {"k": View(offset=8)}},
}


@over("reason", [(reason,) for reason in DECLINED])
def test_declines_by_name(backend, reason):
    route = backend.routes(BASE.but(**DECLINED[reason]))["forward"]
    assert not route.engine
    assert reason in route.text.decode()


@over()
def test_backward_is_refused(backend):
    problem = Problem(Case(), backend)
    for name in "qkv":
        getattr(problem.struct, name).dtype = binding.DTYPES[BASE.dtype]
    with pytest.raises(binding.RegardError, match="no engine has a backward for FP8") as error:
        problem.prepare("backward")
    assert error.value.status == binding.UNSUPPORTED


@over_backends(prefixes="sim-mma-80")
def test_sm_80_declines(backend):
    assert "an FP8 q needs sm_89 or later" in backend.routes(BASE)["forward"].text.decode()
