"""Seeded random problems.

A kernel is compiled for each mix of dtype, head dims and features, so those come from a profile, of which a suite
draws a bounded number. Everything else is drawn afresh for each problem.
"""

import random
from dataclasses import dataclass, field

from tests.harness.case import FLOAT_MASKS, FP8, Case, Data, Masked, Packed, Padded, Paged, View, tokens_of
from tests.harness.layout import MAIN_TENSORS
from tests.harness.masks import PATTERNS
from tests.harness.support import GPU_DIMS, WIDE_DIMS

TILES = (16, 32, 64, 96, 112, 128, 192, 256)
FORMS = ("dense", "padded", "packed")
ATTEMPTS = 200
LARGE_BATCH_HEADS = 128
HUGE_BATCH = 2**22  # makes any call large enough for the floats path
SHORT_OPTIONS = frozenset(("dim_v", "bias", "dropout"))
PREFILL_OPTIONS = frozenset(("dim_v", "softcap", "alibi", "mask", "paged", "fp8_cache"))
PREFILL_PAGES = (1, 7, 8, 16, 16, 16, 32, 48, 64, 64, 100, 256)


@dataclass(frozen=True)
class Kind:
    forms: tuple
    paged: float = 0.0  # the shares of these, where the engine takes them
    fp8: float = 0.0
    masked: float = 0.15
    needs: tuple = ()  # one of these options
    trains: bool = False  # leaves out what the engine serves only in the forward
    dtype: str = field(default="", repr=False)  # in place of the drawn one; the other fields seed the draws
    short: bool = field(default=False, repr=False)  # a large batch of short sequences, with the short path's options
    bools: bool = field(
        default=False, repr=False
    )  # a boolean bias that hides whole cells, with the options of its path
    learned: bool = field(default=False, repr=False)  # a bias that can be staged, with its gradient
    floats: bool = field(default=False, repr=False)  # a float bias that is a mask or nearly one, planned for its path
    wide: bool = field(default=False, repr=False)  # a head dim above 256
    prefill: bool = field(default=False, repr=False)  # a server's step: chunks of prompts, often among decodes


KINDS = {
    "any": Kind(FORMS, paged=0.15, fp8=0.12),
    **{form: Kind((form,), trains=True) for form in FORMS},
    "bf16": Kind(FORMS, paged=0.15, dtype="bf16"),
    "f32": Kind(FORMS, masked=0.0, trains=True, dtype="f32"),
    "paged": Kind(FORMS, paged=1.0, needs=("paged",)),
    "masked": Kind(FORMS, paged=0.15, fp8=0.08, masked=1.0, needs=("mask",)),
    "masked-bf16": Kind(FORMS, paged=0.15, masked=1.0, needs=("mask",), dtype="bf16"),
    "fp8": Kind(FORMS, paged=0.3, fp8=1.0, needs=("fp8", "fp8_cache")),
    "short": Kind(("dense",), masked=0.0, trains=True, short=True),
    "bools": Kind(("dense", "dense", "padded"), masked=0.0, bools=True),
    "learned": Kind(("dense",), masked=0.0, trains=True, learned=True),
    "floats": Kind(("dense",), masked=0.0, trains=True, floats=True),
    "wide": Kind(FORMS, paged=0.15, fp8=0.08, masked=0.25, wide=True),
    "prefill": Kind(FORMS, paged=1.0, fp8=0.25, masked=0.2, needs=("paged",), prefill=True),
    "fp8-q": Kind(FORMS, fp8=1.0, needs=("fp8",)),
}


@dataclass(frozen=True)
class Size:
    short: int  # the most keys of an ordinary problem
    long: tuple  # the range of keys of every third problem: four key tiles or more
    work: int  # rows, heads and sequences shrink until Case.work is within this
    crowd: int = 0  # every tenth problem has this many (sequence, head, 192 rows) work items, or more


def chance(rng, probability):
    return rng.random() < probability


