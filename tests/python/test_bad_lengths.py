"""Lengths that the host does not read: on a GPU, and in compiled code."""

import pytest
import torch

import regard
from regard import flash_attn
from tests.integrations.support import on_devices
from tests.python.support import lengths, normal

EARLIER = "in an earlier call on this GPU, "


def packed(qkv, offsets):
    return regard.attention(*qkv.unbind(1), causal=True, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)


def assert_told_once(words):
    q = normal("cuda", 1, 40, 2, 64)[0]
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=EARLIER + words):
        regard.attention(q, q, q)
    assert regard.attention(q, q, q).isfinite().all()


@pytest.mark.gpu
def test_offsets_that_fall_give_nan_and_then_an_error():
    qkv = normal("cuda", 600, 3, 2, 64)[0]
    assert packed(qkv, lengths("cuda", 0, 600, 0, 600, 0)).isnan().all()
    assert_told_once(r"cu_seqlens_q\[2\] is 0; it must be from 600 to 600")


@pytest.mark.gpu
def test_the_backward_and_a_merge_are_told_too():
    qkv, offsets = normal("cuda", 600, 3, 2, 64, grad=True)[0], lengths("cuda", 0, 100, 601)
    o = packed(qkv, offsets)
    assert o[:100].isfinite().all() and o[100:].isnan().all()
    with pytest.raises(ValueError, match=EARLIER + r"cu_seqlens_q\[2\] is 601"):
        torch.autograd.grad(o, qkv, torch.ones_like(o), retain_graph=True)
    (gradient,) = torch.autograd.grad(o, qkv, torch.ones_like(o))
    assert gradient[:100].isfinite().all() and gradient[100:].isnan().all()
    part = o.detach(), torch.zeros(2, 600, device="cuda")
    with pytest.raises(ValueError, match=EARLIER + r"cu_seqlens_q\[2\] is 601"):
        regard.merge(*part, *part)
    regard.merge(*part, *part)


@pytest.mark.gpu
def test_each_bad_replay_is_reported():
    q, cache = normal("cuda", 2, 1, 4, 64)[0], normal("cuda", 6, 16, 2, 64)[0]
    table, used = lengths("cuda", 0, 1, 2, 3, 4, 5).view(2, 3), lengths("cuda", 40, 40)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = regard.attention(q, cache, cache, page_table=table, seqlens_kv=used)
    graph.replay()
    right = o.clone()
    for page in (6, 6, -1):
        table[1, 2] = page
        graph.replay()
        assert torch.equal(o[0], right[0]) and o[1].isnan().all()
        assert_told_once(rf"page_table\[1, 2\] is {page}")
    table[1, 2] = 5
    graph.replay()
    assert torch.equal(o, right)
    regard.attention(q, q, q)


LEFTPAD = {"cache_seqlens": (8, 8, 8), "cache_leftpad": (1, 2, 3)}


@on_devices
@pytest.mark.parametrize(
    "change",
    [
        {"cache_seqlens": (8, 9, 8)},
        {"cache_seqlens": (8, -1, 8)},
        {"cache_leftpad": (1, -1, 3), "cache_seqlens": (7, 8, 8)},
        {"cache_leftpad": (1, 9, 3)},
        {"cache_seqlens": (8, 9, 8), "cache_batch_idx": (2, 1, 0)},
        {"cache_batch_idx": (2, 2**29, 0)},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_bad_place_in_a_left_padded_cache_is_reported(device, change):
    """Each of these names tokens that lie in the cache, but in another row."""
    q, cache = normal(device, 3, 1, 2, 64)[0], normal(device, 3, 8, 2, 64)[0]
    options = {name: lengths(device, *values) for name, values in (LEFTPAD | change).items()}
    if device == "cpu":
        torch.compiler.reset()
        with pytest.raises(ValueError, match=r"seqlens_kv\[1\] is -1"):
            torch.compile(flash_attn.flash_attn_with_kvcache, backend="eager", fullgraph=True)(
                q, cache, cache, **options
            )
        return
    o = flash_attn.flash_attn_with_kvcache(q, cache, cache, **options)
    assert o[1].isnan().all() and o[::2].isfinite().all()
    assert_told_once(r"seqlens_kv\[1\] is -1")


@on_devices
@pytest.mark.parametrize(
    ("length", "page", "words"),
    [(-1, 3, r"seqlens_kv\[1\] is -1"), (7, 3, r"seqlens_kv\[1\] is 9"), (4, 6, r"page_table\[1, 1\] is 6")],
)
@torch.no_grad()
def test_an_append_skips_a_bad_place_and_writes_the_others(device, length, page, words):
    new, cache = normal(device, 3, 2, 2, 64)[0], normal(device, 6, 4, 2, 64)[0]
    table, wanted = lengths(device, 0, 1, 2, page, 4, 5).view(3, 2), cache.clone()
    wanted[0, 1:3], wanted[5, 2:] = new[0], new[2]
    arguments = new, cache, cache, new, new
    options = {"cache_seqlens": lengths(device, 1, length, 6), "block_table": table}
    if device == "cpu":
        torch.compiler.reset()
        with pytest.raises(ValueError, match=words):
            torch.compile(flash_attn.flash_attn_with_kvcache, backend="eager", fullgraph=True)(*arguments, **options)
    else:
        o = flash_attn.flash_attn_with_kvcache(*arguments, **options)
        assert o[1].isnan().all() and o[::2].isfinite().all()
        assert_told_once(words)
    assert torch.equal(cache, wanted)
