"""A case with its memory, on one backend; and `check`, which takes a case through every step."""

import collections
import functools
import os
import zlib
from pathlib import Path

import torch

from tests.harness import accuracy, masks, oracle
from tests.harness.backends import served
from tests.harness.binding import RegardError
from tests.harness.case import FORWARD_OUTPUTS, GRADIENTS
from tests.harness.inputs import Side, fill_inputs
from tests.harness.layout import Place, describe, lay_out
from tests.harness.memory import Buffer, bits

OUTPUTS = {"forward": FORWARD_OUTPUTS, "backward": GRADIENTS}
WORKSPACE_OFFSET = 16  # all the alignment that a caller owes


class Declined(Exception):
    """The engine declined a case that it need not serve."""


def command_for(case, backend):
    return f'python -m {backend.runner} --backend {backend.name} "{case!r}"'


class Problem:
    def __init__(self, case, backend):
        if trail := os.environ.get("REGARD_TEST_TRAIL"):  # outlives a process that hangs or crashes
            Path(trail).write_text(command_for(case, backend))
        self.case, self.backend, device = case, backend, backend.device
        self.has_tf32 = case.tf32 and case.dtype == "f32" and bool(backend.target)
        self.places = lay_out(case)
        sizes = collections.defaultdict(int)
        for place in self.places.values():
            sizes[place.buffer] = max(sizes[place.buffer], place.end_byte)
        self.buffers = {name: Buffer(size, device) for name, size in sizes.items()}
        self.tensors = {name: self.buffers[place.buffer].view(place) for name, place in self.places.items()}
        addresses = {name: buffer.address for name, buffer in self.buffers.items()}
        self.struct, self.args = describe(case, self.places, addresses, **backend.fields)
        self.rows, self.keys = Side(case, case.q, device), Side(case, case.keys, device)
        fill_inputs(case, self.tensors, self.rows, self.keys)
        self.mask_source = self.make_mask() if case.mask else None
        self.other_keys = self.make_other_keys() if case.merged else {}
        self.plans, self.workspaces = {}, {}

    def make_mask(self):
        source = masks.draw_source(self.case)
        if self.backend.target and self.case.mask.bitmaps and not self.case.mask.may_fail:
            self.struct.mask.bitmaps = max(masks.count_partial_cells(source.seen), 1)
        self.buffers["mask"] = masks.build(source, self.struct.mask, self.backend, self.case.threads, self.case.seed)
        return source

    def make_other_keys(self):
        """The o and lse of the keys that a merge adds."""
        generator = torch.Generator(self.backend.device).manual_seed(self.case.seed + 1)
        noise = functools.partial(torch.randn, generator=generator, device=self.backend.device)
        return {"other_o": noise(self.places["o"].shape) / 4, "other_lse": noise(self.places["lse"].shape) + 4}

    def side_of(self, name):
        return {"o": self.rows, "lse": self.rows, "dq": self.rows, "dk": self.keys, "dv": self.keys}.get(name)

    def outputs(self, which):
        return [name for name in OUTPUTS[which] if name in self.tensors]

    def require(self, faults):
        if faults:
            raise AssertionError("\n".join([*faults, f"  again: {command_for(self.case, self.backend)}"]))

    def prepare(self, which, plan=None):
        """Plans the pass, and gives it a workspace of NaN of exactly the size that it asks for."""
        struct, args, planned = self.struct, self.args, self.case.as_planned
        if self.case.plan_batch:
            struct, args = describe(planned, lay_out(planned), **self.backend.fields)
        self.plans[which] = plan or self.backend.plan(struct, args[which])
        size = self.plans[which].workspace_size(self.struct)
        name = f"{which} workspace"
        self.buffers[name] = Buffer(WORKSPACE_OFFSET + size, self.backend.device)
        self.workspaces[which] = Place(name, "bool", (1, 1, 1, size), (0, 0, 0, 1), WORKSPACE_OFFSET)
        run = self.args[which].run
        run.workspace, run.workspace_bytes = self.buffers[name].address + WORKSPACE_OFFSET if size else None, size
        run.threads = self.case.threads

    def launch(self, which):
        """The bare call."""
        self.args[which].run.stream = self.backend.stream()
        self.plans[which].run(self.struct, self.args[which])

    def clear(self, which):
        """Fills the pass's outputs with NaN, and remembers every byte."""
        for name in self.outputs(which):
            bits(self.tensors[name]).fill_(-1)
        for buffer in self.buffers.values():
            buffer.remember()

    def stray_writes(self, allowed=()):
        for place in allowed:
            self.buffers[place.buffer].allow(place)
        guarded = {name: buffer for name, buffer in self.buffers.items() if not buffer.sparse}
        changed = torch.stack([buffer.changed() for buffer in guarded.values()]).tolist()
        return [
            f"stray write in the buffer of {name}: {buffer.describe_change()}"
            for (name, buffer), bad in zip(guarded.items(), changed, strict=True)
            if bad
        ]

    def run(self, which, schedule=0):
        """Runs the pass, and checks that it wrote nothing but its outputs and its workspace."""
        if which not in self.plans:
            self.prepare(which)
        self.clear(which)
        seed = zlib.crc32(repr(self.case).encode()) + schedule
        faults = self.backend.watch(lambda: self.launch(which), self.buffers, seed)
        written = [self.workspaces[which], *(self.places[name] for name in self.outputs(which))]
        self.require([f"{which}: {fault}" for fault in faults + self.stray_writes(written)])

    def results(self, which):
        return {name: bits(self.tensors[name]).clone() for name in self.outputs(which)}

    def run_again(self, which):
        """The workspace now holds what the first run left."""
        first = self.results(which)
        self.run(which, schedule=1)
        counts = torch.stack([(bits(self.tensors[name]) != old).sum() for name, old in first.items()]).tolist()
        self.require(
            [f"{name}: {n} elements differ between two runs" for name, n in zip(first, counts, strict=True) if n]
        )

    def hand_over(self, results=None):
        """Readies o and lse as the backward's inputs: the engine's own, or `results`."""
        for name in ("o", "lse"):
            if results:
                self.tensors[name].copy_(results[name])
            if self.rows.has_padding:
                self.tensors[name].masked_fill_(self.rows.padding, torch.nan)
        if self.case.empty_lse_positive:
            self.tensors["lse"].masked_fill_(self.tensors["lse"] == -torch.inf, torch.inf)

    def expect(self, passes):
        judged = {name for which in passes for name in self.outputs(which)} - set(self.case.only_finite)
        return oracle.evaluate(self, "backward" in passes) if judged or "forward" not in passes else None

    def judge(self, which, expected):
        self.require(accuracy.judge(self, self.outputs(which), expected))


def passes_served(case, backend, wanted):
    passes, reason = [], "the case has no such pass"
    for which, route in backend.routes(case).items():
        if which in wanted and route.engine:
            passes.append(which)
        elif which in wanted:
            reason = route.text.decode()
            assert not backend.must_serve(case, which), f"{backend.name} must serve the {which} of {case}:\n{reason}"
    if not passes:
        raise Declined(reason.strip().splitlines()[-1])
    return passes


def check(case, backend, wanted=("forward", "backward")):
    """Runs and judges the passes that the engine serves, and returns their names."""
    try:
        return run_and_judge(case, backend, passes_served(case, backend, wanted))
    except RegardError as error:
        raise AssertionError(f"{error}\n  again: {command_for(case, backend)}") from error


def run_and_judge(case, backend, passes):
    return run_and_judge_problem(Problem(case, backend), passes)


def run_and_judge_problem(problem, passes):
    case, backend = problem.case, problem.backend
    expected = problem.expect(passes)
    for which in passes:
        if which == "backward":
            problem.hand_over(None if "forward" in passes else expected.exact)
        problem.run(which)
        problem.judge(which, expected)
        if case.deterministic:
            problem.run_again(which)
        served[backend.name, which] += 1
    return passes
