"""attention-gym's functions through regard.flex on the GPU engines, in fp16, against torch on the same inputs."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

import regard
from regard import flex
from tests.engines.suites import SCALE
from tests.scores import test_attn_gym as gym
from tests.scores.posing import main, over_scenes, run_on
from tests.scores.support import attention_on


def on_rounded(function, dtype):
    return SimpleNamespace(
        flex_attention=lambda *args: function(*(x.half().to(dtype) for x in args[:3]), *args[3:]).float()
    )


def assert_matches(peer, fn, mask, own_masks, engine, device):
    def attend(q, k, v, fn, mask):
        with mock.patch.object(flex, "attention", partial(regard.attention, engine=engine)):
            return attention_on(device, flex.flex_attention)(q, k, v, score_mod=fn, block_mask=mask)

    with mock.patch.object(gym.theirs, "_validate_device", lambda *_: None):
        o, gradients = gym.results(on_rounded(peer, torch.float32), fn, mask)
    for own_mask in own_masks:
        own_o, own_gradients = gym.results(on_rounded(attend, torch.float16), fn, own_mask)
        for got, expected in zip((own_o, *own_gradients), (o, *gradients), strict=True):
            assert got is expected is None or (got - expected).abs().max() <= 2**-8 * expected.abs().max().clamp(min=1)


def mask_function(name, device):
    def make(*args):
        with torch.device(device):
            return getattr(gym.masks, name)(*(x.to(device) if isinstance(x, torch.Tensor) else x for x in args))

    return gym.masks.causal_mask if name == "causal_mask" else gym.MASKS[name](make)


def run_scene(name, engine, device):
    torch.compiler.reset()
    if name in gym.MASKS:
        sizes = gym.B, gym.H, gym.N, gym.N
        torchs = gym.theirs.create_block_mask(mask_function(name, "cpu"), *sizes, "cpu", 32)
        own = [x.create_block_mask(mask_function(name, device), *sizes, device, 32) for x in (flex, gym.theirs)]
        assert_matches(gym.theirs.flex_attention, None, torchs, own, engine, device)
    else:
        fn = gym.SCORES[name](getattr(gym.mods, name.split()[0]))
        peer = gym.with_plain_backward if name in gym.NO_BACKWARD_IN_TORCH else gym.theirs.flex_attention
        assert_matches(peer, fn, None, [None], engine, device)


@over_scenes(lambda backend: gym.MASKS | gym.SCORES if backend.device == "cuda" or SCALE >= 2 else ())
def test_a_function(backend, scene):
    run_on(backend, run_scene, scene)


if __name__ == "__main__":
    main(run_scene)
