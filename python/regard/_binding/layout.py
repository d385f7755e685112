"""Outputs for tensors that may have no data and symbolic sizes, laid out by the library's one rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import _C
from regard._binding.call import Call, refuse_tensors_as_options
from regard._torch_internals import hint_and_expression

_DEVICE_CODES = {"cpu": -1, "meta": -2}
_OTHER_DEVICE = -3
_UNKNOWN_SIZE = 1024


class StandIn(NamedTuple):
    """What the C extension needs to know of a tensor that it will not read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    device_code: int
    misalignment: int  # in bytes


def example_of(number: Any) -> int:
    """A value that a symbolic size may take. Unlike int(), this does not pin a compiled graph to it."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    hint, expression = hint_and_expression(number)
    if hint is not None:
        return int(hint)
    # It depends on data, so tracing has seen no value.
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


def stand_in(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, torch.SymInt):
        return example_of(value)
    if not isinstance(value, Tensor):
        return value
    device = device or value.device
    code = (device.index or 0) if device.type == "cuda" else _DEVICE_CODES.get(device.type, _OTHER_DEVICE)
    offset = example_of(value.storage_offset()) * value.element_size()
    shape, strides = tuple(map(example_of, value.shape)), tuple(map(example_of, value.stride()))
    return StandIn(shape, strides, value.dtype, device, code, offset % 256)


def stand_ins(call: Call, device: torch.device | None = None) -> list[Any]:
    """The call's fields, with a stand-in for each tensor, on `device` if that is given."""
    refuse_tensors_as_options(call)
    if call.mask_shape is not None:
        call = call._replace(mask_shape=[example_of(number) for number in call.mask_shape])
    return [stand_in(value, device) for value in call]


def _empty(like: Tensor, shape: Sequence[Any], example: tuple[tuple[int, ...], torch.dtype]) -> Tensor:
    """Takes the order of axes from the example's strides, and the sizes from `shape`."""
    example_strides, dtype = example
    # An axis of size 1 has the stride of the axis outside it.
    inner_first = sorted(range(len(shape)), key=lambda axis: (example_strides[axis], example_of(shape[axis]) > 1))
    strides: list[Any] = [1] * len(shape)
    stride = 1
    for axis in inner_first:
        strides[axis] = stride
        stride = stride * (max(shape[axis], 1) if isinstance(shape[axis], int) else shape[axis])
    return like.new_empty_strided(shape, strides, dtype=dtype)


def empty_outputs(call: Call) -> tuple[Tensor, Tensor]:
    """Validates the call, and returns a new o, or `out`, and a new lse."""
    o, lse = _C.layout(*stand_ins(call))[:2]
    *batch, tokens, heads, _ = call.q.shape
    out = _empty(call.q, (*batch, tokens, heads, call.v.shape[-1]), o) if call.out is None else call.out
    return out, _empty(call.q, (*batch, heads, tokens), lse)


def empty_gradients(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _C.layout(*stand_ins(call))[2:]
    return _empty(call.q, call.q.shape, dq), _empty(call.k, call.k.shape, dk), _empty(call.v, call.v.shape, dv)
