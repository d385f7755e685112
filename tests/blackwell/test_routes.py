"""Which calls reach the engine, and with which geometry. No device is needed."""

import itertools
import re

import pytest

from tests.blackwell.engines import BACKENDS, OUT_DTYPES
from tests.harness import binding
from tests.harness.case import FP8, Case, Paged, View
from tests.harness.layout import describe, lay_out
from tests.runtime.programs import COMMAND, nvrtc_file, run

CASE = Case(q=600, dim=128, dtype="e4m3", causal=True)
CAVEAT = "it has not run on hardware"


def route(case, target, engine=None, which="forward"):
    """(the engine, its first variant, blackwell's line). The compiler is the simulator's, which knows every target."""
    backend = BACKENDS["sim-blackwell-107"]
    backend.routes(CASE)
    problem, args = describe(case, lay_out(case), device_type=binding.CUDA, target=target, engine=engine)
    found = backend.library.explain(problem, args[which])
    line = re.search(r"^blackwell: (.*)$", found.text.decode(), re.MULTILINE)[1]
    return found.engine.decode(), found.variants.decode().partition(" ")[0], line


@pytest.mark.parametrize("out_dtype", OUT_DTYPES)
@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
@pytest.mark.parametrize("target", [100, 103, 107])
def test_each_chip_gets_its_own_geometry(target, dtype, out_dtype):
    geometry = "k32.ring4" if target < 107 else "k64.ring8" if out_dtype in ("bf16", "f16") else "k64.ring9"
    assert route(CASE.but(dtype=dtype, out_dtype=out_dtype), target, b"blackwell") == (
        "blackwell",
        f"blackwell.forward.{dtype}.to_{out_dtype}.{geometry}",
        f"chosen, though {CAVEAT}",
    )


@pytest.mark.parametrize("target", [100, 103, 107])
def test_unpinned_calls_go_to_mma(target):
    for dtype, out_dtype in itertools.product(FP8, OUT_DTYPES):
        engine, variant, line = route(CASE.but(dtype=dtype, out_dtype=out_dtype), target)
        assert engine == "mma" and dtype in variant.split(".")
        assert line == f"declines: it runs only when pinned, since {CAVEAT}"
    for dtype in ("bf16", "f16"):
        for which in ("forward", "backward"):
            assert route(CASE.but(dtype=dtype), target, which=which)[0] == "mma"


@pytest.mark.parametrize(("dtype", "which"), [("bf16", "forward"), ("f16", "backward"), ("e4m3", "forward")])
def test_hopper_keeps_its_calls(dtype, which):
    *chosen, line = route(CASE.but(dtype=dtype), 90, which=which)
    assert chosen[0] == "hopper"
    assert tuple(chosen) == route(CASE.but(dtype=dtype), 90, b"hopper", which)[:2]
    assert line == "declines: the GPU is sm_90, and it needs sm_100 or later"


@pytest.mark.parametrize(
    ("target", "changes", "reason"),
    [
        (120, {}, "the GPU is sm_120, and it needs sm_107 or earlier"),
        (100, {"dtype": "bf16"}, "the dtype of q is bf16, and it takes e4m3 or e5m2"),
        (100, {"kv_dtype": "e5m2"}, "it takes q, k and v of one dtype"),
        (100, {"dim": 64}, "dim_qk is 64, and it takes a head dim of 128"),
        (107, {"dim_v": 256}, "dim_v is 256, and it takes a head dim of 128"),
        (100, {"softcap": 5.0}, "it does not support softcap"),
        (100, {"dropout": 0.1}, "it does not support dropout"),
        (100, {"kv": Paged((300,))}, "it does not support paged"),
        (100, {"views": {"k": View(offset=8)}}, "the layout of k is strided"),
    ],
)
def test_a_pinned_call_is_declined_with_its_reason(target, changes, reason):
    engine, _, line = route(CASE.but(**changes), target, b"blackwell")
    assert not engine and line.startswith(f"declines: {reason}")


def test_an_older_nvrtc_is_named_as_the_reason():
    def explain(target):
        words = ("explain", "--target", target, "--dtype", "e4m3", "--engine", "blackwell")
        return run(COMMAND, *words, env={"REGARD_NVRTC": nvrtc_file()})

    version = re.search(r"nvrtc: (\d+)\.(\d+)", run(COMMAND, "info", env={"REGARD_NVRTC": nvrtc_file()}).stdout)
    if tuple(map(int, version.groups())) >= (13, 4):
        pytest.skip("the installed NVRTC knows sm_107")
    declined = explain(107)
    assert declined.returncode == 1
    assert "blackwell: declines: sm_107 needs NVRTC 13.4 or later" in declined.stdout + declined.stderr
    assert explain(100).returncode == 0
