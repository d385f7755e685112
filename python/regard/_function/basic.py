"""torch's operations that any function may use, as nodes. Each takes the graph, and then torch's own arguments."""

from collections.abc import Callable
from typing import Any

import torch

from regard._function import graph as op
from regard._function.graph import Declined, Graph, Value, common_dtype, real_dtype

Operation = Callable[..., Value]

_MOST_EXPONENT = 16
_ON_BOOLS = {op.ADD: op.OR, op.MULTIPLY: op.AND, op.MINIMUM: op.AND, op.MAXIMUM: op.OR}
_NEVER_WRAP = (op.MINIMUM, op.MAXIMUM, op.REMAINDER, op.SHIFT_RIGHT, op.AND, op.OR, op.XOR)


def binary(code: int, graph: Graph, input: Any, other: Any) -> Value:
    dtype = common_dtype(input, other)
    if dtype == torch.bool:
        code = _ON_BOOLS.get(code, code)
    if (dtype == torch.bool and code < op.AND) or (dtype.is_floating_point and code >= op.FLOOR_DIVIDE):
        raise TypeError(dtype)
    result = graph.node(code, dtype, graph.converted(input, dtype), graph.converted(other, dtype))
    return result if code in _NEVER_WRAP else graph.wrapped(result)


def compare(code: int, graph: Graph, input: Any, other: Any) -> Value:
    dtype = common_dtype(input, other)
    return graph.node(code, torch.bool, graph.converted(input, dtype), graph.converted(other, dtype))


def logical(code: int, graph: Graph, input: Any, other: Any) -> Value:
    return graph.node(code, torch.bool, graph.converted(input, torch.bool), graph.converted(other, torch.bool))


def reflected(operation: Operation, graph: Graph, input: Any, other: Any) -> Value:
    return operation(graph, other, input)


def logical_not(graph: Graph, input: Value) -> Value:
    return logical(op.XOR, graph, input, True)


def not_equal(graph: Graph, input: Any, other: Any) -> Value:
    return logical_not(graph, compare(op.EQUAL, graph, input, other))


def invert(graph: Graph, input: Value) -> Value:
    if input.dtype.is_floating_point:
        raise TypeError(input.dtype)
    return logical_not(graph, input) if input.dtype == torch.bool else binary(op.SUBTRACT, graph, -1, input)


def negate(graph: Graph, input: Value) -> Value:
    return binary(op.MULTIPLY, graph, input, -1)


def absolute(graph: Graph, input: Value) -> Value:
    return input if input.dtype == torch.bool else graph.wrapped(graph.node(op.ABS, input.dtype, input))


def where(graph: Graph, condition: Any, input: Any, other: Any) -> Value:
    dtype = common_dtype(input, other)
    choices = graph.converted(input, dtype), graph.converted(other, dtype)
    return graph.node(op.SELECT, dtype, graph.converted(condition, torch.bool), *choices)


def where_method(graph: Graph, input: Any, condition: Any, other: Any) -> Value:
    return where(graph, condition, input, other)


def masked_fill(graph: Graph, input: Value, mask: Any, value: Any) -> Value:
    return where(graph, mask, graph.converted(value, input.dtype), input)


def clamp(graph: Graph, input: Value, min: Any = None, max: Any = None) -> Value:
    if graph.is_score and real_dtype(input) == input.dtype:  # at a bound the gradient goes to the input, whole
        raised = input if min is None else where(graph, compare(op.LESS, graph, input, min), min, input)
        return raised if max is None else where(graph, compare(op.LESS, graph, max, raised), max, raised)
    raised = input if min is None else binary(op.MAXIMUM, graph, input, min)
    return raised if max is None else binary(op.MINIMUM, graph, raised, max)


def extreme(code: int, graph: Graph, input: Any, other: Any) -> Value:
    """min and max take a number as an axis."""
    if not isinstance(other, Value):
        raise TypeError(other)
    return binary(code, graph, input, other)


def divide(graph: Graph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None and not isinstance(input, Value):  # torch multiplies a number by the reciprocal
        return binary(op.MULTIPLY, graph, divide(graph, graph.converted(1.0, torch.float32), other), input)
    if rounding_mode is None:
        dtype = real_dtype(input, other)
        return graph.node(op.DIVIDE, dtype, graph.converted(input, dtype), graph.converted(other, dtype))
    down = binary(op.FLOOR_DIVIDE, graph, input, other)
    if rounding_mode == "floor":
        return down
    if rounding_mode != "trunc":
        raise TypeError(rounding_mode)
    is_inexact = binary(op.REMAINDER, graph, input, other)
    return binary(op.ADD, graph, down, logical(op.AND, graph, compare(op.LESS, graph, down, 0), is_inexact))


def floor(graph: Graph, input: Value) -> Value:
    return graph.node(op.FLOOR, input.dtype, input) if input.dtype.is_floating_point else input


def ceil(graph: Graph, input: Value) -> Value:
    return negate(graph, floor(graph, negate(graph, input))) if input.dtype.is_floating_point else input


def sqrt(graph: Graph, input: Value) -> Value:
    return graph.node(op.SQRT, real_dtype(input), graph.converted(input, real_dtype(input)))


def power(graph: Graph, input: Any, exponent: Any) -> Value:
    """A mask's only where products have the bits of torch's result."""
    dtype = common_dtype(input, exponent)
    is_product = isinstance(input, Value) and not isinstance(exponent, Value) and exponent in (0.5, 1, 2, 3)
    if graph.is_score and dtype.is_floating_point and not is_product:
        return graph.node(op.POW, dtype, graph.converted(input, dtype), graph.converted(exponent, dtype))
    if graph.is_score and not isinstance(input, Value) and input == 2:
        return binary(op.SHIFT_LEFT, graph, 1, exponent)
    if not isinstance(input, Value) or isinstance(exponent, Value):
        raise Declined("use pow unless its exponent is a Python number")
    if exponent == 0.5:
        return sqrt(graph, input)
    result = base = graph.converted(input, dtype)
    most = 3 if base.dtype.is_floating_point else _MOST_EXPONENT
    if not 1 <= exponent <= most or exponent != int(exponent):
        raise Declined(f"use pow on {base.dtype} unless its exponent is 0.5, or 1 to {most}")
    for _ in range(int(exponent) - 1):
        result = binary(op.MULTIPLY, graph, result, base)
    return result


def convert(dtype: torch.dtype, graph: Graph, input: Value) -> Value:
    return graph.converted(input, dtype)


def to(graph: Graph, input: Value, *args: Any, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    """A device means nothing here."""
    for arg in args:
        if isinstance(arg, (torch.dtype, Value)):
            dtype = arg.dtype if isinstance(arg, Value) else arg
    return graph.converted(input, dtype or input.dtype)


def full_like(graph: Graph, input: Value, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return graph.converted(fill_value, dtype or input.dtype)


def detach(graph: Graph, input: Value) -> Value:
    return graph.node(op.DETACH, input.dtype, input) if graph.is_differentiable(input) else input


def trunc(graph: Graph, input: Value) -> Value:
    return where(graph, compare(op.LESS, graph, input, 0), ceil(graph, input), floor(graph, input))


def sign(graph: Graph, input: Value) -> Value:
    above = graph.converted(compare(op.LESS, graph, 0, input), input.dtype)
    return where(graph, compare(op.LESS, graph, input, 0), -1, above)


def same(graph: Graph, input: Value) -> Value:
    return input
