"""Each illegal spec fails to compile, with its own message. The kernels are C, so the host's compiler can tell."""

import functools
import re
import subprocess

import pytest

from tests.harness.binding import BUILD, ROOT

HEAD_DIM, SHARED = "unsupported head dim", "too much shared memory"
MMA_FP8 = "TARGET=89 IN_DTYPE=4 DIM_QK=64 DIM_V=64 WARP_ROWS=16"

# By kernel: changes to the constants of its family's first variant, and the one message that they must cause.
ILLEGAL = {
    "mma/forward.cu": [
        ("DIM_QK=40", HEAD_DIM),
        ("DIM_QK=288 WARP_ROWS=16 BLOCK_N=32 STAGES=1", HEAD_DIM),
        ("DIM_QK=32 DIM_V=64", HEAD_DIM),
        ("STAGES=3", "there are one or two stages"),
        ("DIM_QK=160 DIM_V=160 WARP_ROWS=32 STAGES=1", "a warp's rows of o must fit in its registers"),
        ("BLOCK_N=256", "a row's mask must fit in one word"),
        ("DIM_QK=256 DIM_V=256 WARP_ROWS=16 BLOCK_N=64 STAGES=2", SHARED),
        (f"{MMA_FP8} DIM_QK=96", HEAD_DIM),
        (f"{MMA_FP8} WARP_ROWS=32", "in FP8 a warp has one strip"),
        (f"{MMA_FP8} BLOCK_N=48", "a row's mask must fit in one word"),
        (f"{MMA_FP8} DIM_QK=256 DIM_V=256 BLOCK_N=128", SHARED),
    ],
    "mma/dqdkdv.cu": [
        ("DIM_QK=48", HEAD_DIM),
        ("STAGES=3", "there are one or two stages"),
        ("DIM_QK=96 PAIR_KEYS=48 QUERIES=32", "a warp's rows of dK must fit in its registers"),
        ("QUERIES=96", "a step has 32 or 64 queries"),
        ("DIM_QK=256 DIM_V=256 PAIR_KEYS=16 QUERIES=32 STAGES=2", SHARED),
    ],
    "mma/gradients_f32.cu": [("DIM=48", HEAD_DIM), ("DIM=128 STAGES=2", SHARED)],
    "mma/convert_dq.cu": [("DIM_QK=288", HEAD_DIM), ("QUERIES=16", "a step has 32 or 64 queries")],
    "dbias/batch_dbias.cu": [("DIM=128", HEAD_DIM), ("SCORES=3", "it takes a staged bias, and perhaps dropout")],
    "short/forward.cu": [("DIM=48", HEAD_DIM), ("TOKENS=128", "a row's scores must fit in registers")],
    "short/backward.cu": [
        ("SCORES=4", "only a bias is held from one item to the next"),
        ("TOKENS=64 DIM=128 STAGES=2", SHARED),
    ],
    "dbias/dbias.cu": [("SCORES=0", "dBias needs a bias"), ("SCORES=8", "dBias needs a bias")],
    "hopper/forward.cu": [
        ("DIM_QK=72", HEAD_DIM),
        ("CONSUMERS=1", "registers are shared out among two or three consumers"),
        ("BLOCK_N=128 CONSUMERS=3 SKEW=2", "a TMA box has at most 256 rows"),
        ("MASKED=1 BLOCK_N=80 SKEW=0", "under a mask a block is one or two cells"),
        ("SKEW=1 SCORES=1", "skew serves no score feature"),
        ("BLOCK_N=144 SKEW=0", "a row's mask must fit in one word"),
        ("DIM_QK=256 DIM_V=256 CONSUMERS=2 BLOCK_N=128 SKEW=0", SHARED),
    ],
    "hopper/forward_fp8.cu": [
        ("DIM_QK=96", HEAD_DIM),
        ("BLOCK_N=48", "a product takes 32 keys, and a row's mask must fit in one word"),
        ("BLOCK_N=160", "a product takes 32 keys, and a row's mask must fit in one word"),
        ("DIM_QK=256 DIM_V=256 CONSUMERS=3 BLOCK_N=128", SHARED),
    ],
    "hopper/backward.cu": [("DIM_QK=72", HEAD_DIM), ("DIM_QK=128 DIM_V=64", "narrow head dims share one width")],
    "hopper/key_gradients.cu": [("DIM_QK=192 DIM_V=256", HEAD_DIM), ("DIM_QK=208 DIM_V=264", HEAD_DIM)],
    "hopper/query_gradients.cu": [("DIM_QK=128", HEAD_DIM), ("DIM_QK=256 DIM_V=256 BLOCK_N=96", SHARED)],
    "blackwell/forward.cu": [
        ("TARGET=100 K_DIM=1 PRODUCT_K=64", "only sm_107 has k_dim; other chips give wrong results with it"),
        ("TARGET=103 K_DIM=1 PRODUCT_K=64", "only sm_107 has k_dim; other chips give wrong results with it"),
        ("TARGET=107 K_DIM=1 PRODUCT_K=32", "a product has a k of 64 with k_dim, and of 32 without"),
        ("TARGET=107 K_DIM=0 PRODUCT_K=64", "a product has a k of 64 with k_dim, and of 32 without"),
        ("TARGET=107 K_DIM=1 PRODUCT_K=64 OUT_DTYPE=3 KV_STAGES=9", SHARED),
        ("TARGET=107 K_DIM=1 PRODUCT_K=64 OUT_DTYPE=2 KV_STAGES=9", SHARED),
        ("OUT_DTYPE=4 KV_STAGES=11", SHARED),
        ("KV_STAGES=1", "the KV ring needs two stages"),
    ],
    "decode/decode.cu": [("DIM=96", HEAD_DIM), ("DIM=256 WORKER_WARPS=128", SHARED)],
    "wide/hopper.cu": [
        ("DIM_QK=576", HEAD_DIM),
        ("LATENT=1", "only a forward reads a cache, and only a cache holds latents"),
        ("PAIRED=0 CACHED=1 LATENT=1 DIM_QK=576 HELD=2", SHARED),
        ("PAIRED=0 CACHED=1 MASKED=1", "its loaders neither widen a cache nor walk its mask"),
        ("MASKED=1", "a pair shares the loads of TMA, under a band alone"),
    ],
    "wide/mma.cu": [
        ("DIM_V=256", HEAD_DIM),
        ("CACHED=1 RESULT=1", "only a forward reads a cache, and only a cache holds latents"),
    ],
    "score/score_pass.cu": [("DIM=80", HEAD_DIM), ("SCORES=0", "the hook must leave whole logits")],
    "score/ograd_dot_o.cu": [("TILE_ROWS=48", "unsupported height of a tile of stats")],
}
WITHOUT_A_SHAPE = {
    "work/schedule.cu",
    "dbias/sum_bias.cu",
    "mask/pack_mask.cu",
    "score/align_bias.cu",
    "score/sum_sinks.cu",
    "hopper/sum_parts.cu",
    "hopper/order_items.cu",
    "decode/combine.cu",
    "decode/merge.cu",
    "append/append.cu",
    "mask/build_mask.cu",
    "mask/guard.cu",
}


