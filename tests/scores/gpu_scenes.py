"""What a GPU engine must do with score functions. A scene takes the engine's name and the device of its tensors.

A number stands for the random function of that seed.
"""

import math
from functools import partial
from unittest import mock

import pytest
import torch

import regard
from tests.scores.posing import main
from tests.scores.support import attention_on, check, inputs, normal, plain
from tests.scores.test_random import check_seed
from tests.scores.test_scores import GAIN, TABLE, bucket, gated, lengths
from tests.sim import simulator

SCENES = {}
halves = partial(inputs, dtype=torch.bfloat16)


def scene(function):
    SCENES[function.__name__] = function
    return function


def leaf(x):
    return x.detach().requires_grad_()


def wide(batch, rows, keys, heads, heads_kv, dim, dtype=torch.bfloat16):
    return inputs(batch, rows, keys, heads, heads_kv, dim, dtype)


@scene
def sums_by_row_column_diagonal_and_pair(engine, device):
    """With a slope of both signs under dropout, and NaN wherever a pair is hidden or past the end."""
    rows, columns, pairs, gains = normal(2, 70), normal(4, 133), normal(70, 133), normal(4)

    def fn(s, b, h, q, k):
        hides = ((q + 64 - k).clamp(max=1) * (70 - q).clamp(max=1)).float()
        return (s * rows[b, q] + columns[h, k] + TABLE[h, bucket(q, k)] + pairs[q, k] * gains[h]) * hides.sqrt() / hides

    learned = [rows, columns, TABLE, pairs, gains]
    check(*halves(2, 70, 133, 4, 2), fn, learned, [engine], device=device, causal=True, dropout_p=0.3, sinks=normal(4))


@scene
def mask_and_lengths(engine, device):
    options = {
        "seen": normal(2, 1, 70, 200, grad=False) > 0,
        "seqlens_q": lengths(70, 9),
        "seqlens_kv": lengths(0, 171),
    }
    options["seen"][..., 64:128] = False
    slopes = torch.tensor([0.5, 0.1], dtype=torch.float32)

    def fn(s, b, h, q, k):
        return 3 * torch.tanh(s / 3) + slopes[h] * (k - q) / 16 + TABLE[h, k]

    check(*wide(2, 70, 200, 2, 1, 128, torch.float16), fn, [TABLE], [engine], device=device, **options)


@scene
def a_heavy_key_in_a_later_block(engine, device):
    """Its P is rounded in Hopper's forward, and the deltas have that error. This dropout then shows it in an array."""
    state = torch.tensor([2587325067873095356, 506404347853300918])
    with (
        mock.patch("regard._ops.autograd.draw_dropout_state", state.to),
        mock.patch("tests.scores.support.draw_dropout_state", state.to),
    ):
        check_seed(194, (torch.bfloat16, torch.float16), engines=[engine], device=device)


@scene
def key_terms(engine, device):
    """The function only adds, and what it adds belongs to a key or a head."""
    gates = normal(2, 4, 150)
    q, k, v = wide(2, 200, 150, 4, 2, 128)
    check(q, k, v, lambda s, b, h, q, k: s + gates[b, h, k], [gates], [engine], device=device, window=(90, 20))
    check(q, k, v, lambda s, b, h, q, k: s + TABLE[h, k] + TABLE[0, k], [TABLE], [engine], device=device, dropout_p=0.2)


@scene
def ramps(engine, device):
    """Some blocks lie wholly on either side of the diagonal. Where the term rises away from it, they are done again."""
    slopes = torch.tensor([0.03, -0.25])
    q, k, v = halves(1, 330, 400)
    check(q, k, v, lambda s, b, h, q, k: s - slopes[h] * (q - k).abs(), (), [engine], device=device)
    check(
        *wide(1, 300, 300, 2, 1, 128),
        lambda s, b, h, q, k: (k - q) * slopes[h] + s,
        (),
        [engine],
        device=device,
        window=(280, 200),
    )


@scene
def steep_ramps(engine, device):
    """A corner of a step that needs no mask touches the diagonal."""
    for slope in 5.5, 12345.6, 3.3e7:
        slopes = torch.tensor([slope, 0.77 * slope])
        check(*wide(1, 257, 256, 2, 2, 64, torch.float16), None, (), [engine], device=device, alibi_slopes=slopes)


