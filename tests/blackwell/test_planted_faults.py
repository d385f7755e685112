"""With no GPU to try, the simulator is the only judge. So each field and each wait is shown to matter to it."""

import re

import pytest

from tests.blackwell.engines import BACKENDS
from tests.harness import backends
from tests.harness.case import Case, Data
from tests.harness.problem import check
from tests.sim import simulator

pytestmark = pytest.mark.sim

CASE = Case(q=600, kv=900, heads=3, dim=128, dtype="e5m2", causal=True, data=Data(q=4.0))
WRONG = r"^(o|lse): "

# (pattern, replacement, symptom), in kernels/blackwell.
FAULTS = {
    "k_dim-on-sm_100": (r"K_DIM << 29", "1 << 29", "sets k_dim, which sm_100 lacks"),
    "type-of-b": (r" \| 1 << 10", "", WRONG),
    "v-not-transposed": (r"FORM \| FORM_B_TRANSPOSED", "FORM", WRONG),
    "swizzle-of-v": (r"2u : 4u", "2u : 2u", WRONG),
    "no-fixed-bit": (r" \| 1 << 14", "", "bits 46 to 48"),
    "halves-of-v-swapped": (r"pair_rank\(\) \* DIM", "!pair_rank() * DIM", WRONG),
    "another-warp-s-lanes": (r"warp % 4 \* 32 << 16", "warp % 2 * 32 << 16", "this warp's lanes start at"),
    "no-wait-for-loads": (r"tensor_wait_loads\(\);\s+give", "give", "has not waited for its own access"),
    "no-wait-for-stores": (r"tensor_wait_stores\(\);", "", "has not waited for its own access"),
    "no-fence-before": (r"tensor_fence_before_sync\(\);\s+mbarrier", "mbarrier", "has not fenced its own access"),
    "no-fence-after": (r"(phase & 1\);)\s+tensor_fence_after_sync\(\);", r"\1", "no tensor_fence_after_sync"),
    "no-wait-for-p-v": (r"await_previous_product\(r\);\s+UNROLL", "UNROLL", "uses column .* of tensor memory"),
    "no-rescaling": (r"rescale_output\(r, factor\);", ";", WRONG),
    "no-last-meeting": (r"meet_pair\(\);\s+(if \(warp == 0\) tensor_free)", r"\1", "tensor_free|already freed"),
    "memory-not-freed": (r"if \(warp == 0\) tensor_free.*", "", "exits with tensor memory allocated"),
    "no-drain": (r"drain\(&\w\);", ";", "exits while a commit is on its way"),
}


@pytest.fixture(autouse=True)
def latest_timing(monkeypatch):
    monkeypatch.setattr(backends, "SCHEDULES", ["latest"])


def test_the_case_passes_with_no_fault():
    assert check(CASE, BACKENDS["sim-blackwell-100"]) == ["forward"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    pattern, replacement, symptom = FAULTS[name]
    with simulator.patched("blackwell/*", pattern, replacement), pytest.raises(AssertionError) as caught:
        check(CASE, BACKENDS["sim-blackwell-100"])
    assert re.search(symptom, str(caught.value)), caught.value
