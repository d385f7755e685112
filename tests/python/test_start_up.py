"""A forward that autograd records compiles its backward's kernels beside its own."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.binding import ROOT
from tests.sim import simulator

FIRST_STEP = """
import os, torch, regard
q = torch.randn(1, 300, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
o = regard.attention(q, q, q, causal=True)
entries = sorted(os.listdir(os.environ["REGARD_CACHE_DIR"]))
o.sum().backward()
assert len(entries) > 2 and sorted(os.listdir(os.environ["REGARD_CACHE_DIR"])) == entries
"""


def python(*words, cache, **variables):
    variables = os.environ | variables | {"REGARD_CACHE_DIR": str(cache)}
    command = sys.executable, *words
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)


def simulated(scene, cache, **variables):
    return python("-m", "tests.python.posed_gpu_job", scene, cache=cache, **simulator.environment(), **variables)


def entries_after(result):
    return {stage: set(entries) for stage, entries in map(json.loads, result.stdout.splitlines())}


@pytest.fixture(scope="module")
def entries_of(tmp_path_factory):
    """Each pass's entries in the cache, from a forward without gradients, which compiles only its own."""
    result = simulated("no-grad", tmp_path_factory.mktemp("cache"))
    assert result.returncode == 0, result.stderr
    after = entries_after(result)
    assert after["forward"] and after["forward"] < after["backward"]
    return {"forward": after["forward"], "backward": after["backward"] - after["forward"]}


@pytest.mark.sim
def test_the_backward_compiles_while_the_forward_is_held_up(tmp_path, entries_of):
    def present():
        return {path.name for path in tmp_path.glob("*.cubin")}

    held = next(name for name in entries_of["forward"] if ".forward." in name)
    with ThreadPoolExecutor(1) as pool:
        with open(tmp_path / f"{held}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            job = pool.submit(simulated, "direct", tmp_path)
            while not (entries_of["backward"] <= present() or job.done()):
                time.sleep(0.05)
            assert not job.done() and held not in present()
        result = job.result()
    assert result.returncode == 0, result.stderr
    assert entries_after(result) == dict.fromkeys(entries_of, entries_of["forward"] | entries_of["backward"])


@pytest.mark.sim
def test_the_gradients_of_a_bias_and_sinks_are_foreseen(tmp_path):
    result = simulated("through-python", tmp_path)
    assert result.returncode == 0, result.stderr
    after = entries_after(result)
    assert after["forward"] == after["backward"]


@pytest.mark.sim
def test_a_backward_that_cannot_compile_fails_only_when_it_runs(tmp_path, entries_of):
    """The simulator's compiler is the gcc on the path."""
    gcc = tmp_path / "gcc"
    refusal = 'case "$*" in *ograd*) echo broken on purpose; exit 1;; esac'
    gcc.write_text(f'#!/bin/sh\n{refusal}\nexec {shlex.quote(shutil.which("gcc"))} "$@"\n')
    gcc.chmod(0o700)
    result = simulated("direct", tmp_path / "cache", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert list(entries_after(result)) == ["forward"], result.stderr
    assert "RuntimeError" in result.stderr and "broken on purpose" in result.stderr


@pytest.mark.gpu
def test_a_first_backward_finds_its_kernels_on_a_gpu(tmp_path):
    result = python("-c", FIRST_STEP, cache=tmp_path)
    assert result.returncode == 0, result.stderr
