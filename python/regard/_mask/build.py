"""The operator that builds a mask, which torch.compile and torch.export see."""

from typing import Any

import torch
from torch import Tensor

from regard import _C
from regard._mask.sources import Recipe


def _build(
    data: Tensor, shape: list[int], block: list[int], arrays: list[Tensor], nodes: list[int], *scalars: list[Any]
) -> None:
    integers, reals = scalars
    _C.build_mask(data, shape, block, arrays, nodes, [*integers, *reals])


def _count_change(keys: torch.DispatchKeySet, data: Tensor, *args: Any) -> None:
    """So that a backward notices. It is a kernel of its own, since a tracer runs this one and not `_build`."""
    torch.autograd.graph.increment_version(data)
    while keys.highestPriorityTypeId() != torch.DispatchKey.ADInplaceOrView:  # those that have had their turn
        keys = keys.remove(keys.highestPriorityTypeId())
    torch.ops.regard.build_mask.default.redispatch(keys.remove(torch.DispatchKey.ADInplaceOrView), data, *args)


torch.library.define(
    "regard::build_mask",
    "(Tensor(a!) data, SymInt[] shape, SymInt[] block, Tensor[] arrays, int[] nodes, SymInt[] integers, float[] reals)"
    " -> ()",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),  # an axis of stride 0 takes no room
)
torch.library.impl("regard::build_mask", "CompositeExplicitAutograd", _build)
_library = torch.library.Library(torch.ops.regard.build_mask.default.namespace, "IMPL")
_library.impl("build_mask", _count_change, "ADInplaceOrView", with_keyset=True)
torch.library.register_fake("regard::build_mask", lambda *_: None)


def build(data: Tensor, recipe: Recipe) -> None:
    torch.ops.regard.build_mask.default(data, list(recipe.shape), list(recipe.block), *recipe.program)
