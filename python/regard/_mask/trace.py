"""Runs a mask function on stand-ins for its indices, and records what it does with them.

The stand-ins are real tensors under a function mode, which is the one kind of proxy that torch.compile follows through
every operator. They are empty, so one that escapes the mode cannot pass for a value.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regard._mask import operations
from regard._mask.graph import ADD, BATCH, HEAD, KEY, QUERY, Declined, Graph, Slice, Value

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# These use no more of a stand-in than its dtype and device.
_HARMLESS = ("new_ones", "new_zeros", "new_full", "new_tensor", "is_floating_point", "__hash__", "__repr__")
_PROPERTIES = ("dtype", "device", "is_cuda", "requires_grad")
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
    def __init__(self, graph: Graph, device: torch.device | str | None) -> None:
        super().__init__()
        self.graph, self.device = graph, device
        self.meanings: dict[Tensor, Value | Slice] = {}

    def stand_in(self, meaning: Value | Slice) -> Tensor:
        dtype = meaning.dtype if isinstance(meaning, Value) else meaning.array.dtype
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        self.meanings[tensor] = meaning
        return tensor

    def meaning(self, tensor: Tensor) -> Value | Slice:
        return self.meanings[tensor] if tensor in self.meanings else self.graph.indexed(Slice(tensor, ()), ())

    def operand(self, given: Any, use: str) -> Any:
        """A value in place of a tensor."""
        if not isinstance(given, Tensor):
            return given
        meaning = self.meaning(given)
        if isinstance(meaning, Value):
            return meaning
        raise Declined(
            f"a mask function cannot use {use} on a tensor of shape {tuple(meaning.array.shape)} "
            f"with {len(meaning.indices)} of its axes indexed: it works on single values"
        )

    def index(self, tensor: Tensor, index: Any) -> Value | Slice:
        part, indices = self.meaning(tensor), index if isinstance(index, tuple) else (index,)
        if isinstance(part, Value) or any(x is None or x is ... or isinstance(x, (slice, list)) for x in indices):
            raise Declined("a mask function cannot use slices or new axes: it gives a tensor one index for each axis")
        return self.graph.indexed(part, tuple([self.operand(x, "indexing") for x in indices]))

    def apply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        name, operation = operations.name_of(function), operations.find(function)
        if name in _TO_PYTHON:
            raise Declined(
                f"a mask function cannot use {name}, which Python calls for if, and, or, not, min, max and a list's "
                "index: write torch.where, &, |, ~, torch.minimum or torch.maximum, or index a tensor"
            )
        if operation is None:
            raise Declined(f"a mask function cannot use {name}")
        operands = [self.operand(x, name) for x in args]
        keywords = {key: self.operand(x, name) for key, x in kwargs.items()}
        try:
            return operation(self.graph, *operands, **keywords)
        except TypeError:
            given = [str(x.dtype) if isinstance(x, Value) else type(x).__name__ for x in operands]
            raise Declined(f"a mask function cannot use {name} on ({', '.join([*given, *keywords])})") from None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorded = [x for x in _tensors_in((*args, *kwargs.values())) if x in self.meanings]
        if not recorded:
            if args and isinstance(args[0], Tensor) and self.graph.has_loaded(args[0]) and operations.writes(func):
                name = operations.name_of(func)
                raise Declined(f"a mask function cannot use {name} to change a tensor that it has indexed")
            return func(*args, **kwargs)
        name = operations.name_of(func)
        if name in _HARMLESS and len(recorded) == 1 and args[0] in self.meanings:
            return func(*args, **kwargs)
        if name == "__get__":
            if func.__self__.__name__ not in _PROPERTIES:
                raise Declined(f"a mask function cannot use {func.__self__.__name__}")
            return func(*args, **kwargs)
        if name == "__getitem__":
            return self.stand_in(self.index(*args))
        result = self.apply(func, args, kwargs)
        if name not in operations.IN_PLACE:
            return self.stand_in(result)
        if args[0] not in self.meanings:
            raise Declined(f"a mask function cannot use {name} to change a tensor that it did not compute")
        self.meanings[args[0]] = self.graph.converted(result, args[0].dtype)
        return args[0]


def trace(
    function: MaskFunction, q_offset: Tensor | int | None, device: torch.device | str | None
) -> tuple[Graph, Value]:
    """The function's graph and result. Its queries start at `q_offset`: a number, or a tensor of one or of [batch]."""
    graph = Graph()
    recorder = _Recorder(graph, device)
    b, h, q, k = (graph.node(index, torch.int64) for index in (BATCH, HEAD, QUERY, KEY))
    if q_offset is not None:
        offset = graph.indexed(Slice(q_offset, ()), (b,) * q_offset.ndim) if isinstance(q_offset, Tensor) else q_offset
        q = graph.node(ADD, torch.int64, q, graph.converted(offset, torch.int64))
    indices = [recorder.stand_in(index) for index in (b, h, q, k)]
    with recorder:
        returned = function(*indices)
    result = (
        graph.converted(returned, torch.bool) if isinstance(returned, bool) else recorder.operand(returned, "return")
    )
    if not isinstance(result, Value) or result.dtype != torch.bool:
        found = result.dtype if isinstance(result, Value) else type(result)
        raise ValueError(f"the mask function returns {found}, but it must return torch.bool")
    return graph, result
