"""Masks that broke other attention libraries."""

import mmap

import pytest
import torch

import regard
from regard import Mask
from tests.masks.support import assert_attends, causal, check, documents, inputs, pairs_of


def test_one_token_past_a_block():
    q, k, v = inputs(1, 1025, 1025, heads=1)
    check(Mask.from_function(causal, None, None, 1025, 1025), q, k, v, pairs_of(causal, 1, 1, 1025, 1025))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_no_read_past_a_captured_tensor(tmp_path):
    """It ends with its file, so a read of the next page would kill the process."""
    tokens, size = 2046, 4 * mmap.PAGESIZE
    with (tmp_path / "ids").open("w+b") as file:
        file.truncate(2 * size)
        memory = mmap.mmap(file.fileno(), 2 * size)
        file.truncate(size)
    ids = torch.frombuffer(memory, dtype=torch.int32, count=tokens, offset=size - 4 * tokens)
    ids.copy_(torch.arange(tokens) // 300)
    q, k, v = inputs(1, tokens, tokens, heads=1)
    seen = pairs_of(documents(ids), 1, 1, tokens, tokens)
    check(Mask.from_function(documents(ids), None, None, tokens, tokens), q, k, v, seen)
    assert Mask.from_function(lambda b, h, q, k: ids[q + 2**40] == 6, None, None, tokens, tokens).density() == 1


def test_a_mask_for_more_keys_is_refused_or_cropped_for_every_sample():
    def fn(b, h, q, k):
        return (k + b) % 3 != 0

    (q, k, v), mask = inputs(2, 100, 100), Mask.from_function(fn, 2, None, 100, 300)
    with pytest.raises(ValueError, match=r"mask.seq_kv is 300; it must be the call's, which is 100"):
        regard.attention(q, k, v, mask=mask)
    offsets = torch.tensor([0, 100, 200], dtype=torch.int32)
    o = regard.attention(q, k.flatten(0, 1), v.flatten(0, 1), mask=mask, cu_seqlens_kv=offsets)
    assert_attends(o, q, k, v, pairs_of(fn, 2, 1, 100, 100))


@pytest.mark.parametrize("planes", [(1, 1), (3, 1), (1, 4), (3, 4)])
def test_an_axis_of_size_1_broadcasts(planes):
    seen = torch.rand(*planes, 70, 90) < 0.5
    check(Mask.from_dense(seen), *inputs(3, 70, 90, heads=4, heads_kv=2), seen)


def test_a_decoding_query_sees_its_position():
    def fn(b, h, q, k):
        return (k <= q) & ((k + b) % 5 != 0)

    (q, k, v), whole = inputs(4, 1, 200), pairs_of(fn, 4, 1, 200, 200)
    position = torch.tensor([99, 0, 198, 63], dtype=torch.int32)
    mask = Mask.from_function(fn, 4, None, 1, 200, q_offset=position)
    for _ in range(2):
        check(mask, q, k, v, whole[torch.arange(4), :, position, None])
        position += 1
        mask.update()
    for offset in (128, torch.tensor(128)):
        check(Mask.from_function(fn, 4, None, 64, 200, q_offset=offset), *inputs(4, 64, 200), whole[:, :, 128:192])


def test_a_function_of_the_batch_index_never_lends_one_sample_to_all():
    def fn(b, h, q, k):
        return k < torch.tensor([5, 50])[b]

    with pytest.raises(ValueError, match="batch is None, but the mask function reads that index"):
        Mask.from_function(fn, None, None, 70, 70)
    with pytest.raises(ValueError, match="heads is None, but the mask function reads that index"):
        Mask.from_function(lambda b, h, q, k: k > h, None, None, 70, 70)
    with pytest.raises(ValueError, match="depends on the batch index"):
        regard.attention(*inputs(2, 70, 70), mask=Mask.from_function(fn, 1, None, 70, 70))


@pytest.mark.parametrize("rows", [1, 100])
def test_heads_that_share_keys_keep_their_own_blocks(rows):
    chosen = torch.randint(-1, 20, (2, 8, -(-rows // 64), 3))
    seen = (chosen[..., None] == torch.arange(1280) // 64).any(3)[:, :, torch.arange(rows) // 64]
    check(Mask.from_blocks(chosen, (64, 64), rows, 1280), *inputs(2, rows, 1280, heads=8, heads_kv=4, dim=32), seen)


def test_the_bits_depend_on_neither_the_source_nor_the_pages():
    (q, k, v), seen = inputs(1, 320, 320), pairs_of(causal, 1, 1, 320, 320)
    row = torch.arange(320).view(1, 1, -1, 1)
    masks = (
        Mask.from_function(causal, None, None, 320, 320),
        Mask.from_dense(seen),
        Mask.from_intervals(torch.cat([0 * row, row // 2], 3), torch.cat([row // 2, row + 1], 3), 320),
        Mask.from_blocks(torch.where(seen, torch.arange(320), -1).flip(3), (1, 1), 320, 320),
    )
    results = [regard.attention(q, k, v, mask=mask) for mask in masks]
    for mask in masks[:2]:
        table = torch.randperm(20, dtype=torch.int32)
        pages = (x.detach().view(20, 16, 2, 16)[table.argsort()] for x in (k, v))
        used = torch.tensor([320], dtype=torch.int32)
        results.append(regard.attention(q.detach(), *pages, mask=mask, page_table=table[None], seqlens_kv=used))
    assert all(torch.equal(o, results[0]) for o in results)
    assert_attends(results[0], q, k, v, seen)


def test_an_array_whose_offsets_pass_2_31():
    memory = mmap.mmap(-1, 2**32 + 100, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    far = torch.frombuffer(memory, dtype=torch.bool).as_strided((1, 1, 3, 100), (0, 0, 2**31, 1))
    seen = far.copy_(torch.rand(far.shape) < 0.5).clone(memory_format=torch.contiguous_format)
    for mask in (Mask.from_dense(far), Mask.from_function(lambda b, h, q, k: far[0, 0, q, k], None, None, 3, 100)):
        check(mask, *inputs(1, 3, 100), seen)


@pytest.mark.timeout(60)
def test_a_long_document_mask_costs_by_its_blocks():
    """Pair by pair, this would take 80 GB, and minutes for each of the build, the forward and the backward."""
    tokens, size = 800_000, 100
    mask = Mask.from_function(documents(torch.arange(tokens) // size), None, None, tokens, tokens)
    assert mask.nbytes < 300e6
    assert mask.density() == size / tokens
    q, k, v = inputs(1, tokens, tokens, heads=1, dim=4)
    apart = regard.attention(*(x.view(-1, size, 1, 4) for x in (q, k, v))).view(q.shape)
    results = ((o, *torch.autograd.grad(o, (q, k, v), v)) for o in (regard.attention(q, k, v, mask=mask), apart))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 2, 7, 12])
def test_packed_requests_that_fill_no_cell(batch):
    seen, (q, k, _) = torch.rand(batch, 1, 37, 54) < 0.5, inputs(batch, 37, 54, dim=192)
    v = inputs(batch, 37, 54, dim=128)[2]
    offsets = {"cu_seqlens_q": 37, "cu_seqlens_kv": 54}
    offsets = {name: torch.arange(batch + 1, dtype=torch.int32) * length for name, length in offsets.items()}
    o = regard.attention(*(x.flatten(0, 1) for x in (q, k, v)), mask=Mask.from_dense(seen), **offsets)
    assert_attends(o.unflatten(0, (batch, 37)), q, k, v, seen)


def test_a_draft_tree_under_a_window_that_counts_from_each_depth():
    prefix, depth = torch.tensor([150, 20]), torch.tensor([0, 1, 1, 2, 2])
    ancestors = torch.eye(5, dtype=torch.bool)
    ancestors[:, 0] = ancestors[3, 1] = ancestors[4, 2] = True

    def fn(b, h, q, k):
        node = (k - prefix[b]).clamp(0, 4)
        position = torch.where(k < prefix[b], k, prefix[b] + depth[node])
        return ((k < prefix[b]) | ancestors[q, node]) & (prefix[b] + depth[q] - position < 64)

    seen = pairs_of(fn, 2, 1, 5, 155) & (torch.arange(155) < prefix.view(2, 1, 1, 1) + 5)
    assert seen[0, 0].sum(1).tolist() == [64] * 5
    check(Mask.from_function(fn, 2, None, 5, 155), *inputs(2, 5, 155), seen, seqlens_kv=prefix.int() + 5)


def test_drafts_that_see_only_their_prefix():
    q, k, v = inputs(1, 8, 108)
    end = torch.full((1, 1, 8, 1), 100)
    o = regard.attention(q, k, v, mask=Mask.from_intervals(torch.zeros_like(end), end, 108))
    torch.testing.assert_close(o, torch.cat([regard.attention(q[:, [i]], k[:, :100], v[:, :100]) for i in range(8)], 1))
