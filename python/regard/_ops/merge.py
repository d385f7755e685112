"""regard.merge, and the operator that autograd and torch.compile see of it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard import _C

Result = tuple[Tensor, Tensor]


def _empty(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor) -> Result:
    dtype = o_a.dtype if o_a.dtype == o_b.dtype else torch.float32
    return torch.empty_like(o_a, dtype=dtype), torch.empty_like(lse_a)


def _into_new(*parts: Tensor) -> Result:
    result = _empty(*parts)
    _C.merge(*parts, *result)
    return result


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Result) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_o: Tensor, d_lse: Tensor) -> tuple[Tensor, ...]:
    o_a, lse_a, o_b, lse_b = ctx.saved_tensors
    has_a, has_b = ~lse_a.isinf(), ~lse_b.isinf()
    lead = torch.where(has_a & has_b, lse_a - lse_b, 0)
    share_a, share_b = torch.where(has_b, lead.sigmoid(), 1) * has_a, torch.where(has_a, (-lead).sigmoid(), 1) * has_b
    difference = torch.where((has_a & has_b).mT[..., None], o_a.to(lead.dtype) - o_b, 0)
    d_lead = share_a * share_b * (d_o * difference).sum(-1).mT
    return (
        (share_a.mT[..., None] * d_o).to(o_a.dtype),
        share_a * d_lse + d_lead,
        (share_b.mT[..., None] * d_o).to(o_b.dtype),
        share_b * d_lse - d_lead,
    )


torch.library.define(
    "regard::merge",
    "(Tensor o_a, Tensor lse_a, Tensor o_b, Tensor lse_b) -> (Tensor, Tensor)",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
torch.library.impl("regard::merge", "CompositeExplicitAutograd", _into_new)
torch.library.register_fake("regard::merge", _empty)
torch.library.register_autograd("regard::merge", _backward, setup_context=_save)


def _check_pair(out: object) -> None:
    if not (isinstance(out, tuple | list) and len(out) == 2 and all(isinstance(x, Tensor) for x in out)):
        raise ValueError(f"out is a {type(out)}, but it must be a pair of tensors, (o, lse)")


def merge(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, *, out: Result | None = None) -> Result:
    """The result of attention over two sets of keys together, from its results over each.

    Args:
        o_a, lse_a, o_b, lse_b: As `regard.attention` returns them, for the same queries. Any strides will do. A row
            whose lse is infinite saw no key, and its o is ignored. Sinks belong in only one of the two.
        out: Receives (o, lse), and may be either of the two results. Its o may be float32 whatever they are, which
            saves a rounding when many are merged in turn. It excludes gradients.

    Returns:
        (o, lse), both differentiable. o has the dtype of o_a and o_b, or float32 if theirs differ.

    Raises:
        ValueError: An argument breaks a rule.
    """
    parts = o_a, lse_a, o_b, lse_b
    for name, part in zip(("o_a", "lse_a", "o_b", "lse_b"), parts, strict=True):
        if not isinstance(part, Tensor):
            raise ValueError(f"{name} is a {type(part)}, but it must be a torch.Tensor")
    if out is not None:
        _check_pair(out)
    tensors = (*parts, *(out or ()))
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    direct = not (tracked or o_a.is_meta or is_dynamo_compiling()) and _C.is_eager(*tensors)
    if out is None:
        return _into_new(*parts) if direct else torch.ops.regard.merge.default(*parts)
    if tracked:
        raise ValueError("out is given, but a tensor requires a gradient; omit out, or use torch.no_grad()")
    if direct:
        _C.merge(*tensors)
        torch.autograd.graph.increment_version(out)
        return out[0], out[1]
    if (out[0].shape, out[1].shape) != (o_a.shape, lse_a.shape):
        raise ValueError(f"out has shapes {[tuple(x.shape) for x in out]}, but it must have those of o_a and lse_a")
    wide = o_a.float() if out[0].dtype == torch.float32 and o_a.dtype == o_b.dtype else o_a
    o, lse = torch.ops.regard.merge.default(wide, lse_a, o_b, lse_b)
    return out[0].copy_(o), out[1].copy_(lse)
