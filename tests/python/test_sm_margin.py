"""How sm_margin reaches both passes. tests/engines/test_sm_margin.py has what it does there."""

import json
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import regard
from regard._binding import launch
from regard.flash_attn import _v3 as fa3

MARGIN = 5

FLASH_CALLS = {
    "dense": lambda x, **margin: fa3.flash_attn_func(x, x, x, **margin),
    "qkv": lambda x, **margin: fa3.flash_attn_qkvpacked_func(torch.stack((x, x, x), 2), **margin),
    "varlen": lambda x, **margin: fa3.flash_attn_varlen_func(x, x, x, None, None, None, None, **margin),
    "cache": lambda x, **margin: fa3.flash_attn_with_kvcache(x, x, x, **margin),
}


class Layer(torch.nn.Module):
    def forward(self, x):
        return regard.attention(x, x, x, causal=True, sm_margin=MARGIN)


MODES = {
    "eager": lambda x: Layer(),
    "compiled": lambda x: torch.compile(Layer(), backend="aot_eager", fullgraph=True),
    "exported": lambda x: torch.export.export(Layer(), (x,)).module(),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_backward_has_the_forwards_margin(mode):
    x = torch.randn(1, 9, 2, 16, requires_grad=True)
    o = MODES[mode](x)(x)
    assert torch.equal(o, regard.attention(x, x, x, causal=True))
    with mock.patch.object(launch._C, "backward", wraps=launch._C.backward) as backward:
        o.sum().backward()
    assert backward.call_args.args[launch.Call._fields.index("sm_margin")] == MARGIN


@pytest.mark.parametrize("name", FLASH_CALLS)
def test_flash_attn_passes_it_on(name):
    with pytest.raises(ValueError, match="sm_margin is -1; it must be from 0"):
        FLASH_CALLS[name](torch.ones(1, 9, 2, 16), sm_margin=-1)


def test_it_must_leave_an_sm_and_chooses_no_other_kernel():
    x = torch.empty(2, 1024, 4, 64, dtype=torch.bfloat16, device="meta")
    whole, one_sm = (regard.explain(x, x, x, target=90, sm_margin=margin) for margin in (0, 131))
    assert whole.variants and whole.variants == one_sm.variants
    with pytest.raises(ValueError, match="sm_margin is 132; it must be less than the device's 132 SMs"):
        regard.explain(x, x, x, target=90, sm_margin=132)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_the_persistent_grids_leave_the_margin(mode, tmp_path):
    x = torch.randn(4, 2048, 16, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    kernels = ("regard_hopper_forward", "regard_hopper_backward") if is_hopper else ("regard_mma_dqdkdv",)

    def grids_of(layer):
        layer(x).backward(x.detach())  # so that nothing compiles in the trace
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            layer(x).backward(x.detach())
            torch.cuda.synchronize()
        trace.export_chrome_trace(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return {event["name"]: event["args"]["grid"][0] for event in events if event.get("name") in kernels}

    sms = torch.cuda.get_device_properties().multi_processor_count
    assert grids_of(lambda x: regard.attention(x, x, x, causal=True)) == dict.fromkeys(kernels, sms)
    assert grids_of(MODES[mode](x)) == dict.fromkeys(kernels, sms - MARGIN)
