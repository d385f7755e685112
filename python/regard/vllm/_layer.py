"""One attention layer: vLLM's kernel writes the new keys and values, and one paged call reads the cache in place."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm._custom_ops import reshape_and_cache_flash
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import regard
from regard.vllm._batch import RegardMetadata
from regard.vllm._cache import FP8_DTYPES, keys_and_values

WIDEST_INVARIANT_HEAD = 256  # up to which a token's bits do not depend on where its prompt was cut


class RegardImpl(AttentionImpl[RegardMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise NotImplementedError(f"REGARD does not serve an attention layer with {', '.join(others)}")
        if attn_type != AttentionType.DECODER:
            raise NotImplementedError(f"REGARD does not serve {attn_type} attention, only a decoder's")
        config = get_current_vllm_config()
        if config.model_config is not None and config.model_config.is_diffusion:
            raise NotImplementedError("REGARD does not serve diffusion models, whose requests differ in causality")
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        if self.batch_invariant and head_size > WIDEST_INVARIANT_HEAD:
            raise NotImplementedError(
                f"REGARD does not serve VLLM_BATCH_INVARIANT=1 with a head size of {head_size}, "
                f"only up to {WIDEST_INVARIANT_HEAD}"
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), logits_soft_cap or None
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        self._reach = None if sliding_window is None else sliding_window - 1  # vLLM counts the query's own key
        self._slope_values = alibi_slopes
        self._slopes: Tensor | None = None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        k, v = keys_and_values(kv_cache)
        reshape_and_cache_flash(key, value, k, v, slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: RegardMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Rows past the last request, which pad a graph's batch, get zeros."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("REGARD does not quantise its output")
        if self._slopes is None and self._slope_values is not None:
            # vLLM runs a layer before it captures one. What a constructor allocates, its sleep mode may discard.
            self._slopes = torch.as_tensor(self._slope_values, dtype=torch.float32, device=query.device)
        if attn_metadata is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        fp8 = FP8_DTYPES.get(self.kv_cache_dtype)
        k, v = keys_and_values(kv_cache.view(fp8) if fp8 else kv_cache)
        return regard.attention(
            query,
            k,
            v,
            out=output,
            cu_seqlens_q=attn_metadata.query_start_loc,
            seqlens_kv=attn_metadata.seq_lens,
            page_table=attn_metadata.block_table,
            max_seqlen_q=attn_metadata.max_query_len,
            max_seqlen_kv=attn_metadata.max_seq_len,
            causal=attn_metadata.causal,
            window=(self._reach, None if attn_metadata.causal else self._reach),
            scale=self.scale,
            softcap=self.logits_soft_cap,
            alibi_slopes=self._slopes,
            sinks=None if self.sinks is None else self.sinks.float(),  # each time, since a trainer may update them
            k_descale=layer._k_scale if fp8 else None,
            v_descale=layer._v_scale if fp8 else None,
            batch_invariant=self.batch_invariant,
        )
