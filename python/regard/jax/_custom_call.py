"""One pass as an XLA custom call: its checks, its workspace and its attributes.

Arrays and options go by their names in the table of arguments, and what is absent has no entry.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regard import _C
from regard._arguments import BACKWARD, CALL, Argument
from regard.jax import _objects

Arrays = dict[str, Any]  # of arrays, or of anything else with a shape and a dtype
Options = Mapping[str, Any]

CPU = -1  # any other device is a CUDA ordinal
TARGETS = {"forward": "regard_attention", "backward": "regard_attention_backward"}
MASK_TARGET = "regard_build_mask"
HANDLERS = _C.bind_jax(_objects)

_KINDS = {argument.name: argument.kind for argument in (*CALL, *BACKWARD)}
_DEFAULTS = {argument.name: argument.default for argument in (*CALL, *BACKWARD)}
_WANTS = BACKWARD[:2]  # want_d_bias and want_d_sinks; a forward has them if its backward will follow
_WITH_HEAD_DIM = ("q", "k", "v", "o", "d_o", "out", "dq", "dk", "dv")

for _pass, _target in TARGETS.items():
    jax.ffi.register_ffi_target(_target, HANDLERS["cpu"][_pass], platform="cpu")
    # Execute may run under capture, or beside another device's collective, so kernels are loaded before it.
    _stages = dict.fromkeys(("initialize", "execute"), HANDLERS["cuda"][_pass])
    jax.ffi.register_ffi_target(_target, _stages, platform="CUDA")
jax.ffi.register_ffi_target(MASK_TARGET, HANDLERS["cpu"]["mask"], platform="cpu")
jax.ffi.register_ffi_target(MASK_TARGET, HANDLERS["cuda"]["mask"], platform="CUDA")  # a plan with a mask loads it


def as_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise ValueError(f"{name} is a {type(value)}, but it must be an array")
    return jnp.asarray(value)


class _StandIn(NamedTuple):
    """What the C extension needs to know of an array that it will not read. XLA's are contiguous and aligned."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: str
    device_code: int
    misalignment: int = 0


def _stand_in(name: str, x: Any, device: int) -> _StandIn:
    # The handler reads the four words of dropout's state as two int64.
    shape, dtype = ((2,), np.dtype(np.int64)) if name == "dropout_state" else (tuple(x.shape), x.dtype)
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    # The extension knows a dtype by its identity, which an equal one need not share.
    dtype = next((known for known in _objects.DTYPES[1:] if known == dtype), dtype)
    return _StandIn(shape, strides, dtype, "cpu" if device == CPU else "cuda", device)


def _positional(table: tuple[Argument, ...], arrays: Arrays, options: Options, device: int) -> list[Any]:
    given = {**_DEFAULTS, **options, **{name: _stand_in(name, x, device) for name, x in arrays.items()}}
    return [given[argument.name] for argument in table]


def check(arrays: Arrays, options: Options) -> tuple[Any, Any]:
    """Raises ValueError if a forward's arguments break a rule. Returns the dtypes of o and lse."""
    return _C.jax_check(*_positional(CALL, arrays, options, CPU))


def plain_value(name: str, value: Any) -> Any:
    """An option that `check` has passed, as the Python type of its kind."""
    if _KINDS[name] == "integer":
        return min(int(value), np.iinfo(np.int64).max)
    return {"flag": bool, "real": float, "integers": tuple}.get(_KINDS[name], str)(value)


def _attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    return value if isinstance(value, str) else {bool: np.bool_, int: np.int64, float: np.float64}[type(value)](value)


def _call(which: str, device: int, arrays: Arrays, results: Arrays, options: Options) -> list[Any]:
    table = CALL + BACKWARD if which == "backward" else CALL + _WANTS if _WANTS[0].name in options else CALL
    workspace_bytes = _C.jax_plan(*_positional(table, arrays, options, device))
    results = results | {"workspace": jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)}
    named = {**options, **{name: position for position, name in enumerate([*arrays, *results])}}
    attributes = {name: _attribute(value) for name, value in named.items()}
    return list(jax.ffi.ffi_call(TARGETS[which], list(results.values()))(*arrays.values(), **attributes))[:-1]


def _padded_shape(name: str, x: Any) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] + (-x.shape[-1] % _C.GPU_DIM_MULTIPLE if name in _WITH_HEAD_DIM else 0))


def _pad(name: str, x: jax.Array) -> jax.Array:
    shape = _padded_shape(name, x)
    return x if shape == x.shape else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, shape[-1] - x.shape[-1])])


def call(which: str, device: int, arrays: Arrays, results: Arrays, options: Options) -> list[Any]:
    """Plans the pass on `device`, and returns its results. For a GPU it pads the head dims that no kernel takes."""
    if device == CPU:
        return _call(which, device, arrays, results, options)
    dim = arrays["q"].shape[-1]
    if dim % _C.GPU_DIM_MULTIPLE:
        options = {"scale": dim**-0.5, **options}
    arrays = {name: _pad(name, x) for name, x in arrays.items()}
    padded = {name: jax.ShapeDtypeStruct(_padded_shape(name, x), x.dtype) for name, x in results.items()}
    wide = _call(which, device, arrays, padded, options)
    return [x[..., : narrow.shape[-1]] for x, narrow in zip(wide, results.values(), strict=True)]
