"""FlashAttention-3's attention functions, with their argument order and conventions, computed by Regard.

Unlike FlashAttention-2's they have no dropout and no ALiBi, and the lse of a row that sees no key is -inf.
`pack_gqa` and `scheduler_metadata` only tune FlashAttention's own kernels, and have no effect.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._ops.attention import attention
from regard.flash_attn import _kv_cache
from regard.flash_attn._arguments import Window, dense_dims, score_options, unpack

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _refuse(qv: Tensor | None, attention_chunk: int) -> None:
    if qv is not None:
        raise NotImplementedError("qv is given, but Regard has no second query; join it to q, and v to k")
    if attention_chunk:
        raise NotImplementedError(f"attention_chunk is {attention_chunk}, but Regard's FlashAttention-3 has no chunks")


def _descales(q: Tensor | None, k: Tensor | None, v: Tensor | None) -> dict[str, Any]:
    return {"q_descale": q, "k_descale": k, "v_descale": v}


def _side(side: str, offsets: Tensor | None, used: Tensor | None, longest: int | None) -> dict[str, Any]:
    hint = None if longest is None else int(longest)
    return {f"cu_seqlens_{side}": offsets, f"seqlens_{side}": used, f"max_seqlen_{side}": hint}


def _run(tensors: Sequence[Tensor], deterministic: bool, return_lse: bool, options: dict[str, Any]) -> Any:
    q, k, v = dense_dims(*tensors)
    return attention(q, k, v, deterministic=bool(deterministic) or None, return_lse=bool(return_lse), **options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, tokens, heads, dim]. Returns o, or with `return_attn_probs` (o, lse)."""
    _refuse(qv, attention_chunk)
    options = score_options(softmax_scale, causal, window_size, softcap, None) | {"sm_margin": sm_margin}
    options |= _descales(q_descale, k_descale, v_descale)
    return _run((q, k, v), deterministic, return_attn_probs, options)


def _split_heads(qkv: Tensor, query_heads: int | None) -> Sequence[Tensor]:
    heads = qkv.shape[2]
    if query_heads is None or not 0 < query_heads < heads or (heads - query_heads) % 2:
        raise ValueError(
            f"num_heads_q is {query_heads}, but it must leave k and v equal shares of the {heads} heads of a 4-D qkv"
        )
    kv_heads = (heads - query_heads) // 2
    return qkv.split_with_sizes((query_heads, kv_heads, kv_heads), dim=2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with qkv of [batch, tokens, 3, heads, dim], or with all heads on one axis, q's first."""
    _refuse(None, attention_chunk)
    options = score_options(softmax_scale, causal, window_size, softcap, None) | {"sm_margin": sm_margin}
    options |= _descales(q_descale, k_descale, v_descale)
    one_axis = isinstance(qkv, Tensor) and qkv.ndim == 4
    tensors = _split_heads(qkv, num_heads_q) if one_axis else unpack("qkv", qkv, 3, 5)
    return _run(tensors, deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, for packed [tokens, heads, dim]. A side whose offsets are None is a dense batch."""
    _refuse(qv, attention_chunk)
    options = score_options(softmax_scale, causal, window_size, softcap, None) | {"sm_margin": sm_margin}
    options |= _descales(q_descale, k_descale, v_descale)
    options |= _side("q", cu_seqlens_q, seqused_q, max_seqlen_q) | _side("kv", cu_seqlens_k, seqused_k, max_seqlen_k)
    return _run((q, k, v), deterministic, return_attn_probs, options)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As FlashAttention-2's function of this name. If nothing is appended, q may be packed.

    `return_softmax_lse` gives (o, lse) and then the partial results of split keys, which are two empty tensors.
    """
    _refuse(qv, attention_chunk)
    if cu_seqlens_k_new is not None or (cu_seqlens_q is not None and k is not None):
        raise NotImplementedError(
            "Regard appends k and v only for a dense batch; with cu_seqlens_q or cu_seqlens_k_new, write them first"
        )
    options = score_options(softmax_scale, causal, window_size, softcap, None) | {"sm_margin": sm_margin}
    options |= _descales(q_descale, k_descale, v_descale) | _side("q", cu_seqlens_q, None, max_seqlen_q)
    options |= {"batch_invariant": num_splits == 1, "return_lse": bool(return_softmax_lse)}
    cache = _kv_cache.Cache(k_cache, v_cache, cache_batch_idx, cache_leftpad, page_table)
    rotary = _kv_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    result = _kv_cache.append_and_attend(q, k, v, cache, cache_seqlens, rotary, options)
    if not return_softmax_lse:
        return result
    o, lse = result
    return o, lse, lse.new_empty(0), lse.new_empty(0)
