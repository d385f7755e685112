"""The one list of named cases that every engine runs, as far as it serves them and they suit its speed."""

from tests.harness.case import FORWARD_OUTPUTS, GRADIENTS, Case, Data, Masked, Packed, Padded, Paged, View

EDGES = (0, 1, *(tile + step for tile in (16, 32, 64, 96, 112, 128, 192, 256) for step in (-1, 0, 1)))
WINDOW = Case(q=200, kv=330, causal=True, left=140)
SMALL = Case(q=70, kv=135, batch=2, heads=2, heads_kv=1, causal=True)
RAGGED = Packed((17, 0, 130, 1, 64))


def tile_edges():
    """Each length on one side, against a few on the other. A packed batch covers many in one call."""
    for length in EDGES:
        yield f"edge-square-{length}", Case(q=length, heads=1, dim=128 if length % 2 else 64, causal=True)
        yield f"edge-rows-{length}", Case(q=length, kv=70, heads=1, dim=64 if length % 2 else 128)
        yield f"edge-keys-{length}", Case(q=40, kv=length, heads=1, dim=64 if length % 2 else 128)
    for dim in (64, 128):
        mirrored = Case(q=Packed(EDGES), kv=Packed(EDGES[::-1]), heads=1, dim=dim, causal=True)
        yield f"edge-packed-{dim}", mirrored
        yield f"edge-padded-{dim}", mirrored.but(q=Padded(257, EDGES), kv=Padded(260, EDGES[::-1]), top_left=True)
    for bound in (0, 1, 63, 64, 65, 95, 96, 127, 128, 129, 191, 192):
        yield f"edge-left-{bound}", Case(q=330, heads=1, dim=128 if bound % 2 else 64, causal=True, left=bound)
        yield f"edge-right-{bound}", Case(q=200, kv=330, heads=1, dim=64 if bound % 2 else 128, left=5, right=bound)


def masks_and_heads():
    masks = {
        "none": {},
        "causal": {"causal": True},
        "causal-overrides-right": {"causal": True, "right": 40},
        "left": {"left": 70},
        "right": {"right": 30},
        "band": {"left": 100, "right": 20},
    }
    for name, mask in masks.items():
        for align in ("bottom-right", "top-left"):
            base = Case(heads=1, top_left=align == "top-left", **mask)
            yield f"mask-{name}-{align}-wide", base.but(q=140, kv=300)
            yield f"mask-{name}-{align}-tall", base.but(q=300, kv=140, dim=128)
    for heads, heads_kv in ((3, 3), (6, 2), (5, 1)):
        yield f"heads-{heads}-{heads_kv}", WINDOW.but(heads=heads, heads_kv=heads_kv)
        yield f"heads-{heads}-{heads_kv}-deterministic", WINDOW.but(heads=heads, heads_kv=heads_kv, deterministic=True)
    for flag, name in ((False, ""), (True, "-deterministic")):
        sliding = Case(q=650, heads=4, heads_kv=1, dim=128, causal=True, left=200, deterministic=flag)
        yield f"by-head{name}", sliding
        yield (
            f"by-head-packed{name}",
            sliding.but(q=Packed((560, 90, 300)), dim=80, heads=7, left=130, right=9, causal=False),
        )
        yield f"by-head-sorted-small{name}", sliding.but(q=520, batch=3, dim=64, heads=6)
        yield f"by-head-sorted{name}", sliding.but(q=1290, batch=5, heads=32, heads_kv=8, left=600)
        yield f"sliding-first{name}", sliding.but(q=1000, heads=5, heads_kv=None, dim=64, left=700)
    for dtype in ("f16", "f32", "f64"):
        yield f"dtype-{dtype}", WINDOW.but(dtype=dtype, dim=128, heads=1)
    for dim, dim_v in ((8, 8), (40, 40), (96, 96), (192, 128), (64, 256), (256, 256), (1, 1), (33, 7), (320, 320)):
        yield f"dims-{dim}-{dim_v}", SMALL.but(dim=dim, dim_v=dim_v, batch=1)
    for dim in (64, 128):
        yield f"train-{dim}", Case(q=4096, batch=2, heads=8, heads_kv=2, dim=dim, causal=True, left=1023)
        yield f"train-{dim}-deterministic", Case(q=2048, batch=3, heads=16, dim=dim, causal=True, deterministic=True)


