"""The scenes of gpu_scenes.py and random functions, on the simulator and on a real GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.suites import SCALE
from tests.engines.support import over_backends
from tests.scores.gpu_scenes import SCENES, run_scene
from tests.sim import simulator

# Every function has kernels of its own, so the simulator takes all scenes only from a scale of 2 on.
SAMPLES = {
    "sim-hopper": ["sums_by_row_column_diagonal_and_pair", "key_terms", "ramps", "packed", "paged", "deterministic"],
    "sim-mma-80": ["sums_by_row_column_diagonal_and_pair", "slopes_and_largest_logit_alone"],
    "sim-mma-120": ["mask_and_lengths"],
}


def scenes(backend):
    if backend.device == "cuda":
        return [(name,) for name in [*SCENES, *map(str, range(int(30 * SCALE)))]]
    names = SAMPLES[backend.name] if SCALE < 2 else [*SCENES, *map(str, range(int(3 * SCALE)))]
    return [(name,) for name in names]


@over_backends("scene", scenes, ("gpu-", "sim-"), timeout=pytest.mark.timeout(120, method="thread"))
def test_scene(backend, scene):
    if backend.device == "cuda":
        run_scene(scene, backend.engine, "cuda")
        return
    command = [sys.executable, "-m", "tests.scores.gpu_scenes", backend.engine, str(backend.target), scene]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | simulator.environment())
