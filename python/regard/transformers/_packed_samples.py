"""Keeps apart the samples that share a row of a model's batch, which only their position_ids tell of.

transformers puts them into the mask only without a cache and an attention_mask. Otherwise it leaves them to the layer.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from regard._torch_internals import assert_async
from regard.transformers._layer_in_torch import join
from regard.transformers._mask_stand_in import Mask

Options = dict[str, Any]  # of regard.attention

_ADVICE = "position_ids restart within a row, but Regard keeps such samples apart only "

_given = threading.local()  # .fields: of the Mask that is being made
_preprocess = masking_utils._preprocess_mask_arguments


def _preprocess_and_note(*args: Any, **kwargs: Any) -> Any:
    result = _preprocess(*args, **kwargs)
    if len(args) > 4 and args[0]._attn_implementation == "regard":
        _, _, attention_mask, cache, positions = args[:5]
        fields = {"has_samples": True} if attention_mask is None and cache is None else {"positions": positions}
        makes_a_mask = not result[0]
        _given.fields = fields if makes_a_mask and positions is not None else None
    return result


def watch_positions() -> None:
    """A mask interface is not given position_ids, and many models keep them from its attention too."""
    masking_utils._preprocess_mask_arguments = _preprocess_and_note


def take_positions() -> Options:
    """The fields of the Mask that is being made."""
    fields, _given.fields = getattr(_given, "fields", None), None
    return fields or {}


def packing(cu_q: Tensor, cu_kv: Tensor, longest_q: int | None, longest_kv: int | None) -> Options:
    return {"cu_seqlens_q": cu_q, "cu_seqlens_kv": cu_kv, "max_seqlen_q": longest_q, "max_seqlen_kv": longest_kv}


def offsets_of(starts: Tensor) -> Tensor:
    """cu_seqlens, from a bool for each token of the flattened batch that says if it starts a sequence."""
    if not is_tracing(starts):
        return pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
    # The host cannot count the sequences, so there is room for one for each token.
    numbers = torch.arange(starts.shape[0] + 1, device=starts.device)
    return torch.searchsorted(starts.cumsum(0) - 1, numbers, out_int32=True)


def tokens_in(offsets: Tensor, real: Tensor) -> Tensor:
    """How many of each sequence's tokens are no padding."""
    return pad(real.flatten().cumsum(0), (1, 0))[offsets].diff().int()


def _after_padding(real: Tensor) -> Tensor:
    return real & ~real.roll(1, 1)


def _packed(mask: Mask, restarts: Tensor, real: Tensor | None, wanted: Tensor | None = None) -> Options:
    """Padding on the left is a sequence with no keys, and on the right it adds only queries to the last sample."""
    queries = mask.shape[2]
    starts = restarts | (torch.arange(queries, device=mask.device) == 0)
    offsets = offsets_of((starts if real is None else starts | _after_padding(real)).flatten())
    if wanted is not None:
        offsets = offsets * wanted
    longest = int(queries) if torch.jit.is_tracing() else queries
    options = packing(offsets, offsets, longest, longest) | {"window": mask.window}
    if real is not None:
        options |= {"align": "top_left", "seqlens_kv": tokens_in(offsets, real)}
    return options


def _with_bias(mask: Mask, restarts: Tensor, options: Options) -> Options:
    return options | {"bias": join(options.get("bias"), mask.same_sample(restarts))}


def _raise_if(found: Tensor, message: str) -> Tensor:
    if bool(found):
        raise RuntimeError(message)
    return found


def _refuse_in_graph(found: Tensor, unless: str) -> None:
    if torch.jit.is_tracing():  # which drops an assertion as dead code
        torch.jit.script(_raise_if)(found, _ADVICE + unless)
    else:
        assert_async(~found, _ADVICE + unless)


def _split_now(mask: Mask, restarts: Tensor, real: Tensor | None, options: Options, may_pack: bool) -> Options:
    if not restarts.any():
        return options
    if mask.shift != 0:
        raise NotImplementedError(_ADVICE + "while the cache is empty")
    return _packed(mask, restarts, real) if may_pack else _with_bias(mask, restarts, options)


def _split_blindly(
    mask: Mask, restarts: Tensor, real: Tensor | None, options: Options, may_pack: bool
) -> list[Options]:
    """A graph cannot ask whether there are samples, and must not pay for a bias of queries by keys in case."""
    batch, _, queries, keys = mask.shape
    if may_pack:
        return [_packed(mask, restarts, real)]
    if queries == keys and not mask.is_band():
        return [_with_bias(mask, restarts, options)]
    split = restarts.any()
    if queries != keys or batch != 1 or real is None:
        _refuse_in_graph(split, "outside a graph, or in one with no cached keys and, beside an attention_mask, one row")
        return [options]
    has_holes = (_after_padding(real) & (real.cumsum(1) > 1)).any()
    _refuse_in_graph(split & has_holes, "outside a graph if there is padding between their tokens")
    # One of the two calls has no queries, and gives zeros.
    return [options | {"seqlens_q": (~split * queries).int().view(1)}, _packed(mask, restarts, real, split)]


def _split(mask: Mask, positions: Any, options: Options, causal: bool, has_bias: bool) -> list[Options]:
    _, _, queries, keys = mask.shape
    if mask.built is not None and mask.may_hold_samples():
        return [options]
    if mask.takes_positions(mask.positions):
        positions = mask.positions
    elif not mask.takes_positions(positions):
        return [options]
    if not (queries <= keys if causal or mask.window[1] == 0 else queries == keys and not mask.may_be_cross):
        return [options]
    real, restarts = mask.real_queries(), mask.restarts(positions)
    is_plain = mask.is_band() and (mask.keep is None or mask.cu_seqlens is not None)
    may_pack = not has_bias and queries == keys and is_plain
    if not is_tracing(positions):
        return [_split_now(mask, restarts, real, options, may_pack)]
    if has_bias and queries == keys:
        return [_with_bias(mask, restarts, options)]
    if causal and queries == keys and mask.built is not None and not mask.is_band():
        # Such a mask is made without positions only if the caller gave none. The model then counts the tokens itself.
        _refuse_in_graph(restarts.any(), "outside a graph, or in one whose mask was made with these position_ids")
        return [options]
    return _split_blindly(mask, restarts, real, options, may_pack)


def split_samples(mask: Mask, positions: Any, options: Options, causal: bool, has_bias: bool) -> list[Options]:
    """The calls whose results add up to the layer's. `options` are the mask's, and `has_bias` says if more is added."""
    if torch.compiler.is_dynamo_compiling():
        return _split(mask, positions, options, causal, has_bias)
    # One look at the positions serves all layers.
    question = causal, has_bias, torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if mask.samples is None or mask.samples[0] is not positions or mask.samples[1] != question:
        mask.samples = positions, question, _split(mask, positions, options, causal, has_bias)
    return mask.samples[2]
