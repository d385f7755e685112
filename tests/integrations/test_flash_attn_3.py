"""What install() offers as flash_attn_interface and flash_attn.bert_padding."""

import itertools
from functools import partial

import pytest
import torch

import regard
from regard.flash_attn import _bert_padding as padding
from regard.flash_attn import _v3 as fa3
from tests.integrations.support import assert_matches, formula, normal, on_devices
from tests.integrations.test_flash_attn import D, ints, rotated

NO_DESCALES = (None, None, None)
reference = partial(formula, window=(7, 0), scale=0.2, softcap=5.0)


@on_devices
@pytest.mark.parametrize("packing", ["none", "qkv", "heads"])
def test_dense_arguments_by_position(device, packing):
    def ours(q, k, v):
        scores = (*NO_DESCALES, (7, -1), 0, 5.0)
        if packing == "none":
            return fa3.flash_attn_func(q, k, v, 0.2, True, None, *scores, 1, None, True, 0, False)
        qkv = torch.stack((q, k, v), 2) if packing == "qkv" else torch.cat((q, k, v), 2)
        return fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, *scores, True, 4, 0, False)

    kv_shape = (2, 33, 4 if packing == "qkv" else 2, D)
    assert_matches(ours, reference, normal(device, (2, 33, 4, D), kv_shape, kv_shape))


@on_devices
def test_varlen_arguments_by_position(device):
    offsets_q, offsets_k, used_q, used_k = [0, 20, 21, 40], [0, 30, 35, 66], [17, 1, 19], [30, 2, 25]

    def ours(*tensors):
        lengths = ints(offsets_q, device), ints(offsets_k, device), 20, 31, ints(used_q, device), ints(used_k, device)
        tail = (0.2, True, None, *NO_DESCALES, (7, -1), 0, 5.0, 1, None, True, 0, False)
        return fa3.flash_attn_varlen_func(*tensors, *lengths, *tail)

    def expected(q, k, v):
        o = torch.zeros_like(q)
        for i, j, queries, keys in zip(offsets_q, offsets_k, used_q, used_k, strict=False):
            o[i : i + queries] = reference(q[i : i + queries], k[j : j + keys], v[j : j + keys])
        return o

    assert_matches(ours, expected, normal(device, (40, 4, D), (66, 2, D), (66, 2, D)))


@on_devices
def test_the_lse_is_one_of_two_results_and_minus_infinity_for_an_empty_row(device):
    q, k, v = normal(device, (1, 9, 2, D), (1, 5, 2, D), (1, 5, 2, D), grad=False)
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) / 8
    expected = scores.masked_fill(torch.ones(9, 5, device=device).triu(-3).bool(), -torch.inf).logsumexp(-1)
    options, offsets = {"causal": True, "return_attn_probs": True}, (ints([0, 9], device), ints([0, 5], device))
    _, dense = fa3.flash_attn_func(q, k, v, **options)
    _, packed = fa3.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 9, 5, **options)
    _, no_offsets = fa3.flash_attn_varlen_func(q, k, v, None, None, None, None, **options)
    _, cached, *partial_results = fa3.flash_attn_with_kvcache(q, k, v, causal=True, return_softmax_lse=True)
    for lse in (dense, packed[None], no_offsets, cached):
        torch.testing.assert_close(lse, expected, atol=1e-3, rtol=0)
    assert [x.numel() for x in partial_results] == [0, 0]


def test_each_descale_goes_to_its_tensor():
    tensors = [regard.quantize(x)[0] for x in torch.randn(3, 2, 20, 2, D)]
    descales = [*torch.rand(2, 2, 2) / 50, torch.tensor(0.01).expand(2, 2)]
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    exact = formula(*(x.float() * descale[:, None, :, None] for x, descale in zip(tensors, descales, strict=True)))
    offsets = ints([0, 20, 40], "cpu")
    for o in (
        fa3.flash_attn_func(*tensors, **options),
        fa3.flash_attn_qkvpacked_func(torch.stack(tensors, 2), **options),
        fa3.flash_attn_varlen_func(*(x.flatten(0, 1) for x in tensors), offsets, offsets, 20, 20, **options),
        fa3.flash_attn_with_kvcache(*tensors, **options),
    ):
        assert o.dtype == torch.bfloat16
        torch.testing.assert_close(o.float().view_as(exact), exact, atol=0.05, rtol=0.05)