def draw_profile(rng, support, kind):
    """The options that choose a kernel variant, as a Case."""

    def drawn(option, probability):
        return chance(rng, probability) and option in support.options

    dtype, dim, dim_v = rng.choice(support.dtypes), rng.choice(support.dims), rng.choice(support.dims)
    dtype = kind.dtype or dtype
    options = {"dtype": dtype, "dim": dim, "deterministic": chance(rng, 0.35)}
    if kind.short:
        options["q"] = rng.choice((16, 32, 64))
    if drawn("dim_v", 0.3):
        options["dim_v"] = dim_v
    if kind.wide and "dim_v" in options and chance(rng, 0.5):
        options[rng.choice(("dim", "dim_v"))] = rng.choice(GPU_DIMS)
    if drawn("any_view", 0.25):
        options["views"] = {rng.choice("qkv"): View(offset=rng.randint(1, 3))}
    for option, value in (("softcap", 30.0), ("alibi", "h"), ("dropout", 0.1)):
        if drawn(option, 0.3):
            options[option] = value
    if drawn("bias", 0.7 if kind.short else 0.4) and kind.forms != ("packed",) and kind.paged < 1:
        options["bias"] = rng.choice(("f32", dtype, "bool"))
        options["d_bias"] = options["bias"] != "bool" and chance(rng, 0.7)
    if kind.bools:
        options["bias"] = "bool"
    if kind.learned:
        options |= {"bias": dtype, "d_bias": True}
    if kind.floats:
        options["bias"] = rng.choice(("f32", dtype, dtype))
    if kind.dtype == "f32":  # few profiles must bound its kernels, so they also say which problems have a mask
        options |= {"tf32": chance(rng, 0.3), "mask": Masked() if chance(rng, 0.35) else None}
    if chance(rng, kind.fp8) and support.options & {"fp8", "fp8_cache"}:
        options |= draw_fp8(rng, options, support, kind)
    return Case(**options)


def draw_fp8(rng, options, support, kind):
    fp8 = {"descale": rng.choice((None, "", "bh")), "kv_dtype": rng.choice(FP8), "d_bias": False}
    only_cache = "fp8" not in support.options or ("fp8_cache" in support.options and chance(rng, 0.4))
    if options["dtype"] in ("bf16", "f16") and only_cache and kind.needs != ("fp8",):
        return fp8
    return fp8 | {
        "dtype": fp8["kv_dtype"],
        "bias": "f32" if options.get("bias") else None,
        "out_dtype": rng.choice(("bf16", "f16", *FP8)),
        "out_scale": rng.choice((None, 0.5, 20.0, 600.0)),
        "out_amax": chance(rng, 0.5),
    }


def draw_length(rng, most, least=1):
    """Often on or beside a tile's edge."""
    length = rng.randint(least, max(most, least))
    if chance(rng, 0.4):
        tile = rng.choice(TILES)
        length = round(length / tile) * tile + rng.randint(-1, 1)
    return max(min(length, most), least)


def draw_lengths(rng, count, longest):
    lengths = [rng.choice((0, 1)) if chance(rng, 0.15) else draw_length(rng, longest) for _ in range(count)]
    lengths[rng.randrange(count)] = longest
    return tuple(lengths)


def draw_side(rng, form, lengths):
    if form == "dense":
        return max(lengths)
    spare = rng.choice((0, 0, 1, rng.randint(2, 200)))
    if form == "padded":
        return Padded(max(lengths) + spare, lengths)
    if form == "paged":
        return Paged(lengths, rng.choice((1, 4, 13, 16, 64, 256)), rng.randint(1, 3), rng.choice((0, 0, 5)))
    gaps = tuple(rng.choice((0, 1, rng.randint(2, 140))) for _ in lengths) if chance(rng, 0.4) else None
    return Packed(lengths, gaps, rng.choice((0, 0, rng.randint(1, 150))), spare)


def draw_forms(rng, profile, support, kind):
    """Mostly the same on both sides. A bias needs both to have a batch axis."""
    forms = [form for form in kind.forms if not (profile.bias and form == "packed")]
    q = rng.choice(forms)
    if "paged" in support.options and not profile.bias and chance(rng, kind.paged):
        return q, "paged"
    if q != "dense" and chance(rng, 0.2):
        return rng.sample([q, rng.choice(["dense", *forms])], 2)
    return q, q


