"""From any BlockMask to a regard.Mask."""

from typing import Any, NamedTuple, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from regard._mask import sources
from regard._mask.kinds import FULL, HIDDEN, PARTIAL
from regard._mask.mask import Mask, from_recipe, mask_fields
from regard._mask.size import divide_up
from regard.flex._built import BuiltBlockMask
from regard.flex._snapshot import Snapshot, is_capturing, is_eager, program_of

_WHOLE = 2**30  # torch's size for one block that fits any lengths

Sizes = tuple[int, ...]  # a call's batch, heads, queries and keys


class _Kept(NamedTuple):
    key: tuple[Any, ...]
    snapshot: Snapshot
    mask: Mask


_kept: WeakKeyDictionary[BlockMask, _Kept] = WeakKeyDictionary()


def _is_unlisted(block_mask: BlockMask) -> TypeGuard[BuiltBlockMask]:
    return isinstance(block_mask, BuiltBlockMask) and not block_mask.has_lists()


def _lists(block_mask: BlockMask) -> list[tuple[int, Tensor, Tensor]]:
    partial = [(PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices)]
    counts, indices = block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    return partial if counts is None or indices is None else [*partial, (FULL, counts, indices)]


def _kinds(block_mask: BlockMask, columns: int) -> Tensor:
    """int32 [batch, heads, query blocks, key blocks]. One more column takes the entries that name no block."""
    if _is_unlisted(block_mask):
        return block_mask.kinds()
    first = block_mask.kv_indices
    kinds = first.new_full((*first.shape[:-1], columns + 1), HIDDEN, dtype=torch.int32)
    for kind, counts, indices in _lists(block_mask):
        is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = torch.where(is_used & (indices >= 0) & (indices < columns), indices, columns)
        kinds = kinds.scatter(-1, places.long(), kind)
    return kinds[(None,) * (4 - kinds.ndim)][..., :columns]


def _build(block_mask: BlockMask, sizes: Sizes, device: torch.device) -> Mask:
    rows, keys = block_mask.BLOCK_SIZE
    kinds, mask_mod = _kinds(block_mask, divide_up(sizes[3], keys)), block_mask.mask_mod
    by_batch, by_head = kinds.shape[0] != 1, kinds.shape[1] != 1
    # Under torch.compile, `in` takes two symbols for unequal.
    is_misfit = (by_batch and kinds.shape[0] != sizes[0]) or (by_head and kinds.shape[1] != sizes[1])
    if is_misfit or kinds.shape[2] * rows < sizes[2]:
        raise ValueError(
            f"block_mask has lists for {tuple(kinds.shape[:3])}, but the call has batch {sizes[0]}, {sizes[1]} heads "
            f"and {divide_up(sizes[2], rows)} blocks of queries; only a batch or a head count of 1 broadcasts"
        )

    def sees(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        kind = kinds[b if by_batch else 0, h if by_head else 0, q // rows, k // keys]
        return (kind == FULL) | ((kind == PARTIAL) & mask_mod(b, h, q, k))

    return from_recipe(sources.function(sees, sizes[0], sizes[1], sizes[2], sizes[3], device, None))


def _build_once(block_mask: BlockMask, sizes: Sizes, device: torch.device) -> Mask:
    """Keeps the last build of each BlockMask, for as long as its lists and all that its function reads are the same."""
    key, program = (sizes, block_mask.BLOCK_SIZE), program_of(block_mask.mask_mod, device)
    lists = [] if _is_unlisted(block_mask) else [x for _, *pair in _lists(block_mask) for x in pair]
    kept = _kept.get(block_mask)
    if kept is None or kept.key != key or not kept.snapshot.matches(program, *lists):
        with torch.inference_mode(False):  # a later call may need a backward
            kept = _kept[block_mask] = _Kept(key, Snapshot(program, *lists), _build(block_mask, sizes, device))
    return kept.mask


def _check_fit(block_mask: BuiltBlockMask, sizes: Sizes) -> None:
    """One entry's blocks say nothing of another's."""
    for axis, name in enumerate(("batch", "heads")):
        if block_mask.reads[axis] and block_mask.shape[axis] != sizes[axis]:
            raise ValueError(
                f"block_mask was made for {name} {block_mask.shape[axis]} and its function reads that index, "
                f"but the call has {sizes[axis]}: make one for that size"
            )


def mask_of(block_mask: Any, sizes: Sizes, device: torch.device) -> Mask:
    if isinstance(block_mask, Mask):
        return block_mask
    if not isinstance(block_mask, BlockMask):
        raise ValueError(f"block_mask is a {type(block_mask)}, but it must be a BlockMask or a regard.Mask")
    if tuple(block_mask.seq_lengths) != sizes[2:] and tuple(block_mask.BLOCK_SIZE) != (_WHOLE, _WHOLE):
        raise ValueError(
            f"block_mask was made for {block_mask.seq_lengths[0]} queries and {block_mask.seq_lengths[1]} keys, "
            f"but the call has {sizes[2]} and {sizes[3]}: make one for those lengths"
        )
    if isinstance(block_mask, BuiltBlockMask):
        _check_fit(block_mask, sizes)
    if _is_unlisted(block_mask) and block_mask.is_current():
        return block_mask.built
    held = mask_fields(block_mask.built)[0] if _is_unlisted(block_mask) else block_mask.kv_indices
    if held.device != device:
        raise ValueError(f"block_mask is on {held.device}, but it must be on query's device, {device}")
    if not is_eager(held) or is_capturing(device):
        return _build(block_mask, sizes, device)  # a graph must see the lists of each replay
    return _build_once(block_mask, sizes, device)
