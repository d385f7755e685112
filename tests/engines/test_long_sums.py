"""Sums of very many terms: the tensor cores truncate, fp32 drifts, and weights underflow behind a heavy key."""

import math

import pytest
import torch

from tests.engines import long_sums
from tests.engines.long_sums import REPEATED, Row, check_equal_keys, require_close, tolerance_of
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS, Simulated
from tests.harness.case import FP8, Case, Data, Packed
from tests.harness.problem import Problem, check
from tests.sim import simulator

HALVES = ("f16", "bf16")
FULL_GRID = 132 * 128  # queries; with fewer, hopper cuts the keys into parts
TIMEOUT = pytest.mark.timeout(300, method="thread", func_only=True)  # the longest share a GPU with all other workers

ONE_SM = Simulated("sim-hopper", "hopper", 90)
ONE_SM.multiprocessors = 1  # which any problem fills


def over(names, on_gpu, simulated=(), mma="sim-mma-80"):
    prefixes = ("gpu-hopper", "gpu-mma", *(("sim-hopper", mma) if simulated else ()))
    backends = BACKENDS | {ONE_SM.name: ONE_SM}
    return over_backends(
        names, lambda backend: on_gpu if backend.device == "cuda" else simulated, prefixes, backends, TIMEOUT
    )


@pytest.fixture(autouse=True)
def _needs_fp8(request, backend):
    if request.node.callspec.params.get("dtype") in FP8 and backend.target < 89:
        pytest.skip("needs sm_89 or later")


def queries(backend):
    """Enough that the forward kernels serve them, and not those for decoding."""
    return FULL_GRID if backend.device == "cuda" else 17


# ---- The 16-bit forward ----


@over("dtype dim power", [("f16", 128, 20), ("f16", 128, 22), ("f16", 64, 22), ("f16", 256, 20), ("bf16", 128, 22)])
def test_ones_stay_ones(backend, dtype, dim, power):
    case = Case(q=FULL_GRID, kv=2**power, heads=1, dim=dim, dtype=dtype, backward=False, views={"v": REPEATED})
    problem = Problem(case, backend)
    problem.tensors["v"].fill_(1)
    problem.run("forward")
    require_close(problem.tensors["o"], 1, tolerance_of(case))


@over("dtype dim power", [("f16", 128, 29), ("bf16", 128, 25)], [("f16", 64, 15)])
def test_equal_keys(backend, dtype, dim, power):
    check_equal_keys(backend, Case(q=queries(backend), kv=2**power, heads=1, dim=dim, dtype=dtype))


@over(
    "dtype power gap place",
    [(dtype, 22, gap, place) for dtype in HALVES for gap in (17.0, 17.5) for place in (0, 0.5)],
    [("f16", 17, 17.5, 0)],
)
def test_light_keys_behind_a_heavy_one(backend, dtype, power, gap, place):
    row = Row(backend, Case(q=queries(backend), kv=2**power, dtype=dtype), spread=0)
    row.check_heavy_key(int(place * 2**power), gap)


@over("power", [(22,)], [(18,)])
def test_terms_below_the_accumulator_s_last_bit(backend, power):
    """The first key puts 1 there. Then each 16 keys add a little less than one step of fp32."""
    row = Row(backend, Case(q=queries(backend), kv=2**power, dtype="f16"), spread=0)
    logits, values = row.noise - 24 * math.log(2), row.noise + 0.124
    logits[0], values[0] = 0, 1
    row.check(logits, values)


@over("dtype power", [(dtype, 22) for dtype in HALVES])
def test_logits_that_creep_up_or_down(backend, dtype, power):
    row = Row(backend, Case(q=queries(backend), kv=2**power, dtype=dtype, causal=True), spread=0)
    ramp = torch.linspace(-1, 1, 2**power, device=backend.device)
    for slope in (0.5, 30, -30):
        row.check(slope * ramp, 1 + ramp / 2)


SHORT = Case(q=17, kv=50_000, heads=1, dtype="f16", backward=False)
RUNS = {
    "rising": SHORT.but(data=Data(slope=0.002), causal=True, sinks=True),
    "falling": SHORT.but(data=Data(slope=-0.002), dtype="bf16"),
    "huge-logits": SHORT.but(data=Data(offset=-2.5e5), dtype="bf16"),
    "edges": SHORT.but(q=Packed((65, 1, 1, 1)), kv=Packed((16_385, 300, 16_384, 16_513))),
    "dropout": SHORT.but(dropout=0.3, dtype="bf16", data=Data(q=4.0)),
    "alibi": SHORT.but(alibi="h", dtype="bf16"),
    "window": SHORT.but(left=33_000, right=0, data=Data(q=4.0)),
}


@over("name", [(name,) for name in RUNS], [(name,) for name in RUNS])
def test_runs_join_up(backend, name):
    assert check(RUNS[name].but(heads=132 if backend.device == "cuda" else 1, heads_kv=None), backend) == ["forward"]


# ---- The FP8 forward ----


@over(
    "dtype keys dim lse",
    [(dtype, 2**17, dim, lse) for dtype in FP8 for dim in (64, 128, 256) for lse in (False, True)]
    + [(dtype, 2**22, 128, False) for dtype in FP8],
    [("e4m3", 2**15 + 200, 64, False)],
    mma="sim-mma-120",
)
def test_fp8_light_keys_count(backend, dtype, keys, dim, lse):
    long_sums.check_light_keys_count(backend, dtype, keys, dim=dim, lse=lse)


