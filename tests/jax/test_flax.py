"""Regard as the attention_fn of Flax's layers."""

from functools import partial

import jax
import numpy as np
import pytest

import regard.jax
from tests.jax.support import assert_matches, normal

linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")

TOKENS, FEATURES = 10, 32


def padding_mask(*batch):
    """As Flax makes it: float, with rows that see no key."""
    used = np.broadcast_to(np.arange(TOKENS) < np.array([[TOKENS], [6]]), (*batch, TOKENS))
    return (used[..., None, :, None] & used[..., None, None, :]).astype(np.float32)


def linen_layer(function, **options):
    return linen.MultiHeadDotProductAttention(2, attention_fn=function, **options)


def parameters_for(x):
    shapes = jax.eval_shape(linen_layer(linen.dot_product_attention).init, jax.random.key(0), x)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda like: (rng.standard_normal(like.shape) / 6).astype(x.dtype), shapes)


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("flax_attention", padding_mask(3, 2)),
        ("dot_product_attention", padding_mask(2) > 0),
        ("attention", np.tri(TOKENS, dtype=bool)[None, None].repeat(2, 0)),
    ],
    ids=["flax_attention", "dot_product_attention", "attention"],
)
def test_linen(device, name, mask):
    (x,) = normal(device, (*mask.shape[:-3], TOKENS, FEATURES))
    layers = (linen_layer(function) for function in (getattr(regard.jax, name), linen.dot_product_attention))
    assert_matches(*(partial(layer.apply, mask=mask) for layer in layers), parameters_for(x), x)


def test_nnx(device):
    def apply(function, x):
        options = {"attention_fn": function, "decode": False, "dtype": x.dtype}
        layer = nnx.MultiHeadAttention(2, FEATURES, num_kv_heads=1, rngs=nnx.Rngs(0), **options)
        return layer(x, mask=padding_mask(2), is_causal=True)

    functions = regard.jax.flax_attention, nnx.dot_product_attention
    assert_matches(*(partial(apply, function) for function in functions), *normal(device, (2, TOKENS, FEATURES)))


def test_options_reach_regard(device):
    (x,) = normal(device, (2, TOKENS, FEATURES))
    ours = linen_layer(partial(regard.jax.flax_attention, causal=True, window=(3, None)))
    band = np.tri(TOKENS) - np.tri(TOKENS, k=-4)
    assert_matches(ours.apply, partial(linen_layer(linen.dot_product_attention).apply, mask=band), parameters_for(x), x)


def test_dropout_follows_the_layer(device):
    (x,) = normal(device, (2, TOKENS, FEATURES))

    def apply(rate, deterministic, seed):
        layer = linen_layer(regard.jax.flax_attention, dropout_rate=rate, broadcast_dropout=False)
        return layer.apply(parameters_for(x), x, deterministic=deterministic, rngs={"dropout": jax.random.key(seed)})

    plain, first = apply(0.0, False, 0), apply(0.5, False, 0)
    assert np.array_equal(apply(0.5, True, 0), plain) and np.array_equal(apply(0.5, False, 0), first)
    assert not np.array_equal(first, plain) and not np.array_equal(first, apply(0.5, False, 1))


@pytest.mark.parametrize(
    ("words", "layer", "call"),
    [
        ("broadcast_dropout=False", {"dropout_rate": 0.1}, {"deterministic": False}),
        ("cannot sow them", {}, {"sow_weights": True}),
        ("its own einsums", dict.fromkeys(("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), object), {}),
    ],
)
def test_what_regard_cannot_do_is_refused(words, layer, call):
    (x,) = normal("cpu", (2, TOKENS, FEATURES))
    with pytest.raises(NotImplementedError, match=words):
        linen_layer(regard.jax.flax_attention, **layer).apply(
            parameters_for(x), x, rngs={"dropout": jax.random.key(0)}, **call
        )


def test_a_window_over_a_cache_is_refused():
    q, k = normal("cpu", (1, 1, 2, 16), (1, TOKENS, 2, 16))
    with pytest.raises(ValueError, match="window is given for 1 queries and 10 keys"):
        regard.jax.flax_attention(q, k, k, window=(3, 0))
    attend = partial(regard.jax.flax_attention, causal=False, window=(None, None))
    assert jax.eval_shape(attend, q, k, k).shape == q.shape
