"""The table of arguments, which the C extension holds. It knows no framework."""

import ast
from typing import Any, NamedTuple

from regard import _C

ARRAY_KINDS = ("differentiable", "read", "written")


class Argument(NamedTuple):
    name: str
    kind: str  # one of ARRAY_KINDS, or flag, integer, real, choice, name, dtype or integers
    initial: str | None  # the default as Python writes it, if there is one
    added: int  # 0, or its place among the arguments that came after release 0.1.0

    @property
    def default(self) -> Any:
        return None if self.initial is None else ast.literal_eval(self.initial)


CALL = tuple(map(Argument._make, _C.CALL_ARGUMENTS))
BACKWARD = tuple(map(Argument._make, _C.BACKWARD_ARGUMENTS))  # what a backward takes after its forward's call

# A call starts with the differentiable arrays, then come the other arrays that are read, and then the options. After
# these inputs come return_lse and the arrays that are written.
DIFFERENTIABLE = sum(argument.kind == "differentiable" for argument in CALL)
TENSORS = DIFFERENTIABLE + sum(argument.kind == "read" for argument in CALL)
INPUTS = [argument.name for argument in CALL].index("return_lse")


def window_bounds(window: Any) -> Any:
    if isinstance(window, (tuple, list)) and len(window) == 2:
        return window
    if window is None:
        return None, None
    raise ValueError(f"window is {window!r}, but it must be a pair (left, right), each an int or None")
