import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import regard
from regard import flash_attn as fa
from tests.integrations.support import assert_matches, formula, normal, on_devices

D = 64
LENGTHS = [40, 1, 25]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@on_devices
@pytest.mark.parametrize("packing", ["none", "kv", "qkv"])
@pytest.mark.parametrize("varlen", [False, True])
def test_arguments_by_position(device, packing, varlen):
    slopes = torch.rand(4, device=device)
    tail = (0.0, 0.2, True, (7, -1), 5.0, slopes, True, False)
    cu = ints([0, *itertools.accumulate(LENGTHS)], device)
    lengths = () if not varlen else (cu, 40) if packing == "qkv" else (cu, cu, 40, 40)
    name = f"flash_attn{'_varlen' * varlen}{'' if packing == 'none' else f'_{packing}packed'}_func"

    def ours(q, k, v):
        tensors = {"none": (q, k, v), "kv": (q, torch.stack((k, v), -3)), "qkv": (torch.stack((q, k, v), -3),)}
        return getattr(fa, name)(*tensors[packing], *lengths, *tail)

    def reference(*inputs):
        parts = zip(*(x.split(LENGTHS if varlen else len(x)) for x in inputs), strict=True)
        return torch.cat([formula(*part, (7, 0), 0.2, 5.0, slopes) for part in parts])

    assert_matches(ours, reference, normal(device, *[(66, 4, D) if varlen else (2, 33, 4, D)] * 3))


@on_devices
def test_causal_is_bottom_right_and_an_empty_row_has_infinite_lse(device):
    inputs = normal(device, (1, 9, 4, D), (1, 5, 2, D), (1, 5, 2, D))
    assert_matches(partial(fa.flash_attn_func, causal=True), partial(formula, window=(None, 0)), inputs)
    _, lse, weights = fa.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    assert (lse[:, :, :4] == torch.inf).all()
    assert lse[:, :, 4:].isfinite().all()
    assert weights.numel() == 0


@on_devices
@pytest.mark.parametrize("varlen", [False, True])
def test_the_weights_show_what_dropout_dropped(device, varlen):
    inputs = normal(device, (2, 30, 4, D), (2, 140, 2, D), (2, 140, 2, D))
    slopes = torch.rand(2, 4, device=device) / 20

    def call(*tensors):
        torch.manual_seed(5)
        options = {"window_size": torch.tensor([120, 3]), "alibi_slopes": slopes, "return_attn_probs": True}
        if not varlen:
            return fa.flash_attn_func(*tensors, 0.25, **options)
        cu = ints([0, 30, 60], device), ints([0, 140, 280], device)
        o, *rest = fa.flash_attn_varlen_func(*(x.flatten(0, 1) for x in tensors), *cu, 30, 140, 0.25, **options)
        return o.unflatten(0, (2, 30)), *rest

    weights = call(*inputs)[2][:, :, :30, :140].float()
    assert ((weights < 0).sum() / (weights != 0).sum()).item() == pytest.approx(0.25, abs=0.02)
    reference = partial(formula, window=(120, 3), slopes=slopes)
    assert_matches(lambda *x: call(*x)[0], partial(reference, factors=(weights > 0) / 0.75), inputs)
    one_hot = torch.eye(140, device=device)[:, None].expand(2, 140, 2, 140)
    exact = reference(inputs[0].float(), inputs[1].float(), one_hot).transpose(1, 2)
    torch.testing.assert_close(weights.abs(), exact / exact.amax(-1, keepdim=True), atol=4e-3, rtol=0)


def rotated(x, cos, sin, positions, interleaved):
    """As a product of complex numbers. x is [tokens, heads, dim]."""
    half = cos.shape[1]
    head = x[..., : 2 * half].double()
    pairs = head.unflatten(-1, (half, 2)) if interleaved else head.unflatten(-1, (2, half)).mT
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turn)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


@on_devices
@pytest.mark.parametrize("layout", ["plain", "rows", "leftpad", "rows leftpad", "head-major leftpad", "paged"])
@pytest.mark.parametrize(("causal", "rotary"), [(True, None), (True, "interleaved"), (False, "halves")])
def test_kvcache(device, layout, causal, rotary):
    lengths, new, capacity = [37, 6, 61], 3, 64
    rows = [4, 0, 2] if "rows" in layout else [0, 1, 2]
    starts = [5, 6, 0] if "leftpad" in layout else [0, 0, 0]
    q, k, v, *caches = normal(
        device, (3, new, 4, D), *[(3, new, 2, D)] * 2, *[(max(rows) + 1, 64, 2, D)] * 2, grad=False
    )
    for cache, (row, start, length) in itertools.product(caches, zip(rows, starts, lengths, strict=True)):
        cache[row, :start] = cache[row, length:] = torch.nan
    angles = torch.rand(capacity, 16, device=device) * 6
    cos, sin = (angles.cos().to(q.dtype), angles.sin().to(q.dtype)) if rotary else (None, None)

    expected, queries = [cache.clone() for cache in caches], q.clone()
    for b, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        slots = list(range(length, length + new))
        expected[0][row, slots], expected[1][row, slots] = k[b], v[b]
        if rotary:
            expected[0][row, slots] = rotated(k[b], cos, sin, slots, rotary == "interleaved")
            queries[b] = rotated(q[b], cos, sin, slots if causal else [length] * new, rotary == "interleaved")

    table = None
    if layout == "paged":
        order = torch.randperm(12, device=device)
        caches = [cache.view(12, 16, 2, D)[order] for cache in caches]
        table = order.argsort().int().view(3, 4)
    if "head-major" in layout:
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    indices = [ints(x, device) if name in layout else None for name, x in (("rows", rows), ("leftpad", starts))]
    o = fa.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        cos,
        sin,
        ints(lengths, device),
        *indices,
        table,
        None,
        causal,
        (-1, -1),
        0.0,
        rotary != "halves",
    )

    def reference(q, k, v):
        spans = [(row, slice(start, end + new)) for row, start, end in zip(rows, starts, lengths, strict=True)]
        return torch.stack(
            [formula(x, k[s], v[s], (None, 0 if causal else None)) for x, s in zip(q, spans, strict=True)]
        )

    assert_matches(lambda *_: o, reference, [queries, *expected])
    for cache, wanted in zip(caches, expected, strict=True):
        torch.testing.assert_close(cache if table is None else cache[table].flatten(1, 2), wanted, equal_nan=True)


