"""Builds the sdist, builds the wheel from that, installs it, and uses it away from the checkout."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.docs.pages import program

ROOT = Path(__file__).parents[2]
JOB = """
import pathlib, sys, torch, regard, regard.distributed, regard.flash_attn
assert pathlib.Path(regard.__file__).is_relative_to(sys.argv[1]), regard.__file__
q, k, v = (torch.randn(2, 4, 70, 64, requires_grad=True) for _ in range(3))
functions = regard.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
outputs = [function(q, k, v, is_causal=True) for function in functions]
torch.testing.assert_close(*((o, torch.autograd.grad(o.sum(), (q, k, v))) for o in outputs), rtol=0, atol=1e-4)
print(regard.__version__)
"""
JAX_JOB = """
import sys
sys.modules["torch"] = None
import jax, numpy, regard.jax
assert regard.__file__.startswith(sys.argv[1]), regard.__file__
inputs = numpy.random.default_rng(0).standard_normal((3, 2, 70, 4, 64), numpy.float32)
ours, theirs = (
    jax.jit(jax.grad(lambda x: (function(*x, is_causal=True) ** 2).sum()))(inputs)
    for function in (regard.jax.dot_product_attention, jax.nn.dot_product_attention)
)
numpy.testing.assert_allclose(ours, theirs, atol=1e-4)
"""


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_sdist_makes_a_wheel_that_works_elsewhere(tmp_path):
    pytest.importorskip("scikit_build_core")
    make_sdist = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", make_sdist, tmp_path, cwd=ROOT)
    (sdist,) = tmp_path.glob("regard-*.tar.gz")
    pip = sys.executable, "-m", "pip", "--no-cache-dir", "--disable-pip-version-check"
    run(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("regard-*-cp310-abi3-*.whl")

    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
        (entry_points,) = (archive.read(name) for name in archive.namelist() if name.endswith("/entry_points.txt"))
    assert b"[vllm.general_plugins]\nregard = regard.vllm:register\n" in entry_points
    sources = {str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/regard/**/*.py")}
    types = {"regard/py.typed", "regard/_C.pyi"}
    built = {"regard/_C.abi3.so", "regard/bin/regard", "regard/bin/libregard.so.0", "_regard_command.py"}
    assert files == sources | types | built

    site = tmp_path / "site"
    run(*pip, "install", "--no-index", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    assert run(sys.executable, "-c", JOB, site, cwd=tmp_path, PYTHONPATH=site).strip() == wheel.name.split("-")[1]
    assert ": chosen" in run(sys.executable, "-c", program("README.md"), cwd=tmp_path, PYTHONPATH=site)
    if find_spec("jax"):
        run(sys.executable, "-c", JAX_JOB, site, cwd=tmp_path, PYTHONPATH=site, JAX_PLATFORMS="cpu")
    assert wheel.name.split("-")[1] in run(site / "bin" / "regard", "info", cwd=tmp_path, PYTHONPATH=site)
    # Neither torch nor a Python version is linked in, which is why one wheel serves them all.
    linked = run("readelf", "--dynamic", site / "regard" / "_C.abi3.so", cwd=tmp_path)
    assert "libc.so" in linked
    assert not any(name in linked for name in ("libtorch", "libc10", "libpython", "libcuda", "libregard"))