@on_devices
def test_kvcache_arguments_by_position(device):
    lengths, starts, rows = [37, 6], [3, 50], [1, 0]
    q, k, v, *caches = normal(device, (2, 3, 4, D), *[(2, 3, 2, D)] * 2, *[(2, 64, 2, D)] * 2, grad=False)
    angles = torch.rand(64, 16, device=device) * 6
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    expected, queries = [cache.clone() for cache in caches], q.clone()
    for b, (row, length, start) in enumerate(zip(rows, lengths, starts, strict=True)):
        turn = partial(rotated, cos=cos, sin=sin, positions=list(range(start, start + 3)), interleaved=False)
        queries[b], expected[0][row, length : length + 3] = turn(q[b]), turn(k[b])
        expected[1][row, length : length + 3] = v[b]

    layout = (ints(lengths, device), None, None, ints(rows, device)[:, None], None, None, None, ints(starts, device))
    tail = (*NO_DESCALES, 0.2, True, (7, -1), 0, 5.0, False, None, 0, None, 0, False)
    o = fa3.flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, *layout, *tail)

    def each_row(q, k, v):
        spans = [(row, slice(length + 3)) for row, length in zip(rows, lengths, strict=True)]
        return torch.stack([reference(x, k[span], v[span]) for x, span in zip(q, spans, strict=True)])

    assert_matches(lambda *_: o, each_row, [queries, *expected])
    torch.testing.assert_close(caches, expected)


@on_devices
@pytest.mark.parametrize("layout", [None, "page_table", "cache_batch_idx", "cache_leftpad"])
def test_packed_queries_over_a_cache(device, layout):
    counts, lengths = [5, 1, 12], [9, 40, 30]
    rows = [2, 0, 1] if layout in ("page_table", "cache_batch_idx") else [0, 1, 2]
    starts = [2, 0, 7] if layout == "cache_leftpad" else [0, 0, 0]
    values = {"page_table": [[row] for row in rows], "cache_batch_idx": rows, "cache_leftpad": starts}
    options = {layout: ints(values[layout], device)} if layout else {}
    options |= {"cache_seqlens": ints(lengths, device), "max_seqlen_q": 12, "causal": True}
    options["cu_seqlens_q"] = ints([0, *itertools.accumulate(counts)], device)

    def each_row(q, k, v):
        spans = zip(q.split(counts), rows, map(slice, starts, lengths), strict=True)
        return torch.cat([formula(x, k[row, span], v[row, span], (None, 0)) for x, row, span in spans])

    inputs = normal(device, (18, 4, D), (4, 48, 2, D), (4, 48, 2, D), grad=False)
    assert_matches(partial(fa3.flash_attn_with_kvcache, **options), each_row, inputs)


def test_what_regard_lacks_is_refused_by_name():
    x, cache, offsets = torch.randn(1, 4, 2, D), torch.zeros(1, 8, 2, D), ints([0, 4], "cpu")
    append = partial(fa3.flash_attn_with_kvcache, x, cache, cache, x, x, cache_seqlens=0)
    packed = partial(fa3.flash_attn_varlen_func, x[0], x[0], x[0], offsets, offsets, 4, 4)
    for call in (partial(fa3.flash_attn_func, x, x, x), packed, append):
        for name, value in (("qv", x), ("attention_chunk", 2)):
            with pytest.raises(NotImplementedError, match=name):
                call(**{name: value})
    for name in ("cu_seqlens_q", "cu_seqlens_k_new"):
        with pytest.raises(NotImplementedError, match=name):
            append(**{name: offsets})
    with pytest.raises(ValueError, match="rotary_seqlens holds -1"):
        append(rotary_cos=torch.ones(8, 8), rotary_sin=torch.ones(8, 8), rotary_seqlens=ints([-1], "cpu"))
    assert not cache.any()
    with pytest.raises(NotImplementedError, match="attention_chunk"):
        fa3.flash_attn_qkvpacked_func(torch.stack((x, x, x), 2), attention_chunk=2)
    for heads in (None, 1, 2):
        with pytest.raises(ValueError, match=f"num_heads_q is {heads}"):
            fa3.flash_attn_qkvpacked_func(x, num_heads_q=heads)


@on_devices
def test_unpadding_and_padding(device):
    (x,) = normal(device, (3, 4, 2, 8))
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]], device=device)
    packed, indices, offsets, longest, used = padding.unpad_input(x, mask)
    assert torch.equal(packed, x[mask.bool()])
    assert (indices.tolist(), offsets.tolist(), used.tolist()) == ([1, 2, 8, 9, 11], [0, 2, 2, 5], [2, 0, 3])
    assert (offsets.dtype, used.dtype, type(longest), longest) == (torch.int32, torch.int32, int, 3)
    assert_matches(
        lambda x: padding.pad_input(padding.unpad_input(x, mask)[0], indices, 3, 4),
        lambda x: x * mask[..., None, None],
        [x],
    )
    rows, whole = padding.index_first_axis_residual(x.flatten(0, 1), indices)
    assert torch.equal(rows, packed)
    assert torch.equal(whole, x.flatten(0, 1))

    packed, _, offsets, longest, used = padding.unpad_input(x, mask, 1 - mask)
    assert (len(packed), offsets.tolist(), longest, used.tolist()) == (12, [0, 4, 8, 12], 4, [2, 0, 3])

    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0], [1, 0, 0, 0]], device=device)
    packed, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7, 8], [0, 1, 3, 7, 8], 4)
    assert torch.equal(packed, x.flatten(0, 1)[indices])
    with pytest.raises(ValueError, match=r"the mask has the shape \(3, 3\)"):
        padding.unpad_input(x, mask[:, :3])
