"""regard.Mask on a GPU, from Python."""

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks

import regard
from regard import Mask
from tests.masks.support import documents, inputs, pairs_of, plain

pytestmark = pytest.mark.gpu

TOKENS = 700


def on_gpu():
    return [x.detach().to("cuda", torch.bfloat16).requires_grad_() for x in inputs(1, TOKENS, TOKENS, 4, 2, 64)]


def assert_attends(o, q, k, v, ids):
    exact = [x.detach().float().cpu().requires_grad_() for x in (q, k, v)]
    expected = plain(*exact, pairs_of(documents(ids.cpu()), 1, 1, TOKENS, TOKENS))
    torch.testing.assert_close(o.float().cpu(), expected, rtol=0, atol=0.02)
    if o.requires_grad:
        found = [x.float().cpu() for x in torch.autograd.grad(o.sum(), (q, k, v))]
        torch.testing.assert_close(found, list(torch.autograd.grad(expected.sum(), exact)), rtol=0.02, atol=0.05)


def step(q, k, v, ids):
    function = and_masks(documents(ids))  # which starts from a tensor of no axes, on the CPU
    return regard.attention(q, k, v, mask=Mask.from_function(function, None, None, TOKENS, TOKENS))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_build_and_a_call(compiled):
    (q, k, v), ids = on_gpu(), torch.arange(TOKENS, device="cuda") // 150
    assert_attends((torch.compile(step, fullgraph=True) if compiled else step)(q, k, v, ids), q, k, v, ids)


@torch.no_grad()
def test_a_graph_builds_the_mask_again():
    (q, k, v), ids = on_gpu(), torch.arange(TOKENS, device="cuda") // 150
    step(q, k, v, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = step(q, k, v, ids)
    ids.copy_(torch.arange(TOKENS) // 333)
    graph.replay()
    with torch.enable_grad():
        assert_attends(o, q, k, v, ids)


def test_it_shows_what_it_does_on_a_cpu():
    ids = torch.arange(TOKENS) // 150
    on_cpu, on_cuda = (Mask.from_function(documents(x), None, None, TOKENS, TOKENS) for x in (ids, ids.cuda()))
    assert on_cuda.draw() == on_cpu.draw()
    assert on_cuda.density() == on_cpu.density()


def test_too_few_bitmaps_raise_at_the_next_call():
    q, k, v = on_gpu()
    mask = Mask.from_function(lambda b, h, q, k: k <= q, None, None, TOKENS, TOKENS, "cuda", bitmaps=3)
    assert regard.attention(q, k, v, mask=mask).isnan().all()
    with pytest.raises(ValueError, match="at least its 11 partly visible cells"):
        regard.attention(q, k, v)
