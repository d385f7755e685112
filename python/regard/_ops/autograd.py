"""Every call that needs more than a kernel: gradients, dropout's random state, and the choice to use an operator.

An operator with autograd costs the host several times what an autograd.Function does, so eager calls use the latter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from regard import _C
from regard._arguments import DIFFERENTIABLE, INPUTS, TENSORS
from regard._binding import launch
from regard._binding.call import TENSOR_NAMES, Call, Gradients, make_call, tensors_of, with_readable_arrays
from regard._binding.launch import BackwardArgs
from regard._function.graph import Program
from regard._mask.mask import UPDATED
from regard._ops import operators, scored
from regard._torch_internals import TransformType, is_legacy_batched, may_have_tangents, transform_stack, version_of

_CAPTURED = "a tensor of the score function"
_MASK, _MASK_SHAPE = Call._fields.index("mask"), Call._fields.index("mask_shape") - TENSORS


def _is_eager(q: Tensor, *others: Tensor | None) -> bool:
    return not torch.compiler.is_dynamo_compiling() and _C.is_eager(q, *others) and not q.is_meta


def _is_transformed() -> bool:
    """Whether torch.func is at work. Its functionalize takes operators, but no autograd.Function."""
    stack = None if torch.compiler.is_dynamo_compiling() else transform_stack()
    return bool(stack and all(level.key() != TransformType.Functionalize for level in stack))


def _is_batched(args: BackwardArgs) -> bool:
    """As by autograd.grad(is_grads_batched=True), which runs an operator once for each gradient."""
    return is_legacy_batched(args.d_o) or (args.d_lse is not None and is_legacy_batched(args.d_lse))


def backward_of(call: Call, args: BackwardArgs) -> Gradients:
    # With create_graph=True the operator leaves a node in the graph that refuses to be differentiated.
    if not torch.is_grad_enabled() and _is_eager(*tensors_of(call), *args[2:]) and not _is_batched(args):
        return launch.backward(call, args)
    return operators.backward(call, args, _TransformedBackward.apply if _is_transformed() else None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:TENSORS], *output)
    ctx.options = inputs[TENSORS:INPUTS]
    ctx.set_materialize_grads(False)  # zeros for an unused lse would ask the engine for a feature


def _gradients(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> Gradients:
    *tensors, o, lse = ctx.saved_tensors
    want_d_bias, want_d_sinks = ctx.needs_input_grad[3:DIFFERENTIABLE]
    args = BackwardArgs(want_d_bias, want_d_sinks, o, lse, torch.zeros_like(o) if d_o is None else d_o, d_lse)
    return backward_of(Call(*tensors, *ctx.options), args)


class RegardAttention(torch.autograd.Function):
    """Takes the differentiable tensors, for autograd to see, then the whole call, and its results if it has run."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        call, output = args[DIFFERENTIABLE:]
        output = output or launch.forward(call, tracked=True)
        _save(ctx, call, output)
        if call[_MASK] is not None:
            # Autograd's own check of versions is off for what a checkpoint or any other hook has saved.
            ctx.mask = call[_MASK], version_of(call[_MASK])
        return output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> Any:
        if ctx.options[_MASK_SHAPE] is not None and version_of(ctx.mask[0]) != ctx.mask[1]:
            raise RuntimeError(UPDATED)
        return (*_gradients(ctx, *d_outputs), None, None)


# Function.apply only adds support for torch.func, which no eager call needs, and costs as much as a kernel's launch.
_record = super(torch.autograd.Function, RegardAttention).apply  # type: ignore[misc]


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, operators.ATTENTION.unpack(inputs), output)


def _operator_gradients(ctx: Any, *d_outputs: Tensor | None) -> Any:
    return (*_gradients(ctx, *d_outputs), *(None,) * (INPUTS - DIFFERENTIABLE))


