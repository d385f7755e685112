"""The blackwell engine's backends and problems. It has only an FP8 forward, so the shared suites leave it out."""

import itertools
import os
import random
from unittest import mock

from tests.engines.cases import CASES, FAR_CASES
from tests.harness import random_cases
from tests.harness.backends import Gpu, Simulated, Unavailable
from tests.harness.case import FP8, Case, Data, Packed, Padded
from tests.harness.layout import describe, lay_out
from tests.harness.random_cases import KINDS, Size
from tests.harness.support import Support, options_of
from tests.sim import simulator

TARGETS = (100, 103, 107)
OUT_DTYPES = ("bf16", "f16", *FP8)
SUPPORT = Support(FP8, (128,), frozenset(("fp8", "alibi", "batch_invariant")))


class Promise:
    runner = "tests.blackwell"
    support = SUPPORT

    def must_serve(self, case, which):
        return which == "forward" and case.dtype in FP8 and SUPPORT.covers(case, which)

    serves = must_serve


class SimulatedBlackwell(Promise, Simulated):
    size = Size(short=600, long=(400, 1300), work=2**27)
    multiprocessors = 4  # two pairs

    def routes(self, case):
        """Asks with the simulator as the compiler, since the installed NVRTC may not know sm_107."""
        problem, args = describe(case, lay_out(case), target=self.target, **self.fields)
        with mock.patch.dict(os.environ, simulator.environment()):
            return {which: self.library.explain(problem, args[which]) for which in args}


class GpuBlackwell(Promise, Gpu):
    size = Size(short=1100, long=(512, 4200), work=2**33, crowd=8 * 106)

    def open(self):
        if self.present_target not in TARGETS:
            raise Unavailable("needs an sm_100, sm_103 or sm_107 GPU: make check-blackwell")


BACKENDS = {
    backend.name: backend
    for backend in (
        *(SimulatedBlackwell(f"sim-blackwell-{target}", "blackwell", target) for target in TARGETS),
        GpuBlackwell("gpu-blackwell", "blackwell"),
    )
}


def random_case(backend, seed):
    """Any eight seeds in a row have every pair of input and output dtypes. One in five fills a tile's rows."""
    rng = random.Random(f"blackwell {seed}")

    def draw():
        profile = Case(
            dim=128,
            dtype=FP8[seed % 2],
            out_dtype=OUT_DTYPES[seed // 2 % 4],
            descale=rng.choice((None, "", "bh")),
            out_scale=rng.choice((None, 0.5, 20.0, 600.0)),
            out_amax=rng.random() < 0.5,
            deterministic=rng.random() < 0.1,
        )
        forms = random_cases.draw_forms(rng, profile, SUPPORT, KINDS["any"])
        shapes = (random_cases.draw_shape(rng, profile, forms, backend.size, seed) for _ in itertools.count())
        case = next(shape for shape in shapes if seed % 5 != 1 or max(shape.lengths(shape.q)) > 3 * 128)
        band = random_cases.draw_band(rng, max(case.lengths(case.keys)))
        case = case.but(seed=seed, **band, **random_cases.draw_values(rng, case, SUPPORT))
        return case.but(**random_cases.draw_views(rng, case))

    return random_cases.first_served(backend, KINDS["any"], draw)


def in_fp8(case):
    """A shared case at this engine's dtype and head dim."""
    views = {
        name: view
        if name in ("lse", "d_lse")
        else view.but(gap=2 * view.gap, token_gap=2 * view.token_gap, offset=2 * view.offset)
        for name, view in case.views.items()
    }
    return case.but(dtype=case.dtype if case.dtype in FP8 else "e4m3", dim=128, dim_v=None, out_amax=True, views=views)


def shared_cases(cases):
    converted = ((name, in_fp8(case)) for name, case in cases.items() if not case.merged and case.data == Data())
    return {name: case for name, case in converted if options_of(case, "forward") <= SUPPORT.options}


def own_cases():
    base = Case(q=70, kv=700, heads=1, dim=128, dtype="e4m3", out_amax=True)
    edges = tuple(tile + step for tile in (128, 256, 384, 512) for step in (-1, 0, 1))
    yield "edges-packed", base.but(q=Packed(edges), kv=Packed(edges[::-1]), causal=True)
    yield "edges-padded", base.but(q=Padded(513, edges), kv=None, causal=True, left=128, dtype="e5m2")
    yield "groups-see-other-keys", base.but(q=1100, kv=None, left=3, right=2)
    yield "first-rows-first", base.but(q=1100, kv=None, left=100)
    yield "first-group-sees-nothing", base.but(q=600, kv=200, causal=True, sinks=True)
    yield "second-group-sees-nothing", base.but(q=1100, kv=200, top_left=True, left=10)
    yield "ring-wraps-twice", base.but(kv=2500, out_dtype="e4m3")
    for dtype in FP8:
        yield f"logits-rise-{dtype}", base.but(kv=440, dtype=dtype, data=Data(slope=0.5))
        yield f"logits-creep-{dtype}", base.but(kv=440, dtype=dtype, data=Data(q=0.1, slope=0.018))
    yield "logits-far-below-0", base.but(dtype="e5m2", scale=8.0, data=Data(offset=-2.5e5))
    yield "logits-1e11", base.but(scale=1e10)
    yield "one-key-in-128k", base.but(q=1, kv=2**17, data=Data(needle=13.0))


NAMED = shared_cases(CASES) | dict(own_cases())
FAR = shared_cases(FAR_CASES)
