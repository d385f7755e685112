"""Exact scaled dot-product attention for PyTorch, forward and backward, on CPUs and NVIDIA GPUs."""

import os

from regard import _C, _flops  # noqa: F401 (it registers formulas)
from regard._attention import attention
from regard._explain import Route, explain
from regard._merge import merge
from regard._nvrtc import nvrtc_folders as _nvrtc_folders
from regard._quantize import quantize
from regard._sdpa import scaled_dot_product_attention
from regard._switch import use_in_torch

__all__ = ["Route", "attention", "explain", "merge", "quantize", "scaled_dot_product_attention", "use_in_torch"]
__version__: str = _C.VERSION

for _folder in _nvrtc_folders():
    _C.add_nvrtc_folder(os.fsencode(_folder))
