"""Layers and models that differ from a plain decoder's, against the attention that they have by default."""

import copy
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils

import regard.transformers
from tests.integrations.models import assert_close, batch, build, compare, logits_and_gradients
from tests.integrations.support import calls_from, on_devices
from tests.integrations.test_transformers_graphs import recording
from tests.integrations.test_transformers_keywords import SPARSE

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"initializer_range": 0.2}


def pair(model_type, options, **other):
    """The same weights on Regard, and on the default attention or the `other` one."""
    config = transformers.AutoConfig.for_model(model_type, **SMALL | options)
    ours = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="regard").eval()
    default = transformers.AutoModel.from_config(config, **other).eval()
    default.load_state_dict(ours.state_dict())
    return ours, default


# ---- Layers with no is_causal ----


@pytest.mark.parametrize(("queries", "keys"), [(30, 20), (20, 20), (5, 20)])
@torch.no_grad()
def test_mllamas_cross_attention(queries, keys):
    from transformers.models.mllama.modeling_mllama import MllamaTextCrossAttention

    config = transformers.MllamaTextConfig(**SMALL, num_key_value_heads=1)
    layer, inputs, results = MllamaTextCrossAttention(config, 0), [torch.randn(2, n, 32) for n in (queries, keys)], []
    for config._attn_implementation in ("regard", "eager"):
        results.append(layer(*inputs)[0])
    assert_close(*results, None)


@pytest.mark.parametrize("name", ["splinter", "layoutlm", "markuplm"])
@torch.no_grad()
def test_encoders_that_do_not_say_if_they_are_causal(name):
    (ours, eager), hidden = pair(name, {}, attn_implementation="eager"), torch.randn(2, 9, 32)
    with calls_from("transformers") as calls:
        assert_close(ours.encoder(hidden).last_hidden_state, eager.encoder(hidden).last_hidden_state, None)
    assert len(calls) == 2


@pytest.mark.parametrize("shape", [(6, 6), (2, 6, 6), (1, 6), (6,)])
def test_a_layers_own_mask_broadcasts_as_in_eager_attention(shape):
    (q, k, v), mask = torch.randn(3, 2, 2, 6, 16), torch.randn(shape)
    o, _ = regard.transformers._attend(SimpleNamespace(is_causal=True), q, k, v, mask)
    torch.testing.assert_close(o.transpose(1, 2), (q @ k.mT / 4 + mask).softmax(-1) @ v)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("padding", ["none", "right", "left"])
def test_a_mask_of_padding_serves_any_number_of_queries(rows, padding):
    """LightGlue broadcasts a mask of one row, and BridgeTower uses its image's mask for the text's queries too."""
    right = torch.arange(9) < torch.tensor([[9], [5]])
    real = {"none": torch.ones_like(right), "right": right, "left": right.flip(1)}[padding]
    config = transformers.BertConfig(attn_implementation="regard")
    mask = masking_utils.create_bidirectional_mask(config, torch.zeros(2, rows, 1), real, torch.zeros(2, 9, 1))
    q, (k, v) = torch.randn(2, 2, 6, 16), torch.randn(2, 2, 2, 9, 16)
    o, _ = regard.transformers._attend(None, q, k, v, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, real[:, None, None])
    torch.testing.assert_close(o.transpose(1, 2), expected)


def test_a_causal_mask_serves_only_its_own_queries():
    config, (q, k, v) = transformers.LlamaConfig(attn_implementation="regard"), torch.randn(3, 2, 2, 9, 16)
    mask = masking_utils.create_causal_mask(config, torch.zeros(2, 9, 1), None, past_key_values=None)
    with pytest.raises(ValueError, match="but the layer has 6 queries"):
        regard.transformers._attend(None, q[:, :, :6], k, v, mask)


# ---- Models that read the mask themselves ----

