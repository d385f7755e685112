"""The kernels of bench's score functions, compiled for an H100, have none of the faults of machine_code.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.suites import SCALE
from tests.runtime.machine_code import find_faults
from tests.runtime.programs import nvrtc_file
from tests.sim import simulator

PATTERNS = ["relative_table:64", "forgetting:128", "capped_alibi:128", "alibi:64"]

# With any score feature, the dQ warpgroup at width 128 moves one register through local memory on a tile's last turn.
KNOWN = ("hopper.backward.bf16.d128", "2 loads and stores of local memory")


@pytest.mark.parametrize("pattern", PATTERNS if SCALE >= 2 else PATTERNS[:1])
def test_a_functions_kernels_are_sound(pattern, tmp_path):
    settings = simulator.environment() | {"REGARD_NVRTC": str(nvrtc_file()), "REGARD_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.scores.compile_job", pattern]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | settings)
    entries = list(tmp_path.glob("*.function*.cubin"))
    assert {"forward", "backward", "tabulate"} <= {path.name.split(".")[1] for path in entries}
    for path in entries:
        faults = find_faults(path, path.read_bytes().decode("latin-1"))  # an entry holds the compiler's log too
        assert not [fault for fault in faults if not (path.name.startswith(KNOWN[0]) and fault.startswith(KNOWN[1]))]
