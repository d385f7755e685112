"""Every variant compiles for each of its chips with no spills, and into the instructions that it is meant to use."""

import collections
import os
import subprocess

import pytest

from tests.harness.binding import BUILD
from tests.runtime.machine_code import LINE
from tests.runtime.programs import COMMAND, nvdisasm_file, nvrtc_file, run
from tests.variants.registry import variants

PAIRS = [
    (target, name) for target in (100, 103, 107) for name, _, _ in variants(target) if name.startswith("blackwell.")
]


def is_in_sample(name):
    """Score features act before the dtypes matter, so one pair of dtypes stands for all."""
    plain = not name.endswith("alibi")
    return plain or ".e4m3.to_bf16." in name or os.environ.get("REGARD_TEST_ALL_VARIANTS") == "1"


def test_each_chip_has_a_variant_for_each_pair_of_dtypes_and_set_of_features():
    assert collections.Counter(target for target, _ in PAIRS) == {100: 16, 103: 16, 107: 16}


@pytest.mark.parametrize(("target", "name"), [pair for pair in PAIRS if is_in_sample(pair[1])])
def test_machine_code(target, name):
    # torch pins an NVRTC that lacks sm_107, so `make test` installs a second one.
    newer = next(BUILD.glob("nvrtc/nvidia/*/lib/libnvrtc.so.*"), None)
    compiler = newer if newer and target == 107 else nvrtc_file()
    result = run(COMMAND, "compile", "--target", target, "--verbose", name, env={"REGARD_NVRTC": compiler})
    if "does not know" in result.stderr:
        pytest.skip(result.stderr.strip())
    assert result.returncode == 0, result.stderr
    _, path, log = result.stdout.split("\n", 2)
    assert f"for 'sm_{target}a'" in log
    assert " 0 bytes spill stores, 0 bytes spill loads" in log, log
    assert "Potential Performance Loss" not in log
    assert "Used 168 registers" in log  # setmaxnreg shares out exactly so many

    listing = subprocess.run([nvdisasm_file(), "-c", path], capture_output=True, text=True, check=True).stdout
    instructions = [(opcode, operands.strip()) for _, _, opcode, operands in LINE.findall(listing)]
    # Two groups, each with 128 / k products of Q from shared memory, and as many of P from tensor memory.
    products = collections.Counter(
        operands.partition("[")[0] for opcode, operands in instructions if opcode.startswith("UTCQMMA.2CTA")
    )
    assert products == dict.fromkeys(("gdesc", "tmem"), 4 if target == 107 else 8)
    # Their instruction descriptors, and the high words of the matrix descriptors for swizzles of 128 and 64 bytes.
    form = 0x10200010 | (0x480 if name.split(".")[2] == "e5m2" else 0) | (target == 107) << 29
    constants = {operands.rstrip(" ;").rpartition(" ")[2] for opcode, operands in instructions if "MOV" in opcode}
    assert {hex(form), hex(form | 1 << 16), "0x40004040", "0x80004020"} <= constants
    for wanted in ("LDTM", "STTM", "UTMALDG.5D.2CTA", "UTMASTG", "UTCBAR.2CTA.MULTICAST"):
        assert any(opcode.startswith(wanted) for opcode, _ in instructions), wanted
