"""The parts of torch that the C extension uses. `_C.bind_torch` reads this module's names."""

import ctypes
from pathlib import Path

import torch

from regard import _torch_internals as internals

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"regard needs torch 2.10 or later, but this is {torch.__version__}")

EXCHANGE = torch.Tensor.__dlpack_c_exchange_api__

# Indexed by regard_dtype, and then by the binding's own one.
DTYPES = (
    None,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.bool,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.uint8,
)

Tensor = torch.Tensor
Parameter = torch.nn.Parameter
is_neg = torch.Tensor.is_neg
is_grad_enabled = torch.is_grad_enabled
increment_version = torch.autograd.graph.increment_version

# Each is true while something must see the call as an operator.
TRACER_PROBES = internals.TRACER_PROBES
has_function_mode = internals.has_function_mode
has_pre_dispatch_mode = internals.has_pre_dispatch_mode
forward_ad = internals.dual_levels

empty_cpu = internals.empty_cpu
empty_current_gpu = internals.empty_current_gpu
current_gpu = internals.current_gpu


def empty_any_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))


_library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
PARALLEL_FOR = ctypes.cast(_library.torch_parallel_for, ctypes.c_void_p).value
THREAD_COUNT = ctypes.cast(_library.torch_get_num_threads, ctypes.c_void_p).value
