"""regard.jax.dot_product_attention beside jax.nn's."""

import inspect
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import regard.jax
from tests.jax.support import SCALE, assert_matches, normal, with_gradients

FUNCTIONS = regard.jax.dot_product_attention, jax.nn.dot_product_attention


def draw(device, seed):
    """The differentiable inputs and the options. Masks, lengths and windows leave some rows with no key."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def scores_shape():
        return tuple(pick(1, size, size) for size in (batch, heads, queries, keys))[pick(0, 0, 1, 2) :]

    # JAX's own float16 attention does not compile for a CPU, where the yardstick runs.
    dtype = pick(jnp.float32, jnp.float32, jnp.bfloat16) if device == "cpu" else jnp.bfloat16
    batch, heads_kv, dim = pick(1, 2, 3), pick(1, 2, 3), pick(8, 20, 64, 128)
    heads, keys = heads_kv * pick(1, 1, 2, 4), int(rng.integers(1, pick(20, 150, 300)))
    queries = pick(keys, keys, int(rng.integers(1, 200)))
    leading = pick((), (1,)) if batch == 1 else (batch,)
    shapes = [(*leading, queries, heads, dim), *[(*leading, keys, heads_kv, dim)] * 2]
    inputs = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    if rng.random() < 0.35:
        # A bias that all keys share has a gradient of 0, and JAX's is only rounding. test_options.py draws those.
        shape = (*scores_shape()[:-1], keys)
        inputs.append(rng.standard_normal(shape).astype(pick(dtype, np.float32)))
    options = {
        "mask": rng.random(scores_shape()) < pick(0.1, 0.8),
        "scale": pick(0.0, -0.1, 0.05, np.float32(0.25)),
        "is_causal": True,
        "query_seq_lengths": rng.integers(-1, queries + 3, batch, np.int32),
        "key_value_seq_lengths": rng.integers(-1, keys + 3, batch, np.int32),
        "local_window_size": pick(int(rng.integers(40)), tuple(map(int, rng.integers(0, 150, 2)))),
        "implementation": "xla",
        "return_residual": True,
    }
    return inputs, {name: value for name, value in options.items() if rng.random() < 0.35}


@pytest.mark.parametrize("seed", range(math.ceil(20 * SCALE)))
def test_random(device, seed):
    inputs, options = draw(device, seed)
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    def call(function, *inputs):
        # Without the barrier, XLA may spend seconds on folding a mask into JAX's own attention.
        return function(*inputs, **options | jax.lax.optimization_barrier(arrays))

    assert_matches(*(partial(call, function) for function in FUNCTIONS), *inputs)


def test_the_signature():
    ours, theirs = ([(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()] for f in FUNCTIONS)
    assert ours == theirs


KEYLESS = {
    "mask": {"mask": np.arange(12)[:, None] > 3, "query_seq_lengths": np.array([2, 12], np.int32)},
    "lengths": {"key_value_seq_lengths": np.array([0, 9], np.int32)},
    "window": {"local_window_size": (6, 0)},
}


@pytest.mark.parametrize("name", KEYLESS)
def test_a_row_that_sees_no_key_gets_the_mean_of_v(device, name):
    inputs = normal(device, (2, 12, 4, 16), (2, 5, 2, 16), (2, 5, 2, 16))
    assert_matches(*(partial(function, **KEYLESS[name], return_residual=True) for function in FUNCTIONS), *inputs)


def test_the_gradient_from_many_rows_that_see_no_key_keeps_its_accuracy(device):
    inputs = [x.astype(jnp.bfloat16) for x in normal(device, (3, 128, 4, 8), (3, 7, 1, 8), (3, 7, 1, 8))]
    lengths = np.array([0, 0, 1], np.int32)
    assert_matches(*(partial(f, local_window_size=5, key_value_seq_lengths=lengths) for f in FUNCTIONS), *inputs)


def test_a_traced_scale_and_a_bool_bias(device):
    def call(function, q, k, v, scale):
        return function(q, k, v, np.eye(9, dtype=bool), scale=scale)

    inputs = *normal(device, *[(2, 9, 2, 16)] * 3), np.float32(0.25)
    assert_matches(*(partial(call, function) for function in FUNCTIONS), *inputs)


def test_no_rank_or_dtype_is_promoted_implicitly():
    """Programs may tell JAX to refuse that."""
    q, bias = jnp.zeros((2, 9, 2, 16), jnp.bfloat16), jnp.zeros((2, 9, 9))
    lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), np.array([3, 9], np.int32))
    attend = partial(regard.jax.dot_product_attention, mask=np.tri(9, dtype=bool), return_residual=True, **lengths)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (o, _), gradients = jax.eval_shape(with_gradients(attend), q, q, q, bias)
    assert o.dtype == q.dtype and gradients[3].shape == bias.shape
