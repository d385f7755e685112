"""The cpu engine carries its long sums at fixed places. Here a mask hides just those."""

import time

import pytest
import torch

import regard
from regard import Mask


def gradients(rows, keys, fn):
    """Of the sum of lse and of o, with equal scores. Each score's gradient is then its probability."""
    q, k = (torch.full((1, tokens, 1, 1), 0.011, requires_grad=True) for tokens in (rows, keys))
    v, mask = torch.zeros_like(k, requires_grad=True), Mask.from_function(fn, None, None, rows, keys)
    o, lse = regard.attention(q, k, v, mask=mask, return_lse=True, engine="cpu")
    return torch.autograd.grad(lse.nan_to_num(neginf=0).sum() + 0.007 * o.sum(), (q, k, v))


def test_dq():
    dq, _, _ = gradients(1, 3 * 2**19, lambda b, h, q, k: k // 64 % 128 != 127)
    assert dq.item() == pytest.approx(0.011, rel=1e-5)


def test_dk_and_dv():
    _, dk, dv = gradients(2**21, 3, lambda b, h, q, k: q // 256 % 64 != 0)
    terms = 2**21 * 63 / 64 / 3
    assert dk.flatten().tolist() == pytest.approx([0.011 * terms] * 3, rel=1e-5)
    assert dv.flatten().tolist() == pytest.approx([0.007 * terms] * 3, rel=1e-5)


def test_a_bias_by_key_takes_no_walk_over_hidden_queries():
    """A visit to every block of queries for each tile of keys would cost twenty times the rest of the backward."""
    tokens = 2**20
    q, row = torch.zeros(1, tokens, 1, 1), torch.arange(tokens, dtype=torch.int32).view(1, 1, -1, 1)
    mask, seconds = Mask.from_intervals(row - 1, row + 1, tokens), []
    for learned in (q.clone(), torch.zeros(tokens)):
        queries, bias = (learned, None) if learned.ndim == 4 else (q, learned)
        learned.requires_grad_()
        _, lse = regard.attention(queries, q, q, bias=bias, mask=mask, return_lse=True, engine="cpu")
        start = time.process_time()
        lse.sum().backward()
        seconds.append(time.process_time() - start)
    torch.testing.assert_close(bias.grad[1:-1], torch.ones(tokens - 2))
    assert (bias.grad[0], bias.grad[-1]) == pytest.approx((1.5, 0.5))
    assert seconds[1] < 8 * seconds[0], seconds
