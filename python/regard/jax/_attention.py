"""regard.jax.attention, and its derivative."""

from collections.abc import Container
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from regard._arguments import window_bounds
from regard.jax import _custom_call
from regard.jax._custom_call import Arrays, as_array
from regard.jax._mask import Mask
from regard.jax._primitives import GRADIENT_OF, Settings, bind

Outputs = tuple[jax.Array, jax.Array]  # o and lse


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _differentiable(arrays: Arrays, options: Settings) -> Outputs:
    o, lse = bind("forward", arrays, ("out", "lse"), options)
    return o, lse


def _wanting(tracked: Container[str], options: Settings) -> Settings:
    return (*options, ("want_d_bias", "bias" in tracked), ("want_d_sinks", "sinks" in tracked))


def _forward(primals: Arrays, options: Settings) -> tuple[Outputs, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    tracked = [name for name, x in primals.items() if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)]
    if "alibi_slopes" in tracked:
        advice = "use jax.lax.stop_gradient"
        raise NotImplementedError(f"alibi_slopes needs a gradient, but only q, k, v, bias and sinks get one: {advice}")
    if "page_table" in arrays:
        raise NotImplementedError("page_table is given, but paged k and v have no backward")
    o, lse = bind("forward", arrays, ("out", "lse"), _wanting(tracked, options))
    # The names are static, so they are kept as a structure with no leaves.
    return (o, lse), (arrays, o, lse, dict.fromkeys(tracked))


def _backward(options: Settings, saved: Any, d_outputs: Any) -> tuple[Arrays]:
    arrays, o, lse, tracked = saved
    d_o, d_lse = d_outputs
    more = {"o": o, "lse": lse, "d_o": jnp.zeros_like(o) if isinstance(d_o, SymbolicZero) else d_o}
    if not isinstance(d_lse, SymbolicZero):  # zeros for an unused lse would ask the engine for a feature
        more["d_lse"] = d_lse
    results = tuple(result for result, name in GRADIENT_OF.items() if name in ("q", "k", "v", *tracked))
    gradients = bind("backward", arrays | more, results, _wanting(tracked, options))
    return (dict.fromkeys(arrays) | {GRADIENT_OF[name]: x for name, x in zip(results, gradients, strict=True)},)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _varying_alike(arrays: Arrays) -> Arrays:
    """For shard_map. The derivative of this cast sums the gradient of an array over the shards that share it."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    axes = frozenset().union(*varying.values())
    lacking = {name: tuple(sorted(axes - varying[name], key=str)) for name in arrays}
    return {name: jax.lax.pcast(x, lacking[name], to="varying") if lacking[name] else x for name, x in arrays.items()}


@partial(jax.jit, static_argnums=1)
def _attend(arrays: Arrays, options: Settings) -> Outputs:
    if "bias" in arrays:
        bias = arrays["bias"]
        arrays = arrays | {"bias": jnp.expand_dims(bias, range(4 - bias.ndim))}
    return _differentiable(_varying_alike(arrays), options)


def _masked_bias(arrays: Arrays, mask: jax.Array) -> jax.Array:
    """A kernel reads one array for the scores. To the library, an array of bools is a bias."""
    if mask.dtype != jnp.bool_:
        raise ValueError(f"mask has dtype {mask.dtype}, but it must be bool; an additive mask is a bias")
    try:
        _custom_call.check(arrays | {"bias": mask}, {})
    except ValueError as error:
        raise ValueError(str(error).replace("bias", "mask")) from None
    if "bias" not in arrays:
        return mask
    bias, mask = (jnp.expand_dims(x, range(4 - x.ndim)) for x in (arrays["bias"], mask))
    return bias & mask if bias.dtype == jnp.bool_ else jnp.where(mask, bias, -jnp.inf)


def draw_dropout_state(key: jax.Array) -> jax.Array:
    """The seed and the offset, each with its low word first."""
    return jax.random.bits(key, (4,), jnp.uint32)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = (None, None),
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    dropout_key: jax.Array | None = None,
    seqlens_q: ArrayLike | None = None,
    seqlens_kv: ArrayLike | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    page_table: ArrayLike | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    sm_margin: int | None = None,
    return_lse: bool = False,
    engine: str | None = None,
) -> Any:
    """Exact scaled dot-product attention, with gradients for q, k, v, bias and sinks.

    The options are those of `regard.attention`, and `dropout_key`. Those that are no arrays are static.

    Args:
        q: [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`.
        k, v: The same forms, by `cu_seqlens_kv`, or [pages, page_size, heads, dim] with `page_table`.
        mask: A `Mask`, or bools that broadcast to [batch, heads, queries, keys] and are true for the keys to keep.
        dropout_key: A key of `jax.random`, which a `dropout_p` above 0 needs.

    Returns:
        o, or (o, lse). A row that sees no key has an o of 0.

    Raises:
        ValueError: An argument breaks a rule.
        NotImplementedError: No engine takes the problem. This comes when the call is compiled.
    """
    optional = {
        "bias": bias,
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "seqlens_q": seqlens_q,
        "seqlens_kv": seqlens_kv,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "page_table": page_table,
    }
    given = {"q": q, "k": k, "v": v} | {name: x for name, x in optional.items() if x is not None}
    arrays = {name: as_array(name, x) for name, x in given.items()}
    for name in ("sinks", "alibi_slopes"):
        if name in arrays and jnp.issubdtype(arrays[name].dtype, jnp.floating):
            arrays[name] = arrays[name].astype(jnp.float32)

    left, right = window_bounds(window)
    options: dict[str, Any] = {
        "causal": causal,
        "window_left": left,
        "window_right": right,
        "align": align,
        "scale": scale,
        "softcap": softcap,
        "dropout_p": dropout_p,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_kv": max_seqlen_kv,
        "deterministic": deterministic,
        "batch_invariant": batch_invariant,
        "sm_margin": sm_margin,
        "engine": engine,
    }
    if isinstance(mask, Mask):
        arrays["mask"], options["mask_shape"], mask = mask._data, mask._shape, None
    _custom_call.check(arrays, options)
    if mask is not None:
        arrays["bias"] = _masked_bias(arrays, as_array("mask", mask))
    if dropout_p:
        if dropout_key is None:
            raise ValueError(f"dropout_key is None, but a dropout_p of {dropout_p} needs it")
        arrays["dropout_state"] = draw_dropout_state(dropout_key)

    settings = tuple((name, _custom_call.plain_value(name, x)) for name, x in options.items() if x is not None)
    o, lse = _attend(arrays, settings)
    return (o, lse) if return_lse else o