@on_devices
def test_reading_a_cache_without_appending(device):
    q, k, v = normal(device, (2, 1, 4, D), (2, 32, 2, D), (2, 32, 2, D), grad=False)
    assert_matches(fa.flash_attn_with_kvcache, formula, [q, k, v])

    def first_20(q, k, v):
        return formula(q, k[:, :20], v[:, :20])

    assert_matches(partial(fa.flash_attn_with_kvcache, cache_seqlens=20), first_20, [q, k, v])
    assert_matches(lambda q, *_: fa.flash_attn_with_kvcache(q, k, v), formula, [q[:1], k[:1], v[:1]])
    lengths = ints([0, 1, 2], device), ints([0, 20, 40], device), 1, 20
    paged = fa.flash_attn_varlen_func(q[:, 0], k, v, *lengths, block_table=ints([[0], [1]], device))
    assert_matches(lambda *_: paged[:, None], first_20, [q, k, v])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": ints([3, 7], "cpu")}, "cache_seqlens holds 7, but it must be from 0 to 6"),
        ({"cache_seqlens": -1}, "cache_seqlens holds -1"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"cache_seqlens": torch.tensor([1, 1])}, "cache_seqlens is torch.int64"),
        ({"cache_batch_idx": ints([0, 2], "cpu")}, "cache_batch_idx holds 2"),
        ({"block_table": ints([[0], [-1]], "cpu")}, "block_table holds -1"),
        ({"block_table": ints([[7, 1], [0, 1]], "cpu"), "cache_seqlens": 9}, "block_table holds 7"),
        ({"window_size": (2.7, 0)}, "bounds must be integers"),
        ({"v": None}, "v is a <class 'NoneType'>"),
        ({"k": torch.ones(2, 2, 1, D)}, r"k has the shape \(2, 2, 1, 64\), but it must be \[2, tokens, 2, 64\]"),
        ({"rotary_cos": torch.ones(2, 8), "rotary_sin": torch.ones(2, 8)}, "rotary_cos has no more rows"),
        ({"rotary_cos": torch.ones(8, 8)}, "rotary_sin"),
        ({"softmax_scale": float("nan")}, "scale"),
        ({"window_size": 5}, "window_size is 5"),
    ],
)
def test_bad_input_leaves_the_cache_alone(change, message):
    new, cache = torch.ones(2, 2, 2, D), torch.zeros(2, 8, 2, D)
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(new, cache, cache, **{"k": new, "v": new, "cache_seqlens": 1} | change)
    assert not cache.any()


def test_a_declined_call_leaves_the_cache_alone():
    new, cache = torch.ones(2, 2, 2, 24), torch.zeros(2, 8, 2, 24)
    declined = replace(regard.explain(new, cache, cache), engine=None, _text="no engine")
    with mock.patch("regard._ops.engine_checks.explain", return_value=declined), pytest.raises(NotImplementedError):
        fa.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=1)
    assert not cache.any()


@pytest.mark.parametrize(
    "given", [{"block_table": [[0, -1]]}, {"cache_batch_idx": [-1]}, {"cache_seqlens": [-1]}], ids=lambda x: min(x)
)
@torch.no_grad()
def test_a_negative_place_that_the_host_does_not_read_is_not_written(given):
    """Compiled code reads no values before the append, as on a GPU."""
    new, cache = torch.ones(1, 1, 2, D), torch.zeros(2, 4 if "block_table" in given else 8, 2, D)
    options = {name: ints(values, "cpu") for name, values in ({"cache_seqlens": [4]} | given).items()}
    compiled = torch.compile(fa.flash_attn_with_kvcache, backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"\] is -1; it must be"):
        compiled(new, cache, cache, new, new, **options)
    assert not cache.any()
    options = {name: x.abs() for name, x in options.items()}
    with pytest.raises(RuntimeError, match="heads"):
        compiled(torch.ones(1, 1, 3, D), cache, cache, new, new, **options)
    assert not cache.any()
    o = compiled(new, cache, cache, new, new, **options)
    assert cache.sum() == new.sum()
    assert torch.equal(o, fa.flash_attn_with_kvcache(new, cache, cache, new, new, **options))


def test_unused_table_entries_may_hold_anything():
    new, cache = torch.ones(1, 1, 2, D), torch.zeros(2, 4, 2, D)
    fa.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=3, block_table=ints([[1, -1]], "cpu"))
    assert cache[1, 3].all()


@on_devices
def test_varlen_without_max_lengths_and_with_pages(device):
    q, k, v = normal(device, *[(16, 2, D)] * 3)
    lengths = *[ints([0, 16], device)] * 2, None, None
    assert_matches(lambda *x: fa.flash_attn_varlen_func(*x, *lengths), formula, [q, k, v])
    o = fa.flash_attn_varlen_func(q, k[None], v[None], *lengths, block_table=ints([[0]], device))
    assert_matches(lambda *_: o.detach(), formula, [x.detach() for x in (q, k, v)])
    with pytest.raises(NotImplementedError, match="no backward with block_table"):
        (o + q).sum().backward()
