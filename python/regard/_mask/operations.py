"""torch's operations on single values, as nodes. Each takes the graph, and then the arguments of torch's own."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from regard._mask import graph as op
from regard._mask.graph import Declined, Graph, Value, common_dtype

Operation = Callable[..., Value]

_MOST_EXPONENT = 16
_ON_BOOLS = {op.ADD: op.OR, op.MULTIPLY: op.AND, op.MINIMUM: op.AND, op.MAXIMUM: op.OR}
_NEVER_WRAP = (op.MINIMUM, op.MAXIMUM, op.REMAINDER, op.SHIFT_RIGHT, op.AND, op.OR, op.XOR)


def _binary(code: int, graph: Graph, input: Any, other: Any) -> Value:
    dtype = common_dtype(input, other)
    if dtype == torch.bool:
        code = _ON_BOOLS.get(code, code)
    if (dtype == torch.bool and code < op.AND) or (dtype.is_floating_point and code >= op.FLOOR_DIVIDE):
        raise TypeError(dtype)
    result = graph.node(code, dtype, graph.converted(input, dtype), graph.converted(other, dtype))
    return result if code in _NEVER_WRAP else graph.wrapped(result)


def _compare(code: int, graph: Graph, input: Any, other: Any) -> Value:
    dtype = common_dtype(input, other)
    return graph.node(code, torch.bool, graph.converted(input, dtype), graph.converted(other, dtype))


def _logical(code: int, graph: Graph, input: Any, other: Any) -> Value:
    return graph.node(code, torch.bool, graph.converted(input, torch.bool), graph.converted(other, torch.bool))


def _reflected(operation: Operation, graph: Graph, input: Any, other: Any) -> Value:
    return operation(graph, other, input)


def _logical_not(graph: Graph, input: Value) -> Value:
    return _logical(op.XOR, graph, input, True)


def _not_equal(graph: Graph, input: Any, other: Any) -> Value:
    return _logical_not(graph, _compare(op.EQUAL, graph, input, other))


def _invert(graph: Graph, input: Value) -> Value:
    if input.dtype.is_floating_point:
        raise TypeError(input.dtype)
    return _logical_not(graph, input) if input.dtype == torch.bool else _binary(op.SUBTRACT, graph, -1, input)


def _negate(graph: Graph, input: Value) -> Value:
    return _binary(op.MULTIPLY, graph, input, -1)


def _abs(graph: Graph, input: Value) -> Value:
    return input if input.dtype == torch.bool else graph.wrapped(graph.node(op.ABS, input.dtype, input))


def _where(graph: Graph, condition: Any, input: Any, other: Any) -> Value:
    dtype = common_dtype(input, other)
    choices = graph.converted(input, dtype), graph.converted(other, dtype)
    return graph.node(op.SELECT, dtype, graph.converted(condition, torch.bool), *choices)


def _where_method(graph: Graph, input: Any, condition: Any, other: Any) -> Value:
    return _where(graph, condition, input, other)


def _masked_fill(graph: Graph, input: Value, mask: Any, value: Any) -> Value:
    return _where(graph, mask, graph.converted(value, input.dtype), input)


def _clamp(graph: Graph, input: Value, min: Any = None, max: Any = None) -> Value:
    raised = input if min is None else _binary(op.MAXIMUM, graph, input, min)
    return raised if max is None else _binary(op.MINIMUM, graph, raised, max)


def _extreme(code: int, graph: Graph, input: Any, other: Any) -> Value:
    """min and max take a number as an axis."""
    if not isinstance(other, Value):
        raise TypeError(other)
    return _binary(code, graph, input, other)


def _divide(graph: Graph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None and not isinstance(input, Value):  # torch multiplies a number by the reciprocal
        return _binary(op.MULTIPLY, graph, _divide(graph, graph.converted(1.0, torch.float32), other), input)
    if rounding_mode is None:
        return graph.node(op.DIVIDE, torch.float32, *[graph.converted(x, torch.float32) for x in (input, other)])
    down = _binary(op.FLOOR_DIVIDE, graph, input, other)
    if rounding_mode == "floor":
        return down
    if rounding_mode != "trunc":
        raise TypeError(rounding_mode)
    is_inexact = _binary(op.REMAINDER, graph, input, other)
    return _binary(op.ADD, graph, down, _logical(op.AND, graph, _compare(op.LESS, graph, down, 0), is_inexact))


def _floor(graph: Graph, input: Value) -> Value:
    return graph.node(op.FLOOR, input.dtype, input) if input.dtype.is_floating_point else input


def _ceil(graph: Graph, input: Value) -> Value:
    return _negate(graph, _floor(graph, _negate(graph, input))) if input.dtype.is_floating_point else input


def _sqrt(graph: Graph, input: Value) -> Value:
    return graph.node(op.SQRT, torch.float32, graph.converted(input, torch.float32))


def _power(graph: Graph, input: Any, exponent: Any) -> Value:
    """Only where products have the bits of torch's result."""
    if not isinstance(input, Value) or isinstance(exponent, Value):
        raise Declined("a mask function cannot use pow unless its exponent is a Python number")
    if exponent == 0.5:
        return _sqrt(graph, input)
    result = base = graph.converted(input, common_dtype(input, exponent))
    most = 3 if base.dtype.is_floating_point else _MOST_EXPONENT
    if not 1 <= exponent <= most or exponent != int(exponent):
        raise Declined(f"a mask function cannot use pow on {base.dtype} unless its exponent is 0.5, or 1 to {most}")
    for _ in range(int(exponent) - 1):
        result = _binary(op.MULTIPLY, graph, result, base)
    return result


