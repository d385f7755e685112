"""A float64 formula in plain torch, the accuracy rule, and a record of the calls that reach Regard."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import regard
from regard._sdpa import short_way

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_devices = pytest.mark.parametrize("device", DEVICES)


def dtype_on(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def normal(device, *shapes, grad=True):
    return [torch.randn(shape).to(device, dtype_on(device)).requires_grad_(grad) for shape in shapes]


def formula(q, k, v, window=(None, None), scale=None, softcap=0, slopes=None, sinks=None, factors=None):
    """[..., tokens, heads, dim], aligned bottom-right, in the inputs' dtype. `factors` multiply the weights."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...ihd,...jhd->...hij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[-2:]
    ahead = (torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]).to(q.device)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if slopes is not None:
        scores = scores - (slopes[..., None, None] * ahead.abs()).to(q.dtype)
    left, right = (queries + keys if bound is None else bound for bound in window)
    hidden = (ahead < -left) | (ahead > right)
    scores = scores.masked_fill(hidden, torch.finfo(q.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., :keys] * ~hidden
    return torch.einsum("...hij,...jhd->...ihd", weights if factors is None else weights * factors.to(q.dtype), v)


def with_gradients(function, inputs):
    o = function(*inputs)
    if not o.requires_grad:
        return [o]
    d_o = torch.randn(o.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(o)
    return [o, *torch.autograd.grad((o * d_o).sum(), [x for x in inputs if x.requires_grad])]


def assert_accurate(ours, plain, exact, factor, name=""):
    """The error is at most `factor` times that of plain attention in the same dtype, plus a rounding."""
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype), name
    error, yardstick = ((x.double() - exact).abs().max() for x in (ours, plain))
    assert error <= factor * yardstick + max(torch.finfo(ours.dtype).eps, 1e-5) * max(1, exact.abs().max()), name


def assert_matches(function, reference, inputs):
    """In the result and in every gradient. `reference` runs in float64, and as the yardstick in the inputs' dtype."""
    doubles = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    results = with_gradients(function, inputs), with_gradients(reference, inputs), with_gradients(reference, doubles)
    for index, result in enumerate(zip(*results, strict=True)):
        assert_accurate(*result, 3 if index else 2, f"result {index}")


@contextmanager
def calls_from(module):
    """Yields a list that receives the keywords of each call of regard.attention that `module` completes."""
    calls = []

    def attention(*tensors, **options):
        result = regard.attention(*tensors, **options)
        calls.append(options)
        return result

    with mock.patch(f"regard.{module}.attention", attention):
        yield calls


@contextmanager
def switched_calls():
    """As calls_from, for the calls that the switch completes in either way."""

    def try_attention(query, key, value, attn_mask=None, *args, **keywords):
        o = short_way.try_attention(query, key, value, attn_mask, *args, **keywords)
        calls.extend([] if o is None else [{"bias": attn_mask}])
        return o

    with (
        calls_from("_sdpa.use_in_torch") as calls,
        mock.patch("regard._sdpa.use_in_torch.try_attention", try_attention),
    ):
        yield calls


def long_way():
    """Keeps the calls of scaled_dot_product_attention from the short way."""
    return mock.patch("regard._C.try_sdpa", return_value=None)
