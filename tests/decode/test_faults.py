"""Bad lengths, offsets and page ids in the decode kernels. The simulator also faults on any access outside a buffer."""

import torch

from tests.decode import test_prefill
from tests.decode.test_decode import MIX, ONE_ENGINE, STEP
from tests.decode.test_merge import Merge
from tests.engines.spoiling import LARGEST_INT, WHOLE_CALL, Bad, Watched, check_spoilt, judge_spoilt, listed, refused
from tests.engines.support import over_backends
from tests.harness import binding
from tests.harness.case import Packed, Padded, Paged
from tests.harness.problem import Problem
from tests.sim import simulator

ROW = STEP.kv.max_pages
WILD = (-1, -(2**31), LARGEST_INT, 2**29, 2**24, 5000, STEP.kv.page_count)
UNCUT = STEP.but(kv=Paged((60, 0, 7, 30)))  # it has no workspace, and no combine
PREFILL = STEP.but(q=Packed((1, 0, 33, 70)))
PACKED_KEYS = STEP.but(kv=Packed((700, 0, 33, 290)), backward=False)
BAD = {
    "pages": Bad(STEP, "page_table", {3: -7, 4: LARGEST_INT}, (0,), "[0, 3] is -7;"),
    "last-page": Bad(STEP, "page_table", {3 * ROW + 18: WILD[-1]}, (3,), f"[3, 18] is {WILD[-1]};"),
    "every-page": Bad(MIX, "page_table", {i: WILD[i % 7] for i in range(4 * ROW)}, (0, 2, 3), "[0, 0] is -1;"),
    "pages-of-a-prefill": Bad(PREFILL, "page_table", {3 * ROW + i: -2 for i in range(9, 19)}, (3,), "[3, 9] is -2;"),
    "pages-uncut": Bad(UNCUT, "page_table", {10: 99, 16: -1}, (2, 3), "[2, 0] is 99;"),
    "pages-of-fp8": Bad(STEP.but(kv_dtype="e4m3", sinks=True), "page_table", {40: 2**24}, (0,), "[0, 40] is 16777216;"),
    "beyond-the-table": Bad(STEP, "seqlens_kv", {2: 16 * ROW + 1}, (2,), "[2] is 721; it must be from 0 to 720,"),
    "wild-lengths": Bad(MIX, "seqlens_kv", listed(*WILD[:3]), (0, 1, 2), "[0] is -1;"),
    "length-uncut": Bad(UNCUT, "seqlens_kv", {1: 2**29}, (1,), "[1] is 536870912;"),
    "dense-cache": Bad(PACKED_KEYS.but(kv=Padded(400, (400, 0, 257))), "seqlens_kv", {0: 401}, (0,), "[0] is 401;"),
    "padded-queries": Bad(STEP.but(q=Padded(9, (9, 1, 2, 0))), "seqlens_q", {2: 10}, (2,), "[2] is 10;"),
    "queries-past-the-end": Bad(MIX, "cu_seqlens_q", {4: 43}, (3,), "[4] is 43; it must be from 34 to 42,"),
    "wild-offsets": Bad(
        MIX, "cu_seqlens_q", listed(-(2**31), -1, 5000, 2**29, LARGEST_INT), (0, 1, 2, 3), "[0] is -2147483648;"
    ),
    "queries-fall": Bad(MIX, "cu_seqlens_q", listed(0, 42, 0, 42, 0), WHOLE_CALL, "[2] is 0;"),
    "keys-fall": Bad(PACKED_KEYS, "cu_seqlens_kv", listed(1, 700, 0, 33, 290), WHOLE_CALL, "[2] is 0;"),
}


@over_backends("kind invariant", lambda backend: [(kind, x) for kind in BAD for x in (False, True)], ONE_ENGINE)
def test_they_give_nan_and_the_next_call_is_refused(backend, kind, invariant):
    bad = BAD[kind]
    check_spoilt(bad.on(bad.case.but(batch_invariant=invariant)), backend)


@over_backends(prefixes=ONE_ENGINE)
def test_a_page_that_only_late_queries_see_is_reported(backend):
    """An earlier sequence has bad ids before its window, and so has this one; those are no fault."""
    problem = Watched(PREFILL.but(left=20), backend)
    expected, table = problem.expect(("forward",)), problem.tensors["page_table"].view(-1)
    table[:40], table[3 * ROW : 3 * ROW + 12], table[3 * ROW + 18] = -1, -1, -5
    problem.run("forward")
    for name in ("o", "lse"):
        rows, right = problem.tensors[name][0, 34:104], expected.exact[name][0, 34:104]
        assert rows[-2:].isnan().all()
        rows.copy_(torch.where(rows.isnan(), right, rows))
    problem.judge("forward", expected)
    refused(problem, "forward", binding.INVALID, r"earlier call.*page_table\[3, 18\] is -5")


def report_of(bad, backend):
    problem = Problem(bad.case, backend)
    bad.plant(problem)
    problem.run("forward")
    return refused(problem, "forward", binding.INVALID, "earlier call")


@over_backends(prefixes="sim-hopper")
def test_only_one_thread_reports(backend):
    """Here a second reporter replaces the value, where a real one could find the mailbox cleared and raise again."""
    second = "0) return; if (mailbox->headline) fault.value = 424242;"
    with simulator.patched("work/report.h", r"host_load_acquire\(&mailbox->headline\)\) return;", second):
        for bad in *BAD.values(), *test_prefill.BAD.values():
            if not bad.case.kv_dtype:
                assert bad.name + bad.words in report_of(bad, backend)


@over_backends(prefixes="sim-hopper")
def test_a_place_that_another_stream_overwrote_is_not_shown(backend):
    with simulator.patched("work/report.h", r"mailbox->place = fault.place;", r"\g<0> mailbox->place.index = 1;"):
        assert "page_table holds 99, which is out of range" in report_of(BAD["pages-uncut"], backend)


@over_backends("kind", lambda backend: [("every-page",), ("wild-lengths",), ("pages-uncut",)], "gpu-mma")
def test_a_host_that_keeps_looking_is_told_once_of_each_replay(backend, kind):
    bad, graph, look = BAD[kind], torch.cuda.CUDAGraph(), Merge(backend)
    problem = Watched(bad.case, backend)
    expected = problem.expect(("forward",))
    look.args.batch = 0
    look.call()
    problem.prepare("forward")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        problem.launch("forward")
        graph.capture_end()
    bad.plant(problem)
    problem.clear("forward")
    for _ in range(50):
        graph.replay()
        told, has_ended = [], False
        while not has_ended:
            has_ended = torch.cuda.current_stream().query()
            try:
                look.call()
            except binding.RegardError as error:
                told.append(str(error))
        assert len(told) == 1 and bad.name + bad.words in told[0]
    judge_spoilt(problem, "forward", expected, bad)