@scene
def ramps_of_a_large_group(engine, device):
    """A backward's lanes hold the slopes of 32 heads at a time. A slope of 0 does not show whether the term bends."""
    slopes = torch.linspace(-0.02, 0.06, 33).clamp(min=0).flip(0)
    q, k, v = halves(1, 130, 70, 33, 1)
    check(q, k, v, lambda s, b, h, q, k: s - slopes[h] * (q - k).abs(), (), [engine], device=device)
    check(q, k, v, None, (), [engine], device=device, alibi_slopes=slopes)


@scene
def ramps_under_a_mask(engine, device):
    slopes, seen = torch.tensor([0.03, -0.25]), torch.ones(1, 1, 200, 520, dtype=torch.bool)
    seen[..., 256:330] = False
    q, k, v = wide(1, 200, 520, 2, 1, 128)
    check(q, k, v, lambda s, b, h, q, k: s - slopes[h] * (q - k).abs(), (), [engine], device=device, seen=seen)


@scene
@torch.no_grad()
def nan_reaches_the_largest_logit(engine, device):
    def fn(s, b, h, q, k):
        return torch.where((q == 3) & (k == 70), math.nan, s)

    _, top = attention_on(device)(*halves(1, 20, 90), score=fn, return_max_logit=True, engine=engine)
    assert top.isnan().nonzero()[:, 2].tolist() == [3, 3]


@scene
def a_bad_length_reaches_what_sums_over_it(engine, device):
    """The next call reports it, so each bad pass is followed by one that does."""
    (q, k, v), slopes = halves(2, 20, 20), leaf(torch.full((2, 2), 0.1))
    options = {"score": lambda s, b, h, q, k: s + TABLE[h, k], "alibi_slopes": slopes, "engine": engine}
    attend = partial(attention_on(device), q, k, v, return_max_logit=True, **options)

    def take_report():
        with pytest.raises(ValueError, match="in an earlier call on this GPU"):
            attend()

    o, top = attend(seqlens_kv=lengths(20, 21))
    take_report()
    d_table, d_slopes = torch.autograd.grad(o.sum(), (TABLE, slopes))
    take_report()
    assert d_table.isnan().all()
    for x in top, d_slopes:
        assert x[0].isfinite().all() and x[1].isnan().all()


@scene
def many_terms_and_an_index_from_the_score(engine, device):
    """q is strided, which only mma takes."""
    left, right, bins = normal(70, 3), normal(2, 90, 3), normal(9)
    q, k, v = halves(1, 70, 90)
    if engine == "mma":
        q = leaf(q.mT.contiguous().mT)

    def fn(s, b, h, q, k):
        return s + sum(left[q, i] * right[h, k, i] for i in range(3)) + bins[s.clamp(-4, 4).long()]

    check(q, k, v, fn, [left, right, bins], [engine], device=device)


@scene
def wide_heads(engine, device):
    check(*wide(1, 150, 140, 2, 1, 256), gated, [TABLE], [engine], device=device, window=(90, 20))


@scene
def heads_above_256(engine, device):
    """Also with few queries, which take the kernels for a cache."""
    slopes = leaf(normal(2).abs() / 8)
    q, k, v = wide(1, 70, 140, 2, 1, 392)
    check(q, k, v, gated, [TABLE], [engine], device=device, window=(90, 20), alibi_slopes=slopes, dropout_p=0.2)
    with torch.no_grad():
        o = attention_on(device)(q[:, :3], k, v, score=gated, engine=engine)
        torch.testing.assert_close(o.double(), plain(q[:, :3], k, v, gated)[0], rtol=0, atol=2**-6)


