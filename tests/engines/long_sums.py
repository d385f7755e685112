"""Problems with so many terms that the oracle could not hold them, and with results that have a closed form."""

import math

import torch

from tests.harness.case import FP8, Case, View
from tests.harness.memory import TORCH_TYPES
from tests.harness.problem import Problem

REPEATED = View(broadcast="s")
FP8_TOLERANCE = 0.03


def require_close(got, exact, tolerance):
    """The tolerance is relative to the largest exact value, or to 1."""
    exact = torch.as_tensor(exact, dtype=torch.float64, device=got.device)
    error, allowed = float((got.double() - exact).abs().max()), tolerance * max(1, float(exact.abs().max()))
    assert error <= allowed, f"an error of {error:.3g} is above {allowed:.3g}; the last is {got.flatten()[-1]:.6g}"


def tolerance_of(case):
    """The accuracy rule's floor, with no allowance for unfused attention. It is far tighter than the rule for FP8."""
    return FP8_TOLERANCE if case.dtype in FP8 else torch.finfo(TORCH_TYPES[case.dtype]).eps


def check_equal_keys(backend, case):
    """Every key is the same one, so o is its value. That takes no memory at any length."""
    problem = Problem(case.but(kv=2, views={"k": REPEATED, "v": REPEATED}, backward=False), backend)
    problem.struct.seq_kv = case.kv
    q, k, v = (problem.tensors[name] for name in "qkv")
    v.copy_(torch.linspace(1, 2, case.v_dim))
    problem.run("forward")
    require_close(problem.tensors["o"], v[0, 0, 0].double(), tolerance_of(case))
    if case.lse:
        keys = k.double().repeat_interleave(case.heads // case.kv_heads, 2)
        logits = (q.double() * keys).sum(-1, keepdim=True) * case.real_scale
        require_close(problem.tensors["lse"], logits + math.log(case.kv), 1e-5)


class Row:
    """A problem whose queries are all alike, so that a key has one logit and one value."""

    def __init__(self, backend, case, spread):
        self.problem = Problem(case.but(heads=1, scale=1.0, backward=False), backend)
        self.q, self.k, self.v = (self.problem.tensors[name][0, :, 0] for name in "qkv")
        self.noise = self.k[:, 0].float() * spread
        self.q.copy_(torch.arange(case.dim) < 3)

    def check(self, logits, values):
        """Three dims of k share a logit, so that FP8 can give it closely."""
        case, rest = self.problem.case, logits.clone()
        keys = torch.zeros(self.k.shape, device=rest.device, dtype=torch.float16)
        for i in range(3):
            keys[:, i] = rest.to(self.k.dtype)
            rest -= keys[:, i]
        self.k.copy_(keys)
        self.v.copy_(values[:, None].expand(self.v.shape))
        self.problem.run("forward")

        weights = keys[:, :3].double().sum(1).exp()
        last = torch.arange(case.kv - case.q, case.kv) if case.causal else torch.full((case.q,), case.kv - 1)
        sums, totals = weights.cumsum(0)[last], (weights * self.v[:, 0].double()).cumsum(0)[last]
        require_close(self.problem.tensors["o"][0, :, 0], (totals / sums)[:, None], tolerance_of(case))
        if case.lse:
            require_close(self.problem.tensors["lse"].flatten(), sums.log(), 1e-5)

    def check_heavy_key(self, place, gap, value=0.0):
        """One key has a logit of 0 and this value. The others lie `gap` lower, and have a value of 1."""
        logits, values = self.noise - gap, torch.ones_like(self.noise)
        logits[place], values[place] = 0, value
        self.check(logits, values)


def fp8_case(dtype, keys, **changes):
    return Case(q=3, kv=keys, dim=128, dtype=dtype, lse=False).but(**changes)


def check_light_keys_count(backend, dtype, keys, **changes):
    """Light keys of unit logits weigh 0.56 of the row together, wherever the heavy one lies."""
    gap = 12 + math.log(keys / 2**17)
    for place, causal in ((0, False), (keys // 2 + 77, True), (keys - 1, True)):
        Row(backend, fp8_case(dtype, keys, causal=causal, **changes), spread=1).check_heavy_key(place, gap)


def check_any_gap(backend, dtype, keys, gaps):
    """Equal light keys all round the same way. A heavy key with a value also fills the tensor cores' accumulator."""
    row = Row(backend, fp8_case(dtype, keys), spread=0)
    for gap in gaps:
        row.check_heavy_key(0, gap)
        row.check_heavy_key(keys // 3, gap, value=1.0)


def check_any_place(backend, dtype, keys, places):
    """A heavy key leaves the accumulator wherever in a stretch it comes."""
    row = Row(backend, fp8_case(dtype, keys), spread=0)
    for place in places:
        row.check_heavy_key(place, 9.1, value=1.0)


def check_two_heavy_keys(backend, dtype):
    """The second still fits the type beside the first, and would push the light keys out of the accumulator."""
    logits = torch.zeros(1056, device=backend.device)
    logits[0], logits[100] = 5.75, 9.25
    Row(backend, fp8_case(dtype, len(logits)), spread=0).check(logits, torch.ones_like(logits))
