"""Random problems with the shapes of generation: few queries, large groups, and long keys of uneven lengths."""

import random

from tests.harness.case import FP8, Paged
from tests.harness.random_cases import (
    KINDS,
    chance,
    draw_band,
    draw_length,
    draw_lengths,
    draw_profile,
    draw_side,
    draw_values,
    draw_views,
    first_served,
)
from tests.harness.support import GPU_DIMS, WIDE_DIMS, Support

SUPPORT = Support(
    ("bf16", "f16"), (*GPU_DIMS, *(64, 128) * 12, 256, 256), frozenset(("dim_v", "softcap", "alibi", "batch_invariant"))
)
WIDE_SUPPORT = SUPPORT.but(dims=WIDE_DIMS)
GROUPS = (1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 40, 71)
PAGE_SIZES = (1, 2, 3, 7, 16, 16, 24, 64, 100, 256, 1000)


def draw_queries(rng, batch, longest_chunk):
    """One each, a few each, or decodes among prefill chunks."""
    kind = rng.choice(("one", "one", "few", "mix"))
    if kind == "mix":
        lengths = tuple(draw_length(rng, longest_chunk) if chance(rng, 0.3) else 1 for _ in range(batch))
        return draw_side(rng, "packed", lengths)
    lengths = draw_lengths(rng, batch, 1 if kind == "one" else rng.randint(2, 16))
    return draw_side(rng, rng.choice(("dense", "dense", "padded", "packed")), lengths)


def draw_shape(rng, case, on_gpu, seed):
    """On a GPU every tenth problem has several items for each of an H100's 528 workers."""
    crowded = on_gpu and seed % 10 == 5
    batch = rng.randint(200, 400) if crowded else rng.randint(1, 40 if on_gpu else 5)
    keys = rng.choice((60, 140)) if crowded else rng.choice((90, 700, 3000, 12000) if on_gpu else (90, 400, 900))
    lengths = list(draw_lengths(rng, batch, draw_length(rng, keys if chance(rng, 0.5) else keys // 8)))
    lengths[rng.randrange(batch)] = draw_length(rng, keys, keys // 2)
    kv_heads = 8 if crowded else rng.choice((1, 2, 3, 8, 10) if on_gpu else (1, 2, 3))
    pages = Paged(tuple(lengths), rng.choice(PAGE_SIZES[:-3] if crowded else PAGE_SIZES), rng.randint(1, 3))
    return case.but(
        q=draw_queries(rng, batch, 300 if on_gpu else 70),
        kv=pages.but(table_gap=rng.choice((0, 0, 5))),
        heads=kv_heads * rng.choice(GROUPS),
        heads_kv=kv_heads,
        **draw_band(rng, max(lengths)) | {"top_left": chance(rng, 0.1)},
    )


def is_affordable(case, on_gpu):
    rows = sum(case.lengths(case.q)) * case.heads
    pairs = sum(q * kv for q, kv in zip(case.lengths(case.q), case.lengths(case.keys), strict=True)) * case.heads
    padded = case.sequences * max(case.lengths(case.keys)) * case.kv_heads * max(case.dim, case.v_dim)  # the oracle's K
    return (rows <= 2**16 and pairs <= 2**24 and padded <= 2**25) if on_gpu else (rows <= 600 and pairs <= 2**17)


def draw_wide_profile(rng, kind):
    """Half are MLA's, and half are plain, since those have a kernel of their own on Hopper."""
    profile = draw_profile(rng, WIDE_SUPPORT, kind)
    if chance(rng, 0.5):
        profile = profile.but(dim=rng.choice((576, 576, 576, 544, 520)), dim_v=rng.choice((512, 512, 512, 256, 496)))
    return profile.but(softcap=0.0, alibi=None) if chance(rng, 0.5) else profile


def decode_case(backend, seed, profiles, wide=False):
    """The seeds share `profiles` mixes of dtype, head dims and features, which bounds the kernels to compile."""
    rng, on_gpu, kind = random.Random(f"decode {seed}"), backend.device == "cuda", KINDS["paged"]

    def draw():
        shared = random.Random(f"decode profile {rng.randrange(profiles)}")
        profile = (draw_wide_profile(shared, kind) if wide else draw_profile(shared, SUPPORT, kind)).but(seed=seed)
        if chance(shared, 0.3) and (profile.dim | profile.v_dim) % 16 == 0:
            profile = profile.but(kv_dtype=shared.choice(FP8), descale=rng.choice((None, "", "bh")))
        while not is_affordable(case := draw_shape(rng, profile, on_gpu, seed), on_gpu):
            pass
        hints = rng.choice((0, 1, *[max(case.lengths(case.q))] * 2)), 0
        case = case.but(**draw_values(rng, case, SUPPORT) | {"hints": hints})
        case = case.but(**draw_views(rng, case))
        return case.but(latent=wide and case.v_dim <= case.dim and not case.fused and chance(rng, 0.7))

    return first_served(backend, kind, draw)
