"""MLA models. vLLM has one interface for their decodes, over the cache of latents, and another for their prefills."""

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import regard
from regard.vllm._cache import FP8_DTYPES, HALF_DTYPES, OLDEST_TARGET


@dataclass
class RegardDecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


Metadata: TypeAlias = MLACommonMetadata[RegardDecodeMetadata]


class RegardMLAMetadataBuilder(MLACommonMetadataBuilder[Metadata]):
    # vLLM plans a prefill's chunks on the host, so only decodes are captured. They may differ in their drafts.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **_: Any,
    ) -> RegardDecodeMetadata:
        return RegardDecodeMetadata(
            block_table_tensor, seq_lens_device, None, query_start_loc_device, int(max_query_len)
        )


class RegardMLAImpl(MLACommonImpl[Metadata]):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        if asked := [name for name in ("alibi_slopes", "sliding_window", "logits_soft_cap") if layer[name]]:
            raise NotImplementedError(f"REGARD_MLA does not serve a layer with {', '.join(asked)}")
        super().__init__(**layer)
        self.supports_quant_query_input = False

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        """The cache is [pages, slots, latent then rotary]. Only a q that comes in two parts is copied."""
        decode, k = attn_metadata.decode, kv_c_and_k_pe_cache.unsqueeze(2)
        descale = layer._k_scale if self.kv_cache_dtype in FP8_DTYPES else None
        o = regard.attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            k,
            k[..., : self.kv_lora_rank],
            cu_seqlens_q=decode.query_start_loc,
            seqlens_kv=decode.seq_lens,
            page_table=decode.block_table,
            max_seqlen_q=decode.max_query_len,
            causal=True,
            scale=self.scale,
            k_descale=descale,
            v_descale=descale,
        )
        return o, None


class RegardMLABackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[Any]] = ["auto", *HALF_DTYPES, "fp8", "fp8_e4m3"]  # vLLM reads e4m3

    @staticmethod
    def get_name() -> str:
        return "REGARD_MLA"

    @staticmethod
    def get_impl_cls() -> type[RegardMLAImpl]:
        return RegardMLAImpl

    @staticmethod
    def get_builder_cls() -> type[RegardMLAMetadataBuilder]:
        return RegardMLAMetadataBuilder

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.to_int() >= OLDEST_TARGET


class RegardMLAPrefill(MLAPrefillBackend):
    """vLLM expands the latents into packed keys and values, a chunk at a time, and merges the results."""

    @staticmethod
    def get_name() -> str:
        return "REGARD"

    @classmethod
    def supports_compute_capability(cls, device_capability: Any) -> bool:
        return device_capability is not None and device_capability.to_int() >= OLDEST_TARGET

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("REGARD does not quantise its output")
        starts, longest = self._prefill_metadata.query_start_loc, int(self._prefill_metadata.max_query_len)
        lengths = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_seqlen_q": longest, "max_seqlen_kv": longest}
        return self._attend(q, k, v, out=out, causal=True, return_lse=return_softmax_lse, **lengths)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        lengths = {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_kv": chunk.cu_seq_lens}
        lengths |= {"max_seqlen_q": int(chunk.max_query_len), "max_seqlen_kv": int(chunk.max_seq_len)}
        return self._attend(q, k, v, out=out, return_lse=True, **lengths)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return regard.attention(q, k, v, scale=self.scale, **options)
