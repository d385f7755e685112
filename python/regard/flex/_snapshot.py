"""What a build has read, so that a later call can tell whether the mask still holds."""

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
