"""The FlashAttentions and FlashInfer."""

import importlib
from typing import Any

import torch
from torch import Tensor

from bench.contenders import Call, Contender, by_autograd
from bench.problem import Problem, offsets
from bench.shapes import Shape
from bench.torch_peers import Flex

FLASHINFER_WORKSPACE = 512 << 20


def _decline_unless_plain(shape: Shape) -> None:
    if shape.pattern or shape.dtype == "fp32":
        raise NotImplementedError("it takes neither a pattern nor fp32")


def _flash_mask(shape: Shape) -> dict[str, Any]:
    right = -1 if shape.causal else shape.window_right
    return {"is_causal": shape.causal, "window_size_left": shape.window_left, "window_size_right": right}


class FlashAttention2(Contender):
    """The copy inside torch, through the aten operators, which take windows and packing."""

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape, inputs = problem.shape, (problem.q, problem.k, problem.v)
        _decline_unless_plain(shape)
        if shape.fp8 or shape.page_size or shape.dim_qk != shape.dim_v or shape.dim_qk > 256 or shape.dim_qk % 8:
            raise NotImplementedError("it needs 16 bits, no pages, and one head dim, a multiple of 8 up to 256")
        lengths = (problem.cu_seqlens, problem.cu_seqlens, shape.seq_q, shape.seq_kv)
        options = _flash_mask(shape) | {"dropout_p": 0.0}

        def forward() -> Any:
            return torch.ops.aten._flash_attention_forward(*inputs, *lengths, return_debug_mask=False, **options)

        if pass_ == "fwd":
            return Call(lambda: forward()[:1])
        o, lse, rng_state, unused, _ = forward()

        def backward() -> Any:
            # The operator's only switch is the global one, which by default also fills every new tensor.
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            torch.set_deterministic_debug_mode("error" if pass_ == "bwd-det" else "default")
            try:
                return torch.ops.aten._flash_attention_backward(
                    problem.d_o, *inputs, o, lse, *lengths, rng_state=rng_state, unused=unused, **options
                )
            finally:
                torch.set_deterministic_debug_mode("default")

        return Call(backward)


class FlashAttention3(Contender):
    def __init__(self) -> None:
        importlib.import_module("flash_attn_3._C")  # registers the operators

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape, inputs, ops = problem.shape, (problem.q, problem.k, problem.v), torch.ops.flash_attn_3
        _decline_unless_plain(shape)
        if shape.dtype == "e5m2" or max(shape.dim_qk, shape.dim_v) > 256:
            raise NotImplementedError("it takes neither e5m2 nor head dims above 256")
        if shape.cache_dtype:
            raise NotImplementedError("it needs one dtype for q, k and v")
        options = _flash_mask(shape)
        if shape.lengths:
            cu_seqlens_k = None if shape.page_size else problem.cu_seqlens
            options |= {"cu_seqlens_q": problem.cu_seqlens, "cu_seqlens_k": cu_seqlens_k}
            options |= {"max_seqlen_q": shape.seq_q, "max_seqlen_k": shape.seq_kv}
        if shape.page_size:
            options |= {"page_table": problem.page_table, "seqused_k": problem.seqlens_kv}
        splits = 0 if shape.page_size else 1  # the defaults of its cache and its training functions
        if pass_ == "fwd":
            return Call(lambda: ops.fwd(*inputs, num_splits=splits, **options)[:1])
        o, lse = ops.fwd(*inputs, num_splits=splits, **options)[:2]

        def backward() -> list[Tensor]:
            gradients = [torch.empty_like(tensor) for tensor in inputs]
            ops.bwd(problem.d_o, *inputs, o, lse, *gradients, deterministic=pass_ == "bwd-det", **options)
            return gradients

        return Call(backward)


class FlashAttention4(Contender):
    """A mask or score function reaches it as FlexAttention's FLASH back end."""

    def __init__(self) -> None:
        self._cute = importlib.import_module("flash_attn.cute")

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape = problem.shape
        if shape.flexible:
            return Flex(BACKEND="FLASH").bind(problem, pass_)
        _decline_unless_plain(shape)
        if shape.fp8 or shape.cache_dtype or shape.dim_qk > 256:
            raise NotImplementedError("it is timed in 16 bits, at head dims up to 256")
        options: dict[str, Any] = {"causal": True} if shape.causal else {"window_size": shape.window}
        options["deterministic"] = pass_ == "bwd-det"
        function = self._cute.flash_attn_func
        if shape.page_size or shape.lengths:
            function = self._cute.flash_attn_varlen_func
            options |= {"cu_seqlens_q": problem.cu_seqlens, "max_seqlen_q": shape.seq_q, "max_seqlen_k": shape.seq_kv}
        if shape.page_size:
            options |= {"page_table": problem.page_table, "seqused_k": problem.seqlens_kv, "num_splits": 0}
        elif shape.lengths:
            options["cu_seqlens_k"] = problem.cu_seqlens
        return by_autograd(problem, pass_, lambda q, k, v: function(q, k, v, **options)[0])


class FlashInfer(Contender):
    """Its wrappers for paged caches. Their plan is made on the host, and is left out of the time."""

    def bind(self, problem: Problem, pass_: str) -> Call:
        shape, used, device = problem.shape, problem.seqlens_kv, problem.q.device
        if problem.page_table is None or used is None or shape.dtype not in ("bf16", "fp16") or shape.window_right > 0:
            raise NotImplementedError("it is timed on paged rows with a 16-bit q, and no window to the right")
        if shape.mla and shape.window_left >= 0:
            raise NotImplementedError("its MLA takes no window")
        flashinfer = importlib.import_module("flashinfer")
        workspace = torch.zeros(FLASHINFER_WORKSPACE, device=device, dtype=torch.uint8)
        pages = [-(-length // shape.page_size) for length in shape.key_lengths]
        ids = torch.cat([row[:count] for row, count in zip(problem.page_table, pages, strict=True)])
        table, starts = (offsets(pages, device), ids), offsets(shape.query_lengths, device)
        last, q, k = (used - 1) % shape.page_size + 1, problem.q.flatten(0, -3), problem.k
        causal = shape.window_right == 0
        heads = shape.heads_q, shape.heads_kv, shape.dim_qk, shape.page_size
        options = {"window_left": shape.window_left, "q_data_type": q.dtype, "kv_data_type": k.dtype}
        inputs: list[Any] = [q, (k, problem.v)]
        if shape.mla:
            wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
            scale = shape.dim_qk**-0.5
            wrapper.plan(starts, *table, used, shape.heads_q, 512, 64, shape.page_size, causal, scale, q.dtype, k.dtype)
            inputs = [part.contiguous() for part in (q[..., :512], q[..., 512:], k[:, :, 0, :512], k[:, :, 0, 512:])]
        elif shape.seq_q == 1:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
            wrapper.plan(*table, last, *heads, **options)
        else:
            backend = "fa2" if shape.seq_q <= 16 else "auto"
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
            wrapper.plan(starts, *table, last, *heads, causal=causal, **options)
        return Call(lambda: [wrapper.run(*inputs).view(problem.d_o.shape)])
