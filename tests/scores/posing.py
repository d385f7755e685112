"""Runs scenes on a backend: a real GPU in this process, or the simulator in another, where CPU tensors pose as a GPU's.

A module of scenes has `run_scene(name, engine, device)`, and as a program gives that to `main`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.support import over_backends
from tests.python.posed_gpu_job import pose_as_gpu
from tests.sim import simulator


def over_scenes(names):
    """`names` gives a backend's. Several that are joined by + share a process."""
    timeout = pytest.mark.timeout(120, method="thread")
    return over_backends(
        "scene", lambda backend: [(name,) for name in names(backend)], ("gpu-", "sim-"), timeout=timeout
    )


def run_on(backend, run_scene, names):
    if backend.device == "cuda":
        run_scene(names, backend.engine, "cuda")
        return
    command = [sys.executable, "-m", run_scene.__module__, backend.engine, str(backend.target), *names.split("+")]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | simulator.environment())


def main(run_scene):
    engine, target, *names = sys.argv[1:]
    _posed = pose_as_gpu()
    simulator.pose(int(target))
    for name in names:
        print(name, flush=True)
        run_scene(name, engine, "cpu")
