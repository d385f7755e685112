"""What a build has read, so that a later call can tell whether the mask still holds."""

from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from regard import _C
from regard._function.graph import Program
from regard._function.trace import MaskFunction, trace
from regard._torch_internals import version_of


def program_of(mask_mod: MaskFunction, device: torch.device) -> Program:
    graph, result = trace(mask_mod, None, device)
    return graph.program(result)


def fingerprint_of(value: Any, depth: int = 4) -> Any:
    """Equal for two functions that must trace alike. None unless one reads only numbers and such functions."""
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if type(value) is not FunctionType or depth == 0 or value.__dict__ or value.__kwdefaults__:
        return None
    code = value.__code__
    if any(name not in value.__globals__ for name in code.co_names) or CodeType in map(type, code.co_consts):
        return None
    try:
        read = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a cell is empty
        return None
    read += [*(value.__defaults__ or ()), *(value.__globals__[name] for name in code.co_names)]
    parts = [fingerprint_of(each, depth - 1) for each in read]
    steps = code.co_code, repr(code.co_consts), code.co_varnames, code.co_argcount  # a code object does not pickle
    return None if None in parts else (steps, torch.get_default_dtype(), *parts)


def is_eager(*tensors: Tensor) -> bool:
    return not is_dynamo_compiling() and _C.is_eager(*tensors)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and not is_dynamo_compiling() and torch.cuda.is_current_stream_capturing()


def _distinct(x: Tensor) -> Tensor:
    """Without the repeats of an expanded axis."""
    return x[tuple(slice(1 if step == 0 else None) for step in x.stride())] if 0 in x.stride() else x


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.stride(), version_of(x)


class _Seen:
    """A version misses a write through `.data` or NumPy, so values are compared wherever that needs no wait."""

    def __init__(self, x: Tensor) -> None:
        self._form, self._place = (x.shape, x.dtype, x.device), _place(x)
        self._held = _distinct(x).clone() if x.is_cpu else x  # held, so that no other tensor gets its address

    def matches(self, x: Tensor) -> bool:
        if (x.shape, x.dtype, x.device) != self._form:
            return False
        if x.is_cpu:
            return torch.equal(_distinct(x), self._held)
        return not x.is_inference() and _place(x) == self._place  # an inference tensor counts no changes


class Snapshot:
    """Of a function and any further tensors. A tracer cannot see into a tensor, so for it none matches."""

    def __init__(self, program: Program, *more: Tensor) -> None:
        tensors = [*program.arrays, *more]
        self.has_tensors = len(tensors) > 0
        self._nodes = str(program.nodes)  # torch.compile would make a symbol of each int
        self._integers, self._reals = program.integers, program.reals
        self._seen = [_Seen(x) for x in tensors] if is_eager(*tensors) else None

    def matches(self, program: Program, *more: Tensor) -> bool:
        tensors = [*program.arrays, *more]
        if tensors and not is_eager(*tensors):
            return False
        if str(program.nodes) != self._nodes or program.integers != self._integers or program.reals != self._reals:
            return False
        if not tensors:
            return not self.has_tensors
        if self._seen is None or len(self._seen) != len(tensors):
            return False
        return all(seen.matches(x) for seen, x in zip(self._seen, tensors, strict=True))
