"""Finds, in a compiled kernel, the faults that the compiler does not report as errors."""

import re
import subprocess
from collections import defaultdict

from tests.runtime.programs import nvdisasm_file

LINE = re.compile(r"^(\.L\w+):|^\s+/\*[0-9a-f]{4,}\*/\s+(@\S+ +)?([A-Z][\w.]*)(.*)", re.MULTILINE)

CARRY_BYTES = 4 * (192 + 16)  # the largest accumulator of a thread, and a few words: see kernels/sum/carry.h
COLD_SPILL_BYTES = 128  # outside the main loops


class Code:
    """The instructions of a listing, and which may follow which."""

    def __init__(self, listing):
        labels, instructions = {}, []
        for label, guard, opcode, operands in LINE.findall(listing):
            if label:
                labels[label] = len(instructions)
            else:
                instructions.append((guard, opcode, operands.strip()))
        assert instructions, "the listing has no instructions"
        self.names = [opcode.split(".")[0] for _, opcode, _ in instructions]
        self.opcodes = [opcode for _, opcode, _ in instructions]
        self.operands = [operands for _, _, operands in instructions]
        self.after, self.before = defaultdict(set), defaultdict(set)
        for at, (guard, opcode, operands) in enumerate(instructions):
            if self.names[at] in ("BRA", "BRX", "CALL"):
                for label in re.findall(r"\.L\w+", operands):
                    self.link(at, labels[label])
            always_jumps = opcode in ("BRA", "BRA.U") and operands.startswith("`")
            ends = self.names[at] in ("EXIT", "RET", "BRX") and not re.match(r"!?U?P\d", operands)
            if guard or not (always_jumps or ends):
                self.link(at, at + 1)

    def link(self, source, target):
        self.after[source].add(target)
        self.before[target].add(source)

    def main_loops(self, region):
        """The innermost loops that hold a matrix instruction.

        Loops come from the flow of control, not from backward branches: the compiler puts the slow path of a barrier
        wait after the kernel's end, and the branch back from there would make the epilogue part of a loop.
        """
        loops = []
        waiting = {at for at in region if self.names[at].endswith("MMA")}
        while waiting:
            start = waiting.pop()
            loop = reachable(start, self.after, region) & reachable(start, self.before, region)
            if loop:
                waiting -= loop
                heads = {at for at in loop if self.before[at] - loop} or {min(loop)}
                loops += self.main_loops(loop - heads) or [loop]
        return loops


def reachable(start, edges, region):
    found, frontier = set(), {start}
    while frontier:
        frontier = {target for source in frontier for target in edges[source] if target in region} - found
        found |= frontier
    return found


def local_accesses_in_main_loops(code):
    """Every spill counts. An access to a carry counts unless a branch lets each product go round without one.

    A spill has a fixed place in the frame, at which R1 points. A carry is indexed at run time.
    """
    count = 0
    for loop in code.main_loops(set(range(len(code.names)))):
        accesses = {at for at in loop if code.names[at] in ("STL", "LDL")}
        spills = {at for at in accesses if re.search(r"\[R1(\+-?0x\w+)?\]", code.operands[at])}
        products = {at for at in loop if code.names[at].endswith("MMA")}
        rest = loop - (accesses - spills)
        are_skipped = rest == loop or all(at in reachable(at, code.after, rest) for at in products)
        count += len(spills) + len(accesses - spills) * (not are_skipped)
    return count


def uniform_registers_written(opcode, operands):
    first = re.match(r"(?:U?P\w+, )?UR(\d+)\b", operands)
    parts = set(opcode.split("."))
    count = 4 if "128" in parts else 2 if parts & {"64", "WIDE", "CS2UR"} else 1
    return range(int(first[1]), int(first[1]) + count) if first else ()


def bad_descriptors(code):
    """An access to global memory names a pair of uniform registers, which must be even, and written on every path."""
    readers, writers = defaultdict(set), defaultdict(set)
    for at, (opcode, operands) in enumerate(zip(code.opcodes, code.operands, strict=True)):
        for first in re.findall(r"\bdesc\[UR(\d+)\]", operands):
            readers[int(first)].add(at)
        for register in uniform_registers_written(opcode, operands):
            writers[register].add(at)

    def is_read_unwritten(first, register):
        others = set(range(len(code.names))) - writers[register]
        return 0 in others and readers[first] & ({0} | reachable(0, code.after, others))

    return [
        f"desc[UR{first}] is {'odd' if first % 2 else 'unwritten'}"
        for first in sorted(readers)
        if first % 2 or is_read_unwritten(first, first) or is_read_unwritten(first, first + 1)
    ]


def local_memory(log):
    """The bytes of the stack frame, of spill stores and of spill loads."""
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert reports, f"the log has no report from ptxas:\n{log}"
    return [sum(map(int, column)) for column in zip(*reports, strict=True)]


def uses_local_memory(log):
    return any(local_memory(log))


def find_faults(path, log):
    code = Code(subprocess.run([nvdisasm_file(), "-c", path], capture_output=True, text=True, check=True).stdout)
    faults = [line for line in log.splitlines() if "Potential Performance Loss" in line]
    faults += [f"{fault}; see nvdisasm -c {path}" for fault in bad_descriptors(code)]
    frame, stores, loads = local_memory(log)
    if frame and (count := local_accesses_in_main_loops(code)):
        faults.append(f"{count} loads and stores of local memory in a main loop; see nvdisasm -c {path}")
    elif stores > COLD_SPILL_BYTES:
        faults.append(f"{stores} bytes of spill stores and {loads} of spill loads")
    if frame > CARRY_BYTES + stores:
        faults.append(f"a stack frame of {frame} bytes, which is more than a carry")
    return faults
