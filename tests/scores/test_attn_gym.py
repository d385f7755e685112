"""Every mask and score function of attention-gym, through regard.flex and through torch's FlexAttention.

torch refuses a backward on the CPU, though its unfused one works there. So that check is switched off.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

from regard import flex
from tests.scores.support import normal, plain

masks, mods = (pytest.importorskip(f"attn_gym.{name}") for name in ("masks", "mods"))
causal, vsa = masks.causal, masks.vsa

B, H, N = 2, 2, 144
OFFSETS = torch.tensor([0, 30, 31, 100, N])
EDGES = normal(B, N, N, grad=False) > 2
TOP = normal(B, H, 9, 9, grad=False).topk(3).indices
TILE_SIZES = torch.tensor([16, 3, 16, 9, 16, 16, 1, 16, 12])
SPATIAL, ALONG_EDGES, Q_ROPE, K_ROPE = normal(H, 6), normal(H, 3, 4), normal(B, H, N, 64), normal(B, 1, N, 64)
LEARNED = (SPATIAL, ALONG_EDGES, Q_ROPE, K_ROPE)

# Each makes a function when it is given the generator of its name.
MASKS = {
    "causal_mask": lambda fn: fn,
    "batchify_mask_mod": lambda make: make(masks.causal_mask, 40),
    "generate_block_diffusion_mask": lambda make: make(N // 2, 8),
    "generate_dilated_sliding_window": lambda make: make(30, 3),
    "generate_doc_mask_mod": lambda make: make(masks.causal_mask, OFFSETS),
    "generate_packed_causal_doc_mask_mod": lambda make: make(OFFSETS),
    "generate_vision_cross_attention_mask_mod": lambda make: make(torch.tensor([[5, 60], [60, 130]]), N // 2),
    "generate_global_sliding_window": lambda make: make(9, torch.arange(N) % 50 == 0),
    "generate_jetspec_training_mask_mod": lambda make: make(20, 8),
    "generate_jetspec_tree_causal_mask_mod": lambda make: make(
        10, masks.build_tree_ancestor_matrix([-1, *(i // 2 for i in range(N - 1))], "cpu")
    ),
    "generate_natten": lambda make: make(12, 12, 5, 5),
    "generate_tiled_natten": lambda make: make(12, 12, 5, 5, 4, 4),
    "generate_morton_natten": lambda make: make(16, 16, 5, 5),
    "generate_prefix_lm_mask": lambda make: make(33),
    "generate_shared_prefix_mask_mod": lambda make: make(OFFSETS, torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": lambda make: make(20),
    "generate_sta_mask_mod_2d": lambda make: make((8, 16), (4, 12), (4, 4), 16),
    "generate_sta_mask_mod_3d": lambda make: make((4, 4, 8), (2, 4, 6), (2, 2, 2), 16),
    "generate_spatial_head_mask_mod": lambda make: make(4, 7, 20, 2, True, 8),
    "generate_temporal_head_mask_mod": lambda make: make(4, 7, 20, 2),
    "generate_vsa_mask_mod": lambda make: make(TOP, 16, TILE_SIZES),
}
SCORES = {
    "generate_activation_score_mod": lambda make: make(),
    "generate_activation_score_mod relu": lambda make: make(torch.relu),
    "generate_alibi_bias": lambda make: make(H),
    "generate_graphormer_spatial_bias": lambda make: make(SPATIAL, mods.shortest_path_distances(EDGES, 4)),
    "generate_graphormer_edge_bias": lambda make: make(
        ALONG_EDGES, *mods.shortest_path_edge_types(EDGES, torch.arange(B * N * N).view(B, N, N) % 4, 3)
    ),
    "generate_mla_rope_score_mod": lambda make: make(Q_ROPE, K_ROPE, H, 0.1),
    "generate_sandwich_bias": lambda make: make(H, N, 16),
    "generate_tanh_softcap": lambda make: make(2),
    "generate_tanh_softcap approximate": lambda make: make(2, approx=True),
}


NO_BACKWARD_IN_TORCH = ("generate_mla_rope_score_mod", "generate_tanh_softcap approximate")


def with_plain_backward(q, k, v, fn, mask):
    """torch's values, with the gradients of the function on all pairs."""
    o = plain(*(x.transpose(1, 2) for x in (q, k, v)), torch.vmap(fn), exact=False)[0].transpose(1, 2)
    with torch.no_grad():
        values = theirs.flex_attention(q, k, v, fn, mask)
    return values + (o - o.detach())


def results(module, fn, mask):
    tensors = [normal(B, H, N, 16, seed=seed) for seed in range(3)]
    o = module.flex_attention(*tensors, fn, mask)
    d_o = normal(*o.shape, seed=3, grad=False)
    return o, torch.autograd.grad(o, (*tensors, *LEARNED), d_o, retain_graph=True, allow_unused=True)


@pytest.fixture(autouse=True)
def torch_runs_a_backward():
    torch.compiler.reset()
    with mock.patch.object(theirs, "_validate_device", lambda *_: None):
        yield


pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def test_none_is_left_out():
    assert {name for name in dir(masks) if name.startswith("generate_") or name.endswith("_mask_mod")} <= set(MASKS)
    assert {name for name in dir(mods) if name.startswith("generate_")} <= set(SCORES)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask(name):
    sees = MASKS[name](getattr(masks, name))
    torchs, ours = (module.create_block_mask(sees, B, H, N, N, "cpu", 32) for module in (theirs, flex))
    expected = results(theirs, None, torchs)
    for mask in (ours, torchs):
        torch.testing.assert_close(results(flex, None, mask), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function(name):
    fn = SCORES[name](getattr(mods, name.split()[0]))
    peer = SimpleNamespace(flex_attention=with_plain_backward) if name in NO_BACKWARD_IN_TORCH else theirs
    torch.testing.assert_close(results(flex, fn, None), results(peer, fn, None), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("make", "sees"),
    [
        (lambda: causal.create_causal_block_mask_fast(B, H, N, N, "cpu", 32), masks.causal_mask),
        (lambda: vsa.create_vsa_block_mask(TOP, 16, 9), vsa.generate_vsa_mask_mod(TOP, 16)),
        (lambda: vsa.create_vsa_block_mask(TOP, 16, 9, TILE_SIZES), vsa.generate_vsa_mask_mod(TOP, 16, TILE_SIZES)),
    ],
    ids=["causal", "vsa", "padded vsa"],
)
def test_a_block_mask_that_is_made_from_lists(make, sees):
    """Eager FlexAttention reads no lists, so it gets the function that they stand for."""
    expected = results(theirs, None, theirs.create_block_mask(sees, B, H, N, N, "cpu"))
    torch.testing.assert_close(results(flex, None, make()), expected, rtol=1e-5, atol=1e-5)
