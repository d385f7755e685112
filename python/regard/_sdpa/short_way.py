"""The short way for an ordinary eager call of scaled_dot_product_attention, which costs the host less than torch's.

The C extension takes the tensors with their heads before their tokens, so no view is made, nor a node for one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard import _C
from regard._binding.call import Call, tf32_by_default
from regard._binding.launch import BackwardArgs
from regard._ops.autograd import backward_of, draw_dropout_state
from regard._torch_internals import may_have_saving_hooks

_OPTIONS = ("causal", "scale", "dropout_p", "allow_tf32")


class RegardAttention(torch.autograd.Function):
    """Takes the differentiable tensors, the options, and the results of a forward that has run."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        q, k, v, bias, ctx.options, results = args
        ctx.save_for_backward(q, k, v, bias, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Any:
        q, k, v, bias, o, lse, *drawn = ctx.saved_tensors
        (d_o,), state = d_outputs, drawn[0] if drawn else None
        want_d_bias = bias is not None and ctx.needs_input_grad[3]
        if not (is_dynamo_compiling() or torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled()):
            gradients = _C.try_sdpa_backward(q, k, v, bias, *ctx.options, state, o, lse, d_o, want_d_bias)
            if gradients is not None:
                return *gradients, None

        q, k, v, o, d_o = (x.transpose(1, 2) for x in (q, k, v, o, d_o))
        options = dict(zip(_OPTIONS, ctx.options, strict=True))
        call = Call(q, k, v, bias, dropout_state=state, align="top_left", **options)
        dq, dk, dv, d_bias, _ = backward_of(call, BackwardArgs(want_d_bias, False, o, lse, d_o))
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), d_bias, None, None


_record = super(torch.autograd.Function, RegardAttention).apply  # type: ignore[misc]


def _draw_for(query: Tensor) -> Tensor:
    return draw_dropout_state(query.device)


def try_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Does nothing and returns None if the call must go the long way. Autocast is the caller's business.

    A checkpoint must save the same tensors both times, so under its hooks every call goes the long way.
    """
    if may_have_saving_hooks() or torch.are_deterministic_algorithms_enabled():
        return None
    options = is_causal, scale, dropout_p, tf32_by_default(query)
    results = _C.try_sdpa(query, key, value, attn_mask, *options, enable_gqa, _draw_for)
    o: Tensor | None = _record(query, key, value, attn_mask, options, results) if type(results) is tuple else results
    return o
