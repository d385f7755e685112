"""Inputs, and the accuracy rule with JAX's own attention as the oracle. Nothing here needs torch."""

import os

import jax
import jax.numpy as jnp
import numpy as np

SCALE = float(os.environ.get("REGARD_TEST_SCALE", "1"))


def dtype_on(device):
    return jnp.float32 if device == "cpu" else jnp.bfloat16


def normal(device, *shapes, seed=0):
    """NumPy arrays, which JAX puts wherever a call runs."""
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype_on(device)) for shape in shapes]


def with_gradients(function):
    """A function that gives the results of `function`, then their gradients under cotangents that vary."""

    def run(*inputs):
        outputs, pull_back = jax.vjp(function, *inputs)
        waves = jax.tree.map(lambda x: np.sin(np.arange(x.size)).astype(jnp.bfloat16).astype(x.dtype), outputs)
        return outputs, pull_back(jax.tree.map(lambda wave, x: wave.reshape(x.shape), waves, outputs))

    return jax.jit(run)


def _wide(x):
    return np.asarray(x).astype(np.float64)


def assert_matches(function, reference, *inputs, transform=with_gradients):
    """In each result and gradient. `reference` runs on the CPU: in float32, and as the yardstick unwidened."""
    ours = transform(function)(*inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        plain = transform(reference)(*inputs)
        widened = jax.tree.map(lambda x: np.asarray(x).astype(np.float32), inputs)
        is_wide = all(x.dtype == np.float32 for x in jax.tree.leaves(inputs))
        exact = plain if is_wide else transform(reference)(*widened)
    eps = max(1e-5, *(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(inputs)))
    assert jax.tree.structure(ours) == jax.tree.structure(plain)
    for (path, got), same, want in zip(
        jax.tree.leaves_with_path(ours), *map(jax.tree.leaves, (plain, exact)), strict=True
    ):
        assert (got.shape, got.dtype) == (same.shape, same.dtype), path
        got, same, want = map(_wide, (got, same, want))
        hidden = want < -1e38  # the residual of a row that sees no key
        np.testing.assert_array_equal(got[hidden], same[hidden], str(path))
        got, same, want = got[~hidden], same[~hidden], want[~hidden]
        factor = 2 if path[0].idx == 0 else 3
        allowed = factor * np.abs(same - want).max(initial=0) + eps * np.abs(want).max(initial=1)
        assert np.abs(got - want).max(initial=0) <= allowed, path
