"""The operator that says which blocks of a built mask are hidden, partial or full. It goes by way of the host."""

import torch
from torch import Tensor

from regard._mask import survey
from regard._mask.size import BY_BATCH, BY_HEAD, Shape, divide_up

HIDDEN, PARTIAL, FULL = range(3)


def _empty_kinds(data: Tensor, fields: list[int], block: list[int]) -> Tensor:
    """int32 [batch or 1, heads or 1, query blocks, key blocks]."""
    shape = Shape(*fields)
    planes = (shape.batch if shape.flags & BY_BATCH else 1, shape.heads if shape.flags & BY_HEAD else 1)
    blocks = (divide_up(shape.seq_q, block[0]), divide_up(shape.seq_kv, block[1]))
    return data.new_empty((*planes, *blocks), dtype=torch.int32)


def _kinds(data: Tensor, fields: list[int], block: list[int]) -> Tensor:
    shape, on_host = Shape(*fields), data.cpu()
    kinds = _empty_kinds(on_host, fields, block)
    for b, planes in enumerate(kinds):
        for h, plane in enumerate(planes):
            shares = survey.picture(on_host, shape, b, h, (block[0], block[1]))
            plane.fill_(HIDDEN).masked_fill_(shares > 0, PARTIAL)
            # In torch, a block that reaches past the end is not full.
            whole = slice(shape.seq_q // block[0]), slice(shape.seq_kv // block[1])
            plane[whole].masked_fill_(shares[whole] == 1, FULL)
    return kinds.to(data.device)


torch.library.define(
    "regard::block_kinds",
    "(Tensor data, SymInt[] shape, SymInt[] block) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)
torch.library.impl("regard::block_kinds", "CompositeExplicitAutograd", _kinds)
torch.library.register_fake("regard::block_kinds", _empty_kinds)


def block_kinds(data: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    kinds: Tensor = torch.ops.regard.block_kinds.default(data, list(shape), list(block))
    return kinds
