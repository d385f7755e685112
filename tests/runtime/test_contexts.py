"""Which context a call works in, and what outlives a reset of the device."""

import re
import sys

import pytest

from tests.harness.binding import BUILD
from tests.runtime.programs import ROOT, mock_load, nvrtc_file, run

# ---- On the mock driver ----


def lines(result, pattern):
    assert result.returncode == 0, result.stderr
    return re.findall(rf"^{pattern}.*$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("context", ["primary1", "green1", "created1"])
def test_the_null_stream_is_that_of_the_callers_context(tmp_path, context):
    result = mock_load(tmp_path, {"MOCK_CONTEXT": context}, device=1)
    assert lines(result, "work in") == [f"work in {context}"]
    assert lines(result, "(?:into|context)") == [f"into {context}"]


@pytest.mark.parametrize("context", ["none", "primary0", "foreign"])
def test_with_no_context_of_the_device_it_is_that_of_the_primary_one(tmp_path, context):
    result = mock_load(tmp_path, {"MOCK_CONTEXT": context}, device=1)
    assert lines(result, "work in") == ["work in primary1"]
    assert lines(result, "context")[-1] == f"context {context}"


@pytest.mark.parametrize("context", ["none", "primary1", "green1", "created1"])
def test_a_stream_of_any_context_runs_the_kernel(tmp_path, context):
    result = mock_load(tmp_path, {"MOCK_CONTEXT": context}, device=1, stream="created1")
    assert lines(result, "work in") == ["work in created1"]


@pytest.mark.parametrize("context", ["none", "primary1"])
def test_a_kernel_runs_after_a_reset(tmp_path, context):
    result = mock_load(tmp_path, {"MOCK_CONTEXT": context}, device=1, resets=2)
    assert lines(result, "work in") == ["work in primary1"] * 3


@pytest.mark.parametrize("context", ["none", "created1"])
def test_the_mailbox_is_registered_once_and_again_after_a_reset(tmp_path, context):
    result = mock_load(tmp_path, {"MOCK_CONTEXT": context}, device=1, resets=1, mailbox=2)
    assert lines(result, "(?:mailbox|register|reset)") == [
        "register 256 bytes in primary1, flags 3",
        "mailbox made before 0, same address 1, holds 0",
        "mailbox made before 1, same address 1, holds 7",
        "reset",
        "register 256 bytes in primary1, flags 3",
        "mailbox made before 1, same address 1, holds 0",
        "mailbox made before 1, same address 1, holds 7",
    ]
    assert lines(result, "context")[-1] == f"context {context}"


# ---- Whole calls, each in a process of its own ----


def play(scene, **env):
    result = run(sys.executable, "-m", "tests.runtime.context_scenes", scene, env=env, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.sim
@pytest.mark.parametrize("scene", ["created", "reset"])
def test_calls_on_the_simulator(scene):
    simulator = BUILD / "sim/libcuda_sim.so"
    play(scene, REGARD_CUDA_DRIVER=simulator, REGARD_NVRTC=simulator)


@pytest.mark.gpu
@pytest.mark.parametrize("scene", ["created", "green", "reset"])
def test_calls_on_a_gpu(scene):
    if scene == "green":
        pytest.importorskip("cuda.bindings.driver")
    play(scene, REGARD_CUDA_DRIVER=None, REGARD_NVRTC=nvrtc_file())
