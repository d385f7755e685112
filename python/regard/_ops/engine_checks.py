"""Finds out ahead of a call whether an engine takes it, for callers that cannot undo what they do first."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from regard import _C
from regard._binding.call import Call
from regard._binding.launch import padded_dim
from regard._binding.layout import StandIn
from regard._ops.explain import explain

_served: set[tuple[Any, ...]] = set()


def kind_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """What routing mostly depends on. Lengths are left out, so that a new one is not a new kind."""
    return tuple(
        (type(x), x.device, x.dtype, x.ndim, x.requires_grad) if isinstance(x, Tensor) else bool(x) for x in values
    )


def require_engines(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], *, backward: bool) -> None:
    """Raises NotImplementedError with the engines' reasons. Routing costs more than a call, so a yes is remembered."""
    layout = str([(x.shape[-2:], x.stride(-1)) for x in (q, k, v)])  # as text, since a symbolic size has no hash
    modes = backward, torch.are_deterministic_algorithms_enabled()
    kind = (*options, *kind_of((q, k, v, *options.values())), layout, *modes)
    if kind in _served:
        return
    route = explain(q, k, v, **options)
    if not route.engine or (backward and not route.backward_engine):
        raise NotImplementedError(str(route))
    _served.add(kind)


def is_present(device: torch.device) -> bool:
    """A graph may be traced for a device that is not there, of which routing knows nothing."""
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())


@functools.cache
def refusal(device: torch.device, *tensors: tuple[torch.dtype, int, int]) -> str | None:
    """Why no engine takes plain attention over a q, k and v of these dtypes, head counts and head dims, or None."""
    if device.type not in ("cpu", "cuda", "meta"):
        return f"it has no engine for the device {device}"
    if not is_present(device):
        return None
    stand_ins: list[Any] = []
    for dtype, heads, dim in tensors:
        code, dim = (-1, dim) if device.type == "cpu" else (device.index or 0, padded_dim(dim))
        stand_ins.append(StandIn((1, 1, heads, dim), (heads * dim, heads * dim, dim, 1), dtype, device, code, 0))
    engine, _, text = _C.explain(*Call(*stand_ins), False, False, 0)[0]
    return None if engine else text.rstrip()
