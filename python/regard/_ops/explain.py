"""regard.explain."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from regard import _C
from regard._binding.call import Call, Extras, make_call, tf32_by_default, with_readable_arrays
from regard._binding.launch import has_odd_dims, padded_dim
from regard._binding.layout import StandIn, example_of, stand_in, stand_ins
from regard._function.graph import Program
from regard._function.score import trace_score
from regard._mask import survey
from regard._mask.mask import mask_fields
from regard._ops.attention import attention

_OPTIONS = frozenset(inspect.signature(attention).parameters)


@dataclass(frozen=True)
class Route:
    """Where a call would run. `str()` gives the facts and every engine's verdict, for both passes."""

    engine: str | None  # None if every engine declines
    backward_engine: str | None
    variants: tuple[str, ...]  # the GPU kernels of both passes
    _text: str = field(repr=False)
    visible_share: float | None = None  # with a mask that has values: of the pairs in the cells that are computed

    def __str__(self) -> str:
        return self._text


def _dense(x: StandIn, shape: tuple[int, ...]) -> StandIn:
    return x._replace(shape=shape, strides=torch.empty(shape, device="meta").stride(), misalignment=0)


def _padded(x: StandIn) -> StandIn:
    dim = x.shape[-1]
    return x if padded_dim(dim) == dim else _dense(x, (*x.shape[:-1], padded_dim(dim)))


def _extras(call: Call, score: Program, max_logit: bool, device: torch.device) -> Extras:
    """Of stand-ins."""

    def output(wanted: bool, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        return stand_in(torch.empty(shape, dtype=dtype, device="meta"), device) if wanted else None

    *batch, tokens, heads, _ = map(example_of, call.q.shape)
    arrays = [stand_in(x, device) for x in score.arrays]
    return Extras(
        arrays,
        score.nodes,
        [*map(example_of, score.integers), *score.reals],
        output(max_logit, (*batch, heads, tokens), torch.float64 if call.q.dtype == torch.float64 else torch.float32),
        output(call.alibi_slopes is not None and call.alibi_slopes.requires_grad, (), torch.float32),
        [output(x.requires_grad, like.shape, x.dtype) for x, like in zip(score.arrays, arrays, strict=True)],
    )


def explain(q: Tensor, k: Tensor, v: Tensor, *, target: int | None = None, **options: Any) -> Route:
    """Routes the call `attention(q, k, v, **options)`, and compiles and runs nothing.

    `target` is a compute capability, such as 90: it asks about that GPU, wherever the tensors are. Without it, meta
    tensors stand for the current GPU if there is one, and else for the CPU. The backward's route includes a gradient
    for each tensor that requires grad, and one through lse with `return_lse`. With a mask, it reads the mask and
    the lengths on the host.
    """
    if target is not None and (isinstance(target, bool) or not isinstance(target, int) or not 0 < target < 2**31):
        raise ValueError(f"target is {target!r}, but it must be a compute capability as one int, such as 90, or None")
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"explain() got the keyword {name!r}, but regard.attention has no such option")
    if options.get("mask") is not None:
        options["mask"], options["mask_shape"] = mask_fields(options["mask"])
    fn, max_logit = options.pop("score", None), bool(options.pop("return_max_logit", False))
    score = Program([], [], [], []) if fn is None else trace_score(fn, q, k)
    call = with_readable_arrays(make_call(q, k, v, **options))
    wants = [x is not None and x.requires_grad for x in (options.get("bias"), options.get("sinks"))]
    if call.deterministic is None:
        call = call._replace(deterministic=torch.are_deterministic_algorithms_enabled())
    if call.allow_tf32 is None:
        call = call._replace(allow_tf32=tf32_by_default(q))
    described: Any = Call._make(stand_ins(call))
    _C.layout(*described)  # judges the call as it was given

    device = q.device
    if target is not None:
        device = torch.device("cuda", 0)
    elif device.type == "meta":
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    described = Call._make(stand_ins(call, device))

    lines = []
    if device.type == "cuda" and has_odd_dims(call):
        dims = described.q.shape[-1], described.v.shape[-1]
        lines.append(
            f"head dims {dims[0]} and {dims[1]} are padded to {padded_dim(dims[0])} and {padded_dim(dims[1])}, "
            "which copies the tensors\n"
        )
        out_dtype = call.out_dtype if call.out is None else call.out.dtype
        q_k_v = {name: _padded(getattr(described, name)) for name in "qkv"}
        described = described._replace(**q_k_v, out=None, out_dtype=out_dtype)
    if wants[0]:
        described = described._replace(bias=_dense(described.bias, described.bias.shape))  # as its gradient is

    routes = _C.explain(*described, *wants, target or 0, _extras(call, score, max_logit, device))
    (engine, variants, text), (back_engine, back_variants, back_text) = routes
    lines += [text.rstrip(), "", back_text.rstrip()]
    share = survey.visible_share(call) if call.mask is not None and survey.has_values(call.mask) else None
    if share is not None:
        lines += ["", f"mask: {share:.1%} of the computed pairs are visible"]
    all_variants = (*variants.split(), *back_variants.split())
    return Route(engine or None, back_engine or None, all_variants, "\n".join(lines), share)
