"""torch's FlexAttention on Regard: the same signatures and meaning, with or without torch.compile."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, and_masks, noop_mask, or_masks

from regard._function.score import ScoreFunction
from regard._function.trace import MaskFunction
from regard._mask.mask import Mask
from regard._ops.attention import attention
from regard._sdpa.translation import autocast
from regard.flex._block_masks import mask_of
from regard.flex._built import BuiltBlockMask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def create_block_mask(
    mask_mod: MaskFunction,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> BlockMask:
    """Builds a `regard.Mask`, and wraps it as a BlockMask whose lists are made when they are first read.

    `B` or `H` may be None only if `mask_mod` does not read that index. `BLOCK_SIZE` shapes only the lists, and
    `_compile` has no effect.
    """
    block_size = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    if not isinstance(block_size, (tuple, list)) or len(block_size) != 2 or min(block_size) < 1:
        raise ValueError(f"BLOCK_SIZE is {BLOCK_SIZE!r}, but it must be a positive int, or a pair of them")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return BuiltBlockMask(mask_mod, B, H, (Q_LEN, KV_LEN), device, (block_size[0], block_size[1]))


def _tokens_first(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[Tensor]:
    """Views of [batch, tokens, heads, dim]. A batch of 1 in key and value is shared, and autocast applies."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} is a {type(x)}, but it must be a torch.Tensor")
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but it must be [batch, heads, tokens, dim]")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"key has {key.shape[1]} heads, but without enable_gqa it must have query's {query.shape[1]}")
    query, key, value = autocast(query), autocast(key), autocast(value)
    shared = [x.expand(query.shape[0], -1, -1, -1) if x.shape[0] == 1 else x for x in (key, value)]
    return [x.transpose(1, 2) for x in (query, *shared)]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreFunction | None = None,
    block_mask: BlockMask | Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As torch's, when that is compiled: an unlisted block is hidden, and a full one skips `mask_mod`.

    `block_mask` may also be a `regard.Mask`. `kernel_options` tune torch's kernels, so they have no effect.

    Raises:
        NotImplementedError: A function cannot be traced, or no engine takes the call.
    """
    if return_lse and return_aux is not None:
        raise ValueError("return_lse is given with return_aux, but only one may be: use AuxRequest(lse=True)")
    q, k, v = _tokens_first(query, key, value, enable_gqa)
    wants = AuxRequest(lse=return_lse) if return_aux is None else return_aux
    mask = None if block_mask is None else mask_of(block_mask, (*query.shape[:3], key.shape[2]), query.device)
    results = attention(
        q, k, v, mask=mask, score=score_mod, scale=scale, return_lse=wants.lse, return_max_logit=bool(wants.max_scores)
    )
    o, *more = results if wants.lse or wants.max_scores else (results,)
    o = o.transpose(1, 2)
    if return_aux is not None:
        return o, AuxOutput(more[0] if wants.lse else None, more[-1] if wants.max_scores else None)
    return (o, more[0]) if return_lse else o
