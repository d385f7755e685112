"""regard.jax.Mask."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from regard import _C
from regard.jax._custom_call import MASK_TARGET, as_array

_DENSE, _INTERVALS, _BLOCKS = 2, 3, 4  # regard_mask_kind
_BY_BATCH, _BY_HEAD = 1, 2  # regard_mask_flag
_INTEGERS = ("int32", "int64")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which keys each query sees, built once for any number of calls of `regard.jax.attention`.

    Use one of the three `from_` methods. Queries and keys count from their sequence's start.
    """

    _data: jax.Array
    _shape: tuple[int, ...] = field(metadata={"static": True})  # the kind, the flags, the four sizes and the bitmaps

    @staticmethod
    def from_dense(seen: ArrayLike) -> "Mask":
        """From bools of [batch or 1, heads or 1, queries, keys]."""
        seen = _table("seen", seen, ("bool",), "queries, keys")
        return _built(_DENSE, [seen], *seen.shape[2:])

    @staticmethod
    def from_intervals(begin: ArrayLike, end: ArrayLike, seq_kv: int, *, bitmaps: int | None = None) -> "Mask":
        """A query sees the keys in any of its `[begin, end)`, which may overlap or be empty.

        Both are integers of [batch or 1, heads or 1, queries, intervals].
        """
        begin = _table("begin", begin, _INTEGERS, "queries, intervals")
        end = _table("end", end, _INTEGERS, "queries, intervals")
        if end.shape != begin.shape:
            raise ValueError(f"end has shape {end.shape}, but it must be begin's, {begin.shape}")
        return _built(_INTERVALS, [begin, end], begin.shape[2], seq_kv, bitmaps=bitmaps)

    @staticmethod
    def from_blocks(
        chosen: ArrayLike, block_size: tuple[int, int], seq_q: int, seq_kv: int, *, bitmaps: int | None = None
    ) -> "Mask":
        """Each block of `block_size[0]` queries sees the blocks of `block_size[1]` keys that it lists.

        `chosen` is integers of [batch or 1, heads or 1, query blocks, n], in any order. -1 is no block.
        """
        chosen = _table("chosen", chosen, _INTEGERS, "query blocks, key blocks")
        if not isinstance(block_size, tuple | list) or len(block_size) != 2:
            raise ValueError(f"block_size is {block_size!r}, but it must be a pair (rows, keys)")
        return _built(_BLOCKS, [chosen], seq_q, seq_kv, *block_size, bitmaps=bitmaps)

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch, heads, queries, keys)."""
        return self._shape[2:6]

    def __repr__(self) -> str:
        return f"Mask(shape={self.shape})"


def _table(name: str, value: Any, dtypes: tuple[str, ...], last_axes: str) -> jax.Array:
    array = as_array(name, value)
    if array.dtype.name not in dtypes:
        raise ValueError(f"{name} has dtype {array.dtype}, but it must be {' or '.join(dtypes)}")
    if array.ndim != 4:
        raise ValueError(f"{name} has shape {array.shape}, but it must be [batch or 1, heads or 1, {last_axes}]")
    return array


def _built(
    kind: int,
    arrays: list[jax.Array],
    seq_q: int,
    seq_kv: int,
    rows: int = 1,
    keys: int = 1,
    *,
    bitmaps: int | None = None,
) -> Mask:
    for name, size in {"seq_q": seq_q, "seq_kv": seq_kv, "block_size[0]": rows, "block_size[1]": keys}.items():
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise ValueError(f"{name} is {size!r}, but it must be an int")
    if bitmaps is not None and (type(bitmaps) is not int or bitmaps < 1):
        raise ValueError(f"bitmaps is {bitmaps!r}, but it must be a positive int")
    batch, heads = arrays[0].shape[:2]
    flags = (_BY_BATCH if batch != 1 else 0) | (_BY_HEAD if heads != 1 else 0)
    shape = (kind, flags, batch, heads, int(seq_q), int(seq_kv), bitmaps or 0)
    recipe = (*shape, int(rows), int(keys))
    memory = jax.ShapeDtypeStruct((_C.jax_mask_bytes(*recipe, *arrays[0].shape),), np.uint8)
    build = jax.ffi.ffi_call(MASK_TARGET, memory, vmap_method="sequential")
    return Mask(build(*arrays, recipe=np.array(recipe, np.int64)), shape)
