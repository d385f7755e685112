"""Runs vLLM's CUDA wheel on a CPU: its scheduler, its GPU model runner, and its Triton kernels in the interpreter.

The plug-in runs unchanged. What stands in is the choice of a backend, and the CUDA kernels that write the cache.
"""

import os
from unittest import mock

import torch

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
WRITE = "(Tensor key, Tensor value, Tensor(a!) k, Tensor(b!) v, Tensor slots, str dtype, Tensor ks, Tensor vs) -> ()"
WRITE_LATENTS = "(Tensor c, Tensor pe, Tensor(a!) cache, Tensor slots, str dtype, Tensor scale, bool skip) -> ()"


def write_cache(key, value, k, v, slots, dtype, k_scale, v_scale):
    """A slot of -1 is padding. An FP8 cache is bytes, which hold each value over its scale."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    place = slots[tokens] // k.shape[1], slots[tokens] % k.shape[1]
    for new, cache, scale in (key[tokens], k, k_scale), (value[tokens], v, v_scale):
        if dtype in FP8:
            largest = torch.finfo(FP8[dtype]).max
            new = (new.float() / scale).clamp(-largest, largest).to(FP8[dtype]).view(cache.dtype)
        cache[place] = new


def write_latents(latent, rotary, cache, slots, dtype, scale, _skips_scale):
    key = torch.cat([latent, rotary], -1)
    write_cache(key, key, cache, cache, slots, dtype, scale, scale)


def choose_backend(selected, attn_selector_config, num_heads=None):
    """The CPU platform ignores a selection. This asks as the CUDA one does, for an H100 on which fp32 were bf16."""
    from vllm.platforms.interface import DeviceCapability

    asked = attn_selector_config._asdict()
    if asked["dtype"] == torch.float32:
        asked["dtype"] = torch.bfloat16
    if reasons := selected.get_class().validate_configuration(device_capability=DeviceCapability(9, 0), **asked):
        raise ValueError(f"{selected} is not valid: {reasons}")
    return selected.get_path()


def choose_mla_prefill(_selector_config):
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

    return MLAPrefillBackendEnum.REGARD.get_class()


def run_vllm_on_the_cpu():
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
    for name, schema, function in (
        ("_C::init_cpu_memory_env", "(int[] nodes) -> ()", lambda nodes: None),
        ("_C_cache_ops::reshape_and_cache_flash", WRITE, write_cache),
        ("_C_cache_ops::concat_and_cache_mla", WRITE_LATENTS, write_latents),
    ):
        torch.library.define(name, schema)
        torch.library.impl(name, "default", function)

    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_attn_backend_cls = staticmethod(choose_backend)
    CpuPlatform.get_mla_prefill_backend_cls = staticmethod(choose_mla_prefill)
    # On a CPU without AMX it would turn off an MLA model's chunked prefill and prefix caching.
    as_if_with_amx = mock.patch("torch.cpu._is_amx_tile_supported", lambda: True)
    CpuPlatform.check_and_update_config = staticmethod(as_if_with_amx(CpuPlatform.check_and_update_config))
