"""With batch_invariant, a token has the same bits however its prompt is cut into chunks, and when it is decoded."""

import itertools
import math
import random

import torch

from tests.decode.test_decode import ONE_ENGINE, judged, rows_of
from tests.engines.suites import SCALE
from tests.engines.support import over_backends
from tests.harness.case import FP8, Case, Data, Packed, Paged
from tests.harness.memory import bits
from tests.harness.problem import Problem
from tests.harness.random_cases import chance, draw_length
from tests.sim import simulator

PROMPT = Case(q=150, kv=230, heads=4, heads_kv=1, causal=True, batch_invariant=True, backward=False)
RUN = 8192


def same_bits_in_chunks(case, cuts, backend, page_size=16):
    """Each chunk becomes a sequence of one paged batch, with the keys up to its last query."""
    whole = judged(case, backend)
    chunks = list(itertools.pairwise([0, *cuts, case.q]))
    keys = tuple(case.kv - case.q + end for _, end in chunks)
    cut = Problem(case.but(q=Packed(tuple(end - begin for begin, end in chunks)), kv=Paged(keys, page_size)), backend)
    for name in whole.tensors.keys() & {"sinks", "alibi_slopes", "k_descale", "v_descale"}:
        distinct = tuple(map(slice, whole.places[name].distinct_shape))
        cut.tensors[name][distinct] = whole.tensors[name][distinct]
    for index, (begin, end) in enumerate(chunks):
        for name, part in ("q", slice(begin, end)), ("k", slice(keys[index])), ("v", slice(keys[index])):
            bits(cut.tensors[name])[rows_of(cut, name, index)] = bits(whole.tensors[name])[0, part]
    cut.run("forward")
    return all(torch.equal(bits(cut.tensors[name]), bits(whole.tensors[name])) for name in ("o", "lse"))


CASES = {
    "steep": (PROMPT.but(data=Data(q=4.0), sinks=True), (1, 2, 37, 100, 103, 149)),
    "window": (PROMPT.but(left=70, data=Data(q=4.0)), (5, 6, 71, 140)),
    "end-of-a-run": (PROMPT.but(q=24, kv=2 * RUN + 11, heads=2, dtype="f16"), (3, 12, 13, 14)),
    "window-leaves-a-run": (PROMPT.but(q=24, kv=2 * RUN + 120, left=RUN + 108, heads=2, dtype="f16"), (7, 11, 12, 13)),
}


@over_backends("name", lambda backend: [(name,) for name in CASES], ONE_ENGINE)
def test_case(backend, name):
    assert same_bits_in_chunks(*CASES[name], backend)


def draw_prompt(rng, on_gpu):
    keys = draw_length(rng, rng.choice((300, 3000, 3 * RUN)) if on_gpu else 400, 20)
    kv_heads, group = rng.choice((1, 2)), rng.choice((1, 2, 3, 4, 8, 12))
    return PROMPT.but(
        q=draw_length(rng, min(keys, 300 if on_gpu else 90), 20),
        kv=keys,
        heads=kv_heads * group,
        heads_kv=kv_heads,
        dim=rng.choice((48, 64, 96, 128, 128, 256)),
        dtype=rng.choice(("bf16", "f16")),
        left=draw_length(rng, keys) if chance(rng, 0.5) else None,
        sinks=chance(rng, 0.3),
        softcap=rng.choice((0.0, 0.0, 5.0)),
        alibi=rng.choice((None, None, "h")),
        data=rng.choice((Data(), Data(q=4.0))),
        seed=rng.randrange(1000),
        **({"kv_dtype": rng.choice(FP8), "descale": ""} if chance(rng, 0.25) else {}),
    )


def seeds(backend):
    return [(seed,) for seed in range(math.ceil((40 if backend.marker == "gpu" else 2) * SCALE))]


@over_backends("seed", seeds, ONE_ENGINE)
def test_random(backend, seed):
    rng = random.Random(f"chunks {seed}")
    case = draw_prompt(rng, backend.marker == "gpu")
    cuts = sorted({*rng.sample(range(1, case.q), 4), case.q - 2, case.q - 1})
    assert same_bits_in_chunks(case, cuts, backend, rng.choice((1, 16, 48, 64)))


@over_backends(prefixes="sim-hopper")
def test_a_reference_that_follows_other_rows_is_noticed(backend):
    with simulator.patched("decode/decode.cu", r"INVARIANT \? 0.0f : 6.0f", "6.0f"):
        assert not same_bits_in_chunks(*CASES["steep"], backend)