@scene
def fp32(engine, device):
    """Only mma takes it. The function is NaN wherever a pair is past the end."""
    seen, slopes = normal(2, 1, 70, 200, grad=False) > 0, leaf(normal(4).abs() / 30)
    seen[..., 64:128] = False

    def fn(s, b, h, q, k):
        hides = ((200 - k).clamp(max=1) * (70 - q).clamp(max=1)).float()
        return (9 * torch.tanh(s * GAIN / 9) + TABLE[h, bucket(q, k)]) * hides.sqrt() / hides

    options = {"seen": seen, "alibi_slopes": slopes, "bias": normal(4, 70, 200), "dropout_p": 0.3}
    check(*inputs(2, 70, 200, 4, 2, 40), fn, [TABLE, GAIN], ["mma"], device=device, **options)


@scene
def fp32_wide_heads(engine, device):
    check(*inputs(1, 70, 90, 2, 1, 256), lambda s, b, h, q, k: s.sin() * 2, (), ["mma"], device=device, causal=True)


@scene
def other_features(engine, device):
    """Only mma takes all at once."""
    options = {"softcap": 3.0, "bias": normal(4, 70, 133), "alibi_slopes": leaf(normal(4) / 30)}
    for given in [options] if engine == "mma" else [{"softcap": 3.0}, {"bias": options["bias"].detach()}]:
        check(
            *halves(1, 70, 133, 4, 2), lambda s, b, h, q, k: TABLE[h, q] * s, [TABLE], [engine], device=device, **given
        )


@scene
def slopes_and_largest_logit_alone(engine, device):
    slopes = leaf(normal(2, 4).abs() / 8)
    check(*halves(2, 150, 90, 4, 1), None, (), [engine], device=device, alibi_slopes=slopes, causal=True)


@scene
def minus_infinity_and_large_logits(engine, device):
    def fn(s, b, h, q, k):
        return torch.where((k <= q) & (q != 5), 8192 - s, -math.inf)

    check(*halves(1, 70, 70), fn, (), [engine], device=device)


@scene
def packed(engine, device):
    q, k, v = (x[0] for x in halves(1, 220, 220, 4, 2))
    offsets, gates = lengths(2, 150, 150, 153, 217), normal(4, 220)

    def fn(s, b, h, q, k):
        return s * GAIN + gates[b, k] + TABLE[h, (q - k).clamp(max=9)]

    options = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets, "causal": True, "engine": engine}
    o, top = attention_on(device)(q, k, v, score=fn, return_max_logit=True, **options)
    expected, tops = torch.zeros_like(o, dtype=torch.float64), torch.full_like(top, -math.inf)
    for b, part in ((0, slice(2, 150)), (2, slice(150, 153)), (3, slice(153, 217))):
        own = plain(q[None, part], k[None, part], v[None, part], lambda s, _, *at, b=b: fn(s, b, *at), causal=True)
        expected[part], tops[:, part] = own[0][0], own[2][0]
    torch.testing.assert_close(top, tops)
    found = [(x, *torch.autograd.grad(x.double().square().sum(), (q, k, v, gates, TABLE, GAIN))) for x in (o, expected)]
    for got, exact in zip(*found, strict=True):
        assert (got - exact).abs().max() <= 2**-6 * exact.abs().max()


@scene
def paged_prefill(engine, device):
    """With heads enough that mma's forward takes it."""
    paged(engine, device, 80, 6 if device == "cpu" else 240)


@scene
@torch.no_grad()
def mixed_batch(engine, device):
    """Its decodes run beside the prefill, and read the function's tables."""
    rows, used, order = lengths(80, 1, 4, 12), lengths(96, 41, 70, 50), torch.arange(24).flip(0)
    (q, k, v), table, gates = halves(4, 80, 96, 6, 2), normal(6, 300), normal(6, 96)

    def fn(s, b, h, q, k):
        return -s + table[h, q + used[b] - rows[b] - k] + gates[h, k]

    pages, is_real = [x.view(24, 16, 2, 16)[order] for x in (k, v)], torch.arange(80) < rows[:, None]
    options = {"page_table": order.view(4, 6).int(), "cu_seqlens_q": lengths(0, 80, 81, 85, 97)}
    o = attention_on(device)(q[is_real], *pages, engine=engine, score=fn, seqlens_kv=used, causal=True, **options)
    exact = plain(q, k, v, fn, seqlens_q=rows, seqlens_kv=used, causal=True)[0]
    torch.testing.assert_close(o.double(), exact[is_real], rtol=0, atol=2**-6)


