"""Which problems each backend runs. REGARD_TEST_SCALE multiplies the counts of random problems."""

import math
import os
from dataclasses import dataclass

from tests.engines.cases import CASES, FAR_CASES
from tests.harness.case import Case, Packed, Padded, View
from tests.harness.random_cases import KINDS, can_draw, random_case

SCALE = float(os.environ.get("REGARD_TEST_SCALE", "1"))


@dataclass(frozen=True)
class Suite:
    work: float  # the largest Case.work of a named case
    counts: dict  # of random problems, by kind; none are drawn of a kind that the engine lacks
    profiles: int = 0  # bounds the kernel variants that they need
    first_seed: int = 0


SUITES = {
    "reference": Suite(2**24, {"any": 80, "masked": 20}),
    "cpu-amx": Suite(2**30, {"bf16": 100, "masked-bf16": 40}, first_seed=1200),
    "cpu-avx512bf16": Suite(2**30, {"bf16": 100, "masked-bf16": 40}, first_seed=1400),
    "cpu-neonbf16": Suite(2**30, {"bf16": 100, "masked-bf16": 40}, first_seed=1600),
    "cpu-avx512": Suite(2**30, {"any": 100, "masked": 40}, first_seed=1000),
    "cpu-avx2": Suite(2**30, {"any": 100, "masked": 40}, first_seed=2000),
    "cpu-neon": Suite(2**30, {"any": 100, "masked": 40}, first_seed=3000),
    "cpu-plain": Suite(2**25, {"any": 60, "masked": 20}, first_seed=4000),
    "gpu-hopper": Suite(
        math.inf,
        {
            "dense": 600,
            "packed": 600,
            "any": 300,
            "paged": 150,
            "prefill": 500,
            "fp8": 150,
            "masked": 500,
            "short": 300,
            "bools": 300,
            "learned": 300,
            "floats": 200,
            "wide": 300,
        },
        profiles=200,
    ),
    "gpu-mma": Suite(
        math.inf,
        {
            "any": 1000,
            "paged": 100,
            "prefill": 150,
            "fp8": 100,
            "masked": 500,
            "bools": 100,
            "learned": 100,
            "floats": 60,
            "f32": 400,
            "wide": 300,
        },
        profiles=48,
    ),
    "sim-hopper": Suite(
        2**25,
        {
            "dense": 12,
            "packed": 12,
            "any": 9,
            "paged": 4,
            "prefill": 6,
            "fp8": 4,
            "masked": 12,
            "short": 10,
            "bools": 12,
            "learned": 10,
            "floats": 4,
            "wide": 3,
        },
        profiles=8,
    ),
    "sim-mma-80": Suite(
        2**24,
        {"any": 15, "masked": 6, "prefill": 3, "short": 6, "bools": 4, "learned": 3, "floats": 2, "f32": 8},
        profiles=6,
    ),
    "sim-mma-120": Suite(2**24, {"any": 15, "masked": 6, "prefill": 2, "wide": 2}, profiles=6, first_seed=100),
}

# For the tests of streams, graphs, stale state and bad lengths.
PACKED = Case(
    q=Packed((130, 0, 300, 17, 64), gaps=(0, 5, 0, 70, 1), spare=9), heads=2, heads_kv=1, causal=True, left=150
)
PADDED = Case(q=Padded(150, (150, 3, 70)), kv=Padded(270, (100, 270, 0)), dim=128, causal=True)
DENSE = Case(q=150, kv=270, batch=2, causal=True)
VARIATIONS = (DENSE.but(views={"all": View("bhsd", gap=8)}), DENSE.but(dtype="f16"))

MEMCHECK_SAMPLE = (
    "edge-packed-64",
    "edge-padded-128",
    "edge-square-129",
    "packed-gaps-deterministic",
    "heads-6-2-deterministic",
    "keyless-tiles-small",
    "empty-sequences-small",
    "sinks-packed",
    "fused-qkv",
    "view-gaps",
    "view-offset-3",
    "dims-40-40",
    "dims-192-128",
    "everything",
    "paged-packed-rows",
    "fp8-e4m3",
)


def names(backend):
    suite = SUITES[backend.name]
    return [name for name, case in CASES.items() if suite.work == math.inf or case.work <= suite.work]


def draws(backend):
    suite = SUITES[backend.name]
    for kind, count in suite.counts.items():
        if can_draw(backend, kind):
            yield from ((kind, suite.first_seed + index) for index in range(math.ceil(count * SCALE)))


def drawn(backend, kind, seed):
    profiles = SUITES[backend.name].profiles
    if kind == "wide":  # each profile has four large kernels
        return random_case(backend, seed, kind, math.ceil(profiles / 8))
    is_narrow = KINDS[kind].needs or kind in ("short", "bools", "learned", "floats", "f32")
    return random_case(backend, seed, kind, math.ceil(profiles / 3) if is_narrow else profiles)


def every_case(backend):
    yield from (CASES[name] for name in names(backend))
    yield from FAR_CASES.values()
    yield from (case.but(deterministic=flag) for case in (PACKED, PADDED, DENSE) for flag in (False, True))
    yield from VARIATIONS
    yield from (drawn(backend, *draw) for draw in draws(backend))
