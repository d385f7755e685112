"""torch's operations that only a score function may use, as nodes. None overflows where its result does not."""

import math
from typing import Any

from regard._function import graph as op
from regard._function.basic import binary, compare, divide, negate, sqrt, where
from regard._function.graph import Graph, Value, real_dtype


def _add(graph: Graph, input: Any, other: Any) -> Value:
    return binary(op.ADD, graph, input, other)


def _times(graph: Graph, input: Any, other: Any) -> Value:
    return binary(op.MULTIPLY, graph, input, other)


def _real(graph: Graph, input: Value) -> Value:
    return graph.converted(input, real_dtype(input))


def _if_positive(graph: Graph, input: Value, otherwise: Any, inplace: bool) -> Value:
    if inplace:
        raise TypeError(inplace)
    return where(graph, compare(op.LESS_EQUAL, graph, input, 0), otherwise, input)


def unary(code: int, graph: Graph, input: Value) -> Value:
    return graph.node(code, real_dtype(input), _real(graph, input))


def exp2(graph: Graph, input: Value) -> Value:
    dtype = real_dtype(input)
    return graph.node(op.POW, dtype, graph.converted(2.0, dtype), _real(graph, input))


def logarithm(base: int, graph: Graph, input: Value) -> Value:
    """A floor often follows, so a power of the base gives its exponent exactly."""
    rough = divide(graph, unary(op.LOG, graph, input), math.log(base))
    whole = graph.node(op.FLOOR, rough.dtype, _add(graph, rough, 0.5))
    power = graph.node(op.POW, rough.dtype, graph.converted(float(base), rough.dtype), whole)
    error = graph.node(op.DETACH, rough.dtype, binary(op.SUBTRACT, graph, whole, rough))
    is_power = binary(op.AND, graph, compare(op.EQUAL, graph, power, input), compare(op.EQUAL, graph, error, error))
    return where(graph, is_power, _add(graph, rough, error), rough)


def rsqrt(graph: Graph, input: Value) -> Value:
    return divide(graph, 1.0, sqrt(graph, input))


def _exp_of_minus_size(graph: Graph, input: Value) -> tuple[Value, Value]:
    """Whether x is negative, and exp(-|x|), with the derivative of the right side at 0."""
    input = _real(graph, input)
    is_negative = compare(op.LESS, graph, input, 0)
    return is_negative, unary(op.EXP, graph, where(graph, is_negative, input, negate(graph, input)))


def sigmoid(graph: Graph, input: Value) -> Value:
    is_negative, small = _exp_of_minus_size(graph, input)
    return divide(graph, where(graph, is_negative, small, 1.0), _add(graph, small, 1.0))


def log_sigmoid(graph: Graph, input: Value) -> Value:
    is_negative, small = _exp_of_minus_size(graph, input)
    return binary(op.SUBTRACT, graph, where(graph, is_negative, input, 0.0), unary(op.LOG1P, graph, small))


def softplus(graph: Graph, input: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    scaled = _times(graph, input, beta)
    smooth = divide(graph, unary(op.LOG1P, graph, unary(op.EXP, graph, scaled)), beta)
    return where(graph, compare(op.LESS, graph, threshold, scaled), input, smooth)


def relu(graph: Graph, input: Value, inplace: bool = False) -> Value:
    return _if_positive(graph, input, 0, inplace)


def leaky_relu(graph: Graph, input: Value, negative_slope: Any = 0.01, inplace: bool = False) -> Value:
    return _if_positive(graph, input, _times(graph, input, negative_slope), inplace)


def elu(graph: Graph, input: Value, alpha: Any = 1.0, inplace: bool = False) -> Value:
    return _if_positive(graph, input, _times(graph, unary(op.EXPM1, graph, input), alpha), inplace)


def silu(graph: Graph, input: Value, inplace: bool = False) -> Value:
    if inplace:
        raise TypeError(inplace)
    return _times(graph, input, sigmoid(graph, input))


def gelu(graph: Graph, input: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        bent = unary(op.ERF, graph, _times(graph, input, math.sqrt(0.5)))
    elif approximate == "tanh":
        cubic = _times(graph, input, _add(graph, _times(graph, _times(graph, input, input), 0.044715), 1.0))
        bent = unary(op.TANH, graph, _times(graph, cubic, math.sqrt(2 / math.pi)))
    else:
        raise TypeError(approximate)
    return _times(graph, _times(graph, input, 0.5), _add(graph, bent, 1.0))
