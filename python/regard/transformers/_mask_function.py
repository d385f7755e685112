"""Traces a mask function of Hugging Face transformers, and builds a regard.Mask of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._function import graph as op
from regard._function.graph import Graph, Slice, Value
from regard._function.trace import indices, record
from regard._mask import sources
from regard._mask.mask import Mask, from_recipe
from regard.transformers._mask_pattern import Pattern, pattern_of

_EVERY_CELL = 2**29  # bitmaps. A mask takes room for no more than it has cells, and with fewer a GPU's call may fail.


class Traced(NamedTuple):
    graph: Graph
    result: Value
    batch: Value
    pattern: Pattern | None


def _moved_by(graph: Graph, index: Value, offset: int | Tensor) -> Value:
    if isinstance(offset, Tensor):
        step: Any = graph.indexed(Slice(offset.reshape(()), ()), ())
    elif offset == 0:
        return index
    else:
        step = offset
    return graph.node(op.ADD, torch.int64, index, graph.converted(step, torch.int64))


def trace(function: Any, batch: int, q_offset: int | Tensor, kv_offset: int, device: torch.device) -> Traced | None:
    """None if it cannot be traced. As in transformers' own masks, head 0 stands for all, and so does a lone row."""
    graph = Graph()
    b, _, q, k = indices(graph)
    zero = graph.converted(0, torch.int64)
    b, q, k = zero if batch == 1 else b, _moved_by(graph, q, q_offset), _moved_by(graph, k, kv_offset)
    try:
        result = record(function, graph, [b, zero, q, k], device)
    except NotImplementedError:
        return None
    if not isinstance(result, Value) or result.dtype != torch.bool:
        return None
    return Traced(graph, result, b, pattern_of(graph.program(result), b, q, k))


def _at(traced: Traced, array: Tensor, token: Value) -> Any:
    return traced.graph.indexed(Slice(array, ()), (traced.batch, token))


def build(
    traced: Traced, shape: torch.Size, device: torch.device, padding: Tensor | None, samples: Tensor | None
) -> Mask | None:
    """Of the pairs that the function shows, those whose key is no padding, and is in its query's sample.

    Both tensors are [batch, keys]. The result is None if the function has left no room for them in its graph.
    """
    graph, result = traced.graph, traced.result
    _, _, q, k = indices(graph)
    try:
        if padding is not None:
            result = graph.node(op.AND, torch.bool, result, _at(traced, padding, k))
        if samples is not None:
            same = graph.node(op.EQUAL, torch.bool, _at(traced, samples, q), _at(traced, samples, k))
            result = graph.node(op.AND, torch.bool, result, same)
    except NotImplementedError:
        return None
    sizes = shape[0], None, shape[2], shape[3]
    return from_recipe(sources.with_bitmaps(sources.traced, _EVERY_CELL, graph, result, *sizes, device))
