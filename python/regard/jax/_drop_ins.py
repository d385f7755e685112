"""Attention with the signatures and meanings of JAX's and Flax's own."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from regard._arguments import window_bounds
from regard.jax._attention import attention
from regard.jax._mask import Mask

_HIDDEN_LOGIT = -0.7 * float(np.finfo(np.float32).max)  # what JAX puts in place of a score that a mask hides


def _wide(dtype: Any) -> Any:
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def _even_out_keyless_rows(o: jax.Array, lse: jax.Array, v: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
    """JAX and Flax hide a key with a finite logit. So a row that sees none weighs all alike, where Regard gives 0."""
    keyless = jnp.isneginf(lse).swapaxes(1, 2)
    if lengths is not None:
        keyless &= (jnp.arange(o.shape[1], dtype=lengths.dtype)[None] < lengths[:, None])[..., None]
    batch, keys, heads_kv, dim = v.shape
    wide = _wide(o.dtype)  # also for the gradient, which is a sum over the rows
    mean = v.astype(wide).sum(1) / max(keys, 1)
    by_group = jnp.broadcast_to(mean[:, :, None], (batch, heads_kv, o.shape[2] // heads_kv, dim))
    by_head = by_group.reshape(batch, *o.shape[2:])[:, None]
    return jnp.where(keyless[..., None], by_head, o.astype(wide)).astype(o.dtype)


def _additive(bias: ArrayLike | None, dtype: Any) -> jax.Array | None:
    """Even a bool bias is added."""
    if bias is None:
        return None
    bias = jnp.asarray(bias)
    return bias if bias.dtype == dtype else bias.astype(_wide(dtype))


def _clipped(lengths: ArrayLike | None, x: jax.Array) -> jax.Array | None:
    """JAX only compares positions with a length, so any length is legal."""
    return None if lengths is None else jnp.clip(jnp.asarray(lengths), 0, x.shape[1])


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` on Regard, with the results of its `xla` implementation, whichever is named."""
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}, but it must be 'xla', 'cudnn' or None")
    shape = jnp.shape(query)
    q, k, v = (jnp.expand_dims(jnp.asarray(x), range(4 - jnp.ndim(x))) for x in (query, key, value))
    if isinstance(scale, jax.core.Tracer):  # a kernel takes only a number
        q, scale = (q.astype(_wide(q.dtype)) * scale).astype(q.dtype), 1.0
    window = window_bounds((local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size)
    lengths = _clipped(query_seq_lengths, q)
    o, lse = attention(
        q,
        k,
        v,
        causal=is_causal,
        window=window,
        align="top_left",
        scale=None if scale is None else float(scale),
        bias=_additive(bias, q.dtype),
        mask=None if mask is None else jnp.asarray(mask),
        seqlens_q=lengths,
        seqlens_kv=_clipped(key_value_seq_lengths, k),
        return_lse=True,
    )
    window_runs_out = window[0] is not None and q.shape[1] > k.shape[1] + window[0]
    if mask is not None or key_value_seq_lengths is not None or window_runs_out:
        o = _even_out_keyless_rows(o, lse, v, lengths)
    o = o.reshape(*shape[:-1], o.shape[-1])
    if not return_residual:
        return o
    residual = jax.lax.stop_gradient(lse).swapaxes(1, 2)
    return o, jnp.where(jnp.isneginf(residual), _HIDDEN_LOGIT, residual).astype(k.dtype).reshape(shape[:-1])


def _one_batch_axis(x: jax.Array | None, batch: tuple[int, ...]) -> jax.Array | None:
    """For a bias or a mask, which stays small if all of the batch shares it."""
    if x is None or x.ndim <= 3:
        return x
    if math.prod(x.shape[:-3]) == 1:
        return x.reshape(x.shape[-3:])
    return jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(math.prod(batch), *x.shape[-3:])


def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: Mask | jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """The `attention_fn` for the attention layers of `flax.linen` and `flax.nnx`.

    `options` go to `regard.jax.attention`; bind them with `functools.partial`. `precision` has no effect, since
    products are always summed in float32.
    """
    dropout_p = 0.0 if deterministic else dropout_rate
    if dropout_p and broadcast_dropout:
        raise NotImplementedError("Regard drops each head's weights apart: give the layer broadcast_dropout=False")
    if module is not None or qk_attn_weights_einsum or attn_weights_value_einsum:
        raise NotImplementedError("Regard never forms the weights, so a layer cannot sow them or bring its own einsums")
    uses_positions = {
        "causal": bool(options.get("causal")),
        "window": any(bound is not None for bound in window_bounds(options.get("window"))),
        "alibi_slopes": options.get("alibi_slopes") is not None,
    }
    by_position = [name for name, used in uses_positions.items() if used]
    if by_position and "align" not in options and query.shape[-3] != key.shape[-3]:
        raise ValueError(
            f"{by_position[0]} is given for {query.shape[-3]} queries and {key.shape[-3]} keys, so it needs align; "
            "with decode=True only a mask knows a query's position"
        )

    dtype = dtype or jnp.result_type(query, key, value)
    batch = query.shape[:-3]
    if not batch == key.shape[:-3] == value.shape[:-3]:
        shapes = f"{query.shape}, {key.shape} and {value.shape}"
        raise ValueError(f"query, key and value have shapes {shapes}, but their batch axes must agree")
    q, k, v = (x.astype(dtype).reshape(math.prod(batch), *x.shape[-3:]) for x in (query, key, value))
    options.setdefault("align", "top_left")
    if is_causal:
        options["causal"] = True
    o, lse = attention(
        q,
        k,
        v,
        bias=_one_batch_axis(_additive(bias, dtype), batch),
        mask=mask if mask is None or isinstance(mask, Mask) else _one_batch_axis(mask.astype(bool), batch),
        dropout_p=dropout_p,
        dropout_key=dropout_rng,
        return_lse=True,
        **options,
    )
    if mask is not None:
        o = _even_out_keyless_rows(o, lse, v, options.get("seqlens_q"))
    return o.reshape(*batch, *o.shape[1:])
