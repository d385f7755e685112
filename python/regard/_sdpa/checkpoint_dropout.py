"""Makes sure that a reentrant checkpoint recomputes a dropout under the switch as its forward drew it.

torch's kernels drop other weights than Regard's from the same seed, and such a checkpoint compares nothing.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from regard._torch_internals import CHECKPOINT_NODE, CHECKPOINT_UNPACKER, current_autograd_node

_DRAWN, _REPEATED = "regard.drawn", "regard.repeated"  # keys of a node's metadata
_MISMATCH = (
    "a checkpoint drew its attention's dropout in {} and recomputed it in {}, so the gradients are wrong: "
    "call backward() under the setting of regard.use_in_torch that the forward had"
)


def _is_checkpoint(node: Any) -> bool:
    return type(node).__name__ == CHECKPOINT_NODE


def _callers(name: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == name:
            yield frame
        frame = frame.f_back


def _expect_repeat(node: Any) -> None:
    metadata = node.metadata  # a hook that held the node would keep it alive

    def check(*_: Any) -> None:
        if not metadata.pop(_REPEATED, False):
            raise RuntimeError(_MISMATCH.format("Regard", "torch"))

    if _DRAWN not in metadata:
        metadata[_DRAWN] = True
        node.register_hook(check)


def note_dropout() -> None:
    """For each eager call with dropout that the switch has given to Regard."""
    node = current_autograd_node()
    # A non-reentrant checkpoint recomputes in the hook of whichever node first unpacks one of its tensors.
    if _is_checkpoint(node) and not any(_callers(CHECKPOINT_UNPACKER)):
        if _DRAWN not in node.metadata:
            raise RuntimeError(_MISMATCH.format("torch", "Regard"))
        node.metadata[_REPEATED] = True
    if not torch.is_grad_enabled():
        for frame in _callers("forward"):  # torch tells of a node only in its backward
            if "ctx" in frame.f_code.co_varnames and _is_checkpoint(frame.f_locals.get("ctx")):
                _expect_repeat(frame.f_locals["ctx"])
