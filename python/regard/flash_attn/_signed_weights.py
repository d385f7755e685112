"""The attention weights that FlashAttention's functions return for tests of dropout. They are quadratic in size."""

from itertools import pairwise

import torch
from torch import Tensor

from regard._binding.call import Call
from regard._ops.autograd import attend

BLOCK = 128  # FlashAttention rounds both lengths up to this


def _kept(call: Call, shape: tuple[int, ...]) -> Tensor:
    """Asks the library which weights it keeps: under equal scores, a one-hot v shows each in a dim of o."""
    batch, heads, queries, keys = shape
    q, k = call.q.new_zeros(batch, queries, heads, BLOCK), call.q.new_zeros(batch, keys, 1, BLOCK)
    blocks = []
    for first in range(0, keys, BLOCK):
        v = torch.zeros_like(k)
        v[:, first : first + BLOCK, 0] = torch.eye(BLOCK, device=v.device)
        o = attend(Call(q, k, v, dropout_p=call.dropout_p, dropout_state=call.dropout_state))
        assert isinstance(o, Tensor)
        blocks.append(o.transpose(1, 2) > 0)
    return torch.cat(blocks, -1)


def _batches(x: Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """A dense batch whole, or each packed sequence as a batch of one."""
    return [x] if cu_seqlens is None else [x[None, start:end] for start, end in pairwise(cu_seqlens.tolist())]


def _weights(call: Call, rows: slice, q: Tensor, k: Tensor) -> Tensor:
    """Those of the batch's `rows`, divided by each query's largest."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float())
    queries, keys = scores.shape[2:]
    scores *= q.shape[-1] ** -0.5 if call.scale is None else call.scale
    if call.softcap:
        scores = (scores / call.softcap).tanh() * call.softcap
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes[rows] if call.alibi_slopes.ndim == 2 else call.alibi_slopes
        scores -= slopes[..., None, None] * ahead.abs()
    left, right = call.window_left, 0 if call.causal else call.window_right
    hidden = (ahead < -(keys if left is None else left)) | (ahead > (queries if right is None else right))
    scores.masked_fill_(hidden, -torch.inf)
    # The floor keeps a sign on weights that would round to zero.
    return (scores - scores.amax(-1, keepdim=True)).exp().clamp(min=2**-24).masked_fill(hidden, 0)


@torch.no_grad()
def signed_weights(call: Call) -> Tensor:
    """[batch, heads, queries, keys], negative where the call's dropout drops them."""
    if call.page_table is not None:
        raise NotImplementedError("return_attn_probs with dropout does not take a block_table")
    qs, ks = _batches(call.q, call.cu_seqlens_q), _batches(call.k, call.cu_seqlens_kv)
    sizes = [-(-max((x.shape[1] for x in batches), default=0) // BLOCK) * BLOCK for batches in (qs, ks)]
    weights = call.q.new_zeros(sum(map(len, qs)), call.q.shape[-2], *sizes)
    for index, (q, k) in enumerate(zip(qs, ks, strict=True)):
        if k.shape[1]:
            rows = slice(index, index + len(q))
            weights[rows, :, : q.shape[1], : k.shape[1]] = _weights(call, rows, q, k)
    return torch.where(_kept(call, weights.shape), weights, -weights) if weights.numel() else weights
