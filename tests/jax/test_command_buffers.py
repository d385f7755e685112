"""Both passes inside XLA's command buffers, which on a GPU are CUDA graphs."""

import jax
import numpy as np

import regard.jax
from tests.jax.support import assert_matches, normal, with_gradients

ALWAYS_CAPTURE = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}


def test_a_replay_reads_new_inputs_and_lengths(device):
    def step(function, **options):
        def run(lengths, *inputs):
            return with_gradients(lambda *x: function(*x, is_causal=True, key_value_seq_lengths=lengths))(*inputs)

        return jax.jit(run, **options)

    ours = step(regard.jax.dot_product_attention, compiler_options=ALWAYS_CAPTURE)
    theirs = step(jax.nn.dot_product_attention)
    for seed, used in enumerate([(200, 200), (1, 130), (77, 0), (200, 64)]):
        lengths, inputs = np.array(used, np.int32), normal(device, *[(2, 200, 2, 64)] * 3, seed=seed)
        assert_matches(ours, theirs, *inputs, transform=lambda step, lengths=lengths: lambda *x: step(lengths, *x))
