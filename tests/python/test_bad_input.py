"""Bad input raises an error that names the argument, its value and the rule, and nothing is written."""

import math

import pytest
import torch

import regard
from tests.python.support import lengths, normal

SHAPE = (2, 6, 4, 64)


def packed(q, **changes):
    offsets = lengths(q.device, 0, 2, 6)
    return {"q": q[0], "k": q[0], "v": q[0], "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets, "out": None} | changes


def paged(q, **changes):
    return {"page_table": lengths(q.device, 0, 1)[:, None], "seqlens_kv": lengths(q.device, 3, 6)} | changes


def fp8(q):
    return q.to(torch.float8_e4m3fn)


# From a good q: the arguments that change, by the words that the error must have.
INVALID = {
    r"q is a <class 'list'>, but it must be a torch.Tensor": lambda q: {"q": [1.0]},
    r"k is a <class 'NoneType'>": lambda q: {"k": None},
    r"seqlens_q is a <class 'list'>": lambda q: {"seqlens_q": [6, 6]},
    r"q has shape \(6, 4, 64\), but without cu_seqlens_q it must be": lambda q: {"q": q[0]},
    r"q has shape \(\), but": lambda q: {"q": q[0, 0, 0, 0]},
    r"q has shape \(1, 2, 6, 4, 64\), but": lambda q: {"q": q[None]},
    r"q has shape \(2, 6, 4, 64\), but with cu_seqlens_q": lambda q: packed(q) | {"q": q},
    r"k has shape \(1, 6, 4, 64\), but its batch must be q's, 2": lambda q: {"k": q[:1]},
    r"k has shape \(2, 6, 4, 32\), but its head dim must be q's, 64": lambda q: {"k": q[..., :32]},
    r"k has shape \(2, 6, 0, 64\), but it must have at least one head": lambda q: {"k": q[:, :, :0]},
    r"v has shape \(2, 5, 4, 64\), but it must be \(2, 6, 4, 64\)": lambda q: {"v": q[:, :5]},
    r"v has shape \(2, 6, 4, 0\), but its head dim must be at least 1": lambda q: {"v": q[..., :0]},
    r"heads_q is 4; it must be a multiple of heads_kv, which is 3": lambda q: dict.fromkeys("kv", q[:, :, :3]),
    r"seq_kv is 1073741824; it must be from 0 to 2\^29": lambda q: dict.fromkeys(
        "kv", q[:, :1].expand(2, 2**30, 4, 64)
    ),
    r"q has dtype torch.int32, but it must be float16": lambda q: {"q": q.int()},
    r"q has dtype torch.complex64": lambda q: {"q": q.to(torch.complex64)},
    r"k.dtype is f16.* it must be": lambda q: {"k": q.half()},
    r"v.dtype is f64.* it must be": lambda q: {"v": q.double()},
    r"window is 5, but it must be a pair": lambda q: {"window": 5},
    r"window_left is -1; it must not be negative": lambda q: {"window": (-1, None)},
    r"window_right is -2; it must not be negative": lambda q: {"window": (None, -2), "causal": True},
    r"window\[0\] is 1.5, but it must be an int or None": lambda q: {"window": (1.5, None)},
    r"align is 'top', but it must be 'bottom_right' or 'top_left'": lambda q: {"align": "top"},
    r"causal is 'no', but it must be True or False": lambda q: {"causal": "no"},
    r"scale is nan; it must be finite": lambda q: {"scale": math.nan},
    r"scale is 1e\+39; it must be finite": lambda q: {"scale": 1e39},
    r"scale is '1', but it must be a float": lambda q: {"scale": "1"},
    r"scale is a tensor, but it must be a Python number": lambda q: {"scale": q.sum()},
    r"softcap is -1; it must be 0, or positive": lambda q: {"softcap": -1},
    r"dropout_p is 1; it must be at least 0 and less than 1": lambda q: {"dropout_p": 1.0},
    r"dropout_p is -0.1; it must be": lambda q: {"dropout_p": -0.1},
    r"max_seqlen_q is -3; it must not be negative": lambda q: packed(q, max_seqlen_q=-3),
    r"max_seqlen_kv is a tensor, but": lambda q: packed(q, max_seqlen_kv=lengths(q.device, 4)[0]),
    r"engine is 7, but it must be an engine's name": lambda q: {"engine": 7},
    r"engine is .flash.; it must be": lambda q: {"engine": "flash"},
    r"bias has shape \(6, 5\), but it must broadcast to \(2, 4, 6, 6\)": lambda q: {"bias": q.new_zeros(6, 5)},
    r"bias has dtype torch.int64": lambda q: {"bias": q.new_zeros(6, 6).long()},
    r"sinks has shape \(3,\), but it must be \(4,\)": lambda q: {"sinks": q.new_zeros(3)},
    r"alibi_slopes has shape \(3, 4\), but it must be \(2, 4\)": lambda q: {"alibi_slopes": q.new_zeros(3, 4)},
    r"seqlens_kv has dtype torch.int64, but it must be torch.int32": lambda q: {"seqlens_kv": q.new_ones(2).long()},
    r"seqlens_q has shape \(3,\), but it must be \(2,\)": lambda q: {"seqlens_q": lengths(q.device, 1, 2, 3)},
    r"seqlens_q has strides \(2,\), but": lambda q: {"seqlens_q": lengths(q.device, 1, 2, 3)[::2]},
    r"cu_seqlens_q has shape \(0,\), but": lambda q: packed(q, cu_seqlens_q=lengths(q.device)),
    r"cu_seqlens_kv has shape \(2,\), but it must be \(3,\)": lambda q: packed(
        q, cu_seqlens_kv=lengths(q.device, 0, 6)
    ),
    r"seqlens_kv is NULL; a call with page_table needs it": lambda q: paged(q, seqlens_kv=None),
    r"page_table has shape \(2,\), but": lambda q: paged(q, page_table=lengths(q.device, 0, 1)),
    r"q_descale is given for a tensor of .*; only an FP8 tensor": lambda q: {"q_descale": q.new_ones(1)},
    r"out_amax is given with a q of .*; it needs an FP8 q": lambda q: {"out_amax": q.new_ones(1).float()},
    r"out_dtype is torch.int8, but": lambda q: {"out_dtype": torch.int8},
    r"out has shape \(2, 5, 4, 64\), but it must be \(2, 6, 4, 64\)": lambda q: {"out": torch.empty_like(q[:, :5])},
    r"o.dtype is f16.* it must be": lambda q: {"out": q.half()},
    r"o overlaps itself, with sizes": lambda q: {"out": q.new_empty(SHAPE[1:]).expand(SHAPE)},
}

# These depend on a tensor's memory or on autograd.
INVALID_WHEN_RUN = {
    r"k is meta": lambda q: {"k": q.to("meta")},
    r"k is .*sparse": lambda q: {"k": q.to_sparse()},
    r"v is a lazily negated view": lambda q: {"v": torch._neg_view(q)},
    r"o at \w+ overlaps q at": lambda q: {"out": q},
    r"q requires grad, but a call with out": lambda q: {"q": q.requires_grad_()},
}

UNSUPPORTED = {
    r"no engine takes a bias with packed inputs": lambda q: packed(q, bias=q.new_zeros(6, 6)),
    r"k_descale requires grad, but it gets no": lambda q: {"k_descale": q.new_ones(1).requires_grad_(), "out": None},
    r"paged k and v have no backward": lambda q: paged(q, out=None) | {"q": q.requires_grad_()},
    r"FP8 inputs have no backward": lambda q: dict.fromkeys("kv", fp8(q).requires_grad_()) | {"out": None},
}


def assert_refused(device, kind, words, change, function=regard.attention):
    q, k, v = normal(device, *SHAPE)
    out = torch.full_like(q, 7)
    with pytest.raises(kind, match=words):
        function(**{"q": q, "k": k, "v": v, "out": out} | change(q))
    assert out.is_meta or (out == 7).all()


@pytest.mark.parametrize("words", INVALID | INVALID_WHEN_RUN)
def test_invalid(device, words):
    assert_refused(device, ValueError, words, (INVALID | INVALID_WHEN_RUN)[words])


@pytest.mark.parametrize("words", [words for words in INVALID if words[0] != "o" and "page_table" not in words])
def test_invalid_with_autograd(words):
    def training(q, out, **options):
        q = q.requires_grad_() if isinstance(q, torch.Tensor) and q.is_floating_point() else q
        return regard.attention(q, **options)

    assert_refused("cpu", ValueError, words, INVALID[words], training)


@pytest.mark.parametrize("words", INVALID)
def test_invalid_on_meta_tensors(words):
    assert_refused("meta", ValueError, words, INVALID[words])


@pytest.mark.parametrize("words", INVALID)
def test_invalid_in_explain(words):
    assert_refused("cpu", ValueError, words, INVALID[words], regard.explain)


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_unsupported(device, words):
    assert_refused(device, NotImplementedError, words, UNSUPPORTED[words])


def test_a_pinned_engine_that_declines_is_an_error(device):
    other = "hopper" if device == "cpu" else "cpu"
    assert_refused(device, NotImplementedError, other, lambda q: {"engine": other})


def test_a_tensor_whose_storage_was_freed(device):
    """As sharded training does to parameters between their uses."""

    def freed(q):
        q.untyped_storage().resize_(0)
        return {}

    assert_refused(device, ValueError, "q has no memory", freed)


def test_lengths_outside_their_tensor_are_named_on_the_cpu():
    assert_refused("cpu", ValueError, r"seqlens_kv\[1\] is 7", lambda q: {"seqlens_kv": lengths("cpu", 6, 7)})


@pytest.mark.gpu
def test_lengths_left_on_the_host():
    words = "seqlens_kv has device cpu, but it must be on q's device, cuda:0"
    assert_refused("cuda", ValueError, words, lambda q: {"seqlens_kv": lengths("cpu", 6, 6)})


@pytest.mark.gpu
def test_float64_on_a_gpu_is_declined_by_name():
    assert_refused("cuda", NotImplementedError, "f64", lambda q: dict.fromkeys("qkv", q.double()) | {"out": None})
