"""Operations over a short last axis, such as a dot product. They are unrolled, so no node has an axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from regard._function import graph as op
from regard._function.basic import Operation, binary, divide
from regard._function.graph import Declined, Graph, Row, Slice, Value

LONGEST = 128


def can_unroll(part: Slice) -> bool:
    return len(part.indices) == part.array.ndim - 1 and 0 < part.array.shape[-1] <= LONGEST


def _entry(operand: Any, position: int) -> Any:
    return operand.values[position % len(operand.values)] if isinstance(operand, Row) else operand


def each(operation: Operation, graph: Graph, operands: list[Any], keywords: dict[str, Any]) -> Value | Row:
    """Broadcasts the operation over the rows among its operands, if there are any."""
    lengths = [len(x.values) for x in (*operands, *keywords.values()) if isinstance(x, Row)]
    if not lengths:
        return operation(graph, *operands, **keywords)
    if any(length not in (1, max(lengths)) for length in lengths):
        raise Declined(f"combine axes of the lengths {lengths}")
    values = [
        operation(graph, *[_entry(x, i) for x in operands], **{key: _entry(x, i) for key, x in keywords.items()})
        for i in range(max(lengths))
    ]
    return Row(tuple(values))


def _reduce(code: int, graph: Graph, input: Any, dim: Any = None) -> Value:
    if not isinstance(input, Row) or dim not in (None, -1, 0):
        raise TypeError(dim)
    dtype = input.values[0].dtype
    dtype = torch.bool if code != op.ADD else dtype if dtype.is_floating_point else torch.int64
    result = graph.converted(input.values[0], dtype)
    for value in input.values[1:]:
        result = binary(code, graph, result, graph.converted(value, dtype))
    return result


def _mean(graph: Graph, input: Any, dim: Any = None) -> Value:
    return divide(graph, _reduce(op.ADD, graph, input, dim), len(input.values))


def _dot(graph: Graph, input: Any, other: Any) -> Value:
    if not (isinstance(input, Row) and isinstance(other, Row) and len(input.values) == len(other.values)):
        raise TypeError(other)
    total = _reduce(op.ADD, graph, each(partial(binary, op.MULTIPLY), graph, [input, other], {}))
    return graph.converted(total, input.values[0].dtype)


def _unsqueeze(graph: Graph, input: Any, dim: Any) -> Row:
    if not isinstance(input, Value):
        raise TypeError(input)
    return Row((input,))


OPERATIONS: dict[str, Callable[..., Value | Row]] = {
    "sum": partial(_reduce, op.ADD),
    "any": partial(_reduce, op.OR),
    "all": partial(_reduce, op.AND),
    "mean": _mean,
    "unsqueeze": _unsqueeze,
    **dict.fromkeys(("dot", "inner", "matmul", "__matmul__"), _dot),
}
