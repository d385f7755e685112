"""Reduces the masks of Hugging Face transformers, once for all of a model's layers.

What a band, lengths and packing can say becomes those, which need no build. Other patterns become a regard.Mask.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from regard._mask.mask import Mask as BuiltMask
from regard._ops import engine_checks
from regard._torch_internals import assert_async, compiles_one_graph
from regard.transformers._mask_function import Traced, build, trace
from regard.transformers._mask_pattern import Pattern
from regard.transformers._mask_stand_in import Mask
from regard.transformers._packed_samples import offsets_of, tokens_in

_FEW_QUERIES = 16  # the most that the decode kernels take


def _named_pattern(function: Any) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(None, 0)
    return Pattern() if function is masking_utils.bidirectional_mask_function else None


def _window_of_a_step(function: Any, size: int, batch: int, query: int, kv_offset: int, keys: int) -> Pattern | None:
    """If the one query of a step of decoding sees just its window. Evaluating its row takes a fraction of a trace."""
    first, end = max(query - size + 1 - kv_offset, 0), query + 1 - kv_offset
    rows, columns = torch.arange(batch, device="cpu"), torch.arange(kv_offset, kv_offset + keys, device="cpu")
    seen = function(rows[:, None], rows.new_zeros(()), rows.new_full((), query), columns)
    if seen.shape != columns.shape or not 0 <= first < end <= keys:
        return None
    is_window = int(seen.count_nonzero()) == end - first == int(seen[first:end].count_nonzero())
    return Pattern(size - 1, 0) if is_window else None


@torch.compiler.assume_constant_result
def _has_engine(device: torch.device, dtype: torch.dtype) -> bool:
    return engine_checks.refusal(device, *[(dtype, 1, 64)] * 3) is None


def _may_build(mask: Mask) -> bool:
    """torch's own kernels have no use for a regard.Mask, and torch.jit.trace would fix its sizes."""
    kind = "cuda" if mask.device.type == "cuda" else "cpu"
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else mask.float_dtype
    return not torch.jit.is_tracing() and _has_engine(mask.device, dtype)


def _steps(x: Tensor) -> Tensor:
    """Each token's value less the one before; 1 for the first. A shorter result would make an export need 3 tokens."""
    return x.long().diff(prepend=x[:, :1].long() - 1)


def _pack(mask: Mask, sequence_ids: Tensor) -> Tensor:
    offsets = mask.cu_seqlens = offsets_of((_steps(sequence_ids) != 0).flatten())
    if not is_tracing(offsets):
        mask.longest = int(offsets.diff().max())
    elif not torch.jit.is_tracing():
        mask.longest = mask.shape[2]
    return offsets


def _holds(condition: Tensor, rule: str) -> bool:
    """A graph cannot ask, so it goes on as if the answer were yes, and checks that when it runs."""
    if not is_tracing(condition):
        return bool(condition.all())
    assert_async(condition.all(), f"Regard's graph needs {rule}")
    return True


def _hide_keys(mask: Mask, keep: Tensor, few_queries: bool) -> None:
    """The decode kernels take no bias. For many queries a regard.Mask would need room for each pair."""
    mask.keep = keep[:, None, None].contiguous()
    if few_queries and _may_build(mask):
        mask.built = BuiltMask.from_dense(mask.keep.expand(mask.shape))


def _add_padding(mask: Mask, keep: Tensor) -> None:
    """`keep` is [batch, keys]. Lengths and packing skip the padding's work, so they come first."""
    _, _, queries, keys = mask.shape
    if is_tracing(keep):  # the graph must serve any other padding too, and may not bound the number of queries
        _hide_keys(mask, keep, queries == 1)
        return
    shift = int(mask.shift)
    reached = keep[:, : shift + queries] if mask.window[1] == 0 else keep
    if shift == 0 or mask.window == (None, None):
        steps = reached.to(torch.int8).diff()
        whole, on_right, on_left = torch.stack([reached.all(), (steps <= 0).all(), (steps >= 0).all()]).tolist()
    else:
        whole, on_right, on_left = bool(reached.all()), False, False
    if whole:
        return
    if on_right:
        mask.align, mask.seqlens_kv = "top_left", reached.sum(1, dtype=torch.int32)
        return
    _hide_keys(mask, keep, queries <= _FEW_QUERIES and queries < keys)
    if on_left and mask.window[1] == 0 and queries == keys:
        mask.packed_keys = tokens_in(_pack(mask, keep), keep)  # the padding is a sequence with no keys


