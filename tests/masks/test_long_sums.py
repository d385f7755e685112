"""The cpu engine carries its long sums at fixed places. Here a mask hides just those."""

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
