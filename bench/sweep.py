"""Draws problems from a seed, so that speed is also measured where nobody has tuned."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

from bench.shapes import Shape

SWEEP = "sweep"
COUNT = 48
TOKENS = 100, 32768
WINDOWS = 128, 8191
MOST_HEADS = 64
BATCH_TOKENS = 1024, 32768  # what a batch is filled to

# Of one forward. They keep a sweep's timing to seconds.
MOST_FLOP = 2e12
MOST_BYTES = 7e8

# Every sweep has the items of each list in these shares.
MASKS = ("dense", "causal", "window")
LAYOUTS = ("square", "square", "packed", "chunk")  # a chunk has fewer queries than keys
GROUPS = range(1, 9)
DIMS = (64, 64, 64, 80, 96, 128, 128, 128, 128, 192, 256, 256)

# The sweep of calls to scaled_dot_product_attention has these.
SDPA_SWEEP = "sdpa-sweep"
SDPA_KINDS = ("dense", "causal", "padding", "causal_padding", "left_padding", "learned_bias")
SDPA_TOKENS = ((8, 64), (8, 64), (65, 256), (257, 4096))  # each kind has each range twice
SDPA_DTYPES = ("bf16", "bf16", "fp16", "fp32")
SDPA_DIMS = (16, 24, 32, 32, 40, 48, 64, 64, 64, 80, 128, 128)
SDPA_BATCH_TOKENS = 2048, 262144
MOST_SDPA_PAIRS = 1e9  # torch may keep a number for each

# The sweep of a server's steps over a paged cache has these.
PAGED_SWEEP = "paged-sweep"
PAGED_STEPS = ("prompts", "chunks", "mixed", "mixed", "decodes", "drafts")
PAGED_MASKS = ("causal", "causal", "causal", "window")
PAGED_GROUPS = (1, 2, 4, 4, 6, 8, 8, 16)
PAGED_DIMS = (64, 128, 128, 256)
PAGE_SIZES = (16, 16, 32, 64, 64, 256)
CHUNK_TOKENS = 128, 4096
DECODES = 4, 128
MOST_PAGED_BYTES = 1.5e9

T = TypeVar("T")


def _dealt(r: random.Random, items: Sequence[T]) -> list[T]:
    return r.sample(list(items) * (COUNT // len(items)), COUNT)


def draw_sweep(seed: int) -> list[Shape]:
    r = random.Random(seed)
    forms = _dealt(r, [(mask, layout) for mask in MASKS for layout in LAYOUTS])
    shapes = []
    for index, ((mask, layout), group, dim) in enumerate(zip(forms, _dealt(r, GROUPS), _dealt(r, DIMS), strict=True)):
        while True:
            shape = _draw(r, f"{seed}.{index:02}", mask, layout, group, dim)
            if shape.flop("fwd") <= MOST_FLOP and shape.bytes("fwd") <= MOST_BYTES:
                break
        shapes.append(shape)
    return shapes


def draw_sdpa_sweep(seed: int) -> list[Shape]:
    r = random.Random(seed)
    forms = _dealt(r, [(kind, tokens) for kind in SDPA_KINDS for tokens in SDPA_TOKENS])
    shapes = []
    for index, (form, dtype, dim) in enumerate(zip(forms, _dealt(r, SDPA_DTYPES), _dealt(r, SDPA_DIMS), strict=True)):
        while True:
            shape = _draw_sdpa(r, f"{seed}.{index:02}", *form, dtype, dim)
            pairs = shape.tokens_q * shape.heads_q * shape.seq_kv
            if pairs <= MOST_SDPA_PAIRS and shape.bytes("fwd") <= MOST_BYTES:
                break
        shapes.append(shape)
    return shapes


def draw_paged_sweep(seed: int) -> list[Shape]:
    r = random.Random(seed)
    forms = _dealt(r, [(step, mask) for step in PAGED_STEPS for mask in PAGED_MASKS])
    others = zip(_dealt(r, PAGED_GROUPS), _dealt(r, PAGED_DIMS), _dealt(r, PAGE_SIZES), strict=True)
    shapes = []
    for index, (form, sizes) in enumerate(zip(forms, others, strict=True)):
        while True:
            shape = _draw_paged(r, f"{seed}.{index:02}", *form, *sizes)
            if shape.flop("fwd") <= MOST_FLOP and shape.bytes("fwd") <= MOST_PAGED_BYTES:
                break
        shapes.append(shape)
    return shapes


SWEEPS = {SWEEP: draw_sweep, SDPA_SWEEP: draw_sdpa_sweep, PAGED_SWEEP: draw_paged_sweep}


def _spread(r: random.Random, low: int, high: int) -> int:
    """Each doubling from low to high is as likely as any other."""
    return round(math.exp(r.uniform(math.log(low), math.log(high))))


def _length(r: random.Random, low: int, high: int) -> int:
    """Half are powers of two, where the range has one."""
    length = _spread(r, low, high)
    power = 2 ** round(math.log2(length))
    return power if r.random() < 0.5 and low <= power <= high else length


def _draw(r: random.Random, label: str, mask: str, layout: str, group: int, dim: int) -> Shape:
    # The width counts a query's own key. A window hides at least a third of the longest sequence.
    left = _length(r, WINDOWS[0] + 1, WINDOWS[1] + 1) - 1 if mask == "window" else -1
    shortest = max(TOKENS[0] * (1 if layout == "square" else 2), left * 3 // 2)
    keys = _length(r, shortest, TOKENS[1])
    queries = _length(r, TOKENS[0], keys * 3 // 4) if layout == "chunk" else keys
    heads_kv = _spread(r, 1, MOST_HEADS // group)
    tokens = _spread(r, *BATCH_TOKENS)
    lengths = [keys] if layout == "packed" else []
    while lengths and (len(lengths) < 2 or sum(lengths) < tokens):
        lengths.append(_spread(r, TOKENS[0], keys - 1))
    r.shuffle(lengths)
    batch = len(lengths) or max(1, tokens // keys)
    size = {"square": f"s{keys}", "packed": f"packed{keys}", "chunk": f"q{queries}-kv{keys}"}[layout]
    name = f"{label}-b{batch}-{size}-h{heads_kv * group}/{heads_kv}-d{dim}-{f'w{left}' if left >= 0 else mask}"
    sizes = batch, heads_kv * group, heads_kv, queries, keys, dim, dim
    return Shape(
        SWEEP, name, ("fwd", "bwd"), "bf16", *sizes, left, -1 if mask == "dense" else 0, lengths=tuple(lengths)
    )


def _draw_sdpa(r: random.Random, label: str, kind: str, tokens: tuple[int, int], dtype: str, dim: int) -> Shape:
    """Left padding is that of a decode."""
    keys, heads = _length(r, *tokens), _spread(r, 2, 32)
    queries, passes = (1, ("fwd",)) if kind == "left_padding" else (keys, ("fwd", "bwd"))
    batch = max(1, _spread(r, *SDPA_BATCH_TOKENS) // keys)
    name = f"{label}-b{batch}-s{keys}-h{heads}-d{dim}-{dtype}-{kind}"
    sizes = batch, heads, heads, queries, keys, dim, dim
    pattern, right = "" if kind in ("dense", "causal") else kind, 0 if kind == "causal" else -1
    return Shape(SDPA_SWEEP, name, passes, dtype, *sizes, window_right=right, pattern=pattern, interface="sdpa")


def _draw_paged(r: random.Random, label: str, step: str, mask: str, group: int, dim: int, page_size: int) -> Shape:
    """A prompt has no earlier keys, and a chunk has. Drafts are decodes of a few tokens each."""
    left = _length(r, WINDOWS[0], WINDOWS[1] + 1) - 1 if mask == "window" else -1
    heads_kv, context = _spread(r, 1, min(MOST_HEADS // group, 16)), _length(r, 1024, TOKENS[1])
    prefills = [_length(r, *CHUNK_TOKENS) for _ in range(0 if step in ("decodes", "drafts") else r.randint(1, 4))]
    decodes = 0 if step in ("prompts", "chunks") else _spread(r, *DECODES)
    queries = prefills + [r.randint(2, 8) if step == "drafts" else 1] * decodes
    keys = [count + (0 if step == "prompts" else r.randint(context // 8, context)) for count in queries]
    heads, band = f"h{heads_kv * group}/{heads_kv}", f"w{left}" if left >= 0 else mask
    name = f"{label}-{step}-b{len(keys)}-q{sum(queries)}-kv{max(keys)}-{heads}-d{dim}-page{page_size}-{band}"
    sizes = len(keys), heads_kv * group, heads_kv, max(queries), max(keys), dim, dim, left, 0, page_size
    return Shape(PAGED_SWEEP, name, ("fwd",), "bf16", *sizes, tuple(queries) if prefills else (), tuple(keys))
