"""Runs clang-tidy on every C file and kernel, on all cores: python -m tests.lint.tidy [PATH...]

A file that the build compiles is linted with the build's flags. A kernel is linted as C, against the simulator's
version of kernels/ptx.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.binding import BUILD, ROOT

FOLDERS = ("src", "kernels", "cli", "python", "examples", "tests")
HOST_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-Iinclude", "-Isrc", "-Ikernels")
KERNEL_FLAGS = ("-xc", "-std=gnu11", "-Itests/sim/device", "-Ikernels")
OTHER_TARGETS = {
    "neon.c": ("--target=aarch64-linux-gnu",),
    "neonbf16.c": ("--target=aarch64-linux-gnu", "-march=armv8.2-a+bf16"),
}


def kernel_variants():
    listing = subprocess.run([BUILD / "lint" / "kernel_flags"], check=True, capture_output=True, text=True).stdout
    variants = {}
    for path, *macros in map(str.split, dict.fromkeys(listing.splitlines())):
        variants.setdefault(ROOT / "kernels" / path, []).append(macros)
    return variants


def built_files():
    """Leaves one command for each in build/lint. Given two, clang-tidy does both, and loses track of va_start."""
    entries = reversed(json.loads((BUILD / "compile_commands.json").read_text()))
    first = {Path(entry["file"]).resolve(): entry for entry in entries}
    (BUILD / "lint/compile_commands.json").write_text(json.dumps(list(first.values())))
    return set(first)


def commands():
    """(file, clang-tidy's other arguments)"""
    built, variants = built_files(), kernel_variants()
    for path in sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*")):
        if path.suffix == ".cu":
            for macros in variants.get(path, [["-DTARGET=90", "-DIN_DTYPE=3"]]):
                yield path, ["--", *KERNEL_FLAGS, *macros]
        elif path in built:
            yield path, ["-p", BUILD / "lint", "--extra-arg=-Wno-unknown-warning-option"]
        elif path.suffix == ".c":
            yield path, ["--", *HOST_FLAGS, *OTHER_TARGETS.get(path.name, ())]


def passes(command):
    path, arguments = command
    result = subprocess.run(
        ["clang-tidy", "--quiet", path, *arguments], cwd=ROOT, check=False, capture_output=True, text=True
    )
    if result.returncode:
        print(f"clang-tidy {path} {' '.join(map(str, arguments))}\n{result.stdout or result.stderr}", flush=True)
    return result.returncode == 0


def main():
    wanted = [Path(path).resolve() for path in sys.argv[1:]] or [ROOT]
    chosen = [command for command in commands() if any(map(command[0].is_relative_to, wanted))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, chosen))
    print(f"clang-tidy: {sum(results)} of {len(results)} runs are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
