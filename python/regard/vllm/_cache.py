"""vLLM's KV cache as Regard's paged k and v. This needs no vLLM."""

import torch
from torch import Tensor

import regard
from regard._C import GPU_DIM_MULTIPLE

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
HALF_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
CACHE_DTYPES = ["auto", *HALF_DTYPES, *FP8_DTYPES]
OLDEST_TARGET = 80  # every later GPU takes the same paged calls


def keys_and_values(cache: Tensor) -> tuple[Tensor, ...]:
    """Two views, each [pages, slots, heads, dim], of a layer's [pages, heads, slots, K then V] with any strides."""
    return cache.transpose(1, 2).chunk(2, -1)


def refusal(dim: int, dtype: torch.dtype, cache_dtype: str) -> str | None:
    """Why a GPU cannot read such a cache in place, or None if it can."""
    if cache_dtype not in CACHE_DTYPES:
        return f"the KV cache's dtype is {cache_dtype}, but it must be one of {', '.join(CACHE_DTYPES)}"
    if HALF_DTYPES.get(cache_dtype, dtype) != dtype:
        return f"the KV cache's dtype is {cache_dtype}, but it must be FP8 or the model's, which is {dtype}"
    if dim % GPU_DIM_MULTIPLE:
        return f"the head size is {dim}, but it must be a multiple of {GPU_DIM_MULTIPLE}, or the cache would be copied"
    q = torch.empty(1, 1, 1, dim, dtype=dtype, device="meta")
    k, v = keys_and_values(q.new_empty(1, 1, 16, 2 * dim, dtype=FP8_DTYPES.get(cache_dtype, dtype)))
    table = q.new_empty(1, 1, dtype=torch.int32)
    try:
        route = regard.explain(q, k, v, page_table=table, seqlens_kv=table[0], target=OLDEST_TARGET)
    except ValueError as error:
        return str(error)
    return None if route.engine else str(route).split("\n\n")[0]
