"""Bad input raises an error that names the argument, its value and the rule."""

from functools import partial

import jax
import numpy as np
import pytest

import regard.jax
from tests.jax.support import normal

(Q,) = normal("cpu", (2, 6, 4, 16))
LENGTHS = np.array([6, 7], np.int32)
OFFSETS = np.array([0, 2, 6], np.int32)
PACKED = dict.fromkeys("qkv", Q[0]) | {"cu_seqlens_q": OFFSETS, "cu_seqlens_kv": OFFSETS}

# The arguments that change, by the words that the error must have.
INVALID = {
    r"q is a <class 'list'>, but it must be an array": {"q": [1.0]},
    r"q has shape \(6, 4, 16\), but without cu_seqlens_q it must be": {"q": Q[0]},
    r"q has shape \(1, 2, 6, 4, 16\), but": {"q": Q[None]},
    r"q has dtype int32, but it must be float16": {"q": Q.astype(np.int32)},
    r"k has shape \(1, 6, 4, 16\), but its batch must be q's, 2": {"k": Q[:1]},
    r"v.dtype is f16.* it must be": {"v": Q.astype(np.float16)},
    r"heads_q is 4; it must be a multiple of heads_kv, which is 3": dict.fromkeys("kv", Q[:, :, :3]),
    r"bias has shape \(6, 5\), but it must broadcast to \(2, 4, 6, 6\)": {"bias": np.zeros((6, 5), np.float32)},
    r"mask has shape \(6, 5\), but it must broadcast to \(2, 4, 6, 6\)": {"mask": np.ones((6, 5), bool)},
    r"mask has dtype float32, but it must be bool": {"mask": np.zeros((6, 6), np.float32)},
    r"seqlens_q has dtype uint8, but it must be int32": {"seqlens_q": np.ones(2, np.uint8)},
    r"sinks has shape \(3,\), but it must be \(4,\)": {"sinks": np.zeros(3)},
    r"window_left is -1; it must not be negative": {"window": (-1, None)},
    r"align is 'top', but it must be 'bottom_right' or 'top_left'": {"align": "top"},
    r"scale is \[1\], but it must be a float": {"scale": [1]},
    r"dropout_key is None, but a dropout_p of 0.1 needs it": {"dropout_p": 0.1},
    r"engine is .flash.; it must be": {"engine": "flash"},
}

UNSUPPORTED = {
    r"no engine takes a bias with packed inputs": PACKED | {"mask": np.ones((6, 6), bool)},
    r"hopper": {"engine": "hopper"},
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def attend(**changes):
    return regard.jax.attention(**dict.fromkeys("qkv", Q) | changes)


@pytest.mark.parametrize("words", INVALID)
def test_invalid(words):
    with pytest.raises(ValueError, match=words):
        jax.eval_shape(partial(attend, **INVALID[words]))


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_unsupported(words):
    with pytest.raises(NotImplementedError, match=words):
        attend(**UNSUPPORTED[words])


def test_an_option_is_static():
    with pytest.raises(ValueError, match=r"softcap is .*Tracer.*, but it must be a float"):
        jax.jit(lambda softcap: attend(softcap=softcap))(1.0)


def test_a_length_outside_its_array_is_named_when_the_call_runs():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"INVALID_ARGUMENT: seqlens_kv\[1\] is 7"):
        attend(seqlens_kv=LENGTHS).block_until_ready()


def test_missing_derivatives_are_refused():
    with pytest.raises(NotImplementedError, match="alibi_slopes needs a gradient"):
        jax.grad(lambda slopes: attend(alibi_slopes=slopes).sum())(np.ones(4, np.float32))
    with pytest.raises(NotImplementedError, match="paged k and v have no backward"):
        jax.grad(lambda q: attend(q=q, page_table=np.zeros((2, 2), np.int32), seqlens_kv=LENGTHS).sum())(Q)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda q: jax.grad(lambda x: attend(q=x).sum())(q).sum())(Q)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda q: attend(q=q), (Q,), (Q,))


def test_an_unknown_implementation():
    with pytest.raises(ValueError, match="implementation is 'flash'"):
        regard.jax.dot_product_attention(Q, Q, Q, implementation="flash")
