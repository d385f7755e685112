"""vmap, shard_map, and the rest of JAX's transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import regard.jax
from tests.jax.support import assert_matches, normal, with_gradients

SAMPLES = 3
Q, KV = (2, 9, 4, 16), (2, 12, 2, 16)
FUNCTIONS = regard.jax.dot_product_attention, jax.nn.dot_product_attention


def makes_one_call(function, *inputs):
    return "scan" not in str(jax.make_jaxpr(function)(*inputs))


# The shape of a sample's bias, the mapped axis of q, k, v and the bias, and whether the samples become one batch.
MAPPINGS = {
    "inner-axes": ((2, 4, 1, 12), (1, 2, 4, 3), True),
    "shared-bias": ((9, 12), (0, 0, 0, None), True),
    "bias-of-each-sample": ((9, 12), (0, 0, 0, 0), False),
    "shared-keys": ((12,), (0, None, None, None), False),
}


@pytest.mark.parametrize("name", MAPPINGS)
def test_vmap(device, name):
    bias, axes, is_folded = MAPPINGS[name]
    shapes = [s if a is None else (*s[:a], SAMPLES, *s[a:]) for s, a in zip((Q, KV, KV, bias), axes, strict=True)]
    inputs, lengths = normal(device, *shapes), np.array([12, 7], np.int32)
    ours, theirs = (jax.vmap(partial(f, is_causal=True, key_value_seq_lengths=lengths), axes) for f in FUNCTIONS)
    assert_matches(ours, theirs, *inputs)
    assert makes_one_call(ours, *inputs) == is_folded


def per_sample_options(name):
    rng = np.random.default_rng(0)
    offsets = np.array([[0, 3, 9], [0, 0, 8], [0, 9, 9]], np.int32)
    return {
        "slopes": {"alibi_slopes": rng.random((SAMPLES, 4), np.float32), "seqlens_q": offsets[:, 1:]},
        "slopes-of-each-sequence": {"alibi_slopes": rng.random((SAMPLES, 2, 4), np.float32)},
        "dropout": {"dropout_key": jax.random.split(jax.random.key(0), SAMPLES)},
        "packed": {"cu_seqlens_q": offsets},
        "none": {},
    }[name]


@pytest.mark.parametrize("name", ["slopes", "slopes-of-each-sequence", "dropout", "packed", "none"])
def test_gradients_of_each_sample_are_those_of_a_loop(device, name):
    """The sinks are shared, and get a gradient only where there is no other option."""

    @jax.jit
    def gradients(q, k, v, options):
        def loss(q, k, v, sinks):
            o = regard.jax.attention(q, k, v, sinks=sinks, dropout_p=0.5 * (name == "dropout"), **options)
            return jnp.square(o.astype(jnp.float32)).sum()

        return jax.grad(loss, (0, 1, 2) if options else (0, 1, 2, 3))(q, k, v, np.arange(4, dtype=np.float32))

    shapes = Q[1:] if name == "packed" else Q, KV, KV
    inputs = *normal(device, *((SAMPLES, *shape) for shape in shapes)), per_sample_options(name)
    together = jax.vmap(gradients)(*inputs)
    assert makes_one_call(jax.vmap(gradients), *inputs) == name.startswith("slopes")
    for sample in range(SAMPLES):
        alone = gradients(*jax.tree.map(lambda x, sample=sample: x[sample], inputs))
        for got, want in zip(together, alone, strict=True):
            close = 1e-5 if device == "cpu" else 2e-2
            np.testing.assert_allclose(np.float32(got[sample]), np.float32(want), rtol=close, atol=close)


def test_a_jacobian_has_the_dropout_of_its_forward(device):
    q, k, v = normal(device, *[(1, 8, 1, 8)] * 3)
    attend = partial(regard.jax.attention, q, k, dropout_p=0.5, dropout_key=jax.random.key(0))
    weights = attend(np.eye(8, dtype=v.dtype).reshape(v.shape)).reshape(8, 8)
    jacobian = jax.jacrev(attend)(v).reshape(8, 8, 8, 8)[:, 0, :, 0]
    np.testing.assert_allclose(np.float32(jacobian), np.float32(weights), rtol=1e-5 if device == "cpu" else 2e-2)


def test_checkpointed_layers_in_a_scan(device):
    def layers(function, q, keys):
        return jax.lax.scan(jax.checkpoint(lambda x, k: (function(x, k, k, is_causal=True), None)), q, keys)[0]

    assert_matches(*(partial(layers, function) for function in FUNCTIONS), *normal(device, Q, (2, *KV)))


def mesh_on(device, kind=AxisType.Auto):
    devices = jax.devices(device)
    shape = (2, 2) if len(devices) >= 4 else (min(len(devices), 2), 1)
    return jax.make_mesh(shape, ("batch", "heads"), (kind, kind), devices=devices[: shape[0] * shape[1]])


TOKENS = P("batch", None, "heads")


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_a_shared_bias(device, check_vma):
    ours, theirs = (partial(function, local_window_size=(4, 1)) for function in FUNCTIONS)
    specs = {"in_specs": (TOKENS, TOKENS, TOKENS, P("heads")), "out_specs": TOKENS}
    sharded = jax.shard_map(ours, mesh=mesh_on(device), **specs, check_vma=check_vma)
    inputs = normal(device, Q, KV, KV, (4, 9, 12))
    assert_matches(sharded, theirs, *inputs)
    assert "all-gather" not in with_gradients(sharded).lower(*inputs).compile().as_text()


def test_vmap_within_shard_map_with_shared_keys(device):
    ours, theirs = (jax.vmap(function) for function in FUNCTIONS)
    rows, keys = P(None, None, "batch"), P()
    sharded = jax.shard_map(ours, mesh=mesh_on(device), in_specs=(rows, keys, keys), out_specs=rows)
    assert_matches(sharded, theirs, *normal(device, (2, 1, 10, 4, 16), *[(2, 1, 12, 2, 16)] * 2))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_inputs_outside_shard_map(device, kind):
    mesh = mesh_on(device, kind)

    def gradients(function):
        return jax.jit(lambda *inputs: (function(*inputs), jax.grad(lambda x: (function(*x) ** 2).sum())(inputs)))

    def ours(*inputs):
        placed = (jax.device_put(x, NamedSharding(mesh, TOKENS)) for x in inputs)
        with jax.set_mesh(mesh):
            return gradients(partial(FUNCTIONS[0], key_value_seq_lengths=lengths))(*placed)

    lengths = np.array([12, 0], np.int32)
    theirs = gradients(partial(FUNCTIONS[1], key_value_seq_lengths=lengths))
    assert_matches(ours, theirs, *normal(device, Q, KV, KV), transform=lambda function: function)


def test_without_jit(device):
    def eager(function):
        def run(*inputs):
            with jax.disable_jit(function is FUNCTIONS[0]):
                return with_gradients(function)(*inputs)

        return run

    assert_matches(*FUNCTIONS, *normal(device, Q, KV, KV), transform=eager)
