"""Score functions, the slopes' gradient and the largest logit, with the other options."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import regard
from tests.scores.support import ENGINES, check, inputs, normal, plain

TABLE, GAIN = normal(4, 300), normal()


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


def gated(score, b, h, q, k):
    """Its slope has both signs."""
    return torch.sin(score * GAIN) * 2 + TABLE[h, q - k] * (b + 1)


OPTIONS = {
    "alone": {},
    "band": {"causal": True, "window": (40, None)},
    "mask": {"seen": normal(2, 1, 70, 133, grad=False) > 0},
    "softcap": {"softcap": 1.5},
    "bias": {"bias": normal(4, 70, 133), "softcap": 3.0},
    "alibi": {"alibi_slopes": (normal(4) / 30).detach().requires_grad_()},
    "sinks": {"sinks": normal(4)},
    "dropout": {"dropout_p": 0.3, "causal": True},
    "padded": {"seqlens_q": lengths(70, 9), "seqlens_kv": lengths(0, 101), "causal": True},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_a_function_combines_with(name, dtype):
    check(
        *inputs(2, 70, 133, 4, 2, dtype=dtype),
        gated,
        [TABLE, GAIN] if dtype == torch.float32 else [TABLE],
        **OPTIONS[name],
    )


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize(("rows", "keys"), [(150, 90), (1, 1500)])
def test_the_slopes_get_a_gradient_and_the_largest_logit_needs_no_function(shape, rows, keys):
    slopes = (normal(*shape).abs() / 8).detach().requires_grad_()
    check(*inputs(2, rows, keys, 4, 1), None, alibi_slopes=slopes, causal=True, sinks=normal(4) + 5)


@pytest.mark.parametrize("engine", ENGINES)
def test_packed_sequences_count_from_their_starts(engine):
    q, k, v = (x[0] for x in inputs(1, 120, 120, 4, 2))
    offsets = lengths(2, 50, 50, 53, 117)
    slopes = torch.full((4,), 0.1, requires_grad=True)
    options = {"causal": True, "alibi_slopes": slopes}
    o, top = regard.attention(
        q,
        k,
        v,
        score=gated,
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets,
        return_max_logit=True,
        engine=engine,
        **options,
    )
    expected, tops = torch.zeros_like(o), torch.full_like(top, -torch.inf)
    for b, part in ((0, slice(2, 50)), (2, slice(50, 53)), (3, slice(53, 117))):
        own = plain(q[None, part], k[None, part], v[None, part], lambda s, _, *at, b=b: gated(s, b, *at), **options)
        expected[part], tops[:, part] = own[0][0], own[2][0]
    torch.testing.assert_close((o, top), (expected, tops))
    gradients = (torch.autograd.grad(x.square().sum(), (q, k, v, TABLE, GAIN, slopes)) for x in (o, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
@torch.no_grad()
def test_paged_keys_count_before_the_table_and_an_offset_places_the_query(engine):
    q, k, v = inputs(2, 1, 96, 4, 2)
    used, order = lengths(96, 41), torch.randperm(12, generator=torch.Generator().manual_seed(0))
    pages = [x.view(12, 16, 2, 16)[order] for x in (k, v)]

    def fn(score, b, h, q, k):
        return gated(score, b, h, q + used[b] - 1, k)

    out, table = torch.empty_like(q), order.argsort().view(2, 6).int()
    regard.attention(q, *pages, score=fn, page_table=table, seqlens_kv=used, out=out, engine=engine)
    torch.testing.assert_close(out, plain(q, k, v, fn, seqlens_kv=used)[0].float())


def test_float64_passes_gradcheck():
    q, k, v = inputs(1, 4, 5, dim=3, dtype=torch.float64)
    table = normal(2, 9).double().detach().requires_grad_()

    def attend(q, k, v, table):
        return regard.attention(q, k, v, score=lambda s, b, h, i, j: (s / 3 * table[h, i - j]).exp(), causal=True)

    assert torch.autograd.gradcheck(attend, (q, k, v, table))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fn", [torch.exp, torch.log, torch.tanh, torch.log2, torch.exp2, torch.sigmoid, F.softplus])
def test_elementary_functions_are_right_over_their_whole_range(fn, engine):
    """One key's largest logit is the function's value."""
    sizes = torch.cat(
        [torch.logspace(-44, 38.5, 3000), torch.linspace(0, 110, 3000), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([sizes, -sizes])
    q = torch.zeros(1, len(x), 1, 1)
    _, got = regard.attention(
        q, q[:, :1], q[:, :1], score=lambda s, b, h, i, j: fn(x[i]), return_max_logit=True, engine=engine
    )
    torch.testing.assert_close(got.flatten(), fn(x.double()).float(), rtol=4e-7, atol=2e-38, equal_nan=True)


def bucket(q, k):
    far = 8 + (torch.log((q - k).abs().float() / 8) / math.log(128 / 8) * 8).long()
    return torch.where((q - k).abs() < 8, (q - k).abs(), far.clamp(max=15)) + 16 * (k > q)


def test_logarithmic_buckets_have_torchs_edges():
    check(*inputs(1, 200, 200), lambda s, b, h, q, k: s + TABLE[h, bucket(q, k)], [TABLE])
    check(*inputs(1, 9, 600), lambda s, b, h, q, k: s + TABLE[h, torch.log2(k + 1).long()], [TABLE])


@pytest.mark.parametrize(
    "fn", [torch.relu, torch.abs, lambda x: x.clamp(0, 1), lambda x: torch.maximum(x, x * 0), torch.sigmoid]
)
def test_a_table_of_zeros_gets_torchs_gradient_at_the_kink(fn):
    table = torch.zeros(20, requires_grad=True)
    check(*inputs(1, 20, 20), lambda s, b, h, q, k: s + fn(table[k]), [table])


def test_minus_infinity_hides_and_large_logits_keep_their_gradients():
    check(*inputs(1, 70, 70), lambda s, b, h, q, k: torch.where((k <= q) & (q != 5), -s, -math.inf))
    check(*inputs(1, 70, 70), lambda s, b, h, q, k: 4096 - s)


def test_tensors_of_other_dtypes_and_those_computed_within_get_gradients():
    half, small = normal(2, 30).bfloat16().detach().requires_grad_(), torch.arange(30, dtype=torch.uint8)
    q, k, v = inputs(1, 30, 30)

    def fn(score, b, h, q, k):
        return score * GAIN.exp() + half[h, k] + small[q] / 30

    outputs = regard.attention(q, k, v, score=fn), plain(q, k, v, fn)[0].float()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), (GAIN, half)) for o in outputs), rtol=0.02, atol=0.02)


def test_a_short_axis_is_unrolled():
    left, right = normal(40, 8), normal(2, 50, 8)

    def fn(score, b, h, q, k):
        return score + torch.dot(left[q], right[h, k]) - (left[q] - right[h, k]).square().mean(-1)

    check(*inputs(1, 40, 50), fn, [left, right], oracle=torch.vmap(fn))


def test_a_checkpoint_repeats_the_call_and_flops_are_counted():
    q, k, v = inputs(1, 30, 30)
    with FlopCounterMode(display=False) as counter:
        expected = torch.autograd.grad(regard.attention(q, k, v, score=gated).sum(), (q, TABLE))
    assert counter.get_total_flops() == 2 * 2 * 30 * 30 * 16 * 7
    o = checkpoint(lambda q: regard.attention(q, k, v, score=gated), q, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(o.sum(), (q, TABLE)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_an_empty_call_gives_gradients_of_zero(shape, engine):
    slopes = torch.ones(2, requires_grad=True)
    o, top = regard.attention(*inputs(*shape), score=gated, alibi_slopes=slopes, return_max_logit=True, engine=engine)
    assert (top == -math.inf).all() and not top.requires_grad
    assert not any(x.any() for x in torch.autograd.grad(o.sum(), (TABLE, GAIN, slopes)))
