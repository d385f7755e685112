"""Tiny random models, against eager attention."""

import pytest
import torch
import transformers
from transformers import masking_utils

import regard.transformers
from regard.transformers._mask_reader import describe
from tests.integrations.models import (
    CHUNKED,
    HYBRID,
    LAYERS,
    MODELS,
    TOKENS,
    assert_close,
    assert_compact,
    batch,
    build,
    compare,
)
from tests.integrations.support import calls_from, dtype_on, on_devices


@on_devices
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, name):
    models, kinds = build(name, device), ("plain", "right", "left", "holes", "packed")
    for kind, calls in zip(kinds, compare(models, *(batch(kind, device) for kind in kinds)), strict=True):
        assert len(calls) == LAYERS
        assert_compact(calls)
        assert all((call["bias"] is not None) == (kind == "holes") and "mask" not in call for call in calls)


@on_devices
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_generate(device, name, cache):
    """Prompts both shorter and longer than the window. Each model is led along the same tokens."""
    models, path = build(name, device), torch.randint(1, 64, (64,)).tolist()
    options = {"max_new_tokens": 6, "cache_implementation": cache, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [path[row + len(tokens)]]
    for kind, prompt in (("plain", 3), ("left", 5), ("left", TOKENS), ("right", TOKENS)):
        inputs = {key: x[:, -prompt:] for key, x in batch(kind, device).items()}
        with calls_from("transformers") as calls:
            logits = [torch.stack(model.generate(**inputs, **options).logits) for model in models]
        if kind == "right":  # the first token follows padding that may see nothing, where eager's result means nothing
            logits = [x[1:] for x in logits]
        assert_close(*(x.to(dtype_on(device)) for x in logits[:2]), logits[2], f"{kind} {prompt}")
        assert len(calls) == 6 * LAYERS
        assert_compact(calls)
        assert all(call["bias"] is None for call in calls[LAYERS:])
        assert kind != "plain" or not any("mask" in call for call in calls)


@on_devices
def test_other_masks_are_honoured(device):
    (calls,) = compare(build("llama4_text", device, CHUNKED), batch("left", device))
    assert (calls[0]["mask"].shape, calls[0]["bias"]) == ((3, 1, TOKENS, TOKENS), None)
    keep = (torch.rand(3, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    mask = torch.where(keep, 0, -torch.inf).to(device, dtype_on(device))
    assert compare(build("llama", device), batch("plain", device) | {"attention_mask": mask})[0]


@on_devices
def test_a_window_on_both_sides(device):
    options = HYBRID | {"local_attention": 10, "num_key_value_heads": 4, "hidden_size": 256}
    options |= {"cls_token_id": 1, "sep_token_id": 2}
    del options["sliding_window"]
    models = build("modernbert", device, options, transformers.AutoModelForMaskedLM)
    for kind in ("plain", "right", "left"):
        (calls,) = compare(models, batch(kind, device))
        assert calls[0]["window"] == (5, 5)
        assert_compact(calls)
        assert not any("mask" in call for call in calls)


@torch.no_grad()
def test_recurrent_gemma_carries_left_padding_into_its_tokens_as_under_sdpa():
    options = {"block_types": ["attention", "recurrent"], "lru_width": 64, "attention_window_size": 9, "head_dim": 16}
    ours, sdpa, _ = build("recurrent_gemma", "cpu", options)
    sdpa.set_attn_implementation("sdpa")
    inputs = batch("left", "cpu")
    with calls_from("transformers") as calls:
        assert_close(*(model(**inputs, use_cache=False).logits for model in (ours, sdpa)), None)
    assert [call["bias"] for call in calls] == [None]


def test_a_collators_boundaries_hold_even_with_a_cache():
    ours, eager, _ = build("mistral", "cpu")
    samples = [{"input_ids": torch.randint(1, 64, (n,)).tolist()} for n in (9, 2, 13)]
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    expected = torch.cat([eager(torch.tensor([sample["input_ids"]])).logits for sample in samples], 1)
    assert_close(ours(**inputs, use_cache=True).logits, expected, None)


@pytest.mark.parametrize("kind", ["right", "left", "holes", "packed", "chunks", "position bias", "own mask"])
def test_a_collators_boundaries_hold_beside_a_mask(kind):
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    cu, ids = torch.tensor([0, 4, 8]), torch.arange(8)[None] // 4
    hidden = {"right": [7], "left": [0], "holes": [2]}.get(kind, [])
    keep = ~torch.isin(torch.arange(8), torch.tensor(hidden, dtype=torch.long))
    arguments = {"attention_mask": keep[None]}
    if kind == "packed":
        sequences = masking_utils.packed_sequence_mask_function(ids)
        arguments = {"mask_function": masking_utils.and_masks(masking_utils.causal_mask_function, sequences)}
    if kind == "chunks":  # the boundaries cut the second
        arguments = {"mask_function": masking_utils.chunked_causal_mask_function(3, torch.tensor([0]))}
    mask = describe(batch_size=1, q_length=8, kv_length=8, **arguments)
    bias = torch.randn(1, 2, 8, 8) if kind in ("packed", "position bias") else None

    def attend(cu):
        given = mask.additive() if kind == "own mask" else mask
        options = {"position_bias": bias, "cu_seq_lens_q": cu, "cu_seq_lens_k": cu}
        return regard.transformers._attend(None, q, k, v, given, **options)[0].transpose(1, 2)

    scores = q @ k.mT / 4 + (0 if bias is None else bias)
    chunks = torch.arange(8) // (3 if kind == "chunks" else 8)
    expected = scores.where((ids == ids.mT).tril() & (chunks == chunks[:, None]) & keep, -torch.inf).softmax(-1) @ v
    torch.testing.assert_close(attend(cu)[:, :, keep], expected[:, :, keep])
    if kind == "left":
        with pytest.raises(NotImplementedError, match="cu_seq_lens_q ends at 7"):
            attend(torch.tensor([0, 3, 7]))


def test_training_with_checkpoints_dropout_and_autocast():
    model = build("mistral", "cpu", MODELS["mistral"] | {"attention_dropout": 0.5})[0].train()
    inputs, results = batch("packed", "cpu"), []
    for _ in range(2):
        torch.manual_seed(2)
        with torch.autocast("cpu", torch.bfloat16), calls_from("transformers") as calls:
            logits = model(**inputs, use_cache=False).logits
        model.zero_grad()
        logits.float().square().mean().backward()
        results.append(model.model.layers[0].self_attn.q_proj.weight.grad)
        model.gradient_checkpointing_enable()
        assert [call["dropout_p"] for call in calls] == [0.5] * LAYERS
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("positions", "compact"), [([4, 5, 0, 1, 2, 3], True), ([0, 1, 0, 1, 5, 6], False)])
def test_a_window_over_packed_positions(monkeypatch, positions, compact):
    """Later versions of transformers look a packed batch's positions up before they apply the window."""

    def remap(mask_function, position_ids):
        return lambda b, h, i, j: mask_function(b, h, position_ids[b, i], position_ids[b, j])

    remap = getattr(masking_utils, "remap_positions_for_packed_sequence", remap)
    monkeypatch.setattr(masking_utils, "remap_positions_for_packed_sequence", remap, raising=False)
    window = remap(masking_utils.sliding_window_causal_mask_function(3), torch.tensor([positions]))
    sequences = masking_utils.packed_sequence_mask_function(torch.tensor([[0, 0, 1, 1, 1, 1]]))
    arguments = {"batch_size": 1, "q_length": 6, "kv_length": 6}
    arguments["mask_function"] = masking_utils.and_masks(window, sequences)
    mask = describe(**arguments)
    assert (mask.built is None) == compact
    assert torch.equal(mask.additive(), masking_utils.eager_mask(**arguments))


def test_a_mask_that_a_model_computes_with_is_eagers():
    window = masking_utils.sliding_window_causal_mask_function(3)
    sequences = masking_utils.packed_sequence_mask_function(torch.tensor([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1, 1]]))
    paddings = [None, *(torch.tensor([[1] * 6, row]).bool() for row in ([1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]))]
    functions = [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_bidirectional_mask_function(1),
        window,
        masking_utils.and_masks(window, sequences),
        masking_utils.or_masks(window, sequences),
    ]
    places = [(6, 6, 0, 0), (2, 6, 1, 0), (2, 6, torch.tensor(3), 0), (1, 3, 5, 3), (3, 2, 1, 0), (4, 6, 0, 0)]
    for function in functions:
        for padding in paddings:
            for place in places:
                arguments = dict(zip(("q_length", "kv_length", "q_offset", "kv_offset"), place, strict=True))
                arguments |= {"batch_size": 2, "mask_function": function, "attention_mask": padding}
                mask, expected = describe(**arguments).to("cpu"), masking_utils.eager_mask(**arguments)
                assert torch.equal(torch.zeros(()) + mask, expected), arguments
                assert torch.equal(mask[:, 0] == 0, expected[:, 0] == 0)
                assert mask.to(torch.float64).dtype == mask.double().dtype == torch.float64
