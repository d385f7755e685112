"""Pieces of many keys, and logits so large that lse has no room for the logarithm of the sum."""

import math

import numpy as np
import torch

from tests.decode.test_decode import ONE_ENGINE, judged
from tests.decode.test_merge import BACKENDS, Merge
from tests.engines.long_sums import Row, check_equal_keys, require_close, tolerance_of
from tests.engines.support import over_backends
from tests.harness.case import Case, Data, Packed, Paged
from tests.harness.problem import Problem

UNCUT = Case(q=17, heads=1, dtype="f16", batch_invariant=True, backward=False)  # one piece, however many keys


@over_backends(prefixes="gpu-mma")
def test_equal_keys(backend):
    check_equal_keys(backend, UNCUT.but(kv=2**23))


@over_backends("gap", lambda backend: [(17.0,), (17.5,)], ONE_ENGINE)
def test_light_keys_behind_a_heavy_one(backend, gap):
    """In f16 such a weight is 2^-24, or 0."""
    keys, places = (2**22, (0, 2**21)) if backend.marker == "gpu" else (2**17, (0,))
    row = Row(backend, UNCUT.but(kv=keys), spread=0)
    for place in places:
        row.check_heavy_key(place, gap)


# Under batch invariance a row is one piece. Otherwise the simulator's few workers each get more than a run.
FEW = Case(q=1, kv=68_000, heads=2, heads_kv=1, dim=128, batch_invariant=True, backward=False)
MANY = UNCUT.but(q=20, kv=20_000)
RUNS = {
    "few": FEW.but(data=Data(q=4.0), sinks=True),
    "few-in-pieces": FEW.but(data=Data(q=4.0), sinks=True, batch_invariant=False),
    "many-in-pieces": FEW.but(q=16, kv=80_000, dim=64, data=Data(slope=0.001), batch_invariant=False),
    "rising": MANY.but(data=Data(slope=0.004), causal=True, sinks=True),
    "falling": MANY.but(data=Data(slope=-0.004)),
    "huge-logits": MANY.but(data=Data(offset=-2.5e5), dtype="bf16"),
    "values-near-1e30": MANY.but(data=Data(v=1e30), dtype="bf16"),
    "window": MANY.but(left=17_000, right=0, alibi="h"),
    "edges": MANY.but(q=Packed((17,) * 5), kv=Paged((8192, 8193, 8192 - 64, 8192 + 65, 16384), 256)),
    "fp8": MANY.but(kv_dtype="e4m3", descale="bh", dtype="bf16"),
}


@over_backends("name", lambda backend: [(name,) for name in RUNS], ONE_ENGINE)
def test_runs_join_up(backend, name):
    assert b"gpu.decode" in backend.routes(RUNS[name])["forward"].variants
    judged(RUNS[name], backend)


SHAPES = {"whole": {"q": 1, "kv": 90}, "cut": {"q": 1, "kv": 3000}, "runs": {"kv": 9000, "batch_invariant": True}}


@over_backends("shape", lambda backend: [(shape,) for shape in SHAPES], ONE_ENGINE)
def test_a_huge_lse_is_rounded_once_and_the_weights_sum_to_1(backend, shape):
    """Every logit is exact in fp32."""
    case = Case(q=17, batch=6, heads=1, scale=1.0, backward=False).but(**SHAPES[shape])
    assert b"gpu.decode" in backend.routes(case)["forward"].variants
    problem = Problem(case, backend)
    q, k, v = (problem.tensors[name] for name in "qkv")
    offsets = torch.tensor([2.0**13, -(2.0**16), 2.0**20, -(2.0**23), -(2.0**30), 2.0**100], device=backend.device)
    steps = (offsets.abs() * 2.0**-22).clamp(min=0.125)[:, None, None]
    q.copy_(torch.arange(case.dim) < 2)
    k[..., 0], k[..., 1] = offsets[:, None, None], (k[..., 1].abs() * 2).round() * steps * offsets.sign()[:, None, None]
    v.fill_(1)
    problem.run("forward")
    exact = k[..., :2].double().sum(-1).logsumexp(1)
    ulps = torch.from_numpy(np.spacing(exact.abs().float().cpu().numpy())).to(backend.device)
    assert ((problem.tensors["lse"].flatten(1).double() - exact).abs() <= 0.75 * ulps).all()
    require_close(problem.tensors["o"], 1, tolerance_of(case))


@over_backends("size", lambda backend: [(x,) for x in (2.0**23, -1e9, 1e30, torch.finfo().min)], BACKENDS)
def test_a_merge_s_weights_sum_to_1_at_any_size_of_lse(backend, size):
    merge = Merge(backend, dtypes=("f32",) * 3)
    for name in ("lse_a", "lse_b"):
        merge.tensors[name].fill_(size)
    assert backend.watch(merge.call, merge.buffers, 0) == []
    torch.testing.assert_close(merge.tensors["o"], (merge.tensors["o_a"] + merge.tensors["o_b"]) / 2)
    assert (merge.tensors["lse"] == torch.tensor(size + math.log(2))).all()
