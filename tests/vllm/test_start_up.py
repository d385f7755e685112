"""How vLLM finds the backend, and what is refused before it serves."""

import pickle
import subprocess
import sys

import pytest
import torch
from vllm.config import AttentionConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec

import regard.vllm
from regard.vllm._backend import RegardBackend
from regard.vllm._batch import RegardMetadataBuilder
from regard.vllm._layer import RegardImpl
from regard.vllm._mla import RegardMLABackend, RegardMLAPrefill
from tests.vllm.test_layer import Step


@pytest.fixture(autouse=True)
def config():
    load_general_plugins()
    with set_current_vllm_config(config := VllmConfig()):
        yield config


def test_the_flag_selects_it():
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--attention-backend", "REGARD"])
    backend = AttentionConfig(backend=arguments.attention_backend).backend
    assert backend.get_class() is RegardBackend
    assert backend is regard.vllm.register()
    assert not AttentionBackendEnum.CUSTOM.is_overridden()  # which is left to other plug-ins


def test_two_flags_select_it_for_mla():
    flags = ["--attention-backend", "REGARD_MLA", "--attention-config.mla_prefill_backend", "REGARD"]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    assert AttentionConfig(backend=arguments.attention_backend).backend.get_class() is RegardMLABackend
    assert arguments.attention_config.mla_prefill_backend.get_class() is RegardMLAPrefill


@pytest.mark.parametrize("name", ["REGARD", "REGARD_MLA"])
def test_a_spawned_process_unpickles_the_choice_before_it_loads_plug_ins(name):
    job = "import pickle, sys, regard.vllm; assert 'vllm' not in sys.modules; print(pickle.load(sys.stdin.buffer).name)"
    choice = pickle.dumps(AttentionBackendEnum[name])
    assert subprocess.check_output([sys.executable, "-c", job], input=choice).split()[-1] == name.encode()


def reasons(capability=(9, 0), **changes):
    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    asked = AttentionSelectorConfig(**usual | changes)._asdict()
    return "\n".join(RegardBackend.validate_configuration(device_capability=DeviceCapability(*capability), **asked))


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0), (13, 0)])
def test_what_it_declares(capability):
    features = dict.fromkeys(["has_sink", "has_sliding_window", "use_non_causal", "use_batch_invariant"], True)
    assert not reasons(capability, kv_cache_dtype="fp8", use_adaptive_verification=True, **features)


REFUSED = {
    "multiple of 8": {"head_size": 100},
    "up to 512": {"head_size": 528},
    "multiples of 16": {"head_size": 72, "kv_cache_dtype": "fp8"},
    "dtype not supported": {"dtype": torch.float32},
    "nvfp4": {"kv_cache_dtype": "nvfp4"},
    "FP8 or the model's": {"kv_cache_dtype": "float16"},
    "compute capability": {"capability": (7, 5)},
    "MLA": {"use_mla": True},
    "sparse": {"use_sparse": True},
    "multimodal": {"use_mm_prefix": True},
    "per-head": {"use_per_head_quant_scales": True},
    "encoder_only": {"attn_type": "encoder_only"},
    "encoder_decoder": {"attn_type": "encoder_decoder"},
    "KV connector": {"use_kv_connector": True},
    "DCP": {"use_dcp": True},
    "PCP": {"use_pcp": True},
    "R-SWA": {"use_rswa": True},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_it_refuses(words):
    assert words in reasons(**REFUSED[words])


@pytest.mark.parametrize(("words", "option"), [("lookback", {"lookback": 1}), ("encoder", {"attn_type": "encoder"})])
def test_a_layer_refuses_what_a_model_hands_it_unasked(words, option):
    with pytest.raises(NotImplementedError, match=words):
        RegardImpl(8, 64, 1.0, **option)


def test_unequal_head_sizes_are_refused(config):
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=192, head_size_v=128, dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="128 for V beside 192 for K"):
        RegardMetadataBuilder(spec, ["layer"], config, torch.device("cpu"))


def test_a_causal_flag_for_each_request_is_refused():
    with pytest.raises(NotImplementedError, match="its own causal flag"):
        Step("cpu", causal=torch.ones(5, dtype=torch.bool))


def test_batch_invariance_is_refused_only_where_a_cut_would_change_bits(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = True
    config.speculative_config = object()
    assert RegardImpl(8, 256, 1.0).batch_invariant
    with pytest.raises(NotImplementedError, match="VLLM_BATCH_INVARIANT=1 with a head size of 512"):
        RegardImpl(8, 512, 1.0)
