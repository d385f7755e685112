"""Finds and runs the built programs and NVIDIA's tools."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.binding import BUILD

ROOT = Path(__file__).resolve().parents[2]
COMMAND = BUILD / "regard"
PROBE = BUILD / "runtime/probe"
MOCK_DRIVER = BUILD / "runtime/libmock_driver.so"
NO_DRIVER = "/nonexistent/libcuda.so.1"
TARGETS = [80, 86, 87, 89, 90, 100, 103, 107, 110, 120, 121]


def pip_files(pattern):
    return [path for folder in sys.path for path in sorted(Path(folder).glob(f"nvidia/*/{pattern}"))]


def run(program, *words, env=None, **options):
    """Runs with no GPU, unless `env` names a driver. A variable that `env` sets to None is removed."""
    variables = {**os.environ, "REGARD_CUDA_DRIVER": NO_DRIVER, **(env or {})}
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    command = [program, *map(str, words)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300, check=False, **options)


@functools.cache
def nvrtc_file():
    folders = [f"folder={path.parent}" for path in pip_files("lib/libnvrtc.so.1[23]")]
    text = run(PROBE, "system", *folders).stdout
    found = re.search(r"^nvrtc: \d+\.\d+, (.+)$", text, re.MULTILINE)
    if not found:
        pytest.fail(text)
    return Path(found[1])


def other_nvrtc(folder):
    """One of those that `make test` installs into the build folder."""
    found = next(BUILD.glob(f"{folder}/nvidia/*/lib/libnvrtc.so.1?"), None)
    if not found:
        pytest.skip(f"needs the NVRTC of `make build/{folder}`")
    return found


def nvdisasm_file():
    found = [*pip_files("bin/nvdisasm"), shutil.which("nvdisasm")][0]
    if not found:
        pytest.fail("nvdisasm is missing: pip install nvidia-cuda-nvdisasm")
    return found


def probe(cache, action="compile", env=None, preexec_fn=None, **settings):
    env = {"REGARD_CACHE_DIR": cache, "REGARD_NVRTC": nvrtc_file(), **(env or {})}
    return run(PROBE, action, *(f"{name}={value}" for name, value in settings.items()), env=env, preexec_fn=preexec_fn)


def entries(result):
    """(whether it was cached, its path or None) for each of the probe's threads."""
    assert result.returncode == 0, result.stderr
    found = re.findall(r"^entry cached=(\d) path=(.*)$", result.stdout, re.MULTILINE)
    return [(cached == "1", Path(path) if path else None) for cached, path in found]


def mock_load(cache, env=None, **settings):
    return probe(cache, "load", env={"REGARD_CUDA_DRIVER": MOCK_DRIVER, **(env or {})}, **settings)


def compiled_for(result):
    """Such as sm_90a."""
    assert result.returncode == 0, result.stderr
    return re.search(r"for '(sm_\w+)'|$", result.stdout)[1]


def skip_if_nvrtc_lacks(target, cache, compiler=None):
    compiler = compiler or nvrtc_file()
    if compiled_for(probe(cache, target=target, env={"REGARD_NVRTC": compiler})) not in (
        f"sm_{target}",
        f"sm_{target}a",
    ):
        pytest.skip(f"{compiler} does not know sm_{target}")
