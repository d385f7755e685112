"""Score functions and regard.flex under torch.compile and torch.export."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as theirs
from torch.utils.checkpoint import checkpoint

import regard
from regard import flex
from tests.scores.support import inputs, normal
from tests.scores.test_declines import StraightThrough


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(function, compiled, *args):
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    results = function(*args), compiled(*args)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x[0].square().sum(), leaves) for x in results))


def learned(q, k, v, table, gain, slopes, reach):
    def fn(score, b, h, q, k):
        score = F.gelu(score * gain) + table[h, (q - k).clamp(-9, 9)].sigmoid() * 2 ** (-h / 2)
        return torch.where(q - k < reach, score, -math.inf)

    return regard.attention(q, k, v, score=fn, alibi_slopes=slopes, causal=True, return_lse=True, return_max_logit=True)


def test_new_lengths_numbers_tensors_and_closures_compile_nothing():
    compiled, stance = torch.compile(learned, fullgraph=True, dynamic=True), "default"
    for seed in range(10):
        tokens, captured = 40 + 13 * seed, (normal(3, 19, seed=seed), normal(seed=seed), normal(3, seed=seed))
        with torch.compiler.set_stance(stance):
            assert_same(learned, compiled, *inputs(2 + seed % 2 * 2, tokens, tokens, heads=3), *captured, 7 + seed)
        stance = "fail_on_recompile"


def test_a_function_with_no_tensors_and_a_call_with_no_function():
    def attend(q, k, v):
        o = regard.attention(q, k, v, score=lambda s, b, h, q, k: s.tanh())
        return regard.attention(o, k, v, return_max_logit=True)

    assert_same(attend, torch.compile(attend, fullgraph=True, backend="aot_eager"), *inputs(1, 20, 20))


@pytest.mark.filterwarnings("ignore")
def test_a_backward_of_ones_own_is_not_lost():
    def attend(q, k, v):
        return regard.attention(q, k, v, score=lambda s, b, h, q, k: StraightThrough.apply(s))

    with pytest.raises(NotImplementedError, match=r"within an autograd\.Function"):
        torch.compile(attend, backend="aot_eager")(*inputs(1, 20, 20))


def test_a_checkpoint_with_both_functions_is_one_graph_with_dynamic_sizes():
    ids = torch.arange(40) // 15

    def layer(x, table):
        mask = flex.create_block_mask(lambda b, h, q, k: ids[q] + b >= ids[k], 2, None, 40, 40, "cpu")
        return flex.flex_attention(x, x, x, lambda s, b, h, q, k: s + table[k], mask)

    def attend(x, table):
        return (checkpoint(layer, x, table, use_reentrant=False),)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    assert_same(attend, compiled, normal(2, 3, 40, 8), normal(40))


def test_an_exported_program_keeps_its_function():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(normal(2, 50))

        def forward(self, q, k, v):
            return regard.attention(q, k, v, score=lambda s, b, h, q, k: s / 2 + self.table[h, q - k])

    layer, args, file = Layer(), tuple(inputs(1, 20, 20)), io.BytesIO()
    torch.export.save(torch.export.export(layer, args), file)
    file.seek(0)
    assert_same(layer, torch.export.load(file).module(), *args)


@pytest.mark.parametrize("maker", ["regard", "torch", "within"])
def test_flex_attention_is_one_graph(maker):
    ids = torch.arange(200) // 70
    sees = flex.and_masks(lambda b, h, q, k: ids[q] == ids[k], lambda b, h, q, k: k <= q)
    given = (theirs if maker == "torch" else flex).create_block_mask(sees, None, None, 200, 200, "cpu")

    def attend(q, k, v, table):
        mask = flex.create_block_mask(sees, None, None, 200, 200, "cpu") if maker == "within" else given
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        o, aux = flex.flex_attention(
            q, k, v, lambda s, b, h, q, k: s + table[k], mask, return_aux=flex.AuxRequest(True, True)
        )
        return o, aux.lse, aux.max_scores

    assert_same(attend, torch.compile(attend, fullgraph=True, backend="aot_eager"), *inputs(2, 200, 200), normal(200))
