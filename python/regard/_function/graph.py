"""The nodes of a regard_function, made from operations with torch's dtypes. torch.compile traces this code too."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._binding.torch_objects import DTYPES

# The values of regard_op.
(
    BATCH, HEAD, QUERY, KEY, SCALAR, LOAD, CONVERT, SELECT, ADD, SUBTRACT, MULTIPLY, MINIMUM, MAXIMUM, ABS, LESS,
    LESS_EQUAL, EQUAL, FLOOR_DIVIDE, REMAINDER, SHIFT_LEFT, SHIFT_RIGHT, AND, OR, XOR, DIVIDE, FLOOR, SQRT,
    SCORE, DETACH, EXP, EXPM1, LOG, LOG1P, TANH, ERF, SIN, COS, POW,
) = range(38)  # fmt: skip
MOST_NODES, MOST_SCORE_NODES, MOST_ARRAYS, MOST_AXES = 256, 1024, 16, 4
_DIFFERENTIABLE = 1 << KEY + 1
_HALVES = (torch.float16, torch.bfloat16)

# A narrow integer is held in an int32, and wrapped to its own range: its least value, and how many it has.
NARROW = {torch.uint8: (0, 256), torch.int8: (-128, 256), torch.int16: (-32768, 65536)}
_CODES = {dtype: DTYPES.index(dtype) for dtype in (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)}
_CODES |= dict.fromkeys(NARROW, _CODES[torch.int32])


class Declined(NotImplementedError):
    """The function does something that no node can. The message follows the words "a function cannot"."""


class Value(NamedTuple):
    node: int
    dtype: torch.dtype


class Slice(NamedTuple):
    """A captured tensor with its first indices, which waits for the rest."""

    array: Tensor
    indices: tuple[Value, ...]


class Row(NamedTuple):
    """A short axis, unrolled."""

    values: tuple[Value, ...]


class Program(NamedTuple):
    """What an operator takes of a function. A mask's other sources have only arrays."""

    arrays: list[Tensor]
    nodes: list[int]  # the fields of each regard_node
    integers: list[int]  # the scalars: these, and then the reals
    reals: list[float]


def number_dtype(number: Any) -> torch.dtype:
    if isinstance(number, (bool, torch.SymBool)):
        return torch.bool
    if isinstance(number, (int, torch.SymInt, Integral)):
        return torch.int64
    if isinstance(number, (float, torch.SymFloat, Real)):
        return torch.float32
    raise Declined(f"use a {type(number).__name__} as a number")


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def common_dtype(*operands: Any) -> torch.dtype:
    """torch's promotion, for operands that all have no axes. A Python number counts only by its category."""
    dtype = torch.bool
    for operand in operands:
        if isinstance(operand, Value):
            dtype = torch.promote_types(dtype, operand.dtype)
    for operand in operands:
        if not isinstance(operand, Value) and _category(number_dtype(operand)) > _category(dtype):
            dtype = number_dtype(operand)
    return dtype


def real_dtype(*operands: Any) -> torch.dtype:
    """Of an operation that makes reals of integers."""
    dtype = common_dtype(*operands)
    return dtype if dtype.is_floating_point else torch.float32


