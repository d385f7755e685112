"""The functions of flash_attn.bert_padding, which move tokens between padded and packed batches."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(x: Tensor, indices: Tensor, /) -> Tensor:
    """The rows of x at `indices`."""
    return x.index_select(0, indices)


def index_first_axis_residual(x: Tensor, indices: Tensor, /) -> tuple[Tensor, Tensor]:
    """The rows of x at `indices`, and x."""
    return index_first_axis(x, indices), x


def index_put_first_axis(values: Tensor, indices: Tensor, rows: int, /) -> Tensor:
    """`rows` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(rows, *values.shape[1:]).index_put_((indices,), values)


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"the mask has the shape {tuple(kept.shape)}, but it must have hidden_states' batch and tokens, "
            f"{tuple(hidden_states.shape[:2])}"
        )
    indices = kept.flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [batch, tokens, ...] that either mask marks.

    Returns them, their indices in the flattened batch, cu_seqlens, the longest length, and each sequence's count of
    tokens in `attention_mask` alone.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input` without its last result. A row of the mask lists its samples' lengths, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
