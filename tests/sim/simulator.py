"""Controls the simulated GPU, build/sim/libcuda_sim.so. See docs/internals/simulator.md."""

import contextlib
import ctypes
import fnmatch
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TIMINGS = ("random", "earliest", "latest")
_PATCH = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_int)


class Launch(NamedTuple):
    name: str
    blocks: int
    overlaps: bool  # it may start before the previous kernel ends


class StalePatch(Exception):
    """The kernels no longer have the text that a patch replaces."""


def library_path() -> Path:
    build = Path(os.environ.get("REGARD_BUILD") or Path(__file__).resolve().parents[2] / "build")
    return (build / "sim" / "libcuda_sim.so").resolve()


def environment() -> dict[str, str]:
    """The variables that make Regard use the simulator. A process must have them before its first GPU call."""
    return {"REGARD_CUDA_DRIVER": str(library_path()), "REGARD_NVRTC": str(library_path())}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    library.sim_seed.argtypes = [ctypes.c_uint64, ctypes.c_int]
    library.sim_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_int]
    library.sim_last_fault.restype = ctypes.c_char_p
    return library


def pose(target: int, multiprocessors: int = 3, resident_blocks: int = 0) -> None:
    """Makes device 0 this chip. At most `resident_blocks` blocks are alive at once; 0 means as many as fit."""
    if not _library().sim_pose(target, multiprocessors, resident_blocks):
        raise ValueError(last_fault())


def seed(value: int, timing: str = "random") -> None:
    """Fixes the order of threads in later launches, and when their asynchronous work completes (one of TIMINGS)."""
    _library().sim_seed(value, TIMINGS.index(timing))


def register(address: int, size: int, name: str = "a buffer", writable: bool = True) -> None:
    """Lets kernels reach `size` bytes of host memory. Any access outside such buffers is a fault."""
    _library().sim_register(address, size, name.encode(), writable)


def clear() -> None:
    """Forgets the registered buffers and the last fault."""
    _library().sim_clear()


def last_fault() -> str | None:
    """The whole report on the latest failure since clear(). The library's error message holds its beginning."""
    return _library().sim_last_fault().decode() or None


def watchdog(seconds: float = 10) -> None:
    """A launch fails if no barrier, copy or thread ends in so much processor time."""
    _library().sim_watchdog(round(1000 * seconds))


@contextlib.contextmanager
def launches() -> Iterator[list[Launch]]:
    """A list that receives the launches made meanwhile."""
    made: list[Launch] = []
    callback = _LISTENER(lambda name, blocks, overlap: made.append(Launch(name.decode(), blocks, bool(overlap))))
    _library().sim_listen(callback)
    try:
        yield made
    finally:
        _library().sim_listen(None)


@contextlib.contextmanager
def patched(paths: str, pattern: str, replacement: str) -> Iterator[None]:
    """Plants a fault: meanwhile, launches run kernels compiled from an edited copy of their source.

    The edit is re.sub, in the files under kernels/ that match the glob `paths`. No cache ever holds a patched kernel.
    """
    regex, matches, edited = re.compile(pattern), 0, ctypes.create_string_buffer(0)
    regex.sub(replacement, "")  # a bad replacement raises here, since ctypes would swallow the exception below

    def edit(path: bytes, source: bytes) -> int:
        nonlocal matches, edited
        text, count = regex.subn(replacement, source.decode()) if fnmatch.fnmatch(path.decode(), paths) else ("", 0)
        matches += count
        edited = ctypes.create_string_buffer(text.encode() if count else source)
        return ctypes.addressof(edited)

    callback = _PATCH(edit)
    _library().sim_patch(callback)
    try:
        yield
    finally:
        _library().sim_patch(None)
        if not matches:
            raise StalePatch(f"no launch found {pattern} in kernels/{paths}: the planted fault needs rewriting")