class Graph:
    def __init__(self, score_dtype: torch.dtype | None = None) -> None:
        """A mask's has no score."""
        self.score_dtype, self.is_score = score_dtype, score_dtype is not None
        self._positions: dict[int, Value] = {}
        self._nodes: dict[tuple[int, ...], int] = {}  # each with its number, so that a repeated one is found
        self._reads: list[int] = []  # for each, a bit for each index that it depends on, and _DIFFERENTIABLE
        self._arrays: dict[Tensor, int] = {}
        self._integers: list[int] = []
        self._reals: list[float] = []

    def held(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that such values are computed in."""
        if self.is_score and dtype in _HALVES:
            return torch.float32
        if dtype == torch.float64 and self.score_dtype == torch.float32:
            raise Declined(f"use {dtype} unless q has that dtype")
        if dtype not in _CODES or (dtype == torch.float64 and not self.is_score):
            raise Declined(f"use {dtype}: its values must be bools, integers or float32")
        return dtype

    def node(self, op: int, dtype: torch.dtype, *args: Value, index: int = 0, learned: bool = False) -> Value:
        dtype = self.held(dtype)
        fields = (op, _CODES[dtype], *[arg.node for arg in args], *[0] * (MOST_AXES - len(args)), index)
        if fields not in self._nodes:
            most = MOST_SCORE_NODES if self.is_score else MOST_NODES
            if len(self._reads) == most:
                raise Declined(f"have more than {most} operations and numbers")
            self._nodes[fields] = len(self._reads)
            reads = 1 << op if op <= KEY else _DIFFERENTIABLE if learned else 0
            for arg in args:
                reads |= self._reads[arg.node]
            self._reads.append(reads if dtype.is_floating_point and op != DETACH else reads & ~_DIFFERENTIABLE)
        return Value(self._nodes[fields], dtype)

    def reads(self, value: Value, index: int) -> bool:
        return self._reads[value.node] >> index & 1 == 1

    def is_differentiable(self, value: Value) -> bool:
        return self._reads[value.node] & _DIFFERENTIABLE != 0

    def has_loaded(self, array: Tensor) -> bool:
        """The library reads it only once the function has returned."""
        return array in self._arrays

    def _scalar(self, number: Any, dtype: torch.dtype) -> Value:
        """Each has a place of its own, since its value belongs to the run and not to the graph."""
        if dtype.is_floating_point:
            self._reals.append(float(number))
            return self.node(SCALAR, dtype, index=len(self._reals) - 1)
        self._integers.append(int(number) if dtype == torch.bool else number)
        return self.node(SCALAR, dtype, index=len(self._integers) - 1)

    def wrapped(self, value: Value) -> Value:
        if value.dtype not in NARROW:
            return value
        least, count = (self._scalar(number, value.dtype) for number in NARROW[value.dtype])
        above = self.node(REMAINDER, value.dtype, self.node(SUBTRACT, value.dtype, value, least), count)
        return self.node(ADD, value.dtype, above, least)

    def converted(self, operand: Any, dtype: torch.dtype) -> Value:
        """Of a value or a Python number."""
        dtype = self.held(dtype)
        if not isinstance(operand, Value):
            own = number_dtype(operand)
            if _category(own) == _category(dtype):
                return self.wrapped(self._scalar(operand, dtype))
            operand = self._scalar(operand, own)
        if operand.dtype == dtype:
            return Value(operand.node, dtype)
        return self.wrapped(self.node(CONVERT, dtype, operand))

    def indexed(self, part: Slice, indices: tuple[Any, ...]) -> Value | Slice:
        """A value once the tensor has an index for each axis."""
        array = part.array
        if array.ndim > MOST_AXES:
            raise Declined(f"index a tensor of {array.ndim} axes: the most is {MOST_AXES}")
        if len(part.indices) + len(indices) > array.ndim:
            raise IndexError(f"the function gives too many indices to a tensor of shape {tuple(array.shape)}")
        found = list(part.indices)
        for index in indices:
            dtype = common_dtype(index)
            if dtype not in (torch.int32, torch.int64):
                raise Declined(f"index by {dtype}: an index must be int32 or int64")
            found.append(self.converted(index, dtype))
        if len(found) < array.ndim:
            return Slice(array, tuple(found))
        if array not in self._arrays:
            if len(self._arrays) == MOST_ARRAYS:
                raise Declined(f"read more than {MOST_ARRAYS} tensors")
            self._arrays[array] = len(self._arrays)
        return self.node(
            LOAD, array.dtype, *found, index=self._arrays[array], learned=self.is_score and array.requires_grad
        )

    def unrolled(self, part: Slice) -> Row:
        """Of a tensor with one axis left."""
        values: list[Any] = []
        for position in range(part.array.shape[-1]):
            if position not in self._positions:
                self._positions[position] = self.converted(position, torch.int64)
            values.append(self.indexed(part, (self._positions[position],)))
        return Row(tuple(values))

    def _readable(self, array: Tensor) -> Tensor:
        if array.dtype in NARROW:
            return array.int()
        if array.dtype in _HALVES:
            return array.float()
        return array if self.is_score else array.detach()

    def program(self, result: Value) -> Program:
        """The nodes after the result's are not needed."""
        nodes: list[int] = []
        for fields in list(self._nodes)[: result.node + 1]:
            is_real = fields[0] == SCALAR and fields[1] in (_CODES[torch.float32], _CODES[torch.float64])
            nodes += [*fields[:-1], fields[-1] + (len(self._integers) if is_real else 0)]
        return Program([self._readable(array) for array in self._arrays], nodes, self._integers, self._reals)
