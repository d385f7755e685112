"""Which of torch's functions and methods can be traced, by their names."""

import operator
from functools import partial
from typing import Any

import torch

from regard._function import basic, reals
from regard._function import graph as op
from regard._function.basic import Operation

_less, _less_equal = partial(basic.compare, op.LESS), partial(basic.compare, op.LESS_EQUAL)

# By the names of torch's functions and methods, without underscores at either end.
_FAMILIES: dict[str, Operation] = {
    "add": partial(basic.binary, op.ADD),
    "sub subtract": partial(basic.binary, op.SUBTRACT),
    "mul multiply": partial(basic.binary, op.MULTIPLY),
    "floordiv floor_divide": partial(basic.binary, op.FLOOR_DIVIDE),
    "mod remainder": partial(basic.binary, op.REMAINDER),
    "div divide truediv true_divide": basic.divide,
    "pow": basic.power,
    "square": partial(basic.power, exponent=2),
    "neg negative": basic.negate,
    "abs absolute": basic.absolute,
    "floor": basic.floor,
    "ceil": basic.ceil,
    "sqrt": basic.sqrt,
    "minimum": partial(basic.binary, op.MINIMUM),
    "maximum": partial(basic.binary, op.MAXIMUM),
    "min": partial(basic.extreme, op.MINIMUM),
    "max": partial(basic.extreme, op.MAXIMUM),
    "clamp clip clamp_min": basic.clamp,
    "clamp_max": lambda graph, input, max: basic.clamp(graph, input, None, max),
    "lt less": _less,
    "le less_equal": _less_equal,
    "gt greater": partial(basic.reflected, _less),
    "ge greater_equal": partial(basic.reflected, _less_equal),
    "eq": partial(basic.compare, op.EQUAL),
    "ne not_equal": basic.not_equal,
    "and bitwise_and": partial(basic.binary, op.AND),
    "or bitwise_or": partial(basic.binary, op.OR),
    "xor bitwise_xor": partial(basic.binary, op.XOR),
    "lshift bitwise_left_shift": partial(basic.binary, op.SHIFT_LEFT),
    "rshift bitwise_right_shift": partial(basic.binary, op.SHIFT_RIGHT),
    "invert bitwise_not": basic.invert,
    "logical_and": partial(basic.logical, op.AND),
    "logical_or": partial(basic.logical, op.OR),
    "logical_xor": partial(basic.logical, op.XOR),
    "logical_not": basic.logical_not,
    "where": basic.where_method,
    "masked_fill": basic.masked_fill,
    "to type_as": basic.to,
    "type": lambda graph, input, dtype: graph.converted(input, dtype),
    "bool": partial(basic.convert, torch.bool),
    "int": partial(basic.convert, torch.int32),
    "long": partial(basic.convert, torch.int64),
    "float": partial(basic.convert, torch.float32),
    "full_like": basic.full_like,
    "zeros_like": partial(basic.full_like, fill_value=0),
    "ones_like": partial(basic.full_like, fill_value=1),
    "clone contiguous pos positive": basic.same,
    "detach": basic.detach,
    "trunc": basic.trunc,
    "sign": basic.sign,
    "double": partial(basic.convert, torch.float64),
    "reciprocal": lambda graph, input: basic.divide(graph, graph.converted(1.0, torch.float32), input),
}
_OF_SCORES: dict[str, Operation] = {
    "exp": partial(reals.unary, op.EXP),
    "expm1": partial(reals.unary, op.EXPM1),
    "log": partial(reals.unary, op.LOG),
    "log1p": partial(reals.unary, op.LOG1P),
    "tanh": partial(reals.unary, op.TANH),
    "erf": partial(reals.unary, op.ERF),
    "sin": partial(reals.unary, op.SIN),
    "cos": partial(reals.unary, op.COS),
    "exp2": reals.exp2,
    "log2": partial(reals.logarithm, 2),
    "log10": partial(reals.logarithm, 10),
    "rsqrt": reals.rsqrt,
    "sigmoid": reals.sigmoid,
    "log_sigmoid": reals.log_sigmoid,
    "softplus": reals.softplus,
    "relu": reals.relu,
    "leaky_relu": reals.leaky_relu,
    "elu": reals.elu,
    "silu": reals.silu,
    "gelu": reals.gelu,
}
_FUNCTIONS = {name: operation for names, operation in _FAMILIES.items() for name in names.split()} | _OF_SCORES
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "div", "truediv", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")

OPERATIONS = (
    _FUNCTIONS
    | {f"__{name}__": _FUNCTIONS[name] for name in _OPERATORS}
    | {f"__r{name}__": partial(basic.reflected, _FUNCTIONS[name]) for name in _ARITHMETIC}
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
    return name.removesuffix(".default")


def writes(function: Any) -> bool:
    """To its first argument, whether or not a node can do the same."""
    name = name_of(function)
    return name in IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def operator_name(function: Any) -> str:
    """Such as "aten::tanh" for one of torch.ops. Any other function counts as "aten::"."""
    if not type(function).__name__.startswith("OpOverload"):
        return "aten::"
    return str(function).removesuffix(".default").replace(".", "::", 1)


def is_approximate_tanh(function: Any) -> bool:
    """attention-gym's operator, which has tanh's meaning and derivative."""
    return operator_name(function) == "approx::tanh"


def find(function: Any, is_score: bool) -> Operation | None:
    if not operator_name(function).startswith("aten::") and not is_approximate_tanh(function):
        return None  # another library's name says nothing of its meaning
    if name_of(function).removesuffix("_") in _OF_SCORES and not is_score:
        return None
    if function is torch.where:  # the method has another order
        return basic.where
    return OPERATIONS.get(name_of(function)) or IN_PLACE.get(name_of(function))
