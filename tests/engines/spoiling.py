"""Bad lengths, offsets and page ids, and what a GPU owes a call that has them."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.engines.cases import CASES
from tests.engines.suites import PACKED, PADDED
from tests.harness import binding
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Packed
from tests.harness.memory import bits
from tests.harness.problem import Problem

LARGEST_INT = 2**31 - 1
WHOLE_CALL = None


@dataclass(frozen=True)
class Bad:
    case: Case
    name: str
    values: dict  # by index in the flattened array
    sequences: tuple | None  # that the values reach
    words: str

    def plant(self, problem):
        for index, value in self.values.items():
            problem.tensors[self.name].view(-1)[index] = value

    def on(self, case):
        return Bad(case, self.name, self.values, self.sequences, self.words)


def listed(*values):
    return dict(enumerate(values))


GAPLESS = Case(q=PACKED.q.but(gaps=None))
BAD_LENGTHS = {
    "long": Bad(PADDED, "seqlens_q", listed(151, LARGEST_INT), (0, 1), "[0] is 151; it must be from 0 to 150,"),
    "long-keys": Bad(PADDED, "seqlens_kv", {1: 271, 2: LARGEST_INT}, (1, 2), "[1] is 271; it must be from 0 to 270,"),
    "negative": Bad(PADDED, "seqlens_kv", listed(-1, -(2**31)), (0, 1), "[0] is -1;"),
    "under-dense-queries": Bad(PADDED.but(q=150), "seqlens_kv", {1: -7}, (1,), "[1] is -7;"),
    "over-dense-keys": Bad(PADDED.but(kv=270), "seqlens_q", {2: 151}, (2,), "[2] is 151;"),
    "past-the-gap": Bad(
        PACKED,
        "seqlens_q",
        {0: 131, 1: 6, 3: 5000, 4: LARGEST_INT},
        (0, 1, 3, 4),
        "[0] is 131;",
    ),
    "past-the-end": Bad(PACKED, "cu_seqlens_q", {4: 9000, 5: LARGEST_INT}, (3, 4), "[4] is 9000;"),
    "one-past-the-end": Bad(GAPLESS, "cu_seqlens_kv", {5: 521}, (4,), "[5] is 521; it must be from 447 to 520,"),
    "before-the-start": Bad(PACKED, "cu_seqlens_kv", listed(-(2**31), -200), (0, 1), "[0] is -2147483648;"),
    "falling": Bad(GAPLESS, "cu_seqlens_q", listed(0, 520, 0, 520, 0, 520), WHOLE_CALL, "[2] is 0;"),
    "falling-keys": Bad(GAPLESS, "cu_seqlens_kv", listed(0, 520, 0, 520, 0, 520), WHOLE_CALL, "[2] is 0;"),
    "lengths-as-offsets": Bad(GAPLESS, "cu_seqlens_q", listed(30, 100, 300, 17, 64, 9), WHOLE_CALL, "[3] is 17;"),
    "padded-with-zeros": Bad(Case(q=Packed((140, 140, 0, 0))), "cu_seqlens_q", {3: 0, 4: 0}, WHOLE_CALL, "[3] is 0;"),
    "page-ids": Bad(
        CASES["unused-page-slots"], "page_table", listed(5, -1, LARGEST_INT), (0,), "[0, 0] is 5; it must be at least 0"
    ),
}


class Watched(Problem):
    def clear(self, which):
        """Outputs start finite, so that a NaN shows a write."""
        for name in self.outputs(which):
            bits(self.tensors[name]).fill_(0x11)
        for buffer in self.buffers.values():
            buffer.remember()


def refused(problem, which, status, words):
    """Returns the message."""
    problem.clear(which)
    with pytest.raises(binding.RegardError, match=words) as error:
        problem.launch(which)
    assert error.value.status == status
    problem.require(problem.stray_writes())
    return str(error.value).partition(": ")[2]


def words_of_the_cpu(bad):
    problem = Problem(bad.case, BACKENDS["reference"])
    bad.plant(problem)
    problem.prepare("forward")
    words = refused(problem, "forward", binding.INVALID, bad.name)
    assert words.startswith(bad.name + bad.words)
    return words


def judge_spoilt(problem, which, expected, bad):
    """What the values reach must be NaN, and all else right. Padding may be NaN only on their own side."""
    for name in problem.outputs(which):
        got, side = problem.tensors[name], problem.side_of(name)
        reached = torch.ones(got.shape[:2], dtype=torch.bool, device=got.device)
        if side and bad.sequences is not WHOLE_CALL:
            slots = np.zeros(side.slots + 1, dtype=bool)
            slots[side.index(np.array(bad.sequences), 0, side.lengths.max())] = True
            reached = torch.from_numpy(slots[:-1]).view(side.shape).to(got.device)
        elif name == "d_bias" and len(got) > 1:
            reached[[b for b in range(len(got)) if b not in bad.sequences]] = False
        is_nan = got.float().isnan()
        assert is_nan[reached].all(), f"{name}: {int((~is_nan[reached]).sum())} spoilt elements are not NaN"
        if side and (side is problem.rows) == bad.name.endswith("_q"):
            reached |= side.padding[..., 0, 0] & is_nan.flatten(2).all(2)
        got.copy_(torch.where(reached[..., None, None], expected.exact[name], got.double()))
    problem.judge(which, expected)


def check_spoilt(bad, backend):
    """Each pass writes every element, and the next call is refused in the CPU's words. The one after that works."""
    problem, passes = Watched(bad.case, backend), bad.case.passes
    expected, words, good = problem.expect(passes), words_of_the_cpu(bad), problem.tensors[bad.name].clone()
    bad.plant(problem)
    for which in passes:
        problem.run(which)
        written = problem.results(which)
        assert words in refused(problem, which, binding.INVALID, "in an earlier call on this GPU")
        for name, values in written.items():
            bits(problem.tensors[name]).copy_(values)
        judge_spoilt(problem, which, expected, bad)
    problem.tensors[bad.name].copy_(good)
    problem.run("forward")
    problem.judge("forward", expected)
