"""Tiny random transformers models, their batches, and the comparison with eager attention."""

import collections
import copy

import torch
import transformers

import regard.transformers  # noqa: F401
from tests.integrations.support import assert_accurate, calls_from, dtype_on

TOKENS, LAYERS = 24, 2
FEW_VALUES = 16
COMMON = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
# Every token goes to every expert, so that a rounding cannot flip a choice.
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "gemma2": HYBRID | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": HYBRID,
    "gemma4_text": HYBRID
    | {"global_head_dim": 512, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
    "gpt_oss": HYBRID | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **{"num_key_value_heads": 4, "first_k_dense_replace": LAYERS, "q_lora_rank": 16, "kv_lora_rank": 16},
        **{"head_dim": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    },
}
CHUNKED = {"attention_chunk_size": 8, "moe_layers": [], "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]}


def image_model(device):
    """Gemma 3, in which the tokens of an image see each other. It makes its masks from token_type_ids alone."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    options = {"text_config": COMMON | HYBRID, "vision_config": vision | {"image_size": 8, "patch_size": 4}}
    models = build("gemma3", device, options | {"mm_tokens_per_image": 4}, transformers.AutoModelForImageTextToText)
    for model in models:
        model.model.vision_tower = model.model.multi_modal_projector = None  # they would get no gradient
    return models


def with_images(inputs, *places):
    """The tokens of each (row, begin, end) are one image's."""
    types = torch.zeros_like(inputs["input_ids"])
    for row, begin, end in places:
        types[row, begin:end] = 1
    return inputs | {"token_type_ids": types}


def build(name, device, options=None, auto=transformers.AutoModelForCausalLM):
    """The same weights on Regard, on eager attention, and on eager attention in higher precision."""
    config = transformers.AutoConfig.for_model(name, **COMMON | (MODELS[name] if options is None else options))
    models = [
        auto.from_config(copy.deepcopy(config), attn_implementation=attention, experts_implementation="eager")
        for attention in ("regard", "eager", "eager")
    ]
    models[0].to(dtype_on(device))
    for model in models[1:]:
        model.load_state_dict(models[0].state_dict())
    return [model.to(device, dtype_on(device) if model is not models[2] else torch.float32).eval() for model in models]


def batch(kind, device):
    inputs = {"input_ids": torch.randint(1, 64, (3, TOKENS))}
    right = torch.arange(TOKENS) < torch.tensor([[TOKENS], [15], [4]])
    masks = {"right": right, "left": right.flip(1), "holes": right | (torch.arange(TOKENS) > 19)}
    if kind in masks:
        inputs["attention_mask"] = masks[kind].long()
    if kind == "packed":
        lengths = ([10, 14], [TOKENS], [1, 20, 3])
        inputs["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    return {name: x.to(device) for name, x in inputs.items()}


def each_sample_alone(model, input_ids, position_ids):
    def row(tokens, positions):
        samples = tokens.tensor_split((positions == 0).nonzero()[1:, 0].tolist())
        return torch.cat([model(sample[None], use_cache=False).logits[0] for sample in samples])

    return torch.stack([row(*x) for x in zip(input_ids, position_ids, strict=True)])


def logits_and_gradients(model, inputs):
    if "position_ids" in inputs and model.config._attn_implementation != "regard":
        logits = each_sample_alone(model, **inputs)
    else:
        logits = model(**inputs, use_cache=False).logits
    if "attention_mask" in inputs and inputs["attention_mask"].ndim == 2:
        logits = logits[inputs["attention_mask"].bool()]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(logits)
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(logits, list(parameters.values()), weights)
    return {"logits": logits, **dict(zip(parameters, gradients, strict=True))}


def assert_close(ours, eager, precise, name=""):
    if ours.dtype == torch.float32:
        torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4 * max(1, eager.abs().max().item()))
    else:
        assert_accurate(ours, eager, precise.double(), 3, name)


def compare(models, *batches):
    """Returns Regard's calls for each batch.

    In bf16 the yardstick is eager's own error. Over a router's two biases that is a single draw, which by chance is
    often a third of another. So such short gradients are judged over all layers and batches together.
    """
    all_calls, short = [], collections.defaultdict(list)
    for inputs in batches:
        with calls_from("transformers") as calls:
            results = [logits_and_gradients(model, inputs) for model in models]
        all_calls.append(calls)
        for name, ours in results[0].items():
            values = [result[name] for result in results]
            if ours.dtype != torch.float32 and ours.numel() < FEW_VALUES:
                short[name.split(".", 3)[-1]].append(values)
            else:
                assert_close(*values, name)
    for name, rows in short.items():
        assert_close(*map(torch.stack, zip(*rows, strict=True)), name)
    return all_calls


def assert_compact(calls):
    assert calls
    assert all(call["bias"] is None or call["bias"].shape[-2] == 1 for call in calls)
