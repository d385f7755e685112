"""The arguments that FlashAttention-2 and 3 share, turned into those of regard.attention."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

Window = Sequence[int] | Tensor


def score_options(
    softmax_scale: float | None, causal: bool, window_size: Window, softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    if not isinstance(window_size, (tuple, list, Tensor)) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}, but it must be a pair (left, right), with -1 for no bound")
    bounds = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    try:
        bounds = [-1 if bound is None else operator.index(bound) for bound in bounds]
    except TypeError:
        raise ValueError(f"window_size is {window_size!r}, but its bounds must be integers") from None
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": tuple(None if bound < 0 else bound for bound in bounds),
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def dense_dims(*tensors: Tensor) -> list[Tensor]:
    """FlashAttention copies a tensor whose head dim is strided, so its callers may pass one."""
    return [x.contiguous() if isinstance(x, Tensor) and x.ndim and x.stride(-1) != 1 else x for x in tensors]


def unpack(name: str, packed: Tensor, parts: int, axes: int) -> tuple[Tensor, ...]:
    if not isinstance(packed, Tensor) or packed.ndim != axes or packed.shape[-3] != parts:
        found = f"has the shape {tuple(packed.shape)}" if isinstance(packed, Tensor) else f"is a {type(packed)}"
        raise ValueError(f"{name} {found}, but it must be [{'batch, ' * (axes - 4)}tokens, {parts}, heads, dim]")
    return packed.unbind(-3)
