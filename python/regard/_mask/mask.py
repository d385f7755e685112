"""regard.Mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard._function.trace import MaskFunction
from regard._mask import sources, survey
from regard._mask.build import build
from regard._mask.kinds import block_kinds
from regard._mask.size import Shape, divide_up, mask_bytes
from regard._mask.sources import Recipe
from regard._torch_internals import attribute_key, next_node_number, register_pytree_node, running_node_number

UPDATED = "the mask was updated after the forward: update it after the backward, or build a new one"

_KINDS = (None, "function", "dense", "intervals", "blocks")
_SHADES = "·░▒▓█"


class Mask:
    """Which keys each query sees, built once for any number of calls of `regard.attention`.

    Queries and keys count from their sequence's start. A mask holds a copy of all that it was built from, so a later
    change to those tensors has no effect until `update()`.
    """

    def __init__(self, data: Tensor, shape: Shape, source: Callable[..., Recipe] | None, args: tuple[Any, ...]) -> None:
        """Use one of the four `from_` methods."""
        self._data, self._shape, self._source, self._args = data, tuple(shape), source, args
        self._updated_before = 0  # the number of autograd's next node at the last update

    @staticmethod
    def from_function(
        fn: MaskFunction,
        batch: int | None,
        heads: int | None,
        seq_q: int,
        seq_kv: int,
        device: torch.device | str | None = None,
        *,
        q_offset: Tensor | int | None = None,
        bitmaps: int | None = None,
    ) -> "Mask":
        """From FlexAttention's kind of mask function.

        Args:
            fn: `fn(b, h, q, k)` says whether query `q` of query head `h` and batch entry `b` sees key `k`. It uses
                torch's operations on these int64 indices, on numbers and on captured tensors.
            batch, heads: None if `fn` does not read that index, and the mask then fits any call's.
            seq_q, seq_kv: The call's sizes. For packed or paged tensors, at least the longest sequence's.
            device: By default that of the captured tensors, or else torch's default.
            q_offset: Added to `q`, as for decoding: a number, or an integer tensor of [batch] or of no axes.
            bitmaps: Room for so many partly visible cells of 64 by 64 pairs, at 1 KiB each. A GPU needs room for all
                of them, and says how many those are if the default is too few.

        Raises:
            NotImplementedError: `fn` uses an operation that cannot be traced. The message names it.
        """
        return _built(
            sources.with_bitmaps, sources.function, bitmaps, fn, batch, heads, seq_q, seq_kv, device, q_offset
        )

    @staticmethod
    def from_dense(seen: Tensor) -> "Mask":
        """From bools of [batch or 1, heads or 1, queries, keys]."""
        return _built(sources.dense, seen)

    @staticmethod
    def from_intervals(begin: Tensor, end: Tensor, seq_kv: int, *, bitmaps: int | None = None) -> "Mask":
        """A query sees the keys in any of its `[begin, end)`, which may overlap or be empty.

        Both are integers of [batch or 1, heads or 1, queries, intervals].
        """
        return _built(sources.with_bitmaps, sources.intervals, bitmaps, begin, end, seq_kv)

    @staticmethod
    def from_blocks(
        chosen: Tensor, block_size: tuple[int, int], seq_q: int, seq_kv: int, *, bitmaps: int | None = None
    ) -> "Mask":
        """Each block of `block_size[0]` queries sees the blocks of `block_size[1]` keys that it lists.

        `chosen` is integers of [batch or 1, heads or 1, query blocks, n], in any order. -1 is no block.
        """
        return _built(sources.with_bitmaps, sources.blocks, bitmaps, chosen, block_size, seq_q, seq_kv)

    def update(self) -> "Mask":
        """Builds the mask again in its own memory, from its source as that now is. A function is traced again.

        A backward refuses a mask that was updated after its forward.
        """
        if self._source is None:
            raise ValueError("this mask was taken apart as a pytree, which leaves its source behind: build a new one")
        recipe = self._source(*self._args)
        needed = mask_bytes(recipe.shape, recipe.program.arrays)
        if tuple(recipe.shape) != self._shape or needed > self.nbytes or recipe.device != self.device:
            raise ValueError(
                "the mask's source has changed its sizes, its device or the indices that it reads, "
                "but update() works in place: build a new mask"
            )
        build(self._data, recipe)
        if not is_dynamo_compiling():  # a checkpoint that repeats an update repeats the mask too
            self._updated_before = next_node_number() if running_node_number() is None else 0
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch, heads, queries, keys), with 1 for None."""
        return self._shape[2:6]

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.shape[0]

    def density(self) -> float:
        """The share of all pairs that is visible."""
        return survey.density(self._data, Shape(*self._shape))

    def picture(self, batch: int = 0, head: int = 0, tile: tuple[int, int] = (1, 1)) -> Tensor:
        """The visible share of each tile of (queries, keys), as a float32 image on the CPU."""
        if not isinstance(tile, (tuple, list)) or len(tile) != 2 or not all(type(n) is int and n > 0 for n in tile):
            raise ValueError(f"tile is {tile!r}, but it must be a pair of positive ints (queries, keys)")
        return survey.picture(self._data, Shape(*self._shape), batch, head, tile)

    def draw(self, batch: int = 0, head: int = 0, size: int = 32) -> str:
        """The picture as text, of at most `size` tiles a side. Only hidden tiles are dotted, and full ones solid."""
        if type(size) is not int or size < 1:
            raise ValueError(f"size is {size!r}, but it must be a positive int")
        rows, keys = (max(divide_up(length, size), 1) for length in self.shape[2:])
        shares = self.picture(batch, head, (rows, keys))
        levels = torch.where(shares == 1, 4, (shares * 3).ceil().long())
        return "\n".join("".join(_SHADES[level] * 2 for level in line) for line in levels.tolist())

    def __repr__(self) -> str:
        density = f", density={self.density():.4g}" if survey.has_values(self._data) else ""
        return f"Mask({_KINDS[self._shape[0]]}, shape={self.shape}{density}, device='{self.device}')"


