"""What torch's FlopCounterMode counts for the operators. As for torch's own attention, no mask lowers the count."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from regard._arguments import INPUTS
from regard._binding.call import Call
from regard._ops import operators, scored
from regard._ops.schema import Schema
from regard._torch_internals import is_fake


def _has_values(x: Tensor) -> bool:
    return not (x.is_meta or is_fake(x) or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _lengths(offsets: Tensor | None, used: Tensor | None, room: int) -> Tensor | int:
    if used is not None:
        return used.long()
    return room if offsets is None else offsets.diff().long()


def _scores(call: Call) -> Any:
    """How many pairs of a query and a key one head has."""
    cu_q, cu_kv = call.cu_seqlens_q, call.cu_seqlens_kv
    queries, keys = call.q.shape[-3], call.k.shape[-3] * (1 if call.page_table is None else call.page_table.shape[1])
    ragged = next((x for x in (cu_q, cu_kv, call.page_table) if x is not None), None)
    if ragged is None:
        return call.q.shape[0] * queries * keys
    if _has_values(ragged):
        return int(torch.mul(_lengths(cu_q, call.seqlens_q, queries), _lengths(cu_kv, call.seqlens_kv, keys)).sum())
    # Without values, torch takes each sequence to be the longest.
    keys = call.max_seqlen_kv or keys
    if cu_q is None:
        return call.q.shape[0] * queries * keys
    sequences = cu_q.shape[0] - 1
    has_unused_offsets = sequences >= queries
    return (sequences * call.max_seqlen_q if call.max_seqlen_q and not has_unused_offsets else queries) * keys


def _count(schema: Schema, args: tuple[Any, ...], products_qk: int, products_v: int) -> Any:
    call = Call(*schema.unpack(args)[:INPUTS])
    heads, dim = call.q.shape[-2:]
    return 2 * heads * _scores(call) * (products_qk * dim + products_v * call.v.shape[-1])


@register_flop_formula(operators.attention.overloadpacket, get_raw=True)
def _forward(*args: Any, **_: Any) -> Any:
    return _count(operators.ATTENTION, args, 1, 1)


@register_flop_formula(operators.attention_into.overloadpacket, get_raw=True)
def _forward_into(*args: Any, **_: Any) -> Any:
    return _count(operators.ATTENTION_INTO, args, 1, 1)


@register_flop_formula(operators.attention_backward.overloadpacket, get_raw=True)
def _backward(*args: Any, **_: Any) -> Any:
    """The scores again, dQ and dK; the weights' gradient and dV."""
    return _count(operators.ATTENTION_BACKWARD, args, 3, 2)


@register_flop_formula(scored.attention.overloadpacket, get_raw=True)
def _scored_forward(*args: Any, **_: Any) -> Any:
    return _count(operators.ATTENTION, args[scored.FORWARD_EXTRAS :], 1, 1)


@register_flop_formula(scored.attention_backward.overloadpacket, get_raw=True)
def _scored_backward(*args: Any, **_: Any) -> Any:
    return _count(operators.ATTENTION_BACKWARD, args[scored.BACKWARD_EXTRAS :], 3, 2)
