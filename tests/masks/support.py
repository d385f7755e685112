"""Plain attention under a bool tensor, for the tests of regard.Mask to compare with."""

import torch
from torch.nn.attention.flex_attention import create_mask

import regard


def pairs_of(fn, batch, heads, seq_q, seq_kv):
    """What FlexAttention takes the function to mean."""
    return create_mask(fn, batch, heads, seq_q, seq_kv, device="cpu")


def shown_by(mask):
    batch, heads = mask.shape[:2]
    return torch.stack([torch.stack([mask.picture(b, h) == 1 for h in range(heads)]) for b in range(batch)])


def inputs(batch, rows, keys, heads=2, heads_kv=None, dim=16):
    generator = torch.Generator().manual_seed(rows + keys)
    shapes = [(batch, rows, heads, dim)] + [(batch, keys, heads_kv or heads, dim)] * 2
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def plain(q, k, v, seen):
    q, k, v = (x.double().transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(~seen, -1e30)
    return ((scores.softmax(3) * seen) @ v).transpose(1, 2).float()


def assert_attends(o, q, k, v, seen):
    """And that it has the right gradients, if any."""
    expected = plain(q, k, v, seen)
    torch.testing.assert_close(o, expected, rtol=1e-4, atol=1e-5)
    if o.requires_grad:
        d_o = torch.randn(o.shape, generator=torch.Generator().manual_seed(0))
        gradients = (torch.autograd.grad(x, (q, k, v), d_o) for x in (o, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)


def check(mask, q, k, v, seen, **options):
    assert_attends(regard.attention(q, k, v, mask=mask, **options), q, k, v, seen)


def causal(b, h, q, k):
    return k <= q


def documents(ids):
    return lambda b, h, q, k: ids[q] == ids[k]