@functools.cache
def first_variants():
    listing = subprocess.run([BUILD / "lint" / "kernel_flags"], check=True, capture_output=True, text=True).stdout
    return {
        path: dict(macro.removeprefix("-D").split("=") for macro in macros)
        for path, *macros in map(str.split, reversed(listing.splitlines()))
    }


def compile_kernel(path, changes=""):
    changed = dict(change.split("=") for change in changes.split())
    assert set(changed) <= set(first_variants()[path]), "the family has no such constant"
    macros = [f"-D{macro}={value}" for macro, value in (first_variants()[path] | changed).items()]
    command = ["gcc", "-xc", "-std=gnu11", "-fsyntax-only", "-Itests/sim/device", "-Ikernels", *macros]
    return subprocess.run([*command, f"kernels/{path}"], cwd=ROOT, capture_output=True, text=True, check=False)


def test_every_family_is_here():
    assert set(first_variants()) == set(ILLEGAL) | WITHOUT_A_SHAPE


@pytest.mark.parametrize("path", ILLEGAL)
def test_the_unchanged_spec_compiles(path):
    result = compile_kernel(path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("path", "changes", "message"), [(path, *row) for path in ILLEGAL for row in ILLEGAL[path]])
def test_an_illegal_spec_is_rejected(path, changes, message):
    result = compile_kernel(path, changes)
    assert result.returncode != 0
    assert re.findall(r'static assertion failed: "(.*)"', result.stderr.replace("\\'", "'"))[:1] == [message]
