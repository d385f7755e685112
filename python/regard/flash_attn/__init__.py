"""FlashAttention-2's public functions, with their argument order and conventions, computed by Regard.

A window bound of -1 means none, causal masks are aligned bottom-right, and the lse of a row that sees no key is +inf.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from regard._binding.call import make_call
from regard._binding.layout import empty_outputs
from regard._ops.attention import attention
from regard._ops.autograd import attend, draw_dropout_state
from regard._ops.engine_checks import require_engines
from regard.flash_attn import _kv_cache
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

Window = Sequence[int] | Tensor


def _score_options(
    softmax_scale: float | None, causal: bool, window_size: Window, softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    if not isinstance(window_size, (tuple, list, Tensor)) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}, but it must be a pair (left, right), with -1 for no bound")
    bounds = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    try:
        bounds = [-1 if bound is None else operator.index(bound) for bound in bounds]
    except TypeError:
        raise ValueError(f"window_size is {window_size!r}, but its bounds must be integers") from None
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": tuple(None if bound < 0 else bound for bound in bounds),
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def _dense_dims(*tensors: Tensor) -> list[Tensor]:
    """FlashAttention copies a tensor whose head dim is strided, so its callers may pass one."""
    return [x.contiguous() if isinstance(x, Tensor) and x.ndim and x.stride(-1) != 1 else x for x in tensors]


def _unpack(name: str, packed: Tensor, parts: int, axes: int) -> tuple[Tensor, ...]:
    if not isinstance(packed, Tensor) or packed.ndim != axes or packed.shape[-3] != parts:
        found = f"has the shape {tuple(packed.shape)}" if isinstance(packed, Tensor) else f"is a {type(packed)}"
        raise ValueError(f"{name} {found}, but it must be [{'batch, ' * (axes - 4)}tokens, {parts}, heads, dim]")
    return packed.unbind(-3)


def _their_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _run(
    tensors: Sequence[Tensor], dropout_p: float, deterministic: bool, return_attn_probs: bool, **options: Any
) -> Any:
    q, k, v = _dense_dims(*tensors)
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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run((q, *_unpack("kv", kv, 2, 5)), dropout_p, deterministic, return_attn_probs, **options)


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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(_unpack("qkv", qkv, 3, 5), dropout_p, deterministic, return_attn_probs, **options)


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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _run((q, *_unpack("kv", kv, 2, 4)), dropout_p, deterministic, return_attn_probs, **options)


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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _run(_unpack("qkv", qkv, 3, 4), dropout_p, deterministic, return_attn_probs, **options)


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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    cache = _kv_cache.Cache(k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table)
    lengths = cache.checked_lengths(q, k, v, cache_seqlens)
    cache = cache.for_batch(len(q))
    _kv_cache.check_rotary(rotary_cos, rotary_sin, k)
    keys, values, layout = cache.view(lengths if k is None or lengths is None else lengths + k.shape[1])
    options |= layout | {"batch_invariant": num_splits == 1}
    (q,) = _dense_dims(q)
    if k is not None and v is not None and lengths is not None:
        # A call that is refused must leave the cache as it was. A compiled one is checked when it is traced.
        if not torch.compiler.is_compiling():
            empty_outputs(make_call(q, keys, values, **options))
            require_engines(q, keys, values, options, backward=False)
        places = cache.places(lengths, k.shape[1])
        if rotary_cos is not None and rotary_sin is not None:
            advance = options["causal"] or options["window"] != (None, None)
            q = _kv_cache.rotate(q, rotary_cos, rotary_sin, places, advance, rotary_interleaved)
            k = _kv_cache.rotate(k, rotary_cos, rotary_sin, places, True, rotary_interleaved)
        cache.append(k, v, lengths, places)
    if not return_softmax_lse:
        return attention(q, keys, values, **options)
    o, lse = attention(q, keys, values, return_lse=True, **options)
    return o, _their_lse(lse)
