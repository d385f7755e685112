"""Runs a function on stand-ins for its arguments, and records what it does with them.

The stand-ins are real tensors under a function mode, which is the one kind of proxy that torch.compile follows through
every operator. They are empty, so one that escapes the mode cannot pass for a value.
"""

import os
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from regard._function import operations, rows
from regard._function.graph import ADD, BATCH, HEAD, KEY, QUERY, Declined, Graph, Row, Slice, Value
from regard._torch_internals import call_with_side_effects

Meaning = Value | Slice | Row
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_LIBRARIES = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)

# These use no more of a stand-in than its dtype and device.
_HARMLESS = ("new_ones", "new_zeros", "new_full", "new_tensor", "is_floating_point", "__hash__", "__repr__")
_CONSTANTS = {"new_ones": 1, "new_zeros": 0}
_PROPERTIES = ("dtype", "device", "is_cuda", "requires_grad")
# In torch the result of these may share its memory with their first argument.
_SHARING = ("detach", "unsqueeze", "contiguous", "pos", "positive", "__pos__", "__getitem__")
_CONVERSIONS = ("to", "type", "type_as", "bool", "int", "long", "float", "double")
_TO_PYTHON = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist")


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors_in(value)
        elif isinstance(value, slice):
            found += _tensors_in((value.start, value.stop, value.step))
    return found


class _Recorder(TorchFunctionMode):
    def __init__(self, graph: Graph, device: torch.device | str | None, learned: Tensor | None) -> None:
        super().__init__()
        self.graph, self.device = graph, device
        self.learned = learned
        self.had_grad = torch.is_grad_enabled()
        self.meanings: dict[Tensor, Meaning] = {}
        self.sharing: dict[Tensor, list[Tensor]] = {}  # for a stand-in, all that may have its memory
        self.outdated: dict[Tensor, str] = {}  # by which operation on one of those

    def stand_in(self, meaning: Meaning) -> Tensor:
        first = meaning.values[0] if isinstance(meaning, Row) else meaning
        dtype = first.dtype if isinstance(first, Value) else first.array.dtype
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        if is_dynamo_compiling() and self.learned is not None and self.is_differentiable(meaning):
            # Otherwise torch.compile would take an autograd.Function for its forward.
            tensor = self.learned.flatten()[:0].to(dtype, copy=True)
        self.meanings[tensor] = meaning
        return tensor

    def is_differentiable(self, meaning: Meaning) -> bool:
        if isinstance(meaning, Slice):
            return self.graph.is_score and meaning.array.requires_grad
        values = meaning.values if isinstance(meaning, Row) else (meaning,)
        return any(self.graph.is_differentiable(value) for value in values)

    def with_gradient(self, meaning: Meaning, function: Any) -> Meaning:
        """An autograd.Function runs its forward without grad, and its backward cannot be traced."""
        loses_gradient = self.had_grad and not torch.is_grad_enabled() and self.is_differentiable(meaning)
        if loses_gradient and not operations.is_approximate_tanh(function):
            raise Declined(
                f"use {operations.name_of(function)} within an autograd.Function or torch.no_grad(): "
                "shape its gradient with detach()"
            )
        return meaning

    def result_of(self, name: str, meaning: Meaning, first: Any) -> Tensor:
        result = self.stand_in(meaning)
        if not isinstance(first, Tensor) or first not in self.meanings or isinstance(self.meanings[first], Slice):
            return result
        if name in _SHARING or (name in _CONVERSIONS and result.dtype == first.dtype):
            if first not in self.sharing:
                self.sharing[first] = [first]
            self.sharing[first].append(result)
            self.sharing[result] = self.sharing[first]
        return result

    def overwrite(self, name: str, tensor: Tensor, value: Value) -> None:
        self.meanings[tensor] = self.graph.converted(value, tensor.dtype)
        if tensor in self.sharing:
            for other in self.sharing[tensor]:
                if other is not tensor:
                    self.outdated[other] = name

    def meaning(self, tensor: Tensor) -> Meaning:
        if tensor in self.outdated:
            raise Declined(f"use a value after {self.outdated[tensor]} has changed an alias of it: clone() that first")
        return self.meanings[tensor] if tensor in self.meanings else self.graph.indexed(Slice(tensor, ()), ())

    def operand(self, given: Any, use: str, may_be_row: bool = False) -> Any:
        """A value or a row in place of a tensor."""
        if not isinstance(given, Tensor):
            return given
        meaning = self.meaning(given)
        if isinstance(meaning, Value) or (isinstance(meaning, Row) and may_be_row):
            return meaning
        if isinstance(meaning, Row):
            raise Declined(f"use {use} on {len(meaning.values)} values: it works on single values")
        if may_be_row and rows.can_unroll(meaning):
            return self.graph.unrolled(meaning)
        raise Declined(
            f"use {use} on a tensor of shape {tuple(meaning.array.shape)} "
            f"with {len(meaning.indices)} of its axes indexed: it works on single values, and on a last axis "
            f"of at most {rows.LONGEST}"
        )

    def index(self, tensor: Tensor, index: Any) -> Value | Slice:
        part, indices = self.meaning(tensor), index if isinstance(index, tuple) else (index,)
        if isinstance(part, Row) and type(index) is int:
            return part.values[index]
        if not isinstance(part, Slice) or any(x is None or x is ... or isinstance(x, (slice, list)) for x in indices):
            raise Declined("use slices or new axes: it gives a tensor one index for each axis")
        if self.learned is None and self.is_differentiable(part):
            self.learned = part.array
        return self.graph.indexed(part, tuple([self.operand(x, "indexing") for x in indices]))

    def apply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value | Row:
        name, operation = operations.name_of(function), operations.find(function, self.graph.is_score)
        if name in _TO_PYTHON:
            raise Declined(
                f"use {name}, which Python calls for if, and, or, not, min, max and a list's "
                "index: write torch.where, &, |, ~, torch.minimum or torch.maximum, or index a tensor"
            )
        if operation is None and name not in rows.OPERATIONS:
            raise Declined(f"use {name}")
        operands = [self.operand(x, name, True) for x in args]
        keywords = {key: self.operand(x, name, True) for key, x in kwargs.items()}
        try:
            if operation is None:
                return rows.OPERATIONS[name](self.graph, *operands, **keywords)
            return rows.each(operation, self.graph, operands, keywords)
        except TypeError:
            given = [str(x.dtype) if isinstance(x, Value) else type(x).__name__ for x in operands]
            raise Declined(f"use {name} on ({', '.join([*given, *keywords])})") from None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorded = [x for x in _tensors_in((*args, *kwargs.values())) if x in self.meanings]
        if not recorded:
            if args and isinstance(args[0], Tensor) and self.graph.has_loaded(args[0]) and operations.writes(func):
                name = operations.name_of(func)
                raise Declined(f"use {name} to change a tensor that it has indexed")
            return func(*args, **kwargs)
        name = operations.name_of(func)
        if name in _CONSTANTS and len(args) == 2 and isinstance(args[1], (tuple, list)) and not args[1]:
            return self.stand_in(self.graph.converted(_CONSTANTS[name], kwargs.get("dtype") or args[0].dtype))
        if name in _HARMLESS and len(recorded) == 1 and args[0] in self.meanings:
            return func(*args, **kwargs)
        if name == "__get__":
            if func.__self__.__name__ not in _PROPERTIES:
                raise Declined(f"use {func.__self__.__name__}")
            return func(*args, **kwargs)
        if name == "__getitem__":
            return self.result_of(name, self.with_gradient(self.index(*args), func), args[0])
        result = self.with_gradient(self.apply(func, args, kwargs), func)
        if name not in operations.IN_PLACE:
            return self.result_of(name, result, args[0] if args else kwargs.get("input"))
        if args[0] not in self.meanings:
            raise Declined(f"use {name} to change a tensor that it did not compute")
        if not isinstance(result, Value):
            raise Declined(f"use {name} to change several values")
        self.overwrite(name, args[0], result)
        return args[0]


