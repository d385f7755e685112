"""FlashAttention-2's public functions, with their argument order and conventions, computed by Regard.

A window bound of -1 means none, causal masks are aligned bottom-right, and the lse of a row that sees no key is +inf.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from regard._binding.call import make_call
from regard._ops.attention import attention
from regard._ops.autograd import attend, draw_dropout_state
from regard.flash_attn import _kv_cache
from regard.flash_attn._arguments import Window, dense_dims, score_options, unpack
from regard.flash_attn._signed_weights import signed_weights

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _their_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _run(
    tensors: Sequence[Tensor], dropout_p: float, deterministic: bool, return_attn_probs: bool, **options: Any
) -> Any:
    q, k, v = dense_dims(*tensors)
    options |= {"dropout_p": dropout_p, "deterministic": bool(deterministic) or None}
    if not return_attn_probs:
        return attention(q, k, v, **options)
    state = draw_dropout_state(q.device) if dropout_p else None
    call = make_call(q, k, v, dropout_state=state, return_lse=True, **options)
    o, lse = attend(call)
    return o, _their_lse(lse), signed_weights(call) if dropout_p else o.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, tokens, heads, dim]. Returns o, or with `return_attn_probs` (o, lse, weights).

    The weights are for tests, and are empty without dropout. They are [batch, heads, queries, keys], each row divided
    by its largest, and negative where dropped.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run((q, k, v), dropout_p, deterministic, return_attn_probs, **options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with kv of [batch, tokens, 2, heads, dim]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run((q, *unpack("kv", kv, 2, 5)), dropout_p, deterministic, return_attn_probs, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with qkv of [batch, tokens, 3, heads, dim]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(unpack("qkv", qkv, 3, 5), dropout_p, deterministic, return_attn_probs, **options)


class _PagedAttention(torch.autograd.Function):
    """FlashAttention takes pages that require grad, so the refusal waits until a backward comes."""

    @staticmethod
    def forward(_ctx: Any, run: Callable[..., Any], *tensors: Tensor) -> Any:
        return run(*tensors)

    @staticmethod
    def backward(_ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("flash_attn_varlen_func has no backward with block_table")


def _packing(
    cu_q: Tensor, cu_k: Tensor, max_q: int | None, max_k: int | None, block_table: Tensor | None = None
) -> dict[str, Any]:
    for name, cu in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)):
        if not isinstance(cu, Tensor):
            raise ValueError(f"{name} is a {type(cu)}, but it must be an int32 tensor of [batch + 1]")
    keys = {"cu_seqlens_kv": cu_k} if block_table is None else {"page_table": block_table, "seqlens_kv": cu_k.diff()}
    max_q, max_k = (None if longest is None else int(longest) for longest in (max_q, max_k))
    return {"cu_seqlens_q": cu_q, "max_seqlen_q": max_q, "max_seqlen_kv": max_k, **keys}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, for packed [tokens, heads, dim]. With `block_table`, k and v are pages: no backward."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)

    def run(*tensors: Tensor) -> Any:
        return _run(tensors, dropout_p, deterministic, return_attn_probs, **options)

    if block_table is None:
        return run(q, k, v)
    return _PagedAttention.apply(run, q, k, v)  # type: ignore[no-untyped-call]


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with kv of [tokens, 2, heads, dim]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _run((q, *unpack("kv", kv, 2, 4)), dropout_p, deterministic, return_attn_probs, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with qkv of [tokens, 3, heads, dim]."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _run(unpack("qkv", qkv, 3, 4), dropout_p, deterministic, return_attn_probs, **options)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache after its first `cache_seqlens` tokens, and attends to the cache. No backward.

    The cache is [batch, capacity, heads, dim], or pages of any size with `block_table`. With `rotary_cos` and
    `rotary_sin`, k is rotated at its place in the cache. So is q under a causal mask or a window; otherwise every
    query is rotated as the first. `num_splits=1` asks for results that do not depend on the rest of the batch, and
    any other value leaves the splitting to Regard.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    cache = _kv_cache.Cache(k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table)
    options |= {"batch_invariant": num_splits == 1, "return_lse": bool(return_softmax_lse)}
    rotary = _kv_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    result = _kv_cache.append_and_attend(q, k, v, cache, cache_seqlens, rotary, options)
    return (result[0], _their_lse(result[1])) if return_softmax_lse else result
