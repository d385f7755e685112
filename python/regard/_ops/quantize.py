"""regard.quantize."""

import torch
from torch import Tensor

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SOURCES = (torch.float16, torch.bfloat16, torch.float32)


def quantize(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Rounds a tensor to FP8 with one scale, which maps its largest finite magnitude to the type's.

    NaN stays NaN, and infinity, which no scale can hold, becomes NaN. It does not wait for the device.

    Args:
        x: A tensor of fp16, bf16 or fp32. No gradient flows back to it.
        dtype: torch.float8_e4m3fn or torch.float8_e5m2.

    Returns:
        The FP8 tensor, with x's shape and order of strides, and its descale: one fp32 value on x's device, by which
        the FP8 values must be multiplied to give x again.
    """
    if dtype not in _FP8:
        raise ValueError(f"dtype is {dtype}; it must be {_FP8[0]} or {_FP8[1]}")
    if not isinstance(x, Tensor) or x.dtype not in _SOURCES:
        given = f"has {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise ValueError(f"x {given}; it must be a tensor of fp16, bf16 or fp32")
    wide = x.detach().float().nan_to_num(torch.nan, torch.nan, torch.nan)
    largest = wide.abs().nan_to_num(0).amax() if x.numel() else wide.new_zeros(())
    descale = (largest / torch.finfo(dtype).max).clamp(min=torch.finfo(torch.float32).tiny)
    descale = torch.where(largest > 0, descale, 1)
    return (wide / descale).to(dtype), descale
