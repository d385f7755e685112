"""A checkpoint under the switch gives the gradients of its forward's dropout, or an error."""

import gc

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_attention
from torch.utils.checkpoint import checkpoint

import regard
from tests.integrations.support import normal, on_devices


def block(x, dropout_p=0.5):
    return torch_attention(x, x, x, dropout_p=dropout_p)


def reentrant(function):
    return lambda x: checkpoint(function, x, use_reentrant=True)


def non_reentrant(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


def gradient(function, device, in_forward, in_backward):
    torch.manual_seed(0)
    (x,) = normal(device, (1, 2, 9, 64))
    with regard.use_in_torch(in_forward):
        loss = function(x).sum()
    with regard.use_in_torch(in_backward):
        loss.backward(retain_graph=True)
        loss.backward()
    return x.grad


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, **({} if ours.is_cpu else {"atol": 0.1, "rtol": 0.02}))


CHECKPOINTS = {
    "reentrant": reentrant(block),
    "non-reentrant": non_reentrant(block),
    "nested": reentrant(reentrant(block)),
    "non-reentrant inside": reentrant(non_reentrant(block)),
    "beside a reentrant one": non_reentrant(lambda x: reentrant(torch.clone)(block(x))),
}


@on_devices
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_one_setting_gives_the_forwards_gradients(device, name):
    assert_same(gradient(CHECKPOINTS[name], device, True, True), gradient(block, device, True, True))


@on_devices
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_another_setting_in_the_backward_is_an_error(device, name, in_forward):
    with pytest.raises(RuntimeError, match=r"(?i)checkpoint"):
        gradient(CHECKPOINTS[name], device, in_forward, not in_forward)
    if name == "non-reentrant inside":
        gc.collect()  # torch leaves the hooks of an interrupted checkpoint to a generator, which must not end later


def test_a_function_that_sets_the_switch_itself_needs_no_setting():
    ours = gradient(reentrant(regard.use_in_torch()(block)), "cpu", False, False)
    assert_same(ours, gradient(block, "cpu", True, True))


@pytest.mark.parametrize("in_forward", [True, False])
def test_without_dropout_a_reentrant_checkpoint_takes_any_setting(in_forward):
    def plain(x):
        return block(x, 0.0)

    assert_same(gradient(reentrant(plain), "cpu", in_forward, not in_forward), gradient(plain, "cpu", True, True))
