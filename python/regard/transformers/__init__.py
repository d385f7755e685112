"""Importing this module makes `attn_implementation="regard"` work in Hugging Face transformers."""

import functools
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.torch_version import TorchVersion

# Earlier ones describe a mask by other arguments.
if TorchVersion(transformers.__version__) < "5.4.0.dev0":
    raise ImportError(f"regard.transformers needs transformers 5.4 or later, but this is {transformers.__version__}")

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from regard._ops.attention import attention
from regard._sdpa.translation import autocast
from regard.transformers._layer_in_torch import attend_in_torch, is_declined, join, kinds, warn_once
from regard.transformers._mask_reader import describe_in_any_mode
from regard.transformers._mask_stand_in import Mask
from regard.transformers._packed_samples import Options, packing, split_samples, take_positions, watch_positions

__all__: list[str] = []

# These model types add keys that are no tokens, and extend their mask to those only if it is a tensor.
_ADD_KEYS = ("deepseek_v4",)


def _adds_keys(config: Any) -> bool:
    return getattr(config, "model_type", None) in _ADD_KEYS


@functools.cache
def _models_have_sdpa(config_class: type) -> bool:
    """A part of a model may have a config but no model class of its own, and then it follows its package's."""
    models, unseen = [], list[Any](PreTrainedModel.__subclasses__())
    while unseen:
        models.append(unseen.pop())
        unseen += models[-1].__subclasses__()
    for base in config_class.__mro__:
        package = base.__module__.rpartition(".")[0]
        own = [model for model in models if model.config_class is base]
        if found := own or [model for model in models if package and model.__module__.rpartition(".")[0] == package]:
            return any(model._supports_sdpa for model in found)
    return False


@torch.compiler.assume_constant_result
def _defaults_to_sdpa(config_class: type) -> bool:
    return _models_have_sdpa(config_class)


def _make_mask(*, attention_mask: Any = None, config: Any = None, **arguments: Any) -> Mask | Tensor:
    arguments |= take_positions()
    # For a static cache, generate() makes the mask ahead of the model, which then hands it in again.
    if isinstance(attention_mask, Mask):
        return attention_mask
    arguments["boolean"] = _defaults_to_sdpa(type(config))
    arguments["may_be_cross"] = getattr(config, "is_encoder_decoder", False) or getattr(config, "is_decoder", False)
    mask = describe_in_any_mode(attention_mask=attention_mask, config=config, **arguments)
    return mask.tensor() if _adds_keys(config) else mask


def _mask_options(mask: Mask, queries: int, may_pack: bool) -> Options:
    if mask.cu_seqlens is not None and may_pack:
        options = packing(mask.cu_seqlens, mask.cu_seqlens, mask.longest, mask.longest)
        return options | {"window": mask.window, "seqlens_kv": mask.packed_keys}
    if mask.cu_seqlens is not None and mask.keep is None:
        return {"bias": mask.visible()}
    options = {"window": mask.window, "align": mask.align, "seqlens_kv": mask.seqlens_kv}
    if mask.built is not None and queries == mask.shape[2]:
        return options | {"mask": mask.built}
    return options | {"bias": mask.bias()}


def _own_mask(mask: Tensor, q: Tensor) -> Tensor:
    """It broadcasts as under the default attention where it can. Otherwise its first axis is the batch."""
    batch, queries, heads, _ = q.shape
    if mask.ndim == 3 and mask.shape[0] != heads:
        return mask[:, None]
    if mask.ndim != 2:
        return mask
    is_padding = mask.shape[0] not in (1, queries) or (not mask.is_floating_point() and mask.shape[0] in (1, batch))
    return mask[:, None, None].bool() if is_padding else mask[None, None]


def _is_causal(module: Any, keywords: dict[str, Any]) -> bool:
    """Only if the layer says so: eager attention hides nothing but what its mask does."""
    return bool(getattr(module, "is_causal", False) if keywords.get("is_causal") is None else keywords["is_causal"])


def _layer_options(module: Any, mask: Tensor | None, q: Tensor, keywords: dict[str, Any]) -> Options:
    """For a model that makes no mask, or its own."""
    bias = None if mask is None else _own_mask(mask, q)
    if mask is not None and bias is not None and (mask.ndim != 2 or bias.is_floating_point() or bias.shape[2] != 1):
        return {"bias": bias}
    reach = None if keywords.get("sliding_window") is None else keywords["sliding_window"] - 1
    return {"window": (reach, 0 if _is_causal(module, keywords) else reach), "bias": bias}


def _fits_any_keys(mask: Mask) -> bool:
    """Whether it is only a band at the end of a cache, whose layers may have been pruned to different lengths."""
    _, _, queries, keys = mask.shape
    is_plain = mask.is_band() and mask.keep is None and mask.seqlens_kv is None and mask.cu_seqlens is None
    return is_plain and (queries == 1 or queries < keys)


