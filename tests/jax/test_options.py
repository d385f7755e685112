"""Regard's own options, against the oracle of the engines' tests."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import regard.jax
from tests.engines.cases import CASES
from tests.jax.cases import check, drawn
from tests.jax.support import SCALE, assert_matches, normal
from tests.python.support import backend_on


@pytest.mark.parametrize("name", ["everything", "sinks-packed", "paged-packed-rows", "dims-33-7"])
def test_named(device, name):
    check(CASES[name], device)


@pytest.mark.parametrize("seed", range(math.ceil(20 * SCALE)))
def test_random(device, seed):
    check(drawn(backend_on(device), seed, profiles=20), device)


def test_a_mask_joins_a_bool_bias(device):
    bias, mask = np.random.default_rng(0).random((2, 9, 9)) < 0.7
    bias[:, 0] = mask[:, 0] = True
    assert_matches(
        lambda *inputs: regard.jax.attention(*inputs, bias=bias, mask=mask),
        lambda *inputs: jax.nn.dot_product_attention(*inputs, mask=bias & mask),
        *normal(device, *[(2, 9, 2, 16)] * 3),
    )


@pytest.mark.parametrize("shapes", [((0, 5), (0, 5)), ((2, 0), (2, 5)), ((2, 5), (2, 0))], ids=str)
def test_empty_inputs_give_zeros(device, shapes):
    q, k = normal(device, *((*shape, 2, 16) for shape in shapes))
    o, pull_back = jax.vjp(regard.jax.attention, q, k, k)
    for result, like in zip((o, *pull_back(q)), (q, q, k, k), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


def test_dropout_follows_its_key(device):
    q, k, v = normal(device, *[(1, 32, 2, 16)] * 3)
    attend = jax.jit(lambda seed: regard.jax.attention(q, k, v, dropout_p=0.5, dropout_key=jax.random.key(seed)))
    assert np.array_equal(attend(1), attend(1))
    assert not np.array_equal(attend(1), attend(2))


def test_a_gradient_through_lse_alone(device):
    def reference(q, k):
        return jax.nn.logsumexp(jnp.einsum("bihd,bjhd->bhij", q, k, preferred_element_type=jnp.float32) / 4, -1)

    inputs = normal(device, (2, 9, 2, 16), (2, 20, 2, 16))
    assert_matches(lambda q, k: regard.jax.attention(q, k, k, return_lse=True)[1], reference, *inputs)


def test_float64_has_float64_accuracy():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 1, 16))
    weights = np.exp(q[0, :, 0] @ k[0, :, 0].T / 4)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        o = regard.jax.attention(q, k, v)
    np.testing.assert_allclose(np.asarray(o)[0, :, 0], weights / weights.sum(1)[:, None] @ v[0, :, 0], atol=1e-13)