def draw_shape(rng, profile, forms, size, seed):
    keys = draw_length(rng, *reversed(size.long)) if seed % 3 == 0 else draw_length(rng, size.short)
    rows = rng.choice((keys, keys, draw_length(rng, keys), draw_length(rng, size.long[1]), rng.randint(1, 16)))
    kv_heads, group = rng.choice((1, 1, 2, 3, 4)), rng.choice((1, 1, 1, 2, 3, 4, 8))
    batch = rng.randint(1, 3 if forms[0] == "dense" else 7)
    crowded = size.crowd and seed % 10 == 5
    if crowded:
        rows = keys = draw_length(rng, 700, 193)
        kv_heads, group = rng.choice((8, 12)), rng.choice((1, 1, 2))
        batch = -(-size.crowd * (1 if forms[0] == "dense" else 2) // (kv_heads * -(-rows // 192)))
    while True:
        lengths = draw_lengths(rng, batch, keys)
        case = profile.but(batch=batch, heads=kv_heads * group, heads_kv=kv_heads if group > 1 else None)
        if rows == keys and forms[0] == forms[1] and chance(rng, 0.7):
            case = case.but(q=draw_side(rng, forms[0], lengths))
        else:
            q = draw_side(rng, forms[0], draw_lengths(rng, batch, rows))
            case = case.but(q=q, kv=draw_side(rng, forms[1], lengths))
        if crowded or case.work <= size.work or (batch, kv_heads, group, rows) == (1, 1, 1, 1):
            return case
        batch, kv_heads, group, rows = (
            -(-count // 2) if chance(rng, 0.4) else count for count in (batch, kv_heads, group, rows)
        )


def draw_short_shape(rng, profile, size):
    """The profile's q is the most tokens, since those choose a kernel. A GPU needs a crowd to give a CTA several."""
    longest = draw_length(rng, profile.q, 1 if profile.q == 16 else profile.q // 2 + 1)
    rows, keys = rng.choice(
        ((longest, longest), (longest, rng.randint(1, longest)), (rng.randint(-(-longest // 4), longest), longest))
    )
    heads = rng.choice((1, 2, 3, 6, 13, 130))
    items = 10 * size.crowd if size.crowd and chance(rng, 0.5) else LARGE_BATCH_HEADS
    return profile.but(q=rows, kv=keys, heads=heads, batch=-(-items // heads) + rng.randint(0, 3))


def draw_prefill_shape(rng, profile, backend, seed):
    """mma's forward takes a sequence only if that gives each SM 128 rows. On a GPU it gets more heads for that."""
    size, on_gpu = backend.size, backend.device == "cuda"
    kv_heads, group = rng.choice((1, 2, 3, 8) if on_gpu else (1, 1, 2)), rng.choice((1, 2, 3, 4, 4, 6, 8, 16))
    rows = 128 * backend.multiprocessors if backend.engine == "mma" else 0
    kv_heads = max(kv_heads, rows // (size.short * group))
    least = max(rows // (kv_heads * group), 64 if rows else 64 // group, 16)
    count, most = rng.randint(1, 40 if on_gpu and seed % 10 == 5 else 5), size.long[1] * (4 if on_gpu else 1)
    while True:
        others = (0, 1, 1, 1, rng.randint(2, 16), least, least + 1, draw_length(rng, size.short))
        queries = [least + draw_length(rng, size.short), *(rng.choice(others) for _ in range(count - 1))]
        rng.shuffle(queries)
        q = draw_side(rng, rng.choice(("dense", "padded", "packed", "packed", "packed")), tuple(queries))
        keys = [
            draw_length(rng, size.short, 0)
            if chance(rng, 0.15)
            else own + rng.choice((0, *[draw_length(rng, most)] * 2))
            for own in ([q] * count if isinstance(q, int) else queries)
        ]
        pages = Paged(tuple(keys), rng.choice(PREFILL_PAGES), rng.randint(1, 3), rng.choice((0, 0, 5)))
        case = profile.but(q=q, kv=pages, heads=kv_heads * group, heads_kv=kv_heads)
        if case.work <= 8 * size.work or (count == 1 and most <= size.short):
            return case
        count, most = (-(-count // 2), most) if chance(rng, 0.5) else (count, max(most // 2, size.short))


def as_in_vllm(rng, case):
    """One tensor in any order of its strides, whose rows hold K and then V."""
    view = View("".join(rng.sample("bsh", 3)) + "d")
    return case.but(fused="kv", fused_axis="d", views=case.views | {"k": view})


def draw_band(rng, keys):
    def bound():
        return rng.choice((0, rng.randint(1, 20), *(draw_length(rng, keys + 50) for _ in range(4))))

    kind = rng.choice(("", "", "c", "c", "cl", "cl", "cl", "l", "r", "lr", "lr", "clr"))
    bounds = {"left": bound() if "l" in kind else None, "right": bound() if "r" in kind else None}
    return bounds | {"causal": "c" in kind, "top_left": chance(rng, 0.4)}


def draw_mask(rng):
    kind = rng.choice(("function", "function", "dense", "intervals", "blocks"))
    mask = Masked(
        kind, rng.choice(("", "b", "h", "bh")), bitmaps=rng.choice((0, 0, 1, 6)), spare=rng.choice((0, 1, 70))
    )
    if kind in ("function", "dense"):
        return mask.but(pattern=rng.choice(list(PATTERNS)))
    mask = mask.but(count=rng.choice((1, 2, 3, 5, 12)))
    return (
        mask if kind == "intervals" else mask.but(block=tuple(rng.choice((1, 7, 16, 64, 64, 128, 200)) for _ in "qk"))
    )


def draw_view(rng, odd, is_input):
    order = "".join(rng.sample("bsh", 3)) + "d"
    unit = rng.choice((1, 8)) if odd else 8
    view = View(order, junk=chance(rng, 0.2))
    view = view.but(**{name: unit * rng.randint(1, 3) for name in ("gap", "token_gap", "offset") if chance(rng, 0.25)})
    if odd and chance(rng, 0.3):
        view = view.but(step=2) if chance(rng, 0.5) else view.but(order="".join(rng.sample("bshd", 4)))
    return view.but(broadcast=rng.choice("bh")) if is_input and chance(rng, 0.1) else view


def draw_views(rng, case):
    views, fused = {}, None
    if chance(rng, 0.5):
        views |= {name: draw_view(rng, bool(case.views), name in ("q", "k", "v", "d_o")) for name in MAIN_TENSORS}
    elif chance(rng, 0.4):
        views["all"] = View("bhsd")
    views |= {name: draw_view(rng, True, name != "lse") for name in ("lse", "d_lse", "bias") if chance(rng, 0.4)}
    if case.dim == case.v_dim and not case.views and chance(rng, 0.25):
        fused = "qkv" if case.kv is None and case.dtype == case.kv_type else "kv"
    wanted = {"d_lse": case.d_lse, "bias": case.bias}
    return {
        "views": {name: view for name, view in views.items() if wanted.get(name, True)} | case.views,
        "fused": fused,
    }


def draw_values(rng, case, support):
    """The options that need no kernel of their own, and the values of those that the profile has."""
    lse_share = 0.5 if case.dtype in FP8 else 0.95  # an FP8 q has other kernels without it
    options = {"sinks": chance(rng, 0.3), "d_lse": chance(rng, 0.3), "lse": chance(rng, lse_share)}
    options |= {"d_sinks": options["sinks"] and chance(rng, 0.8), "empty_lse_positive": chance(rng, 0.3)}
    options["merged"] = options["lse"] and "backward" in case.passes and chance(rng, 0.05)
    options["scale"] = rng.choice((0.0, -0.1, 0.02, 0.25)) if chance(rng, 0.25) else None
    options["data"] = rng.choice((Data(), Data(), Data(), Data(q=3.0), Data(mean=0.5), Data(v=8.0)))
    options["batch_invariant"] = "batch_invariant" in support.options and chance(rng, 0.2)
    options["threads"] = rng.randint(1, 3)
    if case.softcap:
        options["softcap"] = rng.choice((0.5, 2.0, 30.0))
    if case.alibi:
        options["alibi"] = rng.choice(("h", "bh"))
    if case.dropout:
        options |= {"dropout": rng.choice((0.1, 0.3, 0.5, 0.9)), "dropout_on_device": chance(rng, 0.5)}
    if case.bias:
        options["bias_axes"] = "".join(axis for axis in "bhsd" if chance(rng, 0.85 if axis == "d" else 0.6))
        options["bias_values"] = rng.choice(("normal", "normal", "holes"))
    if isinstance(case.q, Packed) or isinstance(case.keys, Packed):
        sides = ((max(case.lengths(side)), tokens_of(side)) for side in (case.q, case.keys))
        options["hints"] = tuple(rng.choice((0, most, most, 1, most // 3, tokens * 2)) for most, tokens in sides)
    return options


def with_staged_bias(rng, case):
    """Mostly shared by the batch, and with a KV head for each head and no left bound, as Hopper's forward needs it."""
    view = View("".join(rng.sample("bsh", 3)) + "d", gap=rng.choice((0, 8)), offset=rng.choice((0, 24)))
    keys = -(-case.keys // 8) * 8
    case = case.but(
        **({"q": keys} if case.kv is None else {"kv": keys}),
        batch=case.batch + rng.choice((0, 2)),
        bias_axes=rng.choice(("hsd", "hsd", "hsd", "hsd", "sd", "bhsd", "hd")),
        views=case.views | {"bias": view},
    )
    return case.but(heads_kv=None, left=None) if chance(rng, 0.75) else case


def with_float_mask(rng, case):
    """Shared by the queries, or by four heads. It has mostly no band, under which only -inf would hide."""
    axes = rng.choice(("bsd", "bsd", "sd", "bd", "bd", "bhd", "bs"))
    if "s" in axes and case.heads < 4:
        case = case.but(heads=4, heads_kv=rng.choice((None, 1, 2)))
    if chance(rng, 0.7):
        case = case.but(causal=False, left=None, right=None)
    values = rng.choice((*FLOAT_MASKS, "mask", "lowest_mask", "holes"))
    batch = HUGE_BATCH // max(case.q // 128, case.keys // 128, 1)  # as large, with strides that TMA takes
    return case.but(bias_axes=axes, bias_values=values, sinks=False, d_sinks=False, plan_batch=batch)


def draw_margin(rng, backend):
    """Small enough for any GPU, and odd or even, since some kernels run in pairs."""
    margins = [margin for margin in (1, 2, 7, 8) if margin < backend.multiprocessors]
    return rng.choice(margins) if margins and chance(rng, 0.15) else 0


def first_served(backend, kind, draw):
    """An engine may take two options and decline their mix, or take only its forward."""
    for _ in range(ATTEMPTS):
        case = draw()
        served = [backend.serves(case, which) for which in case.passes]
        if all(served):
            return case
        if served[0] and not kind.trains:
            return case.but(backward=False)
    raise AssertionError(f"{backend} declined {ATTEMPTS} draws, such as {case}")


def can_draw(backend, kind):
    return not KINDS[kind].needs or bool(backend.support.options.intersection(KINDS[kind].needs))


def random_case(backend, seed, kind="any", profiles=0):
    """A problem that the backend serves. With `profiles`, the seeds share that many profiles."""
    margin = draw_margin(random.Random(f"margin {seed} {kind}"), backend)  # apart, so that it changes no other draw
    rng, support, kind = random.Random(f"case {seed} {kind}"), backend.support, KINDS[kind]
    of_masks = random.Random(f"mask {seed}")  # apart, so that a mask changes no other draw
    if kind.short:
        support = support.but(dims=tuple(range(8, 129, 8)) + (16, 32, 64) * 4, options=SHORT_OPTIONS)
    if kind.floats:
        support = support.but(dims=(40, 64, 128), options=frozenset(("dropout",)))
    if kind.wide:
        support = support.but(dims=WIDE_DIMS, options=support.options - {"fp8"})
    if kind.bools or kind.learned:
        support = support.but(options=frozenset(("dim_v", "dropout")))
    if kind.prefill:
        support = support.but(options=support.options & PREFILL_OPTIONS)
    if kind.learned:
        support = support.but(dims=(8, 16, 24, 32, 32, 40, 48, 64, 64, 64, 80, 96, 128))

    def draw():
        shared = random.Random(f"profile {rng.randrange(profiles or 2**60)}")
        profile = first_served(backend, kind, lambda: draw_profile(shared, support, kind))
        if kind.short:
            case = draw_short_shape(rng, profile, backend.size)
        elif kind.prefill:
            case = draw_prefill_shape(rng, profile, backend, seed)
        else:
            case = draw_shape(rng, profile, draw_forms(rng, profile, support, kind), backend.size, seed)
        band = draw_band(rng, max(case.lengths(case.keys)))
        case = case.but(seed=seed, **band, **draw_values(rng, case, support))
        if kind.short:
            case = case.but(sinks=False, d_sinks=False)
        if kind.bools:
            case = case.but(bias_values="runs")
        if case.bias and case.bias_values == "normal" and seed % 2:
            case = case.but(bias_values="lowest_row")
        if kind.floats:
            case = with_float_mask(rng, case)
        if profile.mask or ("mask" in support.options and chance(of_masks, kind.masked)):
            case = case.but(mask=draw_mask(of_masks))
            if chance(of_masks, 0.4):  # so that no narrow band hides what the mask does
                case = case.but(left=None, right=None)
        case = case.but(**draw_views(rng, case))
        if kind.wide and case.v_dim <= case.dim and not case.fused:
            case = case.but(latent=chance(rng, 0.3))
        if kind.prefill and chance(rng, 0.4):
            case = as_in_vllm(rng, case)
        return with_staged_bias(rng, case) if kind.learned else case

    return first_served(backend, kind, draw).but(sm_margin=margin)
