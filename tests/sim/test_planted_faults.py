"""Faults planted in a copy of the real kernels fail the very checks that the engines' tests make.

A fault is a regular expression over the kernels' source. Each names an instruction or a shared structure rather than a
line, so that it outlasts ordinary edits. One that matches nothing raises StalePatch.
"""

import re
from typing import NamedTuple

import pytest

from tests.harness import backends
from tests.harness.case import Case
from tests.harness.problem import check
from tests.sim import simulator

pytestmark = pytest.mark.sim

CASE = Case(q=300, kv=600, heads=1, dim=128, causal=True, left=400)
SHORT_WINDOW = CASE.but(left=20)  # in which one key more or less is plain to see
WRONG_RESULT = r"^(o|dq|dk|dv): "
STRAY_STORE = "store.* is outside every writable buffer"
# Threads that pass their waits early act on poison, so the schedule decides which report on the kernel comes first.
OUT_OF_STEP = rf"^forward: regard_\w+: .*\n +block \d+, warp|{WRONG_RESULT}"


class Fault(NamedTuple):
    paths: str
    pattern: str
    replacement: str
    symptom: str
    case: Case = CASE


FAULTS = {
    "window-bound": Fault("math/band.h", r"\bwindow\.left\b", r"(\g<0> + 1)", WRONG_RESULT, SHORT_WINDOW),
    # Only waits that a later one covers, so no product is left in flight.
    "dropped-wgmma-wait": Fault("*", r"\bWGMMA_WAIT\([^0][^;]*\);", ";", f"changed the A registers|{WRONG_RESULT}"),
    "dropped-copy-wait": Fault("*", r"\bCOPY_WAIT\([^;]*\);", ";", f"copies in flight|{WRONG_RESULT}"),
    "dropped-barrier": Fault(
        "mma/*", r"\b(barrier_sync|sync_cta)\([^;]*\);", "sync_warp();", f"at barrier|{WRONG_RESULT}"
    ),
    "inverted-parity": Fault("*", r"\b(mbarrier_wait\([^;]*)\);", r"\1 ^ 1);", OUT_OF_STEP),
    "stuck-parity": Fault("io/ring.h", r"parity \^= 1", "parity ^= 0", OUT_OF_STEP),
    "store-past-band": Fault("math/band.h", r"(Band \w+ = \{rows)\b", r"\1 + 1", STRAY_STORE),
    "store-past-rows": Fault("mma/*", r"< tensor\.rows\b(?! -)", "<= tensor.rows", STRAY_STORE),
    # These two make it the swizzle of 64 bytes, where that of 128 is meant.
    "wrong-store-swizzle": Fault(
        "*", r"\bstore_matrices\(([^;]*), ([^,;]*)\);", r"store_matrices((\1) ^ ((\1) >> 3 & 64), \2);", WRONG_RESULT
    ),
    "wrong-load-swizzle": Fault(
        "*", r"\b(load_matrices_transposed\([^,;]*), ([^;]*)\);", r"\1, (\2) ^ ((\2) >> 3 & 64));", WRONG_RESULT
    ),
}
PLANTED = {
    "sim-hopper forward": "window-bound dropped-wgmma-wait inverted-parity stuck-parity store-past-band "
    "wrong-store-swizzle",
    "sim-hopper backward": "window-bound dropped-wgmma-wait wrong-store-swizzle",
    "sim-mma-80 forward": "window-bound dropped-copy-wait dropped-barrier store-past-rows wrong-load-swizzle",
    "sim-mma-80 backward": "dropped-barrier store-past-rows",
}


def complaint(case, backend, which):
    try:
        check(case, backends.BACKENDS[backend], [which])
    except AssertionError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("backend", "which", "name"), [(*key.split(), name) for key, names in PLANTED.items() for name in names.split()]
)
def test_a_planted_fault_is_caught(backend, which, name, monkeypatch):
    monkeypatch.setattr(backends, "SCHEDULES", ["latest"])
    fault = FAULTS[name]
    with simulator.patched(fault.paths, fault.pattern, fault.replacement):
        found = complaint(fault.case, backend, which)
    assert found, f"{fault.pattern} matches, but nothing failed: is that code still part of this kernel?"
    assert "cannot build" not in found
    assert re.search(fault.symptom, found), found
    assert complaint(fault.case, backend, which) is None


def test_a_fault_that_no_longer_applies_is_an_error():
    with pytest.raises(simulator.StalePatch, match="no_such_text"), simulator.patched("*", "no_such_text", ""):
        assert complaint(CASE, "sim-hopper", "forward") is None
