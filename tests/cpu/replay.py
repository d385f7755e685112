"""Backends of the harness that send each call to replay.c."""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile
from dataclasses import dataclass

from tests.cpu import builds
from tests.harness import binding
from tests.harness.backends import BF16_PATHS, Cpu, Unavailable
from tests.harness.memory import GUARD_BYTES


class Call(ctypes.Structure):
    _fields_ = (("problem", binding.Problem), ("forward", binding.ForwardArgs), ("backward", binding.BackwardArgs))


def addresses_in(record, start=0):
    """(byte offset, value) of each pointer that is set."""
    for name, kind in record._fields_:
        offset, value = start + getattr(type(record), name).offset, getattr(record, name)
        if issubclass(kind, ctypes.Structure):
            yield from addresses_in(value, offset)
        elif kind is ctypes.c_void_p and value:
            yield offset, value


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


@dataclass
class RemotePlan:
    """The program makes the real plan and its workspace."""

    backend: "Replayed"

    def workspace_size(self, problem):
        return 0

    def run(self, problem, args):
        self.backend.send(Call(problem=problem, **{binding.pass_of(args): args}), binding.pass_of(args) == "backward")


class Replayed(Cpu):
    runner = "tests.cpu"

    def __init__(self, build, path, size=Cpu.size, callers=1, forced=True):
        """If the path is not `forced`, it must be the one that the library chooses."""
        super().__init__(path)
        self.name, self.build, self.size, self.callers = f"{build.name}-{path}", build, size, callers
        self.forced = forced
        self.process = self.errors = None
        self.buffers = []

    def open(self):
        if self.build.launcher and not builds.ON_X86:
            raise Unavailable("Arm is emulated only on x86-64")
        if not self.build.launcher and not (self.build is builds.ASAN and self.path in builds.EMULATED_PATHS):
            super().open()
        self.build.require_tools()

    def plan(self, problem, args):
        return RemotePlan(self)

    def start(self):
        # The leak checker needs ptrace, which qemu lacks.
        options = {"ASAN_OPTIONS": f"detect_leaks={int(not self.build.launcher)}", "TSAN_OPTIONS": "halt_on_error=1"}
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (stop closes it)
        self.process = subprocess.Popen(
            [*self.build.command("replay"), str(self.callers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=os.environ | options | {"REGARD_CPU_PATH": self.path if self.forced else ""},
        )

    def stop(self):
        """Returns the program's complaints."""
        process, self.process = self.process, None
        if not process:
            return []
        with self.errors:
            try:
                process.communicate(timeout=30)
            finally:
                process.kill()
            self.errors.seek(0)
            text = self.errors.read()
        return [f"replay ended with status {process.returncode}:\n{text}"] if process.returncode or text else []

    def locate(self, address):
        """A buffer's index, and the offset from its first guard."""
        offsets = ((address - buffer.raw.data_ptr(), buffer) for buffer in self.buffers)
        return next((i, offset) for i, (offset, buffer) in enumerate(offsets) if 0 <= offset < len(buffer.raw))

    def send(self, call, is_backward):
        pointers = [words(field, *self.locate(address)) for field, address in addresses_in(call)]
        contents = [buffer.raw.numpy()[: buffer.size + 2 * GUARD_BYTES] for buffer in self.buffers]
        header = words(is_backward, len(pointers), len(contents), GUARD_BYTES)
        self.process.stdin.writelines([header, call, *pointers, words(*map(len, contents)), *contents])
        self.process.stdin.flush()
        path = bytearray(binding.Route.variants.size)
        for part in (path, *contents):
            if self.process.stdout.readinto(part) != len(part):
                raise BrokenPipeError
        all_bf16 = call.problem.q.dtype == call.problem.k.dtype == binding.DTYPES["bf16"]
        expected = self.path if all_bf16 else BF16_PATHS.get(self.path, self.path)
        assert path.split(b"\0")[0].decode() == expected, f"{path[:16]} ran in place of {expected}"

    def watch(self, launch, buffers, seed):
        if not self.process:
            self.start()
        self.buffers = list(buffers.values())
        with contextlib.suppress(BrokenPipeError):
            launch()
            return []
        return self.stop() or ["replay ended without a reply"]
