"""Runs the library on real tensors, below autograd, padding the head dims that no GPU kernel takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import _C
from regard._binding.call import Call, Extras, Gradients
from regard._binding.layout import empty_gradients, empty_outputs
from regard._C import GPU_DIM_MULTIPLE
from regard._torch_internals import is_zero_tensor


class BackwardArgs(NamedTuple):
    """What a backward takes besides its forward's call."""

    want_d_bias: bool
    want_d_sinks: bool
    o: Tensor
    lse: Tensor
    d_o: Tensor
    d_lse: Tensor | None = None
    dq: Tensor | None = None  # these three are written directly, if they are given
    dk: Tensor | None = None
    dv: Tensor | None = None


def has_odd_dims(call: Call) -> bool:
    return any(x.ndim > 0 and x.shape[-1] % GPU_DIM_MULTIPLE != 0 for x in (call.q, call.v))


def needs_padding(call: Call) -> bool:
    return call.q.is_cuda and has_odd_dims(call)


def padded_dim(dim: int) -> int:
    return dim + -dim % GPU_DIM_MULTIPLE


def _pad(x: Tensor) -> Tensor:
    dim = x.shape[-1]
    if padded_dim(dim) == dim:
        return x
    padded = x.new_zeros((*x.shape[:-1], padded_dim(dim)))
    padded[..., :dim] = x
    return padded


def _padded(call: Call) -> Call:
    scale = call.q.shape[-1] ** -0.5 if call.scale is None else call.scale
    return call._replace(q=_pad(call.q), k=_pad(call.k), v=_pad(call.v), scale=scale)


def _padded_forward(call: Call, tracked: bool, *extras: Extras) -> Any:
    o, _ = empty_outputs(call)
    wide, lse = _C.forward(*_padded(call)._replace(out=None, out_dtype=o.dtype, return_lse=True), tracked, *extras)
    o.copy_(wide[..., : o.shape[-1]])
    return (o, lse) if call.return_lse else o


def _padded_backward(call: Call, args: BackwardArgs, *extras: Extras) -> Gradients:
    given = (args.dq, args.dk, args.dv)
    dq, dk, dv = (new if old is None else old for old, new in zip(given, empty_gradients(call), strict=True))
    wide = _C.backward(
        *_padded(call), *args._replace(o=_pad(args.o), d_o=_pad(args.d_o), dq=None, dk=None, dv=None), *extras
    )
    for narrow, gradient in zip((dq, dk, dv), wide[:3], strict=True):
        narrow.copy_(gradient[..., : narrow.shape[-1]])
    return dq, dk, dv, wide[3], wide[4]


def forward(call: Call, tracked: bool = False, *extras: Extras) -> Any:
    """Returns o, or (o, lse) if the call asks for lse, as one must that autograd records."""
    return _padded_forward(call, tracked, *extras) if needs_padding(call) else _C.forward(*call, tracked, *extras)


def _holds_its_values(gradient: Tensor | None) -> bool:
    """Autograd may hand over a lazily negated view, or zeros with no memory."""
    return gradient is None or not (gradient.is_neg() or is_zero_tensor(gradient))


def backward(call: Call, args: BackwardArgs, *extras: Extras) -> Gradients:
    if call.deterministic is None and torch.are_deterministic_algorithms_enabled():
        call = call._replace(deterministic=True)
    if not (_holds_its_values(args.d_o) and _holds_its_values(args.d_lse)):
        args = args._replace(d_o=args.d_o.clone(), d_lse=None if args.d_lse is None else args.d_lse.clone())
    return _padded_backward(call, args, *extras) if needs_padding(call) else _C.backward(*call, *args, *extras)
