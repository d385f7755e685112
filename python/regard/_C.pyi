"""The C extension. Where a function takes `*call`, that is the fields of a `Call`.

`forward`, `backward` and `explain` take `Extras` too, after all their other arguments.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

VERSION: str
GPU_DIM_MULTIPLE: int
CALL_ARGUMENTS: tuple[tuple[str, str, str | None, int], ...]  # the fields of each `Argument`
BACKWARD_ARGUMENTS: tuple[tuple[str, str, str | None, int], ...]

def add_nvrtc_folder(folder: bytes, /) -> None: ...
def bind_jax(objects: ModuleType, /) -> dict[str, dict[str, Any]]:
    """Takes `jax._objects`, and adds the next three functions. Returns XLA's handlers, by platform and job."""

def jax_check(*call: object) -> tuple[Any, Any]:
    """Judges a call of stand-ins, and returns the dtypes of o and lse."""

def jax_plan(*call_and_more: object) -> int:
    """Plans a call of stand-ins, or its backward if those arguments follow, and returns its workspace's bytes.

    If only want_d_bias and want_d_sinks follow, it plans the forward and prepares for that backward.
    """

def jax_mask_bytes(*numbers: int) -> int:
    """A mask's memory, from the seven numbers of its shape, a block's two sizes, and the four of its source."""

def bind_torch(objects: ModuleType, /) -> None:
    """Takes `torch_objects`, and adds the functions below to this module."""

def try_forward(*call: object) -> Tensor | tuple[Tensor, Tensor] | None:
    """Like `forward`, but does nothing and returns None if the call needs more than a kernel."""

def try_tracked_forward(*call: object) -> tuple[Tensor, Tensor] | None:
    """Returns (o, lse) if the call needs only a kernel and a node in autograd's graph, which is left to the caller."""

def try_sdpa(*arguments: object) -> Any:
    """For tensors with their heads first. Returns o; a tuple of o, lse and any dropout state, if autograd is to record
    the call; or None, having done nothing, if the call is not an ordinary one that an engine serves."""

def try_sdpa_backward(*arguments: object) -> tuple[Tensor | None, ...] | None:
    """The backward of such a call, or None if that needs more than a kernel."""

def forward(*call_and_more: object) -> Any:
    """Returns o, or (o, lse) if the call asks for lse. A True after the call says that autograd records it."""

def backward(*call_and_more: object) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """After the call come want_d_bias, want_d_sinks, o, lse and d_o, and the optional d_lse, dq, dk and dv."""

def layout(*call: object) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """The strides and dtype of o, lse, dq, dk and dv, for a call of stand-ins."""

def explain(*call_and_more: object) -> tuple[tuple[str, str, str], tuple[str, str, str]]:
    """Each pass's engine, variants and route. After a call of stand-ins come want_d_bias, want_d_sinks and target."""

def merge(*parts_and_result: Tensor) -> None:
    """Takes o_a, lse_a, o_b and lse_b, and writes the o and lse that follow them."""

def append(*tensors_and_flags: Tensor | bool | None) -> None:
    """regard_append. It takes k, v, their caches, the lengths and the new ones; the optional table, first positions,
    cos, sin, q and rotated q; and whether pairs are interleaved, and whether all queries turn as the first."""

def build_mask(
    data: Tensor,
    shape: Sequence[int],
    block: Sequence[int],
    arrays: list[Tensor],
    nodes: list[int],
    scalars: list[int | float],
    /,
) -> None:
    """Fills `data`. The arrays are the source's, in the order of regard_mask_args, and nodes lie field after field."""

def survey_mask(
    data: Tensor,
    shape: Sequence[int],
    sequence: tuple[int, ...],
    band: tuple[bool, bool, int | None, int | None],
    tiles: tuple[int, int, Tensor] | None,
    /,
) -> tuple[int, int]:
    """The visible and the computed pairs, of a mask on the CPU.

    `sequence` is a batch entry, a head and two lengths, and `band` is causal, top_left and the window. `tiles` has a
    tile's rows and keys, and a contiguous int64 tensor with room for the count of each.
    """

def is_eager(*tensors: Tensor | None) -> bool:
    """Whether no tensor is a subclass and nothing traces or transforms torch's operators."""
