"""A small random model of any family of transformers, and inputs for it. Both are guessed from names."""

import inspect
import re

import torch
import transformers

TOKENS, VOCABULARY, END, MOST_PARAMETERS = 24, 320, 1, 250e6
HEADS = r"(num_|n_)?(\w+_)?(attention_)?n?_?heads?"
# The first pattern that matches a setting's name gives its largest value.
SHALLOW = {
    r"(\w+_)?(n|num)_(\w+_)?layers?|(en|de)coder_layers|depths?": 4,
    r"(\w+_)?(intermediate|ffn|ffn_hidden|mlp)_(size|dim)(_mlp)?|d_ff|dff|n_inner": 64,
    r"(\w+_)?(num|n)_(\w+_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_window_size": 6,
    r"attention_chunk_size|local_attention|index_topk": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
NARROW = SHALLOW | {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"eos_token_id": END,
    r"\w+_token_(id|index)": 3,
    r"(\w+_)?lora_rank": 32,
}
# These mend default configs that cannot run as they are, or with fewer layers.
DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names")
UNSET = {"head_dim": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4, "num_experts": 4}
UNSET |= {"n_shared_experts": 1, "moe_intermediate_size": 64, "vocab_size": VOCABULARY, "top_k_experts": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": "auto", "mamba_d_state": 8, "mamba_chunk_size": 8}
GLM = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SETTINGS = {
    "bamba": MAMBA | {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "nemotron_h": {"mamba_num_heads": 8, "ssm_state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "glm4v_text": GLM,
    "glm_image_text": GLM,
    "glm4v_moe_text": GLM | {"head_dim": 128},
    "glm5_next_text": {"index_topk": 16},
    "owlvit_text_model": {"max_position_embeddings": TOKENS},
    "owlv2_text_model": {"max_position_embeddings": TOKENS},
}
WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim")


def shrink(settings, limits, by_heads, mend):
    """`by_heads` also leaves four heads, each as wide as before, since rotations depend on that."""
    small = dict(settings)
    for name, value in settings.items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, str(name))), None)
        if mend and name in DERIVED:
            del small[name]
        elif mend and value is None and name in UNSET:
            small[name] = UNSET[name]
        elif isinstance(value, dict):
            small[name] = shrink(value, limits, by_heads, mend)
        elif limit is not None and type(value) is int:
            small[name] = min(value, limit)
        elif limit is not None and isinstance(value, (list, tuple)) and all(type(x) is int for x in value):
            small[name] = [min(x, limit) for x in value]

    layers = next((name for name in ("num_hidden_layers", "num_layers", "depth") if type(small.get(name)) is int), None)
    for name, value in settings.items():
        if layers and isinstance(small.get(name), (list, tuple)) and len(value) == settings[layers] > small[layers]:
            rare = [i for i, x in enumerate(value) if x not in value[:i]]  # each kind of layer stays
            kept = sorted([*dict.fromkeys([*rare, len(value) - 1, *range(len(value))])][: small[layers]])
            small[name] = [small[name][i] for i in kept]

    heads = {name: x for name, x in small.items() if re.fullmatch(HEADS, str(name)) and type(x) is int and x > 0}
    most = small.get("num_attention_heads") or max(heads.values(), default=0)
    if by_heads and type(most) is int and most > 4:
        small |= {name: 4 if count >= most else min(count, 2) for name, count in heads.items()}
        small |= {name: small[name] // most * 4 for name in WIDTHS if type(small.get(name)) is int}
    return small | SETTINGS.get(settings.get("model_type"), {})


def configs(config_class):
    """From the smallest to the one nearest the defaults."""
    ways = [(NARROW, True, False), (NARROW, True, True), (SHALLOW, True, False)]
    for way in ways + [(limits, False, False) for limits in (NARROW, SHALLOW, {})]:
        yield lambda way=way: config_class.from_dict(shrink(config_class().to_dict(), *way))


def build(model_class, config, attention):
    return model_class._from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def with_telling_weights(model_class, make_config):
    """With the usual initial weights, attention is nearly uniform, and gates of zero hide it."""
    with torch.device("meta"):
        size = sum(x.numel() for x in build(model_class, make_config(), "eager").parameters())
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    model = build(model_class, make_config(), "eager")
    with torch.no_grad():
        for x in model.parameters():
            if x.is_floating_point() and x.squeeze().ndim > 1:
                x.normal_(std=(x.shape[1] if x.ndim == 3 else x[0].numel()) ** -0.5)
            elif x.is_floating_point() and x.numel() and not 0.05 < x.abs().max() < 1e4:
                x.normal_(std=0.3)
    return model


def setting(config, names, default):
    for part in (config, *(x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig))):
        for name in names:
            if value := getattr(part, name, None):
                return value
    return default


def pictures(config):
    size, channels = setting(config, ["image_size"], 64), setting(config, ["num_channels", "in_channels"], 3)
    size = (size, size) if isinstance(size, int) else tuple(size.values() if isinstance(size, dict) else size)
    frames = setting(config, ["num_frames", "frames_per_clip"], 2)
    return [(channels, *size), (frames, channels, *size), (channels, 224, 224)]


def first_inputs(model):
    """Guesses at the tensors that the model needs, for a batch of two."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text = {"input_ids": torch.randint(4, 24, (2, TOKENS))} if "input_ids" in takes else {}
    for ids in text.values():
        ids[:, 11:13] = torch.tensor([END, 24])  # encoders pool at the end or the highest token: keep both unpadded
    rest = {"decoder_input_ids": torch.randint(4, 24, (2, 9))} if "decoder_input_ids" in takes else {}
    bins = setting(config, ["num_mel_bins", "feature_size", "feature_projection_input_dim"], 80)
    width, frames = setting(config, WIDTHS, 64), 2 * setting(config, ["max_source_positions"], 48)
    shapes = {
        "pixel_values": pictures(config),
        "pixel_values_videos": pictures(config),
        "input_features": [(bins, frames), (96, bins)],
        "input_values": [(8000,), (1, 8000), (setting(config, ["max_length"], 96), bins)],
        "past_values": [(setting(config, ["context_length"], 64), *more) for more in ((), (1,))],
        "inputs_embeds": [(TOKENS, width)],
    }
    guesses = [{name: torch.randn(2, *shape)} for name in shapes if name in takes for shape in shapes[name]]
    yield from (text | rest | guess for guess in guesses if text and "inputs_embeds" not in guess)
    yield from (rest | guess for guess in [text, *guesses] if guess)
    if "grid_thw" in takes:
        patch, depth = setting(config, ["patch_size"], 14), setting(config, ["temporal_patch_size"], 1)
        grid = torch.tensor([[1, 4, 6], [2, 12, 10]])
        for shape in ((3 * depth * patch**2,), (3, patch, patch)):
            yield {next(iter(takes)): torch.randn(int(grid.prod(1).sum()), *shape), "grid_thw": grid}


def batches(model, inputs):
    """The inputs as they are, and with each kind of mask that the model takes."""
    takes = inspect.signature(model.forward).parameters
    yield "plain", inputs
    name = next((x for x in ("input_ids", "inputs_embeds", "input_features", "input_values") if x in inputs), None)
    if name is None or "attention_mask" not in takes:
        return
    for length in dict.fromkeys(inputs[name].shape[1:3] if name.startswith("input_") else [TOKENS]):
        right = (torch.arange(length) < torch.tensor([[length], [length * 5 // 8]])).long()
        yield "right padding", inputs | {"attention_mask": right}
    if name in ("input_ids", "inputs_embeds"):
        yield "left padding", inputs | {"attention_mask": right.flip(1)}
        yield "holes", inputs | {"attention_mask": right | (torch.arange(TOKENS) > 19)}
        span = ((torch.arange(TOKENS) - 14).abs() < 4).long().expand(2, -1)
        for types in {"token_type_ids", "mm_token_type_ids"} & takes.keys():
            yield "token types", inputs | {"attention_mask": right.flip(1), types: span}