def _fits_any_queries(mask: Mask) -> bool:
    """Whether it says the same to each query. Models broadcast such a mask, or use it for cross-attention too."""
    return mask.window == (None, None) and mask.cu_seqlens is None and (mask.is_band() or mask.shape[2] == 1)


def _one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A norm or a rotation in fp32 may leave some of them wider than the model. FlashAttention casts those back too."""
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        return autocast(q), autocast(k), autocast(v)
    if q.dtype != k.dtype or q.dtype != v.dtype:
        halves = [x.dtype for x in (v, k, q) if x.dtype in (torch.float16, torch.bfloat16)]
        q, k, v = (x.to(halves[0]) if halves and x.dtype == torch.float32 else x for x in (q, k, v))
    return q, k, v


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


def _attend_in_regard(q: Tensor, k: Tensor, v: Tensor, query_sinks: Tensor | None, options: Options) -> Tensor:
    shape = (*q.shape[:3], v.shape[-1])
    if "cu_seqlens_q" in options:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    if query_sinks is None:
        o: Tensor = attention(q, k, v, **options)
    else:
        o, lse = attention(q, k, v, return_lse=True, **options)
        share = (lse.mT.reshape(shape[:3])[..., None] - query_sinks.transpose(1, 2)).sigmoid()
        o = (o.reshape(shape) * share).to(o.dtype)
    return o.contiguous().view(shape)  # models merge the last two axes with view()


def _attend_anywhere(
    q: Tensor, k: Tensor, v: Tensor, query_sinks: Tensor | None, options: Options, mask: Any
) -> Tensor:
    if not is_declined(q, k, v):
        try:
            return _attend_in_regard(q, k, v, query_sinks, options)
        except NotImplementedError as error:
            warn_once(q.device, kinds(q, k, v), str(error))
    if "mask" in options:
        options = options | {"bias": join(options["bias"], mask.bias() if mask.is_band() else mask.visible())}
    return attend_in_torch(q, k, v, query_sinks, options).contiguous()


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
    q, k, v = _one_dtype(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    if block_indices is not None and attention_mask is None:
        raise NotImplementedError("the model gives block_indices but no mask, so its padding is not known")
    # Sparse models put their choice of keys into the mask only for eager attention and sdpa.
    if (chosen := indices if block_indices is None else block_indices) is not None:
        chosen = _selection(chosen, 1 if block_indices is None else module.indexer.block_size, q.shape[2], k.shape[1])
        position_bias = join(position_bias, chosen)
    # A padding-free collator gives the boundaries itself, and they may be in no mask.
    cu_q, cu_kv = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if isinstance(attention_mask, Mask) and attention_mask.edited is not None:
        attention_mask = attention_mask.edited
    if isinstance(attention_mask, Mask):
        _, _, queries, keys = attention_mask.shape
        fits_queries = queries == q.shape[1] or _fits_any_queries(attention_mask)
        if not fits_queries or (keys != k.shape[1] and not _fits_any_keys(attention_mask)):
            raise ValueError(
                f"the model made a mask of {tuple(attention_mask.shape)}, "
                f"but the layer has {q.shape[1]} queries and {k.shape[1]} keys"
            )
        loses_padding = cu_q is not None and attention_mask.keep is not None  # its boundaries replace the mask's
        calls = [_mask_options(attention_mask, q.shape[1], may_pack=position_bias is None and not loses_padding)]
        if cu_q is None and not attention_mask.has_samples and queries == q.shape[1] != 1:
            causal, has_bias = _is_causal(module, keywords), position_bias is not None
            calls = split_samples(attention_mask, keywords.get("position_ids"), calls[0], causal, has_bias)
    else:
        calls = [_layer_options(module, attention_mask, q, keywords)]

    o = None
    for call in calls:
        options: Options = call | {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
        bias = join(position_bias, options.get("bias"))
        if cu_q is not None and cu_kv is not None:
            if q.shape[1] != k.shape[1] and _adds_keys(getattr(module, "config", None)):
                raise NotImplementedError(
                    "cu_seq_lens_k does not say to which sequence the model's compressed keys belong"
                )
            cu_q, cu_kv = cu_q.to(q.device, torch.int32), cu_kv.to(q.device, torch.int32)
            is_masked = bias is not None or "mask" in options
            if not is_masked and options.get("seqlens_kv") is None:
                options.update(packing(cu_q, cu_kv, keywords.get("max_length_q"), keywords.get("max_length_k")))
            else:
                bias = join(bias, _same_sequence(cu_q, cu_kv, q, k, options.get("window"), is_masked))
        options["bias"] = _readable(bias, q.dtype)
        part = _attend_anywhere(q, k, v, sinks, options, attention_mask)
        o = part if o is None else o + part
    assert o is not None
    return o, None


watch_positions()
AttentionInterface.register("regard", _attend)
AttentionMaskInterface.register("regard", _make_mask)