def _is_compact(pattern: Pattern, mask: Mask, kv_offset: int, from_the_model: bool) -> bool:
    """`from_the_model` says that the function has parts from outside transformers' masking_utils."""
    batch, _, queries, keys = mask.shape
    ids, positions, shift = pattern.sequence_ids, pattern.positions, mask.shift
    if ids is None:
        if positions is not None:
            return False
        if pattern.right == 0:
            return isinstance(shift, Tensor) or 0 <= shift + queries <= keys
        is_unbounded = pattern.left is None and pattern.right is None
        return is_unbounded or (not isinstance(shift, Tensor) and bool(shift + queries == keys))
    if mask.padding is not None or isinstance(shift, Tensor) or shift != 0 or kv_offset != 0 or queries != keys:
        return False
    if ids.shape != (batch, queries) or (positions is not None and positions.shape != ids.shape):
        return False
    if from_the_model and is_tracing(ids):  # its ids may be in any order
        return False
    # A band is the same over positions as over indices if they rise by one within each sequence.
    return _holds(_steps(ids) >= 0, "sequence ids that never fall") and (
        positions is None
        or _holds((_steps(positions) == 1) | (_steps(ids) != 0), "positions that rise by one within a sequence")
    )


def _set_band(mask: Mask, pattern: Pattern) -> None:
    batch, _, queries, keys = mask.shape
    mask.window = pattern.left, pattern.right
    if pattern.right == 0 and (isinstance(mask.shift, Tensor) or mask.shift + queries != keys):
        # A static cache comes at its full capacity, and the diagonal must end at its last used key.
        mask.seqlens_kv = (torch.full((batch,), queries, device=mask.device) + mask.shift).int()
    if pattern.sequence_ids is not None:
        _pack(mask, pattern.sequence_ids)
    elif mask.padding is not None:
        _add_padding(mask, mask.padding)


def _build(mask: Mask, traced: Traced | None) -> BuiltMask:
    if traced is not None:
        positions = mask.positions if mask.may_hold_samples() else None
        samples = None if positions is None else mask.restarts(positions).cumsum(1)
        if (built := build(traced, mask.shape, mask.device, mask.padding, samples)) is not None:
            return built
    return BuiltMask.from_dense(mask.visible())


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    boolean: bool = False,
    may_be_cross: bool = False,
    has_samples: bool = False,
    positions: Tensor | None = None,
    **_: Any,
) -> Mask:
    """Takes the arguments of a mask interface. Key j is at position kv_offset + j, and query i at q_offset + i."""
    shape = torch.Size((batch_size, 1, q_length, kv_length))
    mask = Mask(shape, torch.bool if boolean else dtype, dtype, torch.device(device))
    # A step of decoding is spared a trace where transformers has made all of its function.
    step_size = local_size if q_length == 1 and not use_vmap and isinstance(q_offset, int) else None
    in_chunks = step_size is not None and step_size == getattr(config, "attention_chunk_size", None)
    in_window = step_size == getattr(config, "sliding_window", None) and not in_chunks
    pattern, traced = _named_pattern(mask_function), None
    if pattern is None and step_size and in_window and not is_tracing():
        pattern = _window_of_a_step(mask_function, step_size, batch_size, int(q_offset), kv_offset, kv_length)
    if pattern is None and not in_chunks:
        traced = trace(mask_function, batch_size, q_offset, kv_offset, mask.device)
        pattern = None if traced is None else traced.pattern
    mask.shift, mask.may_be_cross, mask.positions = q_offset - kv_offset, may_be_cross, positions
    mask.has_samples = has_samples or (pattern is not None and pattern.sequence_ids is not None)
    if attention_mask is not None:
        padded: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask.padding = padded[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    if pattern is not None and _is_compact(pattern, mask, kv_offset, use_vmap):
        _set_band(mask, pattern)
        return mask
    first_query = mask.shift + kv_offset  # a copy, since the layers advance a static cache's own in place
    mask.evaluate = partial(
        masking_utils.sdpa_mask, batch_size, q_length, kv_length, first_query, kv_offset, mask_function, attention_mask,
        allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
    )  # fmt: skip
    if _may_build(mask):
        mask.built = _build(mask, traced)
    else:
        mask.keep = mask.evaluate()
    return mask


_describe_outside_the_graph = torch.compiler.disable(describe)


@torch.compiler.assume_constant_result
def _must_be_one_graph() -> bool:
    return compiles_one_graph()


def describe_in_any_mode(**arguments: Any) -> Mask:
    """A graph cannot read padding or count samples to skip work, so it breaks for those unless it must be whole."""
    may_be_packed = arguments.get("has_samples") or arguments.get("use_vmap")
    has_values = arguments["attention_mask"] is not None or may_be_packed
    if torch.compiler.is_dynamo_compiling() and (not has_values or _must_be_one_graph()):
        return describe(**arguments)
    mask: Mask = _describe_outside_the_graph(**arguments)
    return mask
