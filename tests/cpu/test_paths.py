"""The choice of an instruction set."""

import shutil
import subprocess

import pytest

from tests.cpu.builds import ON_X86, PATHS, has_path
from tests.harness.backends import BACKENDS, BF16_PATHS
from tests.harness.binding import BUILD
from tests.harness.case import Case

PROBLEM = ("--device=cpu", "--seq=40", "--heads=1", "--dim=32", "--dtype=f16", "--causal")


def route(**options):
    return BACKENDS["cpu-plain"].routes(Case(**options))["forward"]


@pytest.mark.parametrize("setting", [None, ""])
def test_the_default_is_the_best_path(monkeypatch, setting):
    monkeypatch.delenv("REGARD_CPU_PATH", raising=False)
    if setting is not None:
        monkeypatch.setenv("REGARD_CPU_PATH", setting)
    best = next(filter(has_path, PATHS))
    assert route(dtype="bf16").variants.decode() == best
    for options in ({"dtype": "f32"}, {"dtype": "f16"}, {"dtype": "bf16", "kv_dtype": "e4m3"}):
        assert route(**options).variants.decode() == BF16_PATHS.get(best, best)


@pytest.mark.parametrize("path", PATHS)
def test_a_forced_path_is_taken_or_refused_by_name(monkeypatch, path):
    monkeypatch.setenv("REGARD_CPU_PATH", path)
    if has_path(path):
        assert route().variants.decode() == path
    else:
        assert not route().engine
        assert f'REGARD_CPU_PATH is "{path}", which this processor lacks' in route().text.decode()


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("REGARD_CPU_PATH", "sse9")
    assert not route().engine
    assert '"sse9"; it must be amx, avx512bf16, avx512, avx2, neonbf16, neon or plain' in route().text.decode()


@pytest.mark.skipif(not ON_X86 or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-x86_64")
@pytest.mark.parametrize(("processor", "path"), [("qemu64", "plain"), ("SandyBridge", "plain"), ("Haswell", "avx2")])
def test_the_same_binary_runs_on_older_processors(monkeypatch, processor, path):
    """The command fails unless its results agree with the reference engine's."""
    monkeypatch.delenv("REGARD_CPU_PATH", raising=False)
    command = ["qemu-x86_64", "-cpu", processor, BUILD / "regard", "bench", *PROBLEM]
    assert f" ms: {path}\n" in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
