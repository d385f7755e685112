"""What vLLM is told that Regard serves. It refuses the rest by name, when it makes the model's layers."""

import logging
from typing import Any, ClassVar

import torch
from vllm import __version__ as vllm_version
from vllm.v1.attention.backend import AttentionBackend

from regard.vllm._batch import RegardMetadataBuilder
from regard.vllm._cache import CACHE_DTYPES, OLDEST_TARGET, refusal
from regard.vllm._layer import RegardImpl

if not vllm_version.startswith("0.36."):
    logging.getLogger(__name__).warning("REGARD is tested with vLLM 0.36, and this is %s", vllm_version)


class RegardBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[Any]] = CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "REGARD"

    @staticmethod
    def get_impl_cls() -> type[RegardImpl]:
        return RegardImpl

    @staticmethod
    def get_builder_cls() -> type[RegardMetadataBuilder]:
        return RegardMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """Also through chunked prefill, prefix caching, drafts and preemption."""
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.to_int() >= OLDEST_TARGET

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        return refusal(head_size, dtype, kv_cache_dtype or "auto")
