"""Importing this module makes `attn_implementation="regard"` work in Hugging Face transformers."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from regard._attention import attention
from regard._model_mask import Mask, describe_in_any_mode
from regard._sdpa import autocast

__all__: list[str] = []

# These model types add keys that are no tokens, and extend their mask to those only if it is a tensor.
_ADD_KEYS = ("deepseek_v4",)


def _adds_keys(config: Any) -> bool:
    return getattr(config, "model_type", None) in _ADD_KEYS


def _make_mask(*, attention_mask: Any = None, config: Any = None, **arguments: Any) -> Mask | Tensor:
    # For a static cache, generate() makes the mask ahead of the model, which then hands it in again.
    if isinstance(attention_mask, Mask):
        return attention_mask
    mask = describe_in_any_mode(attention_mask=attention_mask, **arguments)
    return mask.additive() if _adds_keys(config) else mask


def _mask_options(mask: Mask, may_pack: bool) -> dict[str, Any]:
    if mask.cu_seqlens is not None and may_pack:
        return _packing(mask.cu_seqlens, mask.cu_seqlens, mask.longest, mask.longest) | {"window": mask.window}
    if mask.cu_seqlens is not None and mask.keep is None:
        return {"bias": mask.visible()}
    return {"window": mask.window, "align": mask.align, "seqlens_kv": mask.seqlens_kv, "bias": mask.keep}


def _packing(cu_q: Tensor, cu_kv: Tensor, longest_q: int | None, longest_kv: int | None) -> dict[str, Any]:
    return {"cu_seqlens_q": cu_q, "cu_seqlens_kv": cu_kv, "max_seqlen_q": longest_q, "max_seqlen_kv": longest_kv}


def _layer_options(module: torch.nn.Module, mask: Tensor | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """For a model that makes no mask, or its own."""
    if mask is not None and mask.ndim > 2:
        return {"bias": mask[:, None] if mask.ndim == 3 else mask}
    causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    reach = None if keywords.get("sliding_window") is None else keywords["sliding_window"] - 1
    return {"window": (reach, 0 if causal else reach), "bias": None if mask is None else mask[:, None, None].bool()}


def _join(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Each is a float that is added to the scores, or else keeps the keys where it is true."""
    if a is None or b is None:
        return b if a is None else a
    if a.is_floating_point():
        return a + b if b.is_floating_point() else a.where(b.bool(), -torch.inf)
    return b.where(a.bool(), -torch.inf) if b.is_floating_point() else a.bool() & b.bool()


def _readable(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if bias is None:
        return None
    if bias.dtype not in (dtype, torch.bool):
        bias = bias.float() if bias.is_floating_point() else bias.bool()
    return bias if bias.stride(-1) == 1 else bias.contiguous()


def _selection(indices: Tensor, block_size: int, heads: int, keys: int) -> Tensor:
    """The blocks of keys that each query chose, as a bool [batch, 1 or heads, queries, keys]. -1 chooses none."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    blocks = -(-keys // block_size)
    chosen = indices.new_zeros((*indices.shape[:-1], blocks + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, indices.where((indices >= 0) & (indices < blocks), blocks).long(), True)
    chosen = chosen[..., torch.arange(keys, device=indices.device) // block_size]
    return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(heads // chosen.shape[1], 1)


def _same_sequence(cu_q: Tensor, cu_kv: Tensor, q: Tensor, k: Tensor, window: Any, biased: bool) -> Tensor:
    """Boundaries in the flattened batch as a bool [batch, 1, queries, keys], for calls that cannot be packed."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if queries != keys and window not in (None, (None, None)):
        raise NotImplementedError(
            f"cu_seq_lens_q comes with a bias or a static cache, and with a causal mask or a window over {queries} "
            f"queries and {keys} keys, but then their numbers must be equal"
        )
    if (batch > 1 or biased) and int(cu_q[-1]) != batch * queries:  # they may count only the tokens that are no padding
        raise NotImplementedError(
            f"cu_seq_lens_q ends at {int(cu_q[-1])}, but beside a mask it must cover all {batch * queries} tokens"
        )
    rows, columns = (
        torch.bucketize(torch.arange(batch * count, device=cu.device, dtype=cu.dtype), cu, right=True)
        for cu, count in ((cu_q, queries), (cu_kv, keys))
    )
    return rows.view(batch, 1, queries, 1) == columns.view(batch, 1, 1, keys)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    sinks: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """`s_aux` is a sink for each head, and `sinks` one for each query: [batch, heads, queries, 1]."""
    if keywords.get("output_attentions"):
        warnings.warn('Regard never forms the attention weights: use attn_implementation="eager"', stacklevel=2)
    q, k, v = (autocast(x).transpose(1, 2) for x in (query, key, value))
    if block_indices is not None and attention_mask is None:
        raise NotImplementedError("the model gives block_indices but no mask, so its padding is not known")
    # Sparse models put their choice of keys into the mask only for eager attention and sdpa.
    if (chosen := indices if block_indices is None else block_indices) is not None:
        chosen = _selection(chosen, 1 if block_indices is None else module.indexer.block_size, q.shape[2], k.shape[1])
        position_bias = _join(position_bias, chosen)
    # A padding-free collator gives the boundaries itself, and they may be in no mask.
    cu_q, cu_kv = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if isinstance(attention_mask, Mask):
        if attention_mask.shape[2] != q.shape[1] or attention_mask.shape[3] != k.shape[1]:
            raise ValueError(
                f"the model made a mask of {tuple(attention_mask.shape)}, "
                f"but the layer has {q.shape[1]} queries and {k.shape[1]} keys"
            )
        loses_padding = cu_q is not None and attention_mask.keep is not None  # its boundaries replace the mask's
        options = _mask_options(attention_mask, may_pack=position_bias is None and not loses_padding)
    else:
        options = _layer_options(module, attention_mask, keywords)
    bias = _join(position_bias, options.pop("bias", None))

    if cu_q is not None and cu_kv is not None:
        if q.shape[1] != k.shape[1] and _adds_keys(getattr(module, "config", None)):
            raise NotImplementedError("cu_seq_lens_k does not say to which sequence the model's compressed keys belong")
        cu_q, cu_kv = cu_q.to(q.device, torch.int32), cu_kv.to(q.device, torch.int32)
        if bias is None and options.get("seqlens_kv") is None:
            options.update(_packing(cu_q, cu_kv, keywords.get("max_length_q"), keywords.get("max_length_k")))
        else:
            bias = _join(bias, _same_sequence(cu_q, cu_kv, q, k, options.get("window"), bias is not None))

    shape = (*q.shape[:3], v.shape[-1])
    if "cu_seqlens_q" in options:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    options.update(scale=scaling, softcap=softcap, bias=_readable(bias, q.dtype), sinks=s_aux, dropout_p=dropout)
    if sinks is None:
        o = attention(q, k, v, **options)
    else:
        o, lse = attention(q, k, v, return_lse=True, **options)
        share = (lse.mT.reshape(shape[:3])[..., None] - sinks.transpose(1, 2)).sigmoid()
        o = (o.reshape(shape) * share).to(o.dtype)
    return o.contiguous().view(shape), None  # models merge the last two axes with view()


AttentionInterface.register("regard", _attend)
AttentionMaskInterface.register("regard", _make_mask)
