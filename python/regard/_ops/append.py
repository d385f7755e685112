"""regard_append, and the operator that torch.compile sees of it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard import _C


def _into_new(kernel: Any, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lengths, *optional, q, interleaved, q_at_start = rest
    new_lengths, rotated = lengths.new_empty(lengths.shape), None if q is None else q.new_empty(q.shape)
    kernel(k, v, k_cache, v_cache, lengths, new_lengths, *optional, q, rotated, interleaved, q_at_start)
    return new_lengths, k.new_empty(0) if rotated is None else rotated


torch.library.define(
    "regard::append",
    "(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor seqlens_kv, Tensor? page_table, "
    "Tensor? first_positions, Tensor? cos, Tensor? sin, Tensor? q, bool interleaved, bool q_at_start) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
torch.library.impl("regard::append", "CompositeExplicitAutograd", partial(_into_new, _C.append))
torch.library.register_fake("regard::append", partial(_into_new, lambda *_: None))


def append(*tensors: Any, interleaved: bool, q_at_start: bool) -> tuple[Tensor, Tensor]:
    """Takes the operator's arguments. Returns the new lengths and the rotated q, which is empty if there is no q."""
    if tensors[0].is_meta or is_dynamo_compiling() or not _C.is_eager(*tensors):
        return torch.ops.regard.append.default(*tensors, interleaved, q_at_start)
    results = _into_new(_C.append, *tensors, interleaved, q_at_start)
    torch.autograd.graph.increment_version(tensors[2:4])
    return results
