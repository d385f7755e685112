"""The GPU's lowering and handlers, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.binding import ROOT
from tests.sim import simulator


@pytest.mark.sim
def test_the_handlers_of_a_gpu_on_the_simulator(tmp_path):
    shim = tmp_path / "posed_gpu.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("posed_gpu.c"), "-o", shim], check=True)
    variables = (
        os.environ | simulator.environment() | {"JAX_PLATFORMS": "cpu", "REGARD_CACHE_DIR": str(tmp_path / "cache")}
    )
    command = sys.executable, "-m", "tests.jax.simulated_gpu_job", shim
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