@over(
    "dtype keys",
    [(dtype, keys) for dtype in FP8 for keys in (1056, 5000, 2**14, 2**17, 2**21)],
    [("e4m3", 5000), ("e5m2", 3000)],
    mma="sim-mma-120",
)
def test_fp8_any_gap(backend, dtype, keys):
    gaps = (7.5, 8, 9, 9.1, 10, 10.4, 10.5, 12, 14, 17.5, 20, 40, 200) if backend.device == "cuda" else (9.1, 10.5, 200)
    long_sums.check_any_gap(backend, dtype, keys, gaps)


@over("dtype", [(dtype,) for dtype in FP8], [("e4m3",)], mma="sim-mma-120")
def test_fp8_heavy_key_at_any_place(backend, dtype):
    long_sums.check_any_place(
        backend, dtype, 3168, range(5, 3168, 96) if backend.device == "cuda" else (965, 1061, 1157)
    )


@over("dtype", [("e4m3",)], [("e4m3",)], mma="sim-mma-120")
def test_fp8_two_heavy_keys(backend, dtype):
    long_sums.check_two_heavy_keys(backend, dtype)


@over("dtype dim", [(dtype, dim) for dtype in FP8 for dim in (64, 128, 256)])
def test_fp8_equal_keys(backend, dtype, dim):
    check_equal_keys(backend, long_sums.fp8_case(dtype, 2**24, dim=dim, lse=dim == 64))


# ---- Decoding ----


@over(
    "dtype power batch_invariant",
    [(dtype, power, invariant) for dtype in HALVES for power in (22, 26) for invariant in (False, True)],
)
def test_decoding_equal_keys(backend, dtype, power, batch_invariant):
    """Heads that fill the chip leave each block many keys."""
    case = Case(q=1, kv=2**power, heads=4, heads_kv=1, dim=128, dtype=dtype, batch_invariant=batch_invariant)
    assert b"gpu.decode" in backend.routes(case)["forward"].variants
    for heads in (1, 132) if power == 22 else (1,):
        check_equal_keys(backend, case.but(heads=4 * heads, heads_kv=heads))


@over("gap batch_invariant", [(gap, invariant) for gap in (0.0, 17.5) for invariant in (False, True)])
def test_decoding_behind_a_heavy_key(backend, gap, batch_invariant):
    case = Case(q=1, kv=2**22, dim=128, dtype="f16", batch_invariant=batch_invariant)
    Row(backend, case, spread=1).check_heavy_key(0, gap)


# ---- The backward ----


@over("dtype dim power", [("f16", 64, 22), ("f16", 128, 20), ("f16", 256, 20), ("bf16", 64, 23)])
def test_key_gradients_over_many_queries(backend, dtype, dim, power):
    """Every query is the same one, with dO = 1. So the rounding of P and dS adds up too, to one more epsilon."""
    views = {"q": REPEATED, "d_o": REPEATED}
    case = Case(q=2**power, kv=FULL_GRID, heads=1, dim=dim, dtype=dtype, data=Data(q=0.5), views=views)
    problem = Problem(case, backend)
    q, k, v = (problem.tensors[name][0, :, 0].double().requires_grad_() for name in "qkv")
    logits = q @ k.T * case.real_scale
    o = logits.softmax(1) @ v
    o.sum().backward()
    problem.tensors["d_o"].fill_(1)
    problem.hand_over({"o": o.detach(), "lse": logits.detach().logsumexp(1)})
    problem.run("backward")
    for name, leaf in (("dk", k), ("dv", v)):
        require_close(problem.tensors[name][0, :, 0], leaf.grad * case.q, 2 * tolerance_of(case))


@over("dtype dim power", [("f16", 128, 20), ("f16", 256, 20), ("f16", 64, 22), ("bf16", 256, 20)])
def test_query_gradients_over_many_keys(backend, dtype, dim, power):
    """With q = 0 the weights are equal. k and v change sign together, so o is 0 and all terms of dQ are alike."""
    case = Case(q=FULL_GRID, kv=2**power, heads=1, dim=dim, dtype=dtype, scale=1.0)
    problem = Problem(case, backend)
    tensors = problem.tensors
    for name, value in {"q": 0, "k": 1.1, "v": 5.3, "o": 0, "lse": math.log(case.kv), "d_o": 1}.items():
        tensors[name].fill_(value)
    for name in "kv":
        tensors[name][:, 1::2].neg_()
    problem.run("backward")
    exact = dim * float(tensors["v"][0, 0, 0, 0]) * float(tensors["k"][0, 0, 0, 0])
    require_close(tensors["dq"], exact, tolerance_of(case))


BACKWARD_RUNS = {
    "one-pass": Case(q=330, kv=140, heads=3, heads_kv=1),
    "by-head": Case(q=640, heads=4, heads_kv=1, dim=128, causal=True, left=140),
    "wide": Case(q=300, kv=520, heads=2, heads_kv=1, dim=256, left=400, right=0),
}


@over_backends("name", lambda backend: [(name,) for name in BACKWARD_RUNS], ("sim-hopper", "sim-mma-80"))
def test_the_backward_s_runs_join_up(backend, name):
    """Runs of 256 terms stand in for the real ones, which are too long to simulate."""
    with simulator.patched("sum/carry.h", r"(?<=#define RUN_TERMS ).*", "256"):
        assert check(BACKWARD_RUNS[name], backend, ["backward"]) == ["backward"]


@over_backends(prefixes=("sim-mma-80", "gpu-mma"))
def test_fp32_sums_do_not_drift(backend):
    """All terms have one sign, and each pass has several runs."""
    positive = Case(heads=1, dim=32, dtype="f32", data=Data(q=0.1, k=0.1, v=0.1, mean=1.0))
    assert check(positive.but(q=5, kv=20_000), backend) == ["forward", "backward"]
    assert check(positive.but(q=9_000, kv=5), backend) == ["forward", "backward"]
