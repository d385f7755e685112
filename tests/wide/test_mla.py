"""Wide heads over a cache: MLA, chosen keys, and the inputs that broke other libraries' MLA."""

import math

import pytest
import torch

from tests.decode.problems import decode_case
from tests.decode.test_decode import companies, judged, rows_of
from tests.decode.test_faults import BAD
from tests.decode.test_merge import Merge
from tests.engines.spoiling import check_spoilt, refused
from tests.engines.suites import SCALE
from tests.engines.support import over_backends
from tests.harness import binding
from tests.harness.case import Case, Data, Masked, Packed, Padded, Paged
from tests.harness.memory import bits
from tests.harness.problem import Problem, check
from tests.sim import simulator
from tests.wide.test_wide import ENGINES

# The count of random problems, the profiles among them, and the first seed.
RANDOM = {"gpu-hopper": (200, 30, 0), "gpu-mma": (100, 15, 1000), "sim-hopper": (4, 1, 0), "sim-mma-80": (3, 1, 100)}

LATENT = {"heads_kv": 1, "dim": 576, "dim_v": 512, "latent": True}
MLA = Case(q=1, kv=Paged((300, 0, 33, 130), 64), heads=16, causal=True, **LATENT)
CASES = {
    "decode": MLA,
    "128-heads-and-a-draft": MLA.but(q=2, heads=128, kv=Paged((200, 70), 64)),
    "chunks-among-decodes": MLA.but(q=Packed((1, 0, 33, 9), spare=3), heads=5, kv=MLA.kv.but(page_size=7)),
    "its-own-v": MLA.but(latent=False),
    "v-is-k": MLA.but(dim=512, sinks=True, left=128),
    "dense-cache": MLA.but(kv=Padded(150, (150, 0, 31)), backward=False),
    "chosen-keys": MLA.but(kv=Paged((140, 140, 3), 1), causal=False),
    "runs": MLA.but(q=Packed((5,)), kv=Paged((8300,), 256), data=Data(slope=0.004), batch_invariant=True),
}
GPU_CASES = {
    "2048-chosen-keys": MLA.but(kv=Paged((2048,) * 24, 1), heads=128, causal=False),
    "a-share-for-each-item": MLA.but(kv=Paged((700,) * 64, 64), heads=128),
    "long-prefill": MLA.but(q=Packed((600, 1, 300)), kv=Paged((600, 5000, 4000), 64)),
    "mask": MLA.but(q=3, mask=Masked(axes="bh")),
    "every-score-feature": MLA.but(q=3, softcap=2.0, alibi="bh", kv_dtype="e5m2", descale="bh"),
}


def seeds(backend):
    count, _, first = RANDOM[backend.name]
    return [(first + index,) for index in range(math.ceil(count * SCALE))]


@over_backends("seed", seeds, tuple(RANDOM))
def test_random(backend, seed):
    assert check(decode_case(backend, seed, RANDOM[backend.name][1], wide=True), backend) == ["forward"]


@over_backends("name", lambda backend: [(x,) for x in CASES | (GPU_CASES if backend.marker == "gpu" else {})], ENGINES)
def test_case(backend, name):
    judged((CASES | GPU_CASES)[name], backend)


@over_backends(prefixes="sim-mma-120")
def test_a_latent_is_loaded_once(backend):
    """With v out of the kernel's reach, only a run whose v lies elsewhere notices."""
    with simulator.patched("wide/shape.h", r"&call->k : &call->v", "&call->k : &call->q"):
        judged(MLA, backend)
        with pytest.raises(AssertionError):
            judged(MLA.but(latent=False), backend)


@over_backends(prefixes=ENGINES)
def test_one_plan_serves_both_kinds_of_v(backend):
    plan = judged(MLA, backend).plans["forward"]
    problem = Problem(MLA.but(latent=False), backend)
    problem.prepare("forward", plan)
    problem.run("forward")
    problem.judge("forward", problem.expect(("forward",)))


