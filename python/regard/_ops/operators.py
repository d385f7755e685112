"""The operators that torch.compile, torch.export, meta tensors and tensor subclasses see."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from regard._arguments import BACKWARD, CALL, INPUTS
from regard._binding import launch
from regard._binding.call import Call, Gradients, refuse_tensors_as_options
from regard._binding.launch import BackwardArgs
from regard._binding.layout import empty_gradients, empty_outputs
from regard._ops.schema import Schema

ATTENTION = Schema(CALL[:INPUTS], results=2)
ATTENTION_INTO = Schema([*CALL[:INPUTS], *(x for x in CALL if x.kind == "written")], results=2)
ATTENTION_BACKWARD = Schema([*CALL[:INPUTS], *(x for x in BACKWARD if x.kind != "written")], results=5)

ForwardKernel = Callable[[Call], tuple[Tensor, Tensor]]
BackwardKernel = Callable[[Call, BackwardArgs], Gradients]

# An operator returns an empty tensor for a result that is absent.


def _attention(kernel: ForwardKernel, *args: Any) -> tuple[Tensor, Tensor]:
    return kernel(Call._make((*ATTENTION.unpack(args), True, None, None)))


def _attention_into(kernel: ForwardKernel, *args: Any) -> tuple[Tensor, Tensor]:
    values = ATTENTION_INTO.unpack(args)
    call = Call._make((*values[:INPUTS], True, *values[INPUTS:]))
    o, lse = kernel(call)
    return (o if call.out is None else o.new_empty(0)), lse


def _attention_backward(kernel: BackwardKernel, *args: Any) -> tuple[Tensor, ...]:
    values = ATTENTION_BACKWARD.unpack(args)
    call = Call(*values[:INPUTS])
    return tuple(call.q.new_empty(0) if x is None else x for x in kernel(call, BackwardArgs(*values[INPUTS:])))


def fake_backward(call: Call, args: BackwardArgs) -> Gradients:
    d_bias, d_sinks = (
        x.new_empty(x.shape) if wanted and x is not None else None
        for x, wanted in ((call.bias, args.want_d_bias), (call.sinks, args.want_d_sinks))
    )
    return (*empty_gradients(call), d_bias, d_sinks)


def define(name: str, schema: str, operator: Callable[..., Any], real: Any, fake: Any) -> Any:
    # The outputs' strides follow the inputs', so a compiler must not lay the inputs out afresh.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    torch.library.define(f"regard::{name}", schema, tags=tags)
    torch.library.impl(f"regard::{name}", "CompositeExplicitAutograd", partial(operator, real))
    torch.library.register_fake(f"regard::{name}", partial(operator, fake))
    return getattr(torch.ops.regard, name).default


attention = define("attention", ATTENTION.text, _attention, launch.forward, empty_outputs)
attention_into = define("attention_into", ATTENTION_INTO.text, _attention_into, launch.forward, empty_outputs)
attention_backward = define(
    "attention_backward", ATTENTION_BACKWARD.text, _attention_backward, launch.backward, fake_backward
)


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("regard.attention has no double backward: its gradients cannot be differentiated")


def forward(call: Call, wrapper: Callable[..., Any] | None) -> tuple[Tensor, Tensor]:
    """A wrapper takes the place of `attention`, and in the backward of `attention_backward`."""
    refuse_tensors_as_options(call)
    try:
        if call.out is None and call.out_amax is None:
            o, lse = (wrapper or attention)(*ATTENTION.pack(call))
        else:
            o, lse = attention_into(*ATTENTION_INTO.pack((*call[:INPUTS], call.out, call.out_amax)))
    except RuntimeError as error:
        if "Expected a value of type" in str(error):
            empty_outputs(call)  # says the same in the words of an eager call
        raise
    return (o if call.out is None else call.out), lse


def backward(call: Call, args: BackwardArgs, wrapper: Callable[..., Any] | None) -> Gradients:
    *results, d_bias, d_sinks = (wrapper or attention_backward)(*ATTENTION_BACKWARD.pack((*call[:INPUTS], *args)))
    given = (args.dq, args.dk, args.dv)
    dq, dk, dv = (new if old is None else old.copy_(new) for old, new in zip(given, results, strict=True))
    return dq, dk, dv, d_bias if args.want_d_bias else None, d_sinks if args.want_d_sinks else None