class _TransformedAttention(torch.autograd.Function):
    """The operator again, since torch.func cannot use the derivative that is registered with one."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *inputs: operators.attention(*inputs))
    setup_context = staticmethod(_save_operator)
    backward = staticmethod(_operator_gradients)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda *inputs: operators.attention_backward(*inputs))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward: Any = staticmethod(operators.refuse_second_derivative)


torch.library.register_autograd("regard::attention", _operator_gradients, setup_context=_save_operator)
torch.library.register_autograd("regard::attention_backward", operators.refuse_second_derivative)


def _named_tensors(call: Call, score: Program | None) -> list[tuple[str, Tensor]]:
    """Those that may have a gradient come first."""
    captured = [] if score is None else [(_CAPTURED, x) for x in score.arrays]
    return captured + [(name, x) for name, x in zip(TENSOR_NAMES, tensors_of(call), strict=True) if x is not None]


def _is_tracked(call: Call, score: Program | None) -> bool:
    """Whether autograd records the call. Refuses one whose gradients would be missing."""
    if not torch.is_grad_enabled():
        return False
    tracked = [name for name, x in _named_tensors(call, score) if x.requires_grad]
    if not tracked:
        return False
    advice = "detach it, or call under torch.no_grad()"
    if call.out is not None or call.out_amax is not None:
        raise ValueError(f"{tracked[0]} requires grad, but a call with out or out_amax has no backward: {advice}")
    if tracked[-1] not in (_CAPTURED, *TENSOR_NAMES[:DIFFERENTIABLE], "alibi_slopes"):
        raise NotImplementedError(f"{tracked[-1]} requires grad, but it gets no gradient: {advice}")
    if call.page_table is not None:
        raise NotImplementedError(f"{tracked[0]} requires grad, but paged k and v have no backward: {advice}")
    if any(x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) for x in (call.q, call.k, call.v)):
        raise NotImplementedError(f"{tracked[0]} requires grad, but FP8 inputs have no backward: {advice}")
    return True


def _refuse_tangents(call: Call, score: Program | None) -> None:
    for name, x in _named_tensors(call, score):
        if forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but regard.attention has no forward-mode derivative")


def draw_dropout_state(device: torch.device) -> Tensor:
    """A tensor from torch's generator, so that seeding, checkpointing and CUDA graphs treat it as any other dropout."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=device)


def _attend_scored(call: Call, score: Program, return_max_logit: bool, tracked: bool) -> Any:
    if _is_eager(*tensors_of(call), *score.arrays) and not tracked:
        o, lse, max_logit = scored.run(call, score, return_max_logit)
    else:
        if may_have_tangents():
            _refuse_tangents(call, score)
        if _is_transformed():
            raise NotImplementedError(f"{scored.FEATURES} cannot be used under torch.func")
        o, lse, max_logit = scored.forward(call, score, return_max_logit)
    results = (o, *([lse] if call.return_lse else []), *([max_logit] if return_max_logit else []))
    return results if len(results) > 1 else o


def attend(call: Call, score: Program | None = None, return_max_logit: bool = False) -> Any:
    call = with_readable_arrays(call)
    tracked = _is_tracked(call, score)
    if call.dropout_p and call.dropout_state is None:
        call = call._replace(dropout_state=draw_dropout_state(call.q.device))
    if call.deterministic is None and torch.are_deterministic_algorithms_enabled():
        call = call._replace(deterministic=True)

    learns_slopes = tracked and call.alibi_slopes is not None and call.alibi_slopes.requires_grad
    if score is not None or return_max_logit or learns_slopes:
        return _attend_scored(call, Program([], [], [], []) if score is None else score, return_max_logit, tracked)
    if not _is_eager(*tensors_of(call)):
        if may_have_tangents():
            _refuse_tangents(call, None)
        o, lse = operators.forward(call, _TransformedAttention.apply if _is_transformed() else None)
    elif tracked:
        o, lse = _record(*call[:DIFFERENTIABLE], Call._make((*call[:INPUTS], True, None, None)), None)
    else:
        return launch.forward(call)
    return (o, lse) if call.return_lse else o


def attend_fields(fields: tuple[Any, ...], return_lse: bool) -> Any:
    """`attend`, with a short way for a plain training call."""
    direct = not (torch.compiler.is_dynamo_compiling() or torch.are_deterministic_algorithms_enabled())
    output = _C.try_tracked_forward(*fields) if direct else None
    if output is None:
        return attend(Call(*fields))
    o, lse = _record(*fields[:DIFFERENTIABLE], fields, output)
    return (o, lse) if return_lse else o


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    d_o: Tensor,
    *,
    d_lse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    want_d_bias: bool = False,
    want_d_sinks: bool = False,
    **options: Any,
) -> Gradients:
    """The backward alone, for the package's own modules. o and lse may come from a merge over several key ranges.

    `options` are the keywords of `regard.attention`. With dropout they include the forward's `dropout_state`, which
    `attend(make_call(..., dropout_state=draw_dropout_state(device)))` lets a caller choose. dq, dk and dv are written
    in place if given. d_sinks is fp32.
    """
    call = with_readable_arrays(make_call(q, k, v, **options))
    return backward_of(call, BackwardArgs(want_d_bias, want_d_sinks, o, lse, d_o, d_lse, dq, dk, dv))