@scene
@torch.no_grad()
def paged(engine, device, rows=3, heads=6):
    q, k, v = halves(2, rows, 96, heads, 2)
    used, order = lengths(96, 41), torch.randperm(12, generator=torch.Generator().manual_seed(0))
    table, gates = normal(heads, 300), normal(heads, 96)

    def fn(s, b, h, q, k):
        return -s + table[h, q + used[b] - rows - k] + gates[h, k]

    pages = [x.view(12, 16, 2, 16)[order] for x in (k, v)]
    options = {"score": fn, "page_table": order.argsort().view(2, 6).int(), "seqlens_kv": used, "causal": True}
    o, lse = attention_on(device)(q, *pages, return_lse=True, engine=engine, **options)
    exact = plain(q, k, v, fn, seqlens_kv=used, causal=True)
    torch.testing.assert_close(o.double(), exact[0], rtol=0, atol=2**-6)
    torch.testing.assert_close(lse.double(), exact[1], rtol=1e-5, atol=1e-5)

    narrow = [(x * 2).clamp(-7.5, 7.5).to(torch.float8_e4m3fn) for x in pages]
    halved = {"k_descale": torch.tensor(0.5), "v_descale": torch.tensor(0.5)}
    o = attention_on(device)(q, *narrow, engine=engine, **options, **halved)
    k, v = (x.float()[order.argsort()].view(k.shape) / 2 for x in narrow)
    torch.testing.assert_close(o.double(), plain(q, k, v, fn, seqlens_kv=used, causal=True)[0], rtol=0, atol=2**-6)


@scene
def deterministic(engine, device):
    """The simulator runs each seed's threads in another order."""
    q, k, v = halves(2, 140, 140)
    slopes, found = leaf(torch.full((2,), 0.01)), []

    def fn(s, b, h, q, k):
        return s * GAIN + TABLE[h, (q - k).clamp(-5, 5)]

    options = {"alibi_slopes": slopes, "engine": engine, "deterministic": True}
    check(
        q,
        k,
        v,
        fn,
        [TABLE],
        [engine],
        partial(regard.attention, deterministic=True),
        device=device,
        alibi_slopes=slopes,
    )
    for seed in range(2):
        if device == "cpu":
            simulator.seed(seed)
        o = attention_on(device)(q, k, v, score=fn, **options)
        found.append(torch.autograd.grad(o.float().square().sum(), (q, k, TABLE, GAIN, slopes)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@scene
def empty(engine, device):
    for shape in (0, 5, 5), (1, 0, 5), (1, 5, 0):
        q, k, v = halves(*shape)
        gates = normal(shape[2])
        options = {"score": lambda s, b, h, q, k, gates=gates: s * GAIN + gates[k], "engine": engine}
        o, top = attention_on(device)(q, k, v, return_max_logit=True, **options)
        assert (top == -math.inf).all() and not o.any()
        assert not any(x.any() for x in torch.autograd.grad(o.sum(), (q, k, gates, GAIN)))


@scene
@torch.no_grad()
def new_values_compile_nothing(engine, device):
    def run(length, gain, shift, operation):
        table, (q, k, v) = normal(2, length + 9), halves(1, length, length)

        def fn(s, b, h, q, k):
            return operation(s * gain, table[h, k + shift])

        o = attention_on(device)(q, k, v, score=fn, engine=engine)
        torch.testing.assert_close(o.double(), plain(q, k, v, fn)[0], rtol=0, atol=2**-5)
        return regard.explain(q, k, v, score=fn, engine=engine, target=90).variants

    first = run(40, 0.5, 1, torch.add)
    assert run(150, -1.25, 7, torch.add) == first
    assert run(40, 0.5, 1, torch.sub) != first
    assert run(40, 2.0**-50, 1, torch.add) != first  # it is not modest


def run_scene(name, engine, device):
    if name.isdigit():
        check_seed(int(name), (torch.bfloat16, torch.float16), engines=[engine], device=device)
    else:
        SCENES[name](engine, device)


if __name__ == "__main__":
    main(run_scene)
