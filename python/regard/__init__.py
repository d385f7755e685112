"""Exact scaled dot-product attention, forward and backward, on CPUs and NVIDIA GPUs.

The functions here take torch's tensors, and exist where torch is installed.
"""

import os
from typing import TYPE_CHECKING, NoReturn

from regard import _C
from regard._nvrtc import nvrtc_folders as _nvrtc_folders

__all__ = ["Mask", "Route", "attention", "explain", "merge", "quantize", "scaled_dot_product_attention", "use_in_torch"]
__version__: str = _C.VERSION

for _folder in _nvrtc_folders():
    _C.add_nvrtc_folder(os.fsencode(_folder))

try:
    from regard import _binding  # noqa: F401 (it connects the extension to torch)
except ImportError as _error:
    _why_no_torch = _error
    if not TYPE_CHECKING:  # which would take every misspelt name for one of the module's

        def __getattr__(name: str) -> NoReturn:
            if name not in __all__:
                raise AttributeError(f"module 'regard' has no attribute {name!r}")
            advice = "install it with: pip install 'regard[torch]'"
            raise ImportError(f"regard.{name} needs torch ({_why_no_torch}); {advice}") from _why_no_torch

else:
    from regard._mask.mask import Mask
    from regard._ops import flops as _flops  # noqa: F401 (it registers formulas)
    from regard._ops.attention import attention
    from regard._ops.explain import Route, explain
    from regard._ops.merge import merge
    from regard._ops.quantize import quantize
    from regard._sdpa.translation import scaled_dot_product_attention
    from regard._sdpa.use_in_torch import use_in_torch
