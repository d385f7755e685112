"""Calls with a score function, the largest logit or a gradient for ALiBi's slopes.

These have more results, which a released operator cannot gain. So they have operators of their own, which take their
extras and then the arguments of the plain ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regard._arguments import DIFFERENTIABLE, INPUTS, TENSORS
from regard._binding import launch
from regard._binding.call import Call, Extras, Gradients, refuse_tensors_as_options
from regard._binding.launch import BackwardArgs
from regard._binding.layout import empty_outputs
from regard._function.graph import Program
from regard._mask.mask import UPDATED
from regard._ops.operators import ATTENTION, ATTENTION_BACKWARD, define, fake_backward, refuse_second_derivative
from regard._torch_internals import version_of

FEATURES = "score, return_max_logit and a gradient for alibi_slopes"
FORWARD_EXTRAS, BACKWARD_EXTRAS = 5, 6

_PROGRAM = "Tensor[] arrays, int[] nodes, SymInt[] integers, float[] reals"
_SLOPES = Call._fields.index("alibi_slopes")

Outputs = tuple[Tensor, Tensor, Tensor]  # o, lse and max_logit, which is empty unless it is wanted


def _extras(score: Program, max_logit: Any, d_alibi_slopes: Any, d_arrays: list[Any]) -> Extras:
    scalars = [*score.integers, *score.reals]
    return Extras(list(score.arrays), list(score.nodes), scalars, max_logit, d_alibi_slopes, d_arrays)


def _empty_max_logit(q: Tensor, wanted: bool) -> Tensor:
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if wanted and q.ndim >= 3 else (0,)
    return q.new_empty(shape, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)


def run(call: Call, score: Program, want_max_logit: bool) -> Outputs:
    """On real tensors, below autograd."""
    max_logit = _empty_max_logit(call.q, want_max_logit)
    extras = _extras(score, max_logit if want_max_logit else None, None, [])
    o, lse = launch.forward(call._replace(return_lse=True), False, extras)
    return o, lse, max_logit


def _fake_run(call: Call, score: Program, want_max_logit: bool) -> Outputs:
    return (*empty_outputs(call), _empty_max_logit(call.q, want_max_logit))


def _attention(kernel: Callable[..., Outputs], *args: Any) -> Outputs:
    call = Call(*ATTENTION.unpack(args[FORWARD_EXTRAS:]))
    return kernel(call, Program(*args[: FORWARD_EXTRAS - 1]), args[FORWARD_EXTRAS - 1])


def _attention_backward(kernel: Callable[[Call, BackwardArgs, Extras], Gradients], *args: Any) -> list[Tensor]:
    """Returns the plain backward's five, then the gradient of the slopes, and then of each array."""
    *program, want_d_slopes, want_d_arrays = args[:BACKWARD_EXTRAS]
    values = ATTENTION_BACKWARD.unpack(args[BACKWARD_EXTRAS:])
    call, score = Call(*values[:INPUTS]), Program(*program)
    batch = call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1
    d_slopes = call.q.new_empty((batch, call.q.shape[-2]), dtype=torch.float32) if want_d_slopes else None
    d_arrays = [x.new_empty(x.shape) if wanted else None for x, wanted in zip(score.arrays, want_d_arrays, strict=True)]
    plain = kernel(call, BackwardArgs(*values[INPUTS:]), _extras(score, None, d_slopes, d_arrays))
    if d_slopes is not None and call.alibi_slopes is not None and call.alibi_slopes.ndim == 1:
        d_slopes = d_slopes.sum(0)
    return [call.q.new_empty(0) if x is None else x for x in (*plain, d_slopes, *d_arrays)]


attention = define(
    "scored_attention",
    f"({_PROGRAM}, bool want_max_logit, {ATTENTION.arguments}) -> (Tensor, Tensor, Tensor)",
    _attention,
    run,
    _fake_run,
)
attention_backward = define(
    "scored_attention_backward",
    f"({_PROGRAM}, bool want_d_alibi_slopes, bool[] want_d_arrays, {ATTENTION_BACKWARD.arguments}) -> Tensor[]",
    _attention_backward,
    launch.backward,
    lambda call, args, extras: fake_backward(call, args),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    arrays, *ctx.program, _ = inputs[:FORWARD_EXTRAS]
    call = Call(*ATTENTION.unpack(inputs[FORWARD_EXTRAS:]))
    ctx.save_for_backward(*output[:2], *call[:TENSORS], *arrays)
    ctx.options = call[TENSORS:INPUTS]
    # Autograd's own check of versions is off for what a checkpoint or any other hook has saved.
    ctx.mask = (call.mask, version_of(call.mask)) if type(call.mask) is Tensor else None
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
    if ctx.mask is not None and version_of(ctx.mask[0]) != ctx.mask[1]:
        raise RuntimeError(UPDATED)
    o, lse, *saved = ctx.saved_tensors
    want_d_arrays, wants = ctx.needs_input_grad[0], ctx.needs_input_grad[FORWARD_EXTRAS:][: _SLOPES + 1]
    args = BackwardArgs(wants[3], wants[4], o, lse, torch.zeros_like(o) if d_o is None else d_o, d_lse)
    plain = ATTENTION_BACKWARD.pack((*saved[:TENSORS], *ctx.options, *args))
    found = attention_backward(saved[TENSORS:], *ctx.program, wants[_SLOPES], want_d_arrays, *plain)
    found = [x if wanted else None for x, wanted in zip(found, (*wants, *want_d_arrays), strict=True)]
    # torch takes an empty list for one of tensors, and wants one back.
    gradients: list[Any] = [[] if needed == [] else None for needed in ctx.needs_input_grad]
    gradients[0] = found[_SLOPES + 1 :]
    gradients[FORWARD_EXTRAS : FORWARD_EXTRAS + _SLOPES + 1] = found[: _SLOPES + 1]
    return tuple(gradients)


assert _SLOPES == DIFFERENTIABLE, "the slopes follow the arguments that the plain backward differentiates"
torch.library.register_autograd("regard::scored_attention", _gradients, setup_context=_save)
torch.library.register_autograd("regard::scored_attention_backward", refuse_second_derivative)


def forward(call: Call, score: Program, want_max_logit: bool) -> Outputs:
    """Through the operator."""
    refuse_tensors_as_options(call)
    if call.out is not None or call.out_amax is not None:
        raise NotImplementedError(f"{FEATURES} can be used with out or out_amax only in an eager call")
    outputs: Outputs = attention(*score, want_max_logit, *ATTENTION.pack(call))
    return outputs
