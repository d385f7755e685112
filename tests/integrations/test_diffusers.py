"""Tiny random diffusers models under regard.use_in_torch, against the same models on torch's own attention."""

import copy
import warnings

import pytest
import torch

import regard
from tests.integrations.models import FEW_VALUES, assert_close
from tests.integrations.support import dtype_on, on_devices, switched_calls

diffusers = pytest.importorskip("diffusers")
AttentionModuleMixin = pytest.importorskip("diffusers.models.attention").AttentionModuleMixin
Attention = pytest.importorskip("diffusers.models.attention_processor").Attention

TEXT = 7


def unet():
    """Stable Diffusion's kind: self-attention, and cross-attention to a padded text."""
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(80, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=2,  # the count of heads, whatever its name says
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 500])}
    inputs["encoder_hidden_states"] = torch.randn(2, TEXT, 32)
    return model, inputs | {"encoder_attention_mask": torch.arange(TEXT) < torch.tensor([[TEXT], [3]])}


def dit():
    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=72, num_layers=2, sample_size=8)
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 500])}
    return model, inputs | {"class_labels": torch.tensor([1, 2])}


def flux():
    """It reaches torch through diffusers' choice of attention backends, which the other two do not use."""
    sizes = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 32}
    sizes |= {"num_attention_heads": 2, "attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}
    inputs = {"hidden_states": torch.randn(2, 16, 4), "encoder_hidden_states": torch.randn(2, TEXT, 32)}
    inputs |= {"pooled_projections": torch.randn(2, 16), "timestep": torch.tensor([0.25, 0.5])}
    inputs |= {"img_ids": torch.randint(4, (16, 3)), "txt_ids": torch.zeros(TEXT, 3)}
    return diffusers.FluxTransformer2DModel(pooled_projection_dim=16, **sizes), inputs


def output_and_gradients(model, inputs):
    inputs = {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    output, parameters = model(**inputs).sample, dict(model.named_parameters())
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    gradients = torch.autograd.grad(output, list(parameters.values()), weights)
    results = {"output": output, **dict(zip(parameters, gradients, strict=True))}
    # In bf16 the yardstick is torch's own error, which over a few values is a matter of chance.
    return {name: x for name, x in results.items() if x.numel() >= FEW_VALUES}


@on_devices
@pytest.mark.parametrize(("make", "layers", "masked"), [(unet, 8, 4), (dit, 2, 0), (flux, 2, 0)])
def test_outputs_and_gradients(device, make, layers, masked):
    model, inputs = make()
    model = model.eval().to(device, dtype_on(device))
    precise = output_and_gradients(copy.deepcopy(model).float(), inputs)
    theirs = output_and_gradients(model, inputs)
    with regard.use_in_torch(), switched_calls() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs on torch's own kernels")
        ours = output_and_gradients(model, inputs)
    assert len(calls) == layers == sum(isinstance(x, (Attention, AttentionModuleMixin)) for x in model.modules())
    assert sum(call.get("bias") is not None for call in calls) == masked
    for name in ours:
        assert_close(ours[name], theirs[name], precise[name], name)