@over_backends("queries keys", lambda backend: [(1, 700), (21, 140)], ENGINES)
def test_a_sequence_has_the_same_bits_in_any_company(backend, queries, keys):
    options, alone = MLA.but(heads=4, sinks=True, batch_invariant=True, backward=False), None
    for shape, place in companies(queries, keys):
        problem = Problem(options.but(**shape), backend)
        alone = alone or problem
        problem.tensors["sinks"].copy_(alone.tensors["sinks"])
        for name in "qk":
            problem.tensors[name][rows_of(problem, name, place)] = alone.tensors[name][rows_of(alone, name, 0)]
        problem.run("forward")
        for name in ("o", "lse"):
            ours, theirs = (bits(p.tensors[name])[rows_of(p, name, at)] for p, at in ((problem, place), (alone, 0)))
            assert torch.equal(ours, theirs), f"{name} differs in {shape}"


FAULTS = ("pages", "every-page", "pages-of-a-prefill", "pages-uncut", "wild-lengths", "queries-fall")


@over_backends("kind", lambda backend: [(kind,) for kind in FAULTS], ENGINES)
def test_bad_pages_and_lengths_give_nan_and_the_next_call_is_refused(backend, kind):
    check_spoilt(BAD[kind].on(BAD[kind].case.but(heads=4, **LATENT)), backend)


# ---- What broke others ----


@over_backends("heads", lambda backend: [(4,), (12,), (32,)], ENGINES[:3])
def test_any_head_count_over_fp8_latents_with_one_descale(backend, heads):
    """The descale is no power of two, and the oracle takes each head alone."""
    problem = Problem(MLA.but(heads=heads, kv_dtype="e4m3", descale=""), backend)
    problem.struct.v_descale = problem.struct.k_descale
    problem.tensors["v_descale"].copy_(problem.tensors["k_descale"])
    problem.run("forward")
    problem.judge("forward", problem.expect(("forward",)))


@over_backends(prefixes=ENGINES)
def test_the_entries_after_a_query_s_chosen_keys_select_nothing(backend):
    problem = Problem(CASES["chosen-keys"], backend)
    expected, table = problem.expect(("forward",)), problem.tensors["page_table"][:, 0, 0]
    table[:, 140:], table[2, 3:] = 2**31 - 1, -1
    problem.run("forward")
    problem.judge("forward", expected)
    table[2, 1] = -1
    problem.run("forward")
    assert problem.tensors["o"][2].isnan().all() and problem.tensors["o"][:2].isfinite().all()
    refused(problem, "forward", binding.INVALID, r"earlier call.*page_table\[2, 1\] is -1")


@over_backends(prefixes=ENGINES)
def test_chunks_of_a_context_merge_to_the_whole(backend):
    """One sequence has no keys in the second chunk, and one has none at all."""
    problem = Problem(MLA.but(causal=False), backend)
    x, expected = problem.tensors, problem.expect(("forward",))
    merge, lengths = Merge(backend, tuple(x["o"].shape), ("bf16",) * 3), x["seqlens_kv"].clone()
    for part, used in (("a", lengths.clamp(max=128)), ("b", (lengths - 128).clamp(min=0))):
        x["seqlens_kv"].copy_(used)
        problem.run("forward")
        for name in ("o", "lse"):
            merge.tensors[f"{name}_{part}"].copy_(x[name])
        x["page_table"].copy_(x["page_table"].roll(-2, 3))
    assert backend.watch(merge.call, merge.buffers, 0) == []
    for name in ("o", "lse"):
        x[name].copy_(merge.tensors[name])
    problem.judge("forward", expected)


@over_backends(prefixes=ENGINES)
def test_a_window_that_is_not_causal_covers_all_splits(backend):
    judged(MLA.but(q=9, kv=Paged((1100,), 64), heads=2, causal=False, left=333), backend)


@over_backends(prefixes=ENGINES)
def test_drafts_that_see_only_the_prefix(backend):
    judged(MLA.but(q=5, causal=False), backend)
