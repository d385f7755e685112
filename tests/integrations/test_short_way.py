"""The short way of scaled_dot_product_attention gives what the long way gives."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from regard import scaled_dot_product_attention as attention
from tests.integrations.support import long_way, normal, on_devices

SHAPES = (2, 4, 20, 64), (2, 2, 30, 64), (2, 2, 30, 32), (4, 20, 30)
OPTIONS = {"dropout_p": 0.2, "is_causal": True, "scale": 0.3, "enable_gqa": True}


def plain(o, inputs):
    return torch.autograd.grad(o, inputs, torch.ones_like(o))


def summed(o, inputs):
    return torch.autograd.grad(o.sum(), inputs)


def negated(o, inputs):
    return torch.autograd.grad(o, inputs, torch._neg_view(torch.ones_like(o)))


def batched(o, inputs):
    return torch.autograd.grad(o, inputs, torch.stack([torch.ones_like(o), o.detach()]), is_grads_batched=True)


def with_a_graph(o, inputs):
    gradients = torch.autograd.grad(o, inputs, torch.ones_like(o), create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        gradients[0].sum().backward()
    return gradients


def counted(o, inputs):
    with FlopCounterMode(display=False) as counter:
        gradients = plain(o, inputs)
    return *gradients, torch.tensor(counter.get_total_flops())


@on_devices
@pytest.mark.parametrize("backward", [plain, summed, negated, batched, with_a_graph, counted])
def test_both_ways_give_the_same_bits_and_strides(device, backward):
    inputs, found = normal(device, *SHAPES), {}
    for way in nullcontext(), long_way():
        torch.manual_seed(0)
        with way:
            o = attention(*inputs, **OPTIONS)
        found[o.grad_fn.name()] = o, *backward(o, inputs), torch.rand(1, device=device)
    assert list(found) == ["RegardAttentionBackward", "TransposeBackward0"]
    torch.testing.assert_close(*found.values(), rtol=0, atol=0, check_stride=backward is not batched)


def test_compiled_autograd_takes_an_eager_forward():
    inputs = normal("cpu", *SHAPES)
    o = attention(*inputs, **OPTIONS)
    expected = torch.autograd.grad(o.sum(), inputs, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        o.sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], list(expected))


def test_a_change_in_place_is_noticed():
    for changed in range(5):
        inputs = [x.clone() for x in normal("cpu", *SHAPES)]
        o = attention(*inputs, **OPTIONS)
        [*inputs, o][changed].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            o.sum().backward()


def test_a_result_is_freed_without_the_collector():
    gc.disable()
    try:
        result = weakref.ref(attention(*normal("cpu", *SHAPES), **OPTIONS))
        assert result() is None
    finally:
        gc.enable()


def test_a_checkpoint_may_be_watched_in_one_pass_alone():
    inputs = normal("cpu", *SHAPES)
    torch.manual_seed(0)
    expected = plain(attention(*inputs, **OPTIONS), inputs)
    torch.manual_seed(0)
    with FlopCounterMode(display=False):
        o = checkpoint(attention, *inputs, use_reentrant=False, **OPTIONS)
    torch.testing.assert_close(plain(o, inputs), expected)


def test_fewer_kv_heads_need_enable_gqa():
    with pytest.raises(ValueError, match="enable_gqa"):
        attention(*normal("cpu", *SHAPES))
