"""The operators that torch.compile, torch.export, meta tensors and tensor subclasses see."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regard._binding import launch
from regard._binding.call import INPUTS, Call, Gradients, refuse_tensors_as_options
from regard._binding.launch import BackwardArgs
from regard._binding.layout import empty_gradients, empty_outputs

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi_slopes, Tensor? seqlens_q, "
    "Tensor? seqlens_kv, Tensor? cu_seqlens_q, Tensor? cu_seqlens_kv, Tensor? page_table, Tensor? q_descale, "
    "Tensor? k_descale, Tensor? v_descale, Tensor? out_scale, Tensor? dropout_state, bool causal, "
    "SymInt? window_left, SymInt? window_right, str align, float? scale, float? softcap, float dropout_p, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_kv, ScalarType? out_dtype, bool? deterministic, bool batch_invariant, "
    "str? engine"
)

ForwardKernel = Callable[[Call], tuple[Tensor, Tensor]]
BackwardKernel = Callable[[Call, BackwardArgs], Gradients]

# An operator returns an empty tensor for a result that is absent.


def _attention(kernel: ForwardKernel, *inputs: Any) -> tuple[Tensor, Tensor]:
    return kernel(Call._make((*inputs, True, None, None)))


def _attention_into(kernel: ForwardKernel, *args: Any) -> tuple[Tensor, Tensor]:
    call = Call._make((*args[:INPUTS], True, *args[INPUTS:]))
    o, lse = kernel(call)
    return (o if call.out is None else o.new_empty(0)), lse


def _attention_backward(kernel: BackwardKernel, *args: Any) -> tuple[Tensor, ...]:
    call = Call(*args[:INPUTS])
    return tuple(call.q.new_empty(0) if x is None else x for x in kernel(call, BackwardArgs(*args[INPUTS:])))


def _fake_backward(call: Call, args: BackwardArgs) -> Gradients:
    d_bias, d_sinks = (
        x.new_empty(x.shape) if wanted and x is not None else None
        for x, wanted in ((call.bias, args.want_d_bias), (call.sinks, args.want_d_sinks))
    )
    return (*empty_gradients(call), d_bias, d_sinks)


def _define(name: str, schema: str, operator: Callable[..., Any], real: Any, fake: Any) -> Any:
    # The outputs' strides follow the inputs', so a compiler must not lay the inputs out afresh.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    torch.library.define(f"regard::{name}", schema, tags=tags)
    torch.library.impl(f"regard::{name}", "CompositeExplicitAutograd", partial(operator, real))
    torch.library.register_fake(f"regard::{name}", partial(operator, fake))
    return getattr(torch.ops.regard, name).default


attention = _define("attention", f"({_INPUTS}) -> (Tensor, Tensor)", _attention, launch.forward, empty_outputs)
attention_into = _define(
    "attention_into",
    f"({_INPUTS}, Tensor(a!)? out, Tensor(b!)? out_amax) -> (Tensor, Tensor)",
    _attention_into,
    launch.forward,
    empty_outputs,
)
attention_backward = _define(
    "attention_backward",
    f"({_INPUTS}, bool want_d_bias, bool want_d_sinks, Tensor o, Tensor lse, Tensor d_o, Tensor? d_lse) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _attention_backward,
    launch.backward,
    _fake_backward,
)


def forward(call: Call, wrapper: Callable[..., Any] | None) -> tuple[Tensor, Tensor]:
    """A wrapper takes the place of `attention`, and in the backward of `attention_backward`."""
    refuse_tensors_as_options(call)
    try:
        if call.out is None and call.out_amax is None:
            o, lse = (wrapper or attention)(*call[:INPUTS])
        else:
            o, lse = attention_into(*call[:INPUTS], call.out, call.out_amax)
    except RuntimeError as error:
        if "Expected a value of type" in str(error):
            empty_outputs(call)  # says the same in the words of an eager call
        raise
    return (o if call.out is None else call.out), lse


def backward(call: Call, args: BackwardArgs, wrapper: Callable[..., Any] | None) -> Gradients:
    *results, d_bias, d_sinks = (wrapper or attention_backward)(
        *call[:INPUTS], args.want_d_bias, args.want_d_sinks, args.o, args.lse, args.d_o, args.d_lse
    )
    given = (args.dq, args.dk, args.dv)
    dq, dk, dv = (new if old is None else old.copy_(new) for old, new in zip(given, results, strict=True))
    return dq, dk, dv, d_bias if args.want_d_bias else None, d_sinks if args.want_d_sinks else None