def features():
    yield "no-lse", SMALL.but(lse=False)
    yield "lse-token-major", SMALL.but(d_lse=True, views={"lse": View(), "d_lse": View()})
    yield "sinks", SMALL.but(sinks=True, d_sinks=True)
    yield "sinks-of-empty-rows", SMALL.but(q=135, kv=70, sinks=True, d_sinks=True, d_lse=True)
    yield "sinks-without-keys", SMALL.but(kv=0, sinks=True, d_sinks=True, d_lse=True)
    yield "sinks-packed", Case(q=RAGGED, sinks=True, d_sinks=True, d_lse=True, deterministic=True)
    yield "empty-lse-positive", SMALL.but(q=135, kv=70, d_lse=True, empty_lse_positive=True)
    yield "merged", SMALL.but(q=135, kv=70, merged=True, d_lse=True)
    yield "one-key", Case(q=300, kv=1, dim=128)
    yield "softcap", SMALL.but(softcap=2.0)
    yield "alibi", SMALL.but(alibi="h")
    yield "alibi-by-sequence", SMALL.but(alibi="bh", causal=False, top_left=True)
    yield "alibi-causal-tiles", Case(q=700, heads=1, alibi="h", causal=True)
    yield "alibi-negative-scale", Case(q=300, heads=1, alibi="h", causal=True, left=200, scale=-0.125)
    yield "softcap-f32", Case(q=70, heads=1, dim=128, dtype="f32", softcap=2.0, data=Data(v=8.0))
    yield "alibi-far-on-both-sides", Case(q=200, kv=450, heads=4, heads_kv=1, alibi="bh", top_left=True)
    yield "dropout", SMALL.but(dropout=0.3)
    yield "dropout-on-device-packed", Case(q=RAGGED, dropout=0.5, dropout_on_device=True)
    yield "dropout-one-key", Case(q=300, kv=1, dropout=0.3)
    for axes in ("bhsd", "hsd", "bsd", "sd", "bd", "hs", ""):
        yield f"bias-{axes or 'scalar'}", SMALL.but(bias="f32", bias_axes=axes, d_bias=True)
    yield "bias-bf16-deterministic", SMALL.but(bias="bf16", bias_axes="sd", d_bias=True, deterministic=True)
    for group in (4, 8):  # pack GQA, with odd and even strides between heads
        grouped = SMALL.but(heads=2 * group, heads_kv=2, batch=1, q=41, kv=166 + group // 8, causal=False)
        yield f"alibi-group-{group}", grouped.but(alibi="bh")
        yield f"bias-group-{group}", grouped.but(bias="bf16", bias_axes="hsd")
    yield "bias-dropout", SMALL.but(bias="bf16", dropout=0.2)
    yield "alibi-dropout", SMALL.but(alibi="h", dropout=0.2, dim=128)
    yield "bias-bool", SMALL.but(bias="bool")
    yield "bias-transposed", SMALL.but(bias="f32", d_bias=True, views={"bias": View("bhds"), "d_bias": View("bhds")})
    padded = SMALL.but(q=Padded(70, (70, 33)), kv=Padded(135, (64, 130)), bias="f32", d_bias=True)
    yield "bias-padded", padded
    yield "everything", padded.but(softcap=5.0, alibi="bh", dropout=0.2, sinks=True, d_sinks=True, d_lse=True, left=50)


def lengths():
    gaps = Packed((70, 0, 129, 5), gaps=(3, 130, 0, 64), first=9, spare=200)
    yield "packed-gaps", Case(q=gaps, causal=True, d_lse=True)
    yield "packed-gaps-deterministic", Case(q=gaps, heads=2, heads_kv=1, dim=128, left=40, deterministic=True)
    yield "packed-rows-dense-keys", Case(q=RAGGED, kv=100, causal=True)
    yield "dense-rows-packed-keys", Case(q=50, kv=RAGGED, causal=True)
    for name, hint in (("low", 1), ("exact", 300), ("high", 2**29)):
        yield f"hint-{name}", Case(q=Packed((300, 5, 140)), heads=1, causal=True, hints=(hint, hint))
    yield "packed-skewed", Case(q=Packed((3000, *range(60))), heads=4, dim=128, causal=True)
    yield "paged", Case(q=3, kv=Paged((130, 0, 64, 17)), heads=4, heads_kv=2, causal=True, left=70)
    yield "paged-packed-rows", Case(q=Packed((1, 40, 1)), kv=Paged((200, 90, 1), 7, table_gap=3), causal=True)


def fp8():
    base = SMALL.but(descale="bh", out_amax=True)
    for dtype in ("e4m3", "e5m2"):
        yield f"fp8-{dtype}", base.but(dtype=dtype)
        yield f"fp8-{dtype}-saturates", base.but(dtype=dtype, out_dtype=dtype, out_scale=1e5, descale="")
        yield f"fp8-{dtype}-saturates-f16", base.but(dtype=dtype, out_dtype="f16", out_scale=1e6, descale="")
        yield f"fp8-{dtype}-cache", Case(q=2, kv=Paged((130, 40)), kv_dtype=dtype, descale="bh")
    yield "fp8-split-tail", Case(q=1, kv=62208, heads=1, dim=128, dtype="e4m3")
    yield "fp8-one-key-in-128k", Case(q=1, kv=2**17, heads=1, dtype="e4m3", data=Data(needle=13.0))


def views():
    yield "fused-kv-halves", Case(q=Packed((192, 256)), heads=8, dim=128, fused="kv")
    yield "fused-kv-halves-small", Case(q=Packed((64, 130)), fused="kv")
    yield "fused-qkv", Case(q=RAGGED, heads=4, heads_kv=2, fused="qkv", causal=True)
    for order in ("bhsd", "sbhd", "hsbd", "bhds"):
        yield f"order-{order}", SMALL.but(heads_kv=2, views={"all": View(order)})
    yield "view-gaps", SMALL.but(views={"all": View(gap=8, token_gap=24, offset=8), "lse": View(step=3, offset=1)})
    yield "view-dim-step", SMALL.but(views={"all": View(step=2)})
    for offset in (1, 2, 3):
        yield f"view-offset-{offset}", SMALL.but(views={"all": View(offset=offset)})
    for axes in ("b", "h", "s", "bsh"):
        shared = View(broadcast=axes)
        yield f"view-kv-share-{axes}", SMALL.but(heads_kv=2, views={"k": shared, "v": shared})
        yield f"view-q-share-{axes}", SMALL.but(views={"q": shared, "d_o": shared})
    yield "view-gradient-of-sum", SMALL.but(d_lse=True, views=dict.fromkeys(("d_o", "d_lse"), View(broadcast="bshd")))
    yield "view-junk-strides", Case(q=1, kv=130, heads=1, views=dict.fromkeys(("all", "lse"), View(junk=True)))


def padding_and_emptiness():
    for tokens in (1767, 1792, 1793, 1856):
        yield f"spare-capacity-{tokens}", Case(q=Packed((17, 174, 665, 911), spare=tokens - 1767), heads=1, causal=True)
    yield "spare-capacity-small", Case(q=Packed((17, 110), spare=130), dim=128)
    yield "unused-cache", Case(q=5, kv=Padded(128, (32, 64, 96, 48)))
    yield "unused-page-slots", Case(q=1, kv=Paged((13,), page_size=4))
    yield "empty-sequences", Case(q=Packed((0, 1208, 840, 0)), kv=Packed((2538, 1742, 840, 3072)), causal=True)
    yield "empty-sequences-small", Case(q=Packed((0, 130, 84, 0)), kv=Packed((253, 174, 0, 130)), causal=True)
    yield "empty-keys", Case(q=Packed((100, 300, 50)), kv=Packed((2022, 0, 540)), deterministic=True)
    yield "empty-all-sequences", Case(q=Packed((0, 0), spare=70), sinks=True, d_sinks=True)
    yield "empty-packed-tensors", Case(q=Packed((0, 0)))
    yield "empty-batch", Case(batch=0, sinks=True, d_sinks=True)
    yield "empty-packed-batch", Case(q=Packed((), spare=40))
    yield "empty-queries", Case(q=0, kv=4096, heads=1)
    keyless = Case(q=Packed((5380, 5176)), kv=Packed((5175, 1307)), top_left=True, left=1224, right=2078)
    small = keyless.but(q=Packed((700, 150)), kv=Packed((130, 600)), heads=1, left=22, right=70)
    for name, case in (("keyless-tiles", keyless), ("keyless-tiles-small", small)):
        yield name, case
        yield f"{name}-deterministic", case.but(deterministic=True)
    yield "split-tail", Case(q=1, kv=257, dim=32)


def extreme_values():
    one = Case(q=70, kv=300, heads=1)
    yield "bias-masks-first-blocks", Case(q=640, heads=1, bias="f32", bias_values="band")
    yield "logits-below-2e5", one.but(data=Data(offset=-2.5e5))
    yield "logits-below-2e5-by-bias", one.but(bias="f32", bias_values="low")
    yield "bias-lowest-row", one.but(bias="f32", bias_values="lowest_row")
    yield "logits-rise-f16", one.but(kv=700, dtype="f16", data=Data(slope=0.5))
    yield "logits-rise-and-grow-large", one.but(kv=1500, dim=128, data=Data(slope=0.25, offset=3900.0))
    yield "logits-leap", one.but(kv=2500, data=Data(q=30.0), backward=False)
    yield "logits-rise-large-values", one.but(kv=700, data=Data(slope=0.5, v=1e30))
    huge = one.but(data=Data(q=3e5, k=3e5), only_finite=FORWARD_OUTPUTS + GRADIENTS)
    yield "logits-1e11", huge.but(backward=False)
    yield "logits-1e11-gradients", huge
    for bound in (2**31 - 1, 2**31, 2**63 - 1):
        yield f"bound-{bound}", one.but(left=bound, right=bound)
    for scale in (0.0, -1.0):
        yield f"scale-{scale:g}", Case(q=200, heads=1, causal=True, scale=scale)
    long_sums = Case(q=16, kv=673, heads=1, dim=320, dim_v=1, dtype="f32", causal=True, left=196, scale=0.25)
    yield "long-sums-of-one-sign", long_sums.but(data=Data(mean=0.5), seed=4041)
    yield "lse-below-89", Case(q=704, heads=1, data=Data(offset=-110.0))
    yield "lse-below-89-small", one.but(kv=Padded(300, (200,)), dtype="f16", data=Data(offset=-110.0))


def large_counts():
    yield "grid-batch-65536", Case(q=2, kv=3, batch=65536, heads=1)
    yield "grid-heads-71280", Case(q=3, heads=71280)
    yield "grid-sequences-80000", Case(q=Packed((1, 3, 0, 2) * 20000), heads=1, causal=True)
    long = Case(q=66000, heads=1, causal=True, left=200)
    yield "scores-past-2^32", long
    yield "scores-past-2^32-dropout", long.but(dropout=0.3)


def built_masks():
    base = Case(q=200, kv=330, batch=2, heads=4, heads_kv=2, dim=32)
    for mask in (Masked(), Masked("dense", pattern="tiles"), Masked("intervals"), Masked("blocks", block=(64, 32))):
        yield f"masked-{mask.kind}", base.but(mask=mask.but(axes="bh"))
        yield f"masked-{mask.kind}-spilled", base.but(mask=mask.but(bitmaps=2), causal=True)
    masked = SMALL.but(mask=Masked(axes="b", pattern="neighbours"))
    yield "masked-bias", masked.but(bias="f32", d_bias=True, bias_axes="hsd", sinks=True, d_sinks=True, dropout=0.2)
    yield "masked-wide-tf32", masked.but(dtype="f32", dim=200, dim_v=136, scale=-0.1, tf32=True)
    yield "masked-large-lse", masked.but(dtype="f32", data=Data(offset=1e4))
    yield "masked-packed", masked.but(q=RAGGED, kv=None, deterministic=True)
    yield "masked-paged", masked.but(q=3, kv=Paged((300, 70)), causal=False)
    yield "masked-nothing", masked.but(mask=Masked("intervals", count=0), sinks=True, d_sinks=True, d_lse=True)
    yield "masked-no-keys", masked.but(kv=0)
    yield "masked-no-queries", masked.but(q=0)
    yield "masked-no-batch", masked.but(batch=0)
    yield "masked-large-lse-bf16", masked.but(data=Data(offset=1e4), sinks=True, d_sinks=True)
    tiles = Case(q=270, kv=400, heads=4, heads_kv=1, mask=Masked(pattern="tiles"), seed=4)
    for dim, dim_v in ((128, 128), (192, 128), (256, 256)):
        yield f"masked-dims-{dim}-{dim_v}", tiles.but(dim=dim, dim_v=dim_v, heads=2, deterministic=True)
    yield "masked-packed-heads", tiles.but(dim=64, causal=True, left=150)
    yield "masked-decode-256", tiles.but(q=Packed((1, 20, 2)), kv=Paged((300, 90, 64)), dim=256, kv_dtype="e4m3")
    yield "masked-decode", tiles.but(q=5, kv=700, heads=8, heads_kv=2, left=333, mask=tiles.mask.but(axes="h"))


GROUPS = (
    tile_edges,
    masks_and_heads,
    built_masks,
    features,
    lengths,
    fp8,
    views,
    padding_and_emptiness,
    extreme_values,
    large_counts,
)
CASES = {name: case for group in GROUPS for name, case in group()}

# Offsets past 2^31 elements. Each takes gigabytes of addresses, so they run one after another.
FAR_CASES = {
    "far-batch": Case(q=130, batch=3, causal=True, fused="qkv", views={"all": View(far="b")}),
    "far-batch-stride": Case(q=130, batch=2, causal=True, fused="qkv", views={"all": View(far="b")}),
    "far-token": Case(q=Packed((100, 40)), fused="qkv", views={"all": View(far="s")}),
    "far-head": Case(q=70, heads=3, views=dict.fromkeys(("k", "dq", "o"), View("hbsd", far="h"))),
    "far-lse": SMALL.but(d_lse=True, views=dict.fromkeys(("lse", "d_lse"), View("bhsd", far="b"))),
    "far-bias": SMALL.but(bias="bf16", d_bias=True, views=dict.fromkeys(("bias", "d_bias"), View("sbhd", far="s"))),
    "far-bias-2^32": SMALL.but(bias="bool", views={"bias": View("sbhd", far="s", reach=2**32 + 2**28)}),
    "far-page": Case(q=2, kv=Paged((100, 60)), fused="kv", views={"k": View(far="b")}),
}