FRAMES = (torch.arange(96) < torch.tensor([[96], [61]])).long()
READERS = {
    "gemma4_audio": (
        {"subsampling_conv_channels": [16, 8], "output_proj_dims": 16, "attention_chunk_size": 4}
        | {"attention_context_left": 5, "use_clipped_linears": False},
        lambda: {"input_features": torch.randn(2, 96, 16), "attention_mask": FRAMES.bool()},
    ),
    "nemotron_asr_streaming_encoder": (
        {"num_mel_bins": 16, "subsampling_conv_channels": 8, "sliding_window": 5, "default_num_lookahead_tokens": 1},
        lambda: {"input_features": torch.randn(2, 96, 16), "attention_mask": FRAMES},
    ),
    "siglip2_vision_model": (
        {"patch_size": 2, "num_patches": 16},
        lambda: (
            {"pixel_values": torch.randn(2, 96, 12), "pixel_attention_mask": FRAMES}
            | {"spatial_shapes": torch.tensor([[8, 12], [61, 1]])}
        ),
    ),
    "beit": (
        {"image_size": 8, "patch_size": 2, "use_shared_relative_position_bias": True},
        lambda: {"pixel_values": torch.randn(2, 3, 8, 8)},
    ),
    "doge": ({"vocab_size": 64}, lambda: {"input_ids": torch.randint(64, (2, 96)), "attention_mask": FRAMES}),
    # These two have no sdpa, and read eager's mask.
    "mpnet": ({"vocab_size": 64}, lambda: {"input_ids": torch.randint(2, 64, (2, 96)), "attention_mask": FRAMES}),
    "bloom": ({"vocab_size": 64}, lambda: {"input_ids": torch.randint(64, (2, 96)), "attention_mask": FRAMES}),
}


@pytest.mark.parametrize("name", READERS)
@torch.no_grad()
def test_a_model_that_reads_its_mask(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    options, make_inputs = READERS[name]
    (ours, default), inputs = pair(name, options), make_inputs()
    mine, theirs = ours(**inputs), default(**inputs)
    assert_close(mine.last_hidden_state[0], theirs.last_hidden_state[0], None)
    assert_close(mine.last_hidden_state[1, :6], theirs.last_hidden_state[1, :6], None)
    if name == "siglip2_vision_model":
        assert_close(mine.pooler_output, theirs.pooler_output, None)


def test_the_mask_acts_as_sdpas():
    def make(attention):
        config = transformers.LlamaModel(transformers.LlamaConfig(**SMALL, vocab_size=8)).config
        config._attn_implementation = attention
        return masking_utils.create_causal_mask(config, torch.zeros(2, 96, 1), FRAMES, past_key_values=None)

    mask, expected, scores = make("regard"), make("sdpa"), torch.randn(96, 96)
    assert mask.dtype == torch.bool
    for read in (lambda x: ~x, lambda x: x & (scores > 0), lambda x: (scores > 0) | x, lambda x: x[:, 0].float()):
        assert torch.equal(read(mask), read(expected))
    assert torch.equal(scores + mask, scores + make("eager"))

    for x in (mask, expected):
        x[..., 3] = False
        x.logical_or_(scores > 2)
    q, k, v = torch.randn(3, 2, 2, 96, 16)
    o, _ = regard.transformers._attend(None, q, k, v, mask)
    torch.testing.assert_close(o.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, expected))


# ---- Caches and dtypes ----


def pruned(model, tokens, kept):
    cache = model(tokens).past_key_values
    for layer, count in zip(cache.layers, kept, strict=True):
        layer.keys, layer.values = layer.keys[:, :, -count:], layer.values[:, :, -count:]
    return cache


@on_devices
@pytest.mark.parametrize("kept", [(20, 7), (7, 20)])
@torch.no_grad()
def test_a_cache_whose_layers_differ_in_length(device, kept):
    """sdpa takes one token at a time. Regard takes them together too, as FlashAttention does."""
    ours, *others = build("llama", device)
    prompt, new = batch("plain", device)["input_ids"].split([21, 3], 1)

    def stepwise(model):
        cache = pruned(model, prompt, kept)
        return torch.cat([model(token, past_key_values=cache).logits for token in new.split(1, 1)], 1)

    for model in others:
        model.set_attn_implementation("sdpa")
    expected = [stepwise(model) for model in others]
    assert_close(stepwise(ours), *expected)
    assert_close(ours(new, past_key_values=pruned(ours, prompt, kept)).logits, *expected)
    with pytest.raises(ValueError, match="the model made a mask of"):  # nothing says where a layer's padding went
        ours(new, batch("left", device)["attention_mask"], past_key_values=pruned(ours, prompt, (21, 7)))


@on_devices
@pytest.mark.parametrize("wide", ["qk", "q", "k", "kv"])
def test_fp32_beside_bf16(device, wide):
    halves = torch.randn(3, 2, 2, 9, 64, device=device).bfloat16()
    mixed = [(x.float() if name in wide else x.clone()).requires_grad_() for name, x in zip("qkv", halves, strict=True)]
    o, _ = regard.transformers._attend(None, *mixed, None, is_causal=True)
    assert torch.equal(o, regard.attention(*halves.transpose(2, 3), causal=True))
    assert [x.dtype for x in torch.autograd.grad(o.sum(), mixed)] == [x.dtype for x in mixed]


