"""Inputs that broke the score functions of other libraries."""

import mmap

import pytest
import torch

import regard
from tests.scores.support import ENGINES, check, inputs, normal, plain


def test_rows_and_keys_past_the_end_contribute_nothing():
    seen = torch.ones(1, 1, 1025, 1025, dtype=torch.bool).tril()
    check(*inputs(1, 1025, 1025, heads=1), lambda s, b, h, q, k: s + (q - k), seen=seen, engines=["cpu"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_is_not_finite_where_hidden_or_padded_does_no_harm(dtype):
    """The scores of a panel's unused lanes are 0, and so may be those of padding."""
    q, k, v = (x.detach().abs().add(1).requires_grad_() for x in inputs(2, 37, 37, dtype=dtype))
    table, used = normal(74), torch.tensor([37, 20], dtype=torch.int32)

    def fn(score, b, h, q, k):
        return -(score * (q - k + 1)).log() * table[q - k].exp() + score / score

    check(q, k, v, fn, [table], causal=True, dropout_p=0.2, seqlens_q=used, seqlens_kv=used)


def test_a_tensor_of_no_axes_gets_the_sum_over_visible_scores():
    gain = torch.tensor(0.7, requires_grad=True)
    check(*inputs(2, 130, 130), lambda s, b, h, q, k: s * gain, [gain], causal=True)


def test_a_table_gets_nothing_from_hidden_places():
    table, through = normal(2 * 90 - 1), torch.arange(90) // 7
    q, k, v = inputs(1, 90, 90)
    check(q, k, v, lambda s, b, h, q, k: s + table[through[q] - through[k]] * table[k], [table], causal=True)
    for engine in ENGINES:
        o = regard.attention(q, k, v, score=lambda s, b, h, q, k: s + table[q - k + 89], window=(9, 0), engine=engine)
        assert torch.autograd.grad(o.square().sum(), table)[0].nonzero().flatten().tolist() == list(range(89, 99))


def test_gradients_have_the_same_bits_on_any_threads():
    """The dense tensor is large enough to take its terms in place."""
    table, dense, slopes = normal(2, 1100), normal(530, 530), torch.full((2,), 0.01, requires_grad=True)
    q, k, v = inputs(2, 530, 530)
    before, found = torch.get_num_threads(), []

    def fn(score, b, h, q, k):
        return score * dense[k, q].tanh() + table[h, q - k]

    check(q, k, v, fn, [table, dense], ["cpu"], window=(100, 30))
    try:
        for threads in (1, 3, 4):
            torch.set_num_threads(threads)
            o = regard.attention(q, k, v, score=fn, alibi_slopes=slopes, window=(100, 30))
            found.append(torch.autograd.grad(o.square().sum(), (q, k, table, dense, slopes)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_offsets_of_a_captured_tensor_have_64_bits(engine):
    """Only the pages that are touched exist."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = torch.frombuffer(mmap.mmap(-1, 2**35, mmap.MAP_PRIVATE | no_reserve), dtype=torch.float32)
    bias, corner = memory.view(16, 32, 4096, 4096), normal(2, 20, 20, grad=False)
    bias[15, 30:, :20, :20] = corner
    q, k, v = inputs(1, 20, 20)
    o = regard.attention(q, k, v, score=lambda s, b, h, q, k: s + bias[15 - b, h + 30, q, k], engine=engine)
    torch.testing.assert_close(o, plain(q, k, v, None, bias=corner)[0].float())


@pytest.mark.parametrize("packed", [False, True])
def test_a_tensor_that_is_too_short_is_refused(packed):
    table, (q, k, v) = normal(19), inputs(1, 20, 20)
    offsets = torch.tensor([0, 20], dtype=torch.int32)
    given = {"q": q[0], "cu_seqlens_q": offsets} if packed else {"q": q}
    with pytest.raises(ValueError, match="of size 19, by each of the 20 queries"):
        regard.attention(**given, k=k, v=v, score=lambda s, b, h, q, k: s + table[q])