def _convert(dtype: torch.dtype, graph: Graph, input: Value) -> Value:
    return graph.converted(input, dtype)


def _to(graph: Graph, input: Value, *args: Any, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    """A device means nothing here."""
    for arg in args:
        if isinstance(arg, (torch.dtype, Value)):
            dtype = arg.dtype if isinstance(arg, Value) else arg
    return graph.converted(input, dtype or input.dtype)


def _full_like(graph: Graph, input: Value, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return graph.converted(fill_value, dtype or input.dtype)


def _same(graph: Graph, input: Value) -> Value:
    return input


_less, _less_equal = partial(_compare, op.LESS), partial(_compare, op.LESS_EQUAL)

# By the names of torch's functions and methods, without underscores at either end.
_FAMILIES: dict[str, Operation] = {
    "add": partial(_binary, op.ADD),
    "sub subtract": partial(_binary, op.SUBTRACT),
    "mul multiply": partial(_binary, op.MULTIPLY),
    "floordiv floor_divide": partial(_binary, op.FLOOR_DIVIDE),
    "mod remainder": partial(_binary, op.REMAINDER),
    "div divide truediv true_divide": _divide,
    "pow": _power,
    "square": partial(_power, exponent=2),
    "neg negative": _negate,
    "abs absolute": _abs,
    "floor": _floor,
    "ceil": _ceil,
    "sqrt": _sqrt,
    "minimum": partial(_binary, op.MINIMUM),
    "maximum": partial(_binary, op.MAXIMUM),
    "min": partial(_extreme, op.MINIMUM),
    "max": partial(_extreme, op.MAXIMUM),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda graph, input, max: _clamp(graph, input, None, max),
    "lt less": _less,
    "le less_equal": _less_equal,
    "gt greater": partial(_reflected, _less),
    "ge greater_equal": partial(_reflected, _less_equal),
    "eq": partial(_compare, op.EQUAL),
    "ne not_equal": _not_equal,
    "and bitwise_and": partial(_binary, op.AND),
    "or bitwise_or": partial(_binary, op.OR),
    "xor bitwise_xor": partial(_binary, op.XOR),
    "lshift bitwise_left_shift": partial(_binary, op.SHIFT_LEFT),
    "rshift bitwise_right_shift": partial(_binary, op.SHIFT_RIGHT),
    "invert bitwise_not": _invert,
    "logical_and": partial(_logical, op.AND),
    "logical_or": partial(_logical, op.OR),
    "logical_xor": partial(_logical, op.XOR),
    "logical_not": _logical_not,
    "where": _where_method,
    "masked_fill": _masked_fill,
    "to type_as": _to,
    "type": lambda graph, input, dtype: graph.converted(input, dtype),
    "bool": partial(_convert, torch.bool),
    "int": partial(_convert, torch.int32),
    "long": partial(_convert, torch.int64),
    "float": partial(_convert, torch.float32),
    "full_like": _full_like,
    "zeros_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "clone detach contiguous pos positive": _same,
}
_FUNCTIONS = {name: operation for names, operation in _FAMILIES.items() for name in names.split()}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "div", "truediv", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")

OPERATIONS = (
    _FUNCTIONS
    | {f"__{name}__": _FUNCTIONS[name] for name in _OPERATORS}
    | {f"__r{name}__": partial(_reflected, _FUNCTIONS[name]) for name in _ARITHMETIC}
)

# These write the result to their first argument.
IN_PLACE = {f"{name}_": operation for name, operation in _FUNCTIONS.items()} | {
    f"__i{name}__": _FUNCTIONS[name] for name in _ARITHMETIC
}


# torch.compile may name an operator by Python's function for it, in place of the tensor's method.
_OF_PYTHON = {
    getattr(operator, name): name
    for name in (*OPERATIONS, *IN_PLACE, "__getitem__")
    if name[:2] == "__" and hasattr(operator, name)
}


def name_of(function: Any) -> str:
    name: str = _OF_PYTHON.get(function) or function.__name__
    return name


def writes(function: Any) -> bool:
    """To its first argument, whether or not a node can do the same."""
    name = name_of(function)
    return name in IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def find(function: Any) -> Operation | None:
    if function is torch.where:  # the method has another order
        return _where
    return OPERATIONS.get(name_of(function)) or IN_PLACE.get(name_of(function))
