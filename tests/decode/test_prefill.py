"""Prefill over a paged cache, alone and among decodes. The random problems are the kind "prefill" of tests/engines."""

import itertools

import pytest
import torch

from tests.decode.test_decode import DEVICES, ONE_ENGINE, judged, rows_of
from tests.engines import suites
from tests.engines.spoiling import LARGEST_INT, WHOLE_CALL, Bad, check_spoilt, listed
from tests.engines.support import over_backends
from tests.harness.case import FP8, Case, Data, Masked, Packed, Padded, Paged, View
from tests.harness.memory import TORCH_TYPES, bits
from tests.harness.problem import Problem
from tests.sim import simulator
from tests.sim.test_large_device import large

HOPPER = ("gpu-hopper", "sim-hopper")

# A chunk, a decode, an unused sequence, drafts, and a whole prompt.
STEP = Case(q=Packed((150, 1, 0, 9, 100), spare=5), kv=Paged((411, 300, 20, 90, 100)), heads=4, heads_kv=1, causal=True)
CHUNKS = STEP.but(q=130, kv=Paged((384, 133)))
CASES = {
    "mixed": STEP.but(sinks=True),
    "padded": STEP.but(q=Padded(160, STEP.q.lengths), lse=False),
    "no-decodes": STEP.but(q=Packed((150, 100)), kv=Paged((411, 100))),
    "only-decodes": STEP.but(q=Packed((1, 1, 0, 9, 2), spare=300)),
    "a-hint-too-small": STEP.but(hints=(1, 1)),
    "window": STEP.but(left=100, sinks=True),
    "fewer-keys-than-queries": STEP.but(kv=Paged((40, 0, 20, 3, 0))),
    "top-left": STEP.but(top_left=True),
    "not-causal": CHUNKS.but(causal=False, scale=-0.2),
    "falling-logits-and-alibi": STEP.but(alibi="bh", left=200, data=Data(q=3.0)),
    "mask": STEP.but(mask=Masked(pattern="tiles"), kv=STEP.kv.but(page_size=64), dim=128),
    "more-sequences-than-threads": STEP.but(q=Packed((1, 0, 0) * 350 + (100,)), kv=Paged((3, 0, 5) * 350 + (120,))),
    **{f"pages-of-{size}": CHUNKS.but(kv=CHUNKS.kv.but(page_size=size), dim=128) for size in (1, 24, 48, 64, 256)},
    **{
        f"k-then-v-{''.join(order)}": CHUNKS.but(
            fused="kv", fused_axis="d", heads_kv=2, views={"k": View("".join(order) + "d")}
        )
        for order in itertools.permutations("bsh")
    },
    "far-pages": CHUNKS.but(fused="kv", views={"k": View(far="b")}),
    # Rows see from their window's start to the last key, however the keys are split.
    "left-bound-alone": Case(q=300, kv=Paged((4096,)), heads=1, left=333),
}
HOPPER_CASES = {
    "fp8": STEP.but(kv_dtype="e4m3", descale="bh", dim=128, sinks=True, scale=-0.1),
    "fp8-small-pages": STEP.but(kv=STEP.kv.but(page_size=5), kv_dtype="e4m3", descale="bh", dim=96, left=100),
    "dim-256": CHUNKS.but(kv=CHUNKS.kv.but(page_size=64), dim=256, heads=2),
    "runs": Case(q=65, kv=Paged((17000,), 64), heads=3, causal=True),
}


