"""regard.scaled_dot_product_attention: torch's signature and meaning."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled
from torch.nn.functional import pad

from regard._ops.attention import attention
from regard._sdpa.short_way import try_attention

Arguments = tuple[list[Tensor], dict[str, Any]]  # q, k and v, and the keywords of regard.attention


def autocast(x: Tensor) -> Tensor:
    """Casts an input as torch.autocast casts those of torch's own attention."""
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if device and is_autocast_enabled(device) and x.is_floating_point():
        return x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device))
    return x


def _usual_axes(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> tuple[int, ...]:
    """Batch and heads if nothing broadcasts, or else nothing. The general way takes longer than a small attention."""
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return ()
    return (q[0], q[1]) if q[1] == k[1] or (enable_gqa and q[1] != 1) else ()


def _leading_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[tuple[int, ...], int]:
    """The output's axes before the last two, of which the last counts heads, and the number of KV heads."""
    heads_q, heads_k, heads_v = (x.shape[-3] if x.ndim > 2 else 1 for x in (query, key, value))
    heads_kv = heads_v if heads_k == 1 else heads_k
    if heads_k != heads_v and 1 not in (heads_k, heads_v):
        if not enable_gqa or 0 in (heads_k, heads_v) or heads_q % heads_k or heads_q % heads_v:
            raise ValueError(
                f"key has {heads_k} heads and value has {heads_v}; they may differ only with enable_gqa=True, "
                f"and if both divide query's {heads_q}"
            )
        heads_kv = math.lcm(operator.index(heads_k), operator.index(heads_v))
    if heads_q != heads_kv and 1 not in (heads_q, heads_kv) and not enable_gqa:
        raise ValueError(f"query has {heads_q} heads and key has {heads_kv}; they may differ only with enable_gqa=True")
    shapes = [tuple(x.shape[:-3]) for x in (query, key, value)]
    try:
        batch = shapes[0] if shapes[0] == shapes[1] == shapes[2] else torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(f"the batch axes of query, key and value are {shapes}, but they must broadcast") from None
    return (*batch, heads_kv if heads_q == 1 else heads_q), heads_kv


def _four_axes(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Broadcasts to `leading` and leaves one batch axis. Only several batch axes that cannot merge cost a copy."""
    if x.shape[:-2] != leading:
        if x.ndim > 2 and x.shape[-3] not in (1, leading[-1]):  # key and value are grouped differently
            x = x.repeat_interleave(leading[-1] // x.shape[-3], -3)
        x = x.expand(*leading, *x.shape[-2:])
    return x[None] if x.ndim == 3 else x.flatten(0, -4)


def _mask_options(mask: Tensor, leading: tuple[int, ...]) -> dict[str, Any]:
    if type(mask).__name__ == "CausalBias":  # of torch.nn.attention.bias, which is slow to import
        lower_right = mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
        return {"causal": True, "align": "bottom_right" if lower_right else "top_left"}
    if mask.ndim > max(4, len(leading) + 2):
        raise ValueError(f"attn_mask has the shape {tuple(mask.shape)}, but it must not have more axes than query")
    if len(leading) > 2 and mask.ndim > 3:
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = mask.flatten(0, -4) if shared else _four_axes(mask, (*leading[:-1], mask.shape[-3]))
    return {"bias": autocast(mask)}


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Arguments, tuple[int, ...]]:
    """Returns the same call for regard.attention, and the leading axes for `restore`."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.ndim < 2:
            found = f"has {x.ndim} axes" if isinstance(x, Tensor) else f"is a {type(x)}"
            raise ValueError(f"{name} {found}, but it must be a tensor of [..., tokens, dim]")
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; give regard.attention its values and offsets")
    if attn_mask is not None and not isinstance(attn_mask, Tensor):
        raise ValueError(f"attn_mask is a {type(attn_mask)}, but it must be a tensor or None")
    query, key, value = autocast(query), autocast(key), autocast(value)
    leading = returned = _usual_axes(query.shape, key.shape, value.shape, enable_gqa)
    if not leading:
        leading, heads_kv = _leading_shapes(query, key, value, enable_gqa)
        returned = leading if max(query.ndim, key.ndim, value.ndim) > 2 else ()
        query = _four_axes(query, leading)
        key, value = (_four_axes(x, (*leading[:-1], heads_kv)) for x in (key, value))
    options: dict[str, Any] = {"causal": is_causal, "align": "top_left", "scale": scale, "dropout_p": dropout_p}
    if attn_mask is not None:
        options.update(_mask_options(attn_mask, leading))
    return ([query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)], options), returned


def attend_any_size(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """torch takes no heads and head dims of 0, which the library refuses. A head or a dim of zeros stands in."""
    _, _, heads, dim = q.shape
    dim_v = v.shape[3]
    if heads and dim and dim_v:
        return attend(q, k, v, **options)
    if k.shape[3] != dim:
        raise ValueError(f"query has the head dim {dim} and key has {k.shape[3]}, but they must have the same")
    q, k, v = (x if x.shape[3] else pad(x, (0, 1)) for x in (q, k, v))
    if not heads:
        q, k, v = (pad(x[:, :, :0], (0, 0, 0, 1)) for x in (q, k, v))
        bias = options.get("bias")
        if bias is not None and bias.ndim > 2 and not bias.shape[-3]:
            options = options | {"bias": pad(bias, (0, 0, 0, 0, 0, 1))}
    return attend(q, k, v, **options)[:, :, :heads, :dim_v]


def restore(o: Tensor, leading: tuple[int, ...]) -> Tensor:
    o = o.transpose(1, 2)
    return o if len(leading) == 2 else o.view(*leading, *o.shape[-2:])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, computed by Regard.

    The tensors are [..., heads, tokens, dim], their leading axes broadcast, `is_causal` is aligned top-left, and
    autocast applies. A call that no engine takes raises NotImplementedError with the reasons.
    """
    if not (torch.compiler.is_dynamo_compiling() or is_autocast_enabled("cuda") or is_autocast_enabled("cpu")):
        o = try_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if o is not None:
            return o
    ((q, k, v), options), leading = translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return restore(attend_any_size(attention, q, k, v, options), leading)
