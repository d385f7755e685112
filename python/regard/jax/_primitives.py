"""The two passes as JAX primitives.

A workspace's size depends on the shapes that a kernel sees. Those are known only after vmap and shard_map, so the
custom call is made when the primitive is lowered.
"""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from regard.jax import _custom_call
from regard.jax._custom_call import CPU, Arrays

Settings = tuple[tuple[str, Any], ...]  # options, in a form that has a hash

GRADIENT_OF = {"dq": "q", "dk": "k", "dv": "v", "d_bias": "bias", "d_sinks": "sinks"}

# The first axis of each is the batch, in a call that is neither packed nor paged.
_BY_SEQUENCE = {"q", "k", "v", "seqlens_q", "seqlens_kv", "o", "lse", "d_o", "d_lse"}


# ---- Types ----


def _forward_types(arrays: Arrays, options: Settings) -> Arrays:
    q = arrays["q"]
    o_dtype, lse_dtype = _custom_call.check(arrays, dict(options))
    *batch, tokens, heads, _ = q.shape
    *batch_axes, token_axis, head_axis, _ = q.sharding.spec
    rows = q.sharding.update(spec=PartitionSpec(*batch_axes, head_axis, token_axis))
    values = q.sharding.update(spec=PartitionSpec(*batch_axes, token_axis, head_axis, None))
    return {
        "out": q.update(shape=(*q.shape[:-1], arrays["v"].shape[-1]), dtype=o_dtype, sharding=values, weak_type=False),
        "lse": q.update(shape=(*batch, heads, tokens), dtype=lse_dtype, sharding=rows, weak_type=False),
    }


def _types(
    which: str, *operands: Any, names: tuple[str, ...], results: tuple[str, ...], options: Settings
) -> list[Any]:
    arrays = dict(zip(names, operands, strict=True))
    if which == "forward":
        return list(_forward_types(arrays, options).values())
    return [arrays[GRADIENT_OF[name]].update(weak_type=False) for name in results]


# ---- Lowering ----


def _first_gpu() -> int:
    """Each GPU gets its own plan when it runs. The first one's tells the size of the workspace."""
    return int(jax.local_devices(backend="cuda")[0].local_hardware_id)


def _lower(
    which: str,
    platform: str,
    context: Any,
    *operands: Any,
    names: tuple[str, ...],
    results: tuple[str, ...],
    options: Settings,
) -> Any:
    device = CPU if platform == "cpu" else _first_gpu()
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in zip(results, context.avals_out, strict=True)}

    def call(*arrays: jax.Array) -> list[Any]:
        return _custom_call.call(which, device, dict(zip(names, arrays, strict=True)), types, dict(options))

    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


# ---- vmap ----


def _fold(arrays: Arrays, mapped: set[str], count: int, results: tuple[str, ...]) -> Arrays | None:
    """The samples as one larger batch, or None if that would change a result or repeat a large input.

    Dropout's mask depends on a sequence's place in its batch, and all sequences share the sinks and their gradient.
    """
    if not mapped >= {"q", "k", "v"} or arrays["q"].ndim != 5 or "d_sinks" in results:
        return None
    batch = arrays["q"].shape[1]
    folded = {}
    for name, x in arrays.items():
        shape = x.shape[1:] if name in mapped else x.shape
        is_shared = name == "sinks" or (name, len(shape)) == ("alibi_slopes", 1) or (name, shape[0]) == ("bias", 1)
        if name not in mapped and is_shared and not (name == "bias" and "d_bias" in results):
            folded[name] = x
        elif name == "alibi_slopes":
            each = x[:, None] if name in mapped and len(shape) == 1 else x
            folded[name] = jnp.broadcast_to(each, (count, batch, shape[-1])).reshape(count * batch, shape[-1])
        elif name in _BY_SEQUENCE or (name == "bias" and name in mapped and shape[0] == batch):
            folded[name] = jnp.broadcast_to(x, (count, *shape)).reshape(count * batch, *shape[1:])
        else:
            return None
    return folded


def _vectorise(which: str, operands: Any, axes: Any, **params: Any) -> tuple[list[Any], list[int]]:
    names, results = params["names"], params["results"]
    mapped = {name for name, axis in zip(names, axes, strict=True) if axis is not None}
    moved = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True))
    arrays = dict(zip(names, moved, strict=True))
    count = len(arrays[min(mapped)])

    def run(some: Arrays) -> list[Any]:
        return list(PRIMITIVES[which].bind(*(arrays | some).values(), **params))

    folded = _fold(arrays, mapped, count, results)
    if folded is None:
        outputs = jax.lax.map(run, {name: arrays[name] for name in mapped})
    else:
        outputs = [x.reshape(count, arrays["q"].shape[1], *x.shape[1:]) for x in run(folded)]
    return outputs, [0] * len(results)


# ---- The primitives ----


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("regard.jax.attention has no second derivative: its gradients cannot be differentiated")


def _define(which: str) -> Primitive:
    primitive = Primitive(_custom_call.TARGETS[which])
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(partial(_types, which))
    batching.primitive_batchers[primitive] = partial(_vectorise, which)
    ad.primitive_jvps[primitive] = _refuse_derivative
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, partial(_lower, which, platform), platform=platform)
    return primitive


PRIMITIVES = {which: _define(which) for which in _custom_call.TARGETS}


def bind(which: str, arrays: Arrays, results: tuple[str, ...], options: Settings) -> list[jax.Array]:
    return list(PRIMITIVES[which].bind(*arrays.values(), names=tuple(arrays), results=results, options=options))
