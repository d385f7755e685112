"""Gets Regard past transformers' checks for FlashAttention: a module, its package's name and version, and a GPU."""

import sys
from importlib.metadata import packages_distributions
from types import ModuleType

from regard.flash_attn._startup._regard_finder import TRANSFORMERS_CHECKS


def _yes(kernels_fallback_ok: bool = False) -> bool:
    return True


def admit_regard(checks: ModuleType) -> None:
    """Lifts the demand for a GPU. A transformers without this table still finds Regard where there is one."""
    for version, demands in getattr(checks, "FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).items():
        if version in (2, 3):
            setattr(checks, f"is_flash_attn_{version}_available", _yes)
            demands["general_availability_check"] = _yes
            if (_yes, "cpu") not in demands["supported_devices"]:
                demands["supported_devices"] += ((_yes, "cpu"),)


def look_again() -> None:
    """If transformers is already imported, it remembers that it found no FlashAttention."""
    if probes := sys.modules.get("transformers.utils.import_utils"):
        getattr(probes, "PACKAGE_DISTRIBUTION_MAPPING", {}).update(packages_distributions())
        for name, probe in vars(probes).items():
            if name.startswith("is_flash_attn") and hasattr(probe, "cache_clear"):
                probe.cache_clear()
    if checks := sys.modules.get(TRANSFORMERS_CHECKS):
        admit_regard(checks)