def _place(error: BaseException) -> str:
    """The innermost line that is neither this package's nor torch's."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _run(recorder: _Recorder, function: Callable[..., Any], stand_ins: list[Tensor]) -> Any:
    with recorder:
        return function(*stand_ins)


def record(
    function: Callable[..., Any], graph: Graph, arguments: list[Value], device: Any, learned: Tensor | None = None
) -> Any:
    """What the function returns, with a value in place of a tensor. `learned` is a tensor that requires grad."""
    recorder = _Recorder(graph, device, learned)
    stand_ins = [recorder.stand_in(argument) for argument in arguments]
    try:
        if is_dynamo_compiling():
            returned = call_with_side_effects(_run, recorder, function, stand_ins)
        else:
            returned = _run(recorder, function, stand_ins)
        return recorder.operand(returned, "return")
    except Declined as error:
        if is_dynamo_compiling():  # which then runs the frame eagerly, or shows the line itself
            raise
        kind = "score" if graph.is_score else "mask"
        declined = NotImplementedError(f"a {kind} function cannot {error}{_place(error)}")
        raise declined.with_traceback(error.__traceback__) from None


def indices(graph: Graph) -> list[Value]:
    return [graph.node(index, torch.int64) for index in (BATCH, HEAD, QUERY, KEY)]


def on_device(device: torch.device, array: Tensor, kind: str, owner: str) -> Tensor:
    if array.device == device:
        return array
    if array.ndim == 0 and array.device.type == "cpu":  # torch lets such a tensor meet any other
        return torch.ones((), dtype=array.dtype, device=device) * array  # a copy would wait, and fail under capture
    raise ValueError(
        f"the {kind} function reads a tensor of shape {tuple(array.shape)} on {array.device}, "
        f"but it must be on {owner}'s device, {device}"
    )


def trace(
    function: MaskFunction, q_offset: Tensor | int | None, device: torch.device | str | None
) -> tuple[Graph, Value]:
    """A mask's graph and result. Its queries start at `q_offset`: a number, or a tensor of one or of [batch]."""
    graph = Graph()
    b, h, q, k = indices(graph)
    if q_offset is not None:
        offset = graph.indexed(Slice(q_offset, ()), (b,) * q_offset.ndim) if isinstance(q_offset, Tensor) else q_offset
        q = graph.node(ADD, torch.int64, q, graph.converted(offset, torch.int64))
    result = record(function, graph, [b, h, q, k], device)
    if isinstance(result, bool):
        result = graph.converted(result, torch.bool)
    if not isinstance(result, Value) or result.dtype != torch.bool:
        found = result.dtype if isinstance(result, Value) else type(result)
        raise ValueError(f"the mask function returns {found}, but it must return torch.bool")
    return graph, result