def on(backend, case):
    """mma's forward takes only a sequence that gives each SM 128 rows, so on a GPU it gets more heads."""
    more = 64 if backend.name == "gpu-mma" else 1
    case = case.but(heads=case.heads * more, heads_kv=case.kv_heads * (more // 8 or 1))
    assert f"{backend.engine}.forward_paged".encode() in backend.routes(case)["forward"].variants
    return case


def names(backend):
    if backend.name == "sim-mma-80":
        return [(name,) for name in ("mixed", "window", "fewer-keys-than-queries", "pages-of-1", "pages-of-64")]
    return [(name,) for name in CASES | (HOPPER_CASES if backend.engine == "hopper" else {})]


@over_backends("name", names, DEVICES)
def test_case(backend, name):
    judged(on(backend, (CASES | HOPPER_CASES)[name]), backend)


@pytest.mark.sim
@pytest.mark.parametrize("name", ["left-bound-alone", "mixed", "mask", "fp8"])
def test_keys_are_split_to_fill_a_large_device(name):
    case = (CASES | HOPPER_CASES)[name]
    judged(case.but(kv=case.kv.but(spare=100)), large())


@over_backends(prefixes="sim-mma-80")
def test_the_lengths_on_the_device_say_which_kernel_takes_a_sequence(backend):
    """With the decode kernels made to leave every row alone, exactly the long sequences are still right."""
    with simulator.patched("decode/rows.h", r"row\.is_real = ", "row.is_real = 0 && "):
        problem = Problem(STEP, backend)
        problem.run("forward")
    written = [not problem.tensors["o"][rows_of(problem, "o", b)].isnan().any() for b in (0, 1, 3, 4)]
    assert written == [True, False, False, True]


@over_backends("dtype", lambda backend: [(dtype,) for dtype in FP8[: 2 if backend.marker == "gpu" else 1]], HOPPER)
def test_every_fp8_value_is_widened_exactly(backend, dtype):
    """With one key, o is that key's value."""
    problem = Problem(on(backend, Case(q=65, kv=Paged((1, 1), 1), heads=1, dim=128, kv_dtype=dtype)), backend)
    codes = torch.arange(256, dtype=torch.uint8, device=backend.device).view(2, 1, 128)
    for sequence in range(2):
        bits(problem.tensors["v"]).view(torch.uint8)[rows_of(problem, "v", sequence)] = codes[sequence]
    problem.run("forward")
    wanted = codes.view(TORCH_TYPES[dtype]).float()[:, None].expand(-1, 65, -1, -1)
    torch.testing.assert_close(problem.tensors["o"].float(), wanted, rtol=0, atol=0, equal_nan=True)


@over_backends("page_size", lambda backend: [(16,), (64,), (7,)], DEVICES)
def test_what_no_query_sees_is_never_read(backend, page_size):
    """That is all before the first query's window, down to the slot."""
    case = on(backend, CHUNKS.but(kv=Paged((700, 290), page_size), left=150))
    problem = Problem(case, backend)
    expected = problem.expect(("forward",))
    for sequence, length in enumerate(case.kv.lengths):
        first = length - case.q - case.left
        for name in "kv":
            problem.tensors[name][tuple(index[:first] for index in rows_of(problem, name, sequence))] = torch.nan
        problem.tensors["page_table"][sequence, ..., : first // page_size] = LARGEST_INT
    problem.run("forward")
    problem.judge("forward", expected)


@over_backends(prefixes=DEVICES)
def test_stale_workspace(backend):
    problem = judged(on(backend, STEP), backend)
    place = problem.workspaces["forward"]
    problem.buffers[place.buffer].view(place).random_(0, 3)
    problem.run_again("forward")


ROW = STEP.kv.max_pages
BAD = {
    "chunk": Bad(STEP, "page_table", {25: -1}, (0,), "[0, 25] is -1;"),
    "two-chunks": Bad(STEP, "page_table", {3: 5000, 4 * ROW: -1}, (0, 4), "[0, 3] is 5000;"),
    "chunk-then-decode": Bad(STEP, "page_table", {7: LARGEST_INT, ROW: -2}, (0, 1), f"[0, 7] is {LARGEST_INT};"),
    "decode-then-chunk": Bad(STEP, "page_table", {ROW + 2: -2, 4 * ROW + 6: -3}, (1, 4), "[1, 2] is -2;"),
    "dense-chunks": Bad(CHUNKS, "page_table", {CHUNKS.kv.max_pages + 8: -4}, (1,), "[1, 8] is -4;"),
    "lengths": Bad(STEP, "seqlens_kv", listed(-1, LARGEST_INT), (0, 1), "[0] is -1;"),
    "queries-past-the-end": Bad(STEP, "cu_seqlens_q", {5: 266}, (4,), "[5] is 266;"),
    "queries-fall": Bad(STEP, "cu_seqlens_q", listed(0, 260, 0, 260, 0, 260), WHOLE_CALL, "[2] is 0;"),
}


@over_backends("kind", lambda backend: [(kind,) for kind in BAD], ONE_ENGINE)
def test_bad_values_give_nan_and_the_next_call_is_refused(backend, kind):
    check_spoilt(BAD[kind].on(on(backend, BAD[kind].case)), backend)


@over_backends(prefixes=DEVICES)
def test_the_random_problems_reach_the_prefill_kernels(backend):
    cases = [suites.drawn(backend, "prefill", seed) for seed in range(20)]
    assert sum(b"forward_paged" in backend.routes(case)["forward"].variants for case in cases) >= 10
