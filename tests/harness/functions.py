"""Mask functions as expression trees, which torch evaluates for the oracle, and which become nodes for the library."""

import operator

import torch

from tests.harness import binding

TYPES = {"bool": torch.bool, "i32": torch.int32, "i64": torch.int64, "f32": torch.float32}
NAMES = {dtype: name for name, dtype in TYPES.items()}
INDICES = ("batch", "head", "query", "key")


def guarded(divide):
    """torch raises for a divisor of 0, and the processor traps where the least integer is divided by -1."""

    def operation(a, b):
        result = divide(a, torch.where((b == 0) | (b == -1), 1, b))
        return torch.where(b == 0, 0, torch.where(b == -1, -result, result))

    return operation


# In the order of regard_op.
OPERATIONS = {
    **dict.fromkeys((*INDICES, "scalar", "load", "convert")),
    "select": torch.where,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "abs": torch.abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "floor_divide": guarded(operator.floordiv),
    "remainder": guarded(operator.mod),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "divide": operator.truediv,
    "floor": torch.floor,
    "sqrt": lambda x: x.double().sqrt().float(),  # torch's own is not always rounded to the nearest
}
OPS = {name: number for number, name in enumerate(OPERATIONS)}


def binary(op, dtype=None):
    def method(self, other):
        other = other if isinstance(other, Term) else Term("scalar", self.dtype, constant=other)
        return Term(op, dtype or self.dtype, self, other)

    return method


class Term:
    """`constant` is a scalar's number or a load's tensor."""

    def __init__(self, op, dtype, *args, constant=None):
        self.op, self.dtype, self.args, self.constant = op, dtype, args, constant

    __add__, __sub__, __mul__ = binary("add"), binary("subtract"), binary("multiply")
    __floordiv__, __mod__ = binary("floor_divide"), binary("remainder")
    __and__, __or__ = binary("and"), binary("or")
    __lt__, __le__, equals = binary("less", "bool"), binary("less_equal", "bool"), binary("equal", "bool")

    def __abs__(self):
        return Term("abs", self.dtype, self)

    def __repr__(self):
        constant = [] if self.constant is None else [getattr(self.constant, "shape", self.constant)]
        return f"{self.op}.{self.dtype}({', '.join(map(str, [*constant, *self.args]))})"


def indices(dtype="i32"):
    return [Term(name, dtype) for name in INDICES]


def load(tensor, *at):
    return Term("load", NAMES[tensor.dtype], *at, constant=tensor)


def in_order(term, found=None):
    """Each term once, after its arguments."""
    found = {} if found is None else found
    if term not in found:
        for arg in term.args:
            in_order(arg, found)
        found[term] = len(found)
    return found


def convert(x, dtype):
    """torch leaves a real that no integer holds undefined."""
    if not x.is_floating_point() or dtype not in (torch.int32, torch.int64):
        return x.to(dtype)
    limits = torch.iinfo(torch.int64)
    fitting = torch.where(x.abs() < 2.0**63, x, 0).long()
    return torch.where(x >= 2.0**63, limits.max, torch.where(x <= -(2.0**63), limits.min, fitting)).to(dtype)


def apply(result, *at, device="cpu"):
    """To tensors of the four indices."""
    values = {}
    for term in in_order(result):
        args, dtype = [values[arg] for arg in term.args], TYPES[term.dtype]
        if term.op in INDICES:
            value = at[OPS[term.op]].to(dtype)
        elif term.op == "scalar":
            value = torch.tensor(term.constant, dtype=dtype)
        elif term.op == "load":
            axes = zip(args, term.constant.shape, strict=True)
            inside = tuple(torch.where(i < 0, i.long() + size, i).clamp(0, size - 1) for i, size in axes)
            value = term.constant.to(device)[inside]
        else:
            value = convert(args[0], dtype) if term.op == "convert" else OPERATIONS[term.op](*args)
        assert value.dtype == dtype, term
        values[term] = value
    return values[result]


def evaluate(result, shape):
    """At every index of [batch, head, query, key]."""
    at = (torch.arange(size).view(size, *(1,) * (3 - axis)) for axis, size in enumerate(shape))
    return apply(result, *at).expand(shape)


def describe_array(tensor, address_of=torch.Tensor.data_ptr):
    return binding.Array(
        address_of(tensor), binding.DTYPES[NAMES[tensor.dtype]], tensor.ndim, tuple(tensor.shape), tensor.stride()
    )


def describe(result, address_of=torch.Tensor.data_ptr):
    """The regard_function. `result` keeps its tensors alive."""
    numbers = in_order(result)
    nodes, scalars, arrays = [], [], {}
    for term in numbers:
        index = 0
        if term.op == "scalar":
            index = len(scalars)
            scalars.append(binding.Scalar(**{"real" if term.dtype == "f32" else "integer": term.constant}))
        elif term.op == "load":
            index = arrays.setdefault(term.constant, len(arrays))
        args = tuple(numbers[arg] for arg in term.args)
        nodes.append(binding.Node(OPS[term.op], binding.DTYPES[term.dtype], args, index))
    lists = (
        (binding.Node, nodes),
        (binding.Scalar, scalars),
        (binding.Array, [describe_array(array, address_of) for array in arrays]),
    )
    return binding.Function(*((kind * len(items))(*items) for kind, items in lists), *(len(x) for _, x in lists))