def _built(source: Callable[..., Recipe], *args: Any) -> Mask:
    return from_recipe(source(*args), source, args)


def from_recipe(recipe: Recipe, source: Callable[..., Recipe] | None = None, args: tuple[Any, ...] = ()) -> Mask:
    data = torch.empty(mask_bytes(recipe.shape, recipe.program.arrays), dtype=torch.uint8, device=recipe.device)
    build(data, recipe)
    return Mask(data, recipe.shape, source, args)


def moved(mask: Mask, device: torch.device) -> Mask:
    return Mask(mask._data.to(device), Shape(*mask._shape), None, ())


def kinds_of(mask: Mask, block: tuple[int, int]) -> Tensor:
    return block_kinds(mask._data, mask._shape, block)


def mask_fields(mask: Any) -> tuple[Tensor, tuple[int, ...]]:
    """A call's `mask` and `mask_shape`."""
    if not isinstance(mask, Mask):
        advice = "; for a tensor, use regard.Mask.from_dense or bias" if isinstance(mask, Tensor) else ""
        raise ValueError(f"mask is a {type(mask)}, but it must be a regard.Mask{advice}")
    if not is_dynamo_compiling() and mask._updated_before:
        recomputed = running_node_number()  # a checkpoint runs a forward again within the backward
        if recomputed is not None and recomputed < mask._updated_before:
            raise RuntimeError(UPDATED)
    return mask._data, mask._shape


# So that a mask can be an input of an exported program.
register_pytree_node(
    Mask,
    lambda mask: ([mask._data], list(mask._shape)),
    lambda children, shape: Mask(next(iter(children)), shape, None, ()),
    serialized_type_name="regard.Mask",
    flatten_with_keys_fn=lambda mask: ([(attribute_key("_data"), mask._data)], list(mask._shape)),
)