# ---- Layers that no engine takes ----


@pytest.fixture
def no_engine(monkeypatch):
    """The CPU engine takes every layer, so routing is asked about an H100's own, which takes no fp32."""
    explain = regard._C.explain

    def on_a_gpu(*call):
        gpu = {"device": torch.device("cuda", 0), "device_code": 0}
        at = len(regard._binding.call.Call._fields) + 2  # of the target
        posed = [x._replace(**gpu) if hasattr(x, "device_code") else x for x in call[:at]]
        posed[regard._binding.call.Call._fields.index("engine")] = "hopper"
        return explain(*posed, 90, *call[at + 1 :])

    def refuse(*tensors, **options):
        raise NotImplementedError(str(regard.explain(*tensors, **options)))

    monkeypatch.setattr("regard._C.explain", on_a_gpu)
    for name in ("regard.attention", "regard.transformers.attention"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr("regard.transformers._layer_in_torch._warned", set())
    regard._ops.engine_checks.refusal.cache_clear()
    yield
    regard._ops.engine_checks.refusal.cache_clear()


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v32"])
def test_a_declined_layer_runs_in_torch(no_engine, name):
    models = build(name, "cpu", SPARSE.get(name))
    batches = [batch(kind, "cpu") for kind in ("plain", "right", "left", "holes", "packed")]
    options = batches[2] | {"max_new_tokens": 3, "do_sample": False, "disable_compile": True}
    with regard.use_in_torch(), pytest.warns(match="(?s)torch's own kernels.*the dtype of q is f32") as caught:
        if name in SPARSE:  # its indexer gets no gradient
            assert_close(*(model(**batches[0]).logits for model in models))
        else:
            assert not any(compare(models, *batches))
            for cache in ("dynamic", "static"):
                assert torch.equal(*(model.generate(**options, cache_implementation=cache) for model in models[:2]))
    assert sum("Regard" in str(warning.message) for warning in caught) == 1


def test_a_layer_that_is_declined_for_an_option():
    q, k, v = torch.randn(3, 1, 3, 12, 24)
    options = {"cu_seq_lens_q": torch.tensor([0, 2, 2, 11]), "cu_seq_lens_k": torch.tensor([0, 7, 8, 12])}
    options |= {"is_causal": True, "sliding_window": 3, "sinks": torch.randn(1, 3, 12, 1), "s_aux": torch.randn(3)}
    expected, _ = regard.transformers._attend(None, q, k, v, None, **options)
    refusal = mock.patch("regard.transformers.attention", side_effect=NotImplementedError("no sinks"))
    with refusal, pytest.warns(match="no sinks"):
        o, _ = regard.transformers._attend(None, q, k, v, None, **options)
    torch.testing.assert_close(o, expected)
    with mock.patch("regard.transformers.attention", side_effect=ValueError("bad")), pytest.raises(ValueError):
        regard.transformers._attend(None, q, k, v, None, **options)


@torch.no_grad()
def test_a_declined_layer_compiles_whole(no_engine):
    ours, eager, _ = build("llama", "cpu")
    graphs, inputs = [], batch("packed", "cpu")
    with pytest.warns(match="torch's own kernels"):
        logits = torch.compile(ours, backend=recording(graphs), fullgraph=True, dynamic=True)(**inputs).logits
    assert_close(logits, eager(**inputs, use_cache=False).logits, None)
    assert "regard" not in graphs[0].code


@pytest.mark.gpu
def test_an_fp32_model_with_wide_heads_on_a_gpu():
    ours, eager = (model.cuda() for model in build("mistral", "cpu", {"sliding_window": 7, "head_dim": 264})[:2])
    with pytest.warns(match="(?s)torch's own kernels.*f32") as caught:
        for kind in ("plain", "left", "packed"):
            inputs = batch(kind, "cuda")
            mine, theirs = logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs)
            for name in mine:
                assert_close(mine[name], theirs[name], None)
    assert sum("Regard" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("version", ["4.57.1", "5.0.0", "5.3.0"])
def test_an_old_transformers_is_refused_by_version(monkeypatch, version):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    monkeypatch.delitem(sys.modules, "regard.transformers")
    with pytest.raises(ImportError, match=f"needs transformers 5.4 or later, but this is {version}"):
        importlib.import_module("regard.transformers")
