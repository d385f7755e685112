"""A step's batch, which every layer of a group shares. Its tensors are vLLM's own, and the host reads none of them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec


@dataclass
class RegardMetadata:
    """The names are those of vLLM's own backends. Its wrappers add attributes, so there are no slots."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int
    max_seq_len: int
    causal: bool


class RegardMetadataBuilder(AttentionMetadataBuilder[RegardMetadata]):
    # Lengths stay on the device, and a stale maximum cannot spoil a result. So a graph replays any batch.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if kv_cache_spec.head_size_v != kv_cache_spec.head_size:
            raise NotImplementedError(
                f"REGARD does not serve a head size of {kv_cache_spec.head_size_v} for V "
                f"beside {kv_cache_spec.head_size} for K: they must be equal"
            )

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> RegardMetadata:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        if isinstance(common.causal, Tensor):
            raise NotImplementedError("REGARD does not serve a batch in which each request has its own causal flag")
        return RegardMetadata(
            common.query_start_loc[: count + 1],
            common.seq_lens[:count],
            common.block_table_tensor[:count],
            int(common.max_query_len),
            int(common.max_seq_len),
            common.causal,
        )

    def update_draft_decode_metadata(self, metadata: RegardMetadata) -> None:
        """Nothing is derived from the tensors that a drafter advances in place."""
