"""regard.jax.Mask. test_options.py also draws masks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import regard.jax
from regard.jax import Mask
from tests.jax.support import assert_matches, normal

TOKENS, BLOCK = 150, 50
KEY = np.arange(TOKENS, dtype=np.int32)
INPUTS = normal("cpu", (2, TOKENS, 4, 16), *[(2, TOKENS, 2, 16)] * 2)
END = np.broadcast_to(KEY[:, None] + 1, (2, 1, TOKENS, 1))
BEGIN = (END - 1) // np.int32([40, 90])[:, None, None, None] * np.int32([40, 90])[:, None, None, None]
DOCUMENTS = (BEGIN <= KEY) & (KEY < END)  # causal, and of another length in each sequence


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def in_documents(q, k, v, begin, end):
    return regard.jax.attention(q, k, v, mask=Mask.from_intervals(begin, end, TOKENS))


def test_a_mask_is_built_once_and_passed_into_jit():
    seen = np.random.default_rng(0).random((1, 4, TOKENS, TOKENS)) < 0.3
    mask = Mask.from_dense(seen)
    assert mask.shape == seen.shape
    attend = jax.jit(lambda mask, *inputs: regard.jax.attention(*inputs[:3], bias=inputs[3], mask=mask))
    bias = normal("cpu", (TOKENS, TOKENS))
    assert_matches(partial(attend, mask), partial(jax.nn.dot_product_attention, mask=seen), *INPUTS, *bias)


def test_blocks_are_chosen_within_a_differentiated_function():
    @jax.jit
    def choose(q):
        return jax.lax.top_k(q[:, ::BLOCK, :, : TOKENS // BLOCK].swapaxes(1, 2), 2)[1]

    def ours(q, k, v):
        return regard.jax.attention(q, k, v, mask=Mask.from_blocks(choose(q), (BLOCK, BLOCK), TOKENS, TOKENS))

    def theirs(q, k, v):
        seen = (choose(q)[..., None] == KEY // BLOCK).any(3)
        return jax.nn.dot_product_attention(q, k, v, mask=jnp.repeat(seen, BLOCK, 2))

    assert_matches(ours, theirs, *INPUTS)


def test_each_sample_builds_its_own():
    def ours(*inputs):
        return jax.vmap(in_documents)(*(x[:, None] for x in (*inputs, BEGIN, END)))[:, 0]

    assert_matches(ours, partial(jax.nn.dot_product_attention, mask=DOCUMENTS), *INPUTS)


def test_each_shard_builds_its_own():
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    tokens = P("batch", None, "heads")
    sharded = jax.shard_map(in_documents, mesh=mesh, in_specs=(*[tokens] * 3, *[P("batch")] * 2), out_specs=tokens)
    theirs = partial(jax.nn.dot_product_attention, mask=DOCUMENTS)
    assert_matches(lambda *inputs: sharded(*inputs, BEGIN, END), theirs, *INPUTS)


def test_a_flax_layer_passes_it_on():
    linen = pytest.importorskip("flax.linen")
    (x,) = normal("cpu", (2, TOKENS, 32))
    ours, theirs = (
        linen.MultiHeadDotProductAttention(2, attention_fn=function)
        for function in (regard.jax.flax_attention, linen.dot_product_attention)
    )
    parameters, mask = jax.jit(theirs.init)(jax.random.key(0), x), Mask.from_intervals(BEGIN, END, TOKENS)
    assert_matches(partial(ours.apply, parameters, mask=mask), partial(theirs.apply, parameters, mask=DOCUMENTS), x)


INVALID = {
    r"seen has dtype int32, but it must be bool": lambda: Mask.from_dense(BEGIN),
    r"seen has shape \(150, 150\), but it must be \[batch or 1": lambda: Mask.from_dense(DOCUMENTS[0, 0]),
    r"end has shape \(1, 1, 150, 1\), but it must be begin's": lambda: Mask.from_intervals(BEGIN, END[:1], 9),
    r"seq_kv is 1.5, but it must be an int": lambda: Mask.from_intervals(BEGIN, END, 1.5),
    r"seq_kv is -1; it must": lambda: Mask.from_intervals(BEGIN, END, -1),
    r"block_size is 64, but it must be a pair": lambda: Mask.from_blocks(BEGIN, 64, 9, 9),
    r"chosen has sizes \[2, 1, 150, 1\]; .* must be \[2, 1, 3, 1\]": lambda: Mask.from_blocks(BEGIN, (3, 3), 9, 9),
    r"mask.seq_kv is 9; it must be the call's": lambda: regard.jax.attention(
        *INPUTS, mask=Mask.from_intervals(BEGIN, END, 9)
    ),
}


@pytest.mark.parametrize("words", INVALID)
def test_invalid(words):
    with pytest.raises(ValueError, match=words):
        jax.eval_shape(INVALID[words])


def test_memory_that_holds_no_mask_is_refused():
    mask = jax.tree.map(jnp.zeros_like, Mask.from_dense(DOCUMENTS))
    with pytest.raises(jax.errors.JaxRuntimeError, match="holds no mask"):
        regard.jax.attention(*INPUTS, mask=mask).block_until_ready()
