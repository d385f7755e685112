"""Which problems each of the other builds runs. REGARD_TEST_SCALE multiplies the counts and the limits on work."""

import math

from tests.cpu import builds
from tests.cpu.replay import Replayed
from tests.engines.cases import CASES
from tests.engines.suites import SCALE, Suite
from tests.harness.backends import BF16_PATHS
from tests.harness.case import FP8, Case, Data, Masked, Packed, Padded, Paged, View
from tests.harness.random_cases import Size, random_case

F32 = Case(dtype="f32", dim=32, heads=1)
NARROW = F32.but(heads=4, heads_kv=1, dim=8, dim_v=4)  # has the smallest cells, and is quick to emulate

# Each is shared among threads in another way, and is just large enough to wake several.
SCHEDULES = {
    "blocks-and-parts": F32.but(q=560, causal=True),
    "parts-in-a-band": F32.but(
        q=420, kv=300, heads=2, heads_kv=1, dim_v=100, left=90, right=30, dropout=0.2, threads=3
    ),
    "parts-ragged": F32.but(q=Packed((380, 0, 33, 140), first=3, spare=9), causal=True, dtype="bf16", threads=3),
    "diagonals-in-a-band": NARROW.but(q=600, kv=540, left=190, right=60, dropout=0.2),
    "diagonals-ragged": NARROW.but(q=Packed((700, 0, 33, 70), first=3, spare=9), causal=True, left=120, dtype="bf16"),
    "whole-units": F32.but(q=Padded(70, (70, 9, 64)), heads=4, sinks=True, d_sinks=True, d_lse=True),
    "ring-of-keys": F32.but(q=600, kv=700, heads=4, left=70, right=5, top_left=True),
    "first-touch": F32.but(q=Padded(300, (290, 7)), kv=Packed((40, 20), spare=300), heads=12, dim=96, causal=True),
    "bias-sums": F32.but(q=140, batch=2, heads=2, bias="f32", bias_axes="sd", d_bias=True, softcap=5.0),
    "large-lse": F32.but(q=Padded(300, (300, 2)), causal=True, sinks=True, d_sinks=True, data=Data(offset=1e4)),
    "runs-of-keys": F32.but(q=65, kv=8300, dim=4),
    "runs-of-queries": F32.but(q=8300, kv=3, heads=4, heads_kv=1, dim=4),
    "masked-cells": F32.but(q=700, heads=1, causal=True, mask=Masked(pattern="tiles"), seed=3),
    "masked-heads": F32.but(q=300, kv=450, heads=3, heads_kv=1, mask=Masked("blocks", "h", block=(48, 64))),
    "masked-half-tiles": F32.but(q=474, kv=91, heads=3, heads_kv=1, mask=Masked("blocks", count=1, block=(7, 7))),
    "masked-spilled": F32.but(q=400, heads=1, mask=Masked(bitmaps=3), data=Data(offset=1e4)),
    "masked-runs-of-keys": F32.but(q=130, kv=17000, heads=1, dim=4, mask=Masked("blocks", count=4)),
    "masked-split-keys": F32.but(q=2, kv=4200, heads=12, heads_kv=6, dim=32, mask=Masked("intervals", count=3)),
    "split-keys": F32.but(q=1, kv=2100, heads=4, heads_kv=2, dim=64),
    "split-keys-of-a-block": F32.but(q=20, kv=1700, heads=2, heads_kv=1, causal=True, left=1500, backward=False),
    "split-pages": F32.but(q=Packed((1, 70, 2)), kv=Paged((1600, 90, 1100), 7), heads=6, heads_kv=3, causal=True),
    "split-wide": F32.but(q=Padded(3, (3, 1)), kv=Paged((1100, 1500)), heads=12, heads_kv=6, causal=True, dropout=0.1),
    "wide-scales": F32.but(q=7, kv=300, batch=2, heads=12, dtype="e5m2", descale="bh", left=200, alibi="bh"),
    "split-fp8": F32.but(q=2, kv=Padded(2100, (2100, 5)), heads=2, dtype="e4m3", descale="bh", out_amax=True),
    "split-head-major": F32.but(q=1, kv=1300, heads=5, dim=40, alibi="h", views={"all": View("bhsd")}),
}
EMULATED = Size(short=100, long=(257, 330), work=2**21)
CHECKED = Size(short=150, long=(385, 600), work=2**23)

SUITES = {
    Replayed(builds.ASAN, "amx", EMULATED): Suite(2**20, {"bf16": 30, "masked-bf16": 12}, first_seed=12000),
    Replayed(builds.ASAN, "avx512bf16", EMULATED): Suite(2**18, {"bf16": 15}, first_seed=13000),
    Replayed(builds.ASAN, "avx512", CHECKED): Suite(2**21, {"any": 20, "paged": 4}, first_seed=5000),
    Replayed(builds.ASAN, "avx2", CHECKED): Suite(2**21, {"any": 20, "paged": 4}, first_seed=6000),
    Replayed(builds.ASAN, "neon", CHECKED): Suite(2**21, {"any": 20, "paged": 4}, first_seed=7000),
    Replayed(builds.ASAN, "plain", CHECKED): Suite(0, {"any": 20, "paged": 4}, first_seed=8000),
    Replayed(builds.TSAN, builds.TSAN_PATH, EMULATED, callers=3): Suite(0, {"any": 10}, first_seed=9000),
    Replayed(builds.ARM, "neon", EMULATED): Suite(2**21, {"any": 20, "paged": 4}, first_seed=10000),
    Replayed(builds.ARM, "neonbf16", EMULATED): Suite(2**19, {"bf16": 15, "masked-bf16": 5}, first_seed=14000),
    Replayed(builds.ARM_ASAN, "neon", EMULATED): Suite(2**19, {"any": 5}, first_seed=11000),
}


def schedules_of(backend):
    """A bf16 path gets them in bf16, since it leaves the other dtypes to another."""
    if backend.path not in BF16_PATHS:
        return list(SCHEDULES.values())
    return [case.but(dtype="bf16") for case in SCHEDULES.values() if case.dtype not in FP8]


def cases_of(backend):
    suite = SUITES[backend]
    yield from (case for case in CASES.values() if case.work <= suite.work * SCALE and case.dtype != "f64")
    slow = backend.path == "neonbf16"  # under qemu; the schedules are the same on every path
    yield from (case for case in schedules_of(backend) if not slow or case.work <= 2**23 * SCALE)
    for kind, count in suite.counts.items():
        yield from (random_case(backend, suite.first_seed + i, kind) for i in range(math.ceil(count * SCALE)))
