"""Exact scaled dot-product attention for PyTorch, forward and backward, on CPUs and NVIDIA GPUs."""

import os

from regard import _C
from regard._nvrtc import nvrtc_folders as _nvrtc_folders
from regard._ops import flops as _flops  # noqa: F401 (it registers formulas)
from regard._ops.attention import attention
from regard._ops.explain import Route, explain
from regard._ops.merge import merge
from regard._ops.quantize import quantize
from regard._sdpa.translation import scaled_dot_product_attention
from regard._sdpa.use_in_torch import use_in_torch

__all__ = ["Route", "attention", "explain", "merge", "quantize", "scaled_dot_product_attention", "use_in_torch"]
__version__: str = _C.VERSION

for _folder in _nvrtc_folders():
    _C.add_nvrtc_folder(os.fsencode(_folder))
