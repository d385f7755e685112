"""The shared cases and random problems under sanitizers and on emulated processors; and the fuzzer."""

import math
import re
import subprocess

import pytest

from tests.cpu import builds
from tests.cpu.suites import SUITES, cases_of
from tests.engines.suites import SCALE
from tests.harness.backends import Unavailable
from tests.harness.binding import ROOT
from tests.harness.problem import check

FUZZ_RUNS = math.ceil(2000 * SCALE)


def skip_unless(requirement):
    try:
        requirement()
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("backend", SUITES, ids=str)
def test_build(backend):
    if backend.build is builds.ARM_ASAN and SCALE <= 1:
        pytest.skip("it is slow to build: make test-cpu-long")
    skip_unless(backend.open)
    try:
        for case in cases_of(backend):
            assert check(case, backend) == list(case.passes)
    finally:
        complaints = backend.stop()
    assert not complaints


def test_clang_compiles_arm_s_bf16_kernels(tmp_path):
    """The builds for Arm use gcc, and clang 14's code generator lacks some operations on bf16."""
    skip_unless(builds.ARM.require_tools)
    skip_unless(builds.ASAN.require_tools)
    flags = ["--target=aarch64-linux-gnu", "-march=armv8.2-a+bf16", "-O2", "-Iinclude", "-Isrc", "-Ikernels"]
    subprocess.run(["clang", *flags, "-c", "src/cpu/paths/neonbf16.c", "-o", tmp_path / "o"], cwd=ROOT, check=True)


def test_fuzzer_finds_no_crash():
    skip_unless(builds.ASAN.require_tools)
    options = [f"-runs={FUZZ_RUNS}", "-seed=1", "-max_len=400", "-len_control=0", "-timeout=60"]
    folder = builds.made(builds.ASAN)
    result = subprocess.run([folder / "fuzz", *options], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, f"in {folder}:\n{result.stderr[-6000:]}"
    outcomes = re.search(r"ran (\d+) forward and (\d+) backward, and (\d+) were refused", result.stderr)
    assert min(map(int, outcomes.groups())) >= FUZZ_RUNS / 100, "too few inputs get as far as a run"
