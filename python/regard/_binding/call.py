"""One call's arguments, in the order of the table, which is how the C extension takes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import _torch_internals as internals
from regard._arguments import INPUTS, TENSORS, window_bounds

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # of q, k, v, bias and sinks


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_kv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    page_table: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    out_scale: Tensor | None = None
    dropout_state: Tensor | None = None  # int64 [2]: the seed and the offset
    mask: Tensor | None = None  # the memory of a regard.Mask
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    out_dtype: torch.dtype | None = None
    deterministic: bool | None = None
    batch_invariant: bool = False
    allow_tf32: bool | None = None
    sm_margin: int | None = None
    engine: str | None = None
    mask_shape: Sequence[int] | None = None
    return_lse: bool = False
    out: Tensor | None = None
    out_amax: Tensor | None = None


class Extras(NamedTuple):
    """What only some calls have: a score function, and more outputs. The C extension takes it as one last argument."""

    arrays: list[Any]
    nodes: list[int]  # none without a function
    scalars: list[Any]
    max_logit: Any  # these are new, contiguous tensors, or None
    d_alibi_slopes: Any  # [batch, heads]
    d_arrays: list[Any]


TENSOR_NAMES = (*Call._fields[:TENSORS], "out", "out_amax")

_PER_HEAD_NAMES = ("sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale", "out_scale")


def make_call(q: Tensor, k: Tensor, v: Tensor, window: Any = None, **options: Any) -> Call:
    """From the keywords of `regard.attention`."""
    left, right = window_bounds(window)
    return Call(q, k, v, window_left=left, window_right=right, **options)


@internals.constant_while_compiling  # torch.compile guards each graph on the setting
def _torch_allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def tf32_by_default(q: Any) -> bool | None:
    """`allow_tf32` for a caller who gives none. It goes into the call, so that the backward has the forward's."""
    return (getattr(q, "dtype", None) == torch.float32 and _torch_allows_tf32()) or None


def tensors_of(call: Call) -> tuple[Any, ...]:
    """In the order of TENSOR_NAMES."""
    return (*call[:TENSORS], call.out, call.out_amax)


def refuse_tensors_as_options(call: Call) -> None:
    """An operator would read such a tensor as a number, which waits for its device and cuts it off from autograd."""
    for name, value in zip(Call._fields[TENSORS:INPUTS], call[TENSORS:INPUTS], strict=True):
        if isinstance(value, Tensor):
            raise ValueError(f"{name} is a tensor, but it must be a Python number")


def with_readable_arrays(call: Call) -> Call:
    """Checks that the tensors are tensors, and converts the small per-head arrays that the library cannot read."""
    for name, value in zip(TENSOR_NAMES, tensors_of(call), strict=True):
        if value is None and name not in ("q", "k", "v"):
            continue
        if not isinstance(value, Tensor):
            raise ValueError(f"{name} is a {type(value)}, but it must be a torch.Tensor")
        if name in _PER_HEAD_NAMES and value.is_floating_point():
            readable = value.float().contiguous() if name == "sinks" else value.float()
            call = call._replace(**{name: readable})  # type: ignore[arg-type]
    return call
