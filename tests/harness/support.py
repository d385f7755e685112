"""What each engine promises to serve (all of docs/reference/support.md), and what random problems draw from."""

from dataclasses import dataclass

from tests.harness.case import FP8, Case, Masked, Paged, Record, View
from tests.harness.layout import ITEM_BYTES, MAIN_TENSORS, lay_out

# An engine has an option if it takes one of its examples.
EXAMPLES = {
    "dim_v": (Case(dim=192, dim_v=128), Case(dim=128, dim_v=64)),
    "any_view": (Case(views={"q": View(offset=1)}),),
    "softcap": (Case(softcap=30.0),),
    "alibi": (Case(alibi="h"),),
    "bias": (Case(bias="f32"), Case(bias="bf16"), Case(bias="bool")),
    "dropout": (Case(dropout=0.1),),
    "mask": (Case(mask=Masked()),),
    "paged": (Case(q=1, kv=Paged((300,), 256), dim=128),),
    "fp8": (Case(dtype="e4m3", dim=128),),
    "fp8_cache": (Case(q=1, kv=300, kv_dtype="e4m3", dim=128),),
    "batch_invariant": (Case(batch_invariant=True),),
}
GPU_DIMS = range(8, 257, 8)


def is_aligned(place):
    size = ITEM_BYTES[place.dtype]
    steps = [stride for length, stride in zip(place.shape[:3], place.strides, strict=False) if length > 1]
    return place.strides[3] == 1 and all(count * size % 16 == 0 for count in (place.offset, *steps))


def options_of(case, which):
    names = MAIN_TENSORS if which == "backward" else MAIN_TENSORS[:4]
    used = {
        "dim_v": case.dim != case.v_dim,
        "any_view": not all(is_aligned(place) for name, place in lay_out(case).items() if name in names),
        "paged": isinstance(case.keys, Paged),
        "fp8": case.dtype in FP8,
        "fp8_cache": case.dtype != case.kv_type,
    }
    return {name for name in EXAMPLES if (used[name] if name in used else getattr(case, name))}


@dataclass(frozen=True)
class Support(Record):
    """Every band, sinks, dLSE, determinism, and padded and packed batches go without saying."""

    dtypes: tuple
    dims: tuple  # random problems draw from these, so a repeated one is more likely
    options: frozenset = frozenset()  # keys of EXAMPLES

    def covers(self, case, which):
        return (
            (1 in self.dims or {case.dim, case.v_dim} <= set(self.dims))
            and (case.dtype in self.dtypes or case.dtype in FP8)
            and options_of(case, which) <= self.options
        )

    def widened(self, takes):
        """With the head dims and options of which `takes(case)` approves."""
        dims = [dim for dim in GPU_DIMS if not self.covers(Case(dim=dim), "forward") and takes(Case(dim=dim))]
        options = {name for name, cases in EXAMPLES.items() if name not in self.options and any(map(takes, cases))}
        return self.but(dims=(*self.dims, *dims), options=self.options | options)


ANY_DIMS = (1, 7, 8, 16, 24, 32, 33, 48, 64, 64, 80, 96, 128, 130, 256, 320)
MMA_OPTIONS = frozenset(("dim_v", "any_view", "softcap", "alibi", "bias", "dropout"))

# Random problems draw from these, and from whatever more an engine takes. Each option is promised by itself.
PROMISES = {
    "reference": Support(("f32", "bf16", "f16", "f64"), ANY_DIMS, frozenset(EXAMPLES)),
    "cpu": Support(("f32", "f32", "bf16", "f16"), ANY_DIMS, frozenset(EXAMPLES)),
    "hopper": Support(("bf16", "f16"), (64, 128) * 8, frozenset(("paged", "fp8_cache", "batch_invariant"))),
    "mma": Support(("bf16", "f16"), (*GPU_DIMS, *(64, 128) * 8), MMA_OPTIONS),
}


def gpu_promises(engine, target, case, which):
    """docs/reference/support.md for hopper and mma, with the mixes of options that each of their kernels takes."""
    options = options_of(case, which)
    scores = options & {"softcap", "bias", "alibi", "dropout"}
    multiple = 16 if options & {"fp8", "fp8_cache"} else 8
    if any(dim % multiple or dim > 256 for dim in (case.dim, case.v_dim)):
        return False
    if "fp8" in options:
        return target >= 89 and options <= {"fp8", "dim_v", "softcap", "alibi"}
    if case.dtype == "f32":
        return engine == "mma" and not options & {"any_view", "paged", "fp8_cache"}
    if case.dtype not in ("bf16", "f16"):
        return False
    needs_decode = {"paged", "fp8_cache", *(["batch_invariant"] if engine == "hopper" and which == "forward" else [])}
    if options & needs_decode:
        return not options & {"any_view", "bias", "dropout"}
    if engine == "mma":
        return True
    is_listed = len(scores) <= 1 or scores in ({"bias", "dropout"}, {"alibi", "dropout"})
    return "any_view" not in options and is_listed


def promises(engine, target, case, which):
    """An engine that declines such a pass fails the tests."""
    return gpu_promises(engine, target, case, which) if target else PROMISES[engine].covers(case, which)
