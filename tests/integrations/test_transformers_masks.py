"""What becomes of a model's mask function: a band where it is one, and otherwise a regard.Mask with the same pairs."""

import random
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from transformers import masking_utils as hf

import regard
from regard.transformers import _attend, _mask_reader
from regard.transformers._mask_reader import describe
from tests.integrations.models import CHUNKED, LAYERS, assert_close, batch, build, compare, image_model, with_images
from tests.integrations.support import calls_from, dtype_on, on_devices

IDS = torch.tensor([[0, 0, 1, 1, 1, 2, 2, 2, 2], [0, 0, 0, 0, 1, 1, 1, 1, 1]])
PADDINGS = [
    None,
    *(torch.tensor([[1] * 9, row]).bool() for row in ([1] * 6 + [0] * 3, [0] * 4 + [1] * 5, [1, 0, 1] * 3)),
]
# Queries, keys and their offsets: a prompt, in a static cache, after cached tokens, and steps of decoding.
PLACES = [(9, 9, 0, 0), (4, 9, 0, 0), (3, 9, 6, 0), (2, 9, torch.tensor(5), 0), (1, 4, 8, 5), (1, 9, 4, 0)]


def arguments_for(function, place=PLACES[0], padding=None, **more):
    arguments = dict(zip(("q_length", "kv_length", "q_offset", "kv_offset"), place, strict=True))
    return arguments | {"batch_size": 2, "mask_function": function, "attention_mask": padding} | more


def seen_by_the_kernels(mask):
    """With equal scores and a one-hot value for each key, a result shows the keys of its row."""
    rows, _, queries, keys = mask.shape
    q, k = (torch.zeros(rows, 1, n, keys, device=mask.device, dtype=mask.float_dtype) for n in (queries, keys))
    v = torch.eye(keys).to(q).expand(rows, 1, keys, keys)
    return _attend(None, q, k, v, mask)[0].transpose(1, 2) > 0


def assert_same_pairs(arguments):
    mask, expected = describe(**arguments), hf.sdpa_mask(**arguments, allow_is_causal_skip=False)
    assert torch.equal(seen_by_the_kernels(mask), expected), arguments
    assert torch.equal(mask.visible(), expected), arguments
    return mask


def two_sided(b, h, q, k):
    return ((q - k >= 0) & (q - k < 3)) | ((q - k < 0) & (-(q - k) < 2))


BANDS = {
    "causal": (lambda b, h, q, k: q >= k, (None, 0)),
    "sliding": (hf.sliding_window_causal_mask_function(3), (2, 0)),
    "both sides": (hf.sliding_window_bidirectional_mask_function(2), (2, 2)),
    "less than a distance": (lambda b, h, q, k: abs(q - k) < 3, (2, 2)),
    "two halves": (two_sided, (2, 1)),
    "a union": (hf.or_masks(hf.causal_mask_function, hf.sliding_window_bidirectional_overlay(2)), (None, 2)),
    "everything": (hf.and_masks(hf.bidirectional_mask_function), (None, None)),
    "packed": (hf.and_masks(hf.causal_mask_function, hf.packed_sequence_mask_function(IDS)), (None, 0)),
}
NO_BANDS = {
    "below the diagonal": lambda b, h, q, k: k < q,
    "a gap": lambda b, h, q, k: (k == q) | (k < q - 1),
    "first keys": lambda b, h, q, k: (k <= q) & ((k < 2) | (k > q - 2)),
    "later queries": lambda b, h, q, k: (k <= q) & (q >= 1),
    "twice the query": lambda b, h, q, k: k <= q + q,
    "a sum": lambda b, h, q, k: abs(q + k) <= 4,
    "a shifted distance": lambda b, h, q, k: abs(q - k + 1) <= 2,
    "by row": lambda b, h, q, k: k <= q + b,
    "wrapping": lambda b, h, q, k: k <= q + (2**63 - 4),
    "narrow": lambda b, h, q, k: k.to(torch.int8) <= q.to(torch.int8) + 124,
    "ids of one row": lambda b, h, q, k: IDS[h, q] == IDS[h, k],
    "ids of two tensors": lambda b, h, q, k: IDS[b, q] == IDS.flip(0)[b, k],
    "ids that return": lambda b, h, q, k, ids=IDS % 2: ids[b, q] == ids[b, k],
    "real ids": lambda b, h, q, k, ids=IDS / 4: ids[b, q] == ids[b, k],
    "earlier ids": lambda b, h, q, k: IDS[b, k] <= IDS[b, q],
    "ids or causal": hf.or_masks(hf.causal_mask_function, hf.packed_sequence_mask_function(IDS)),
    "chunks": hf.chunked_causal_mask_function(3, torch.tensor([0, 1])),
}
UNTRACEABLE = {
    "an operation": lambda b, h, q, k: torch.fmod(q + k, 3) == 0,
    "too many": hf.or_masks(*(lambda b, h, q, k, n=n: k == q - 2 * n for n in range(80))),
}


@pytest.mark.parametrize("name", BANDS | NO_BANDS | UNTRACEABLE)
def test_a_function_gives_transformers_own_pairs(name):
    function, window = BANDS.get(name) or ((NO_BANDS | UNTRACEABLE)[name], None)
    mask = assert_same_pairs(arguments_for(function))
    if window:
        assert (mask.window, mask.built, mask.keep) == (window, None, None)
    else:
        assert repr(mask.built).startswith("Mask(dense" if name in UNTRACEABLE else "Mask(function")
    for place in PLACES:
        for padding in PADDINGS:
            assert_same_pairs(arguments_for(function, place, padding))


def random_function(generator, depth):
    if depth and generator.random() < 0.8:
        parts = random_function(generator, depth - 1), random_function(generator, depth - 1)
        return generator.choice([hf.and_masks, hf.or_masks])(*parts)
    sides = ["q", "k", "q - k", "k - q", "-(q - k)", "abs(k - q)", "0 * q", "IDS[b, q]", "IDS[b, k]"]
    a, b = generator.choice([("q", "k"), ("k", "q"), generator.sample(sides, 2), (generator.choice(sides), "0")])
    return eval(
        f"lambda b, h, q, k: {a} {generator.choice(['<', '<=', '>', '>=', '=='])} {b} + {generator.randint(-3, 3)}"
    )


def test_random_functions_are_taken_for_bands_only_if_they_are():
    generator = random.Random(0)
    masks = [
        assert_same_pairs(arguments_for(random_function(generator, n % 3), generator.choice(PLACES[:3])))
        for n in range(1500)
    ]
    assert 100 < sum(mask.is_band() for mask in masks) < 1400


def test_a_function_that_leaves_no_room_for_the_padding():
    kinds = set()
    for count in range(240, 252):

        def function(b, h, q, k, count=count):
            for _ in range(count):
                k = abs(k)
            return k < q

        kinds.add(tuple(repr(assert_same_pairs(arguments_for(function, padding=x)).built)[:10] for x in PADDINGS[::3]))
    assert ("Mask(funct", "Mask(dense") in kinds


@pytest.mark.parametrize("overlay", [False, True])
def test_a_step_in_a_window_is_not_traced(overlay):
    function = hf.sliding_window_causal_mask_function(3)
    function = hf.or_masks(function, lambda b, h, q, k: k == 5) if overlay else function
    config = transformers.MistralConfig(sliding_window=3)
    with mock.patch.object(_mask_reader, "trace", wraps=_mask_reader.trace) as trace:
        for place in ((1, 4, 8, 5), (1, 9, 1, 0)):
            mask = assert_same_pairs(arguments_for(function, place, local_size=3, config=config))
            assert mask.is_band() != overlay
    assert trace.call_count == 2 * overlay


def test_a_step_in_chunks_is_not_traced():
    arguments = arguments_for(
        NO_BANDS["chunks"], PLACES[4], local_size=3, config=SimpleNamespace(attention_chunk_size=3)
    )
    with mock.patch.object(_mask_reader, "trace") as trace:
        assert assert_same_pairs(arguments).built is not None
    trace.assert_not_called()


def test_a_mask_keeps_its_place_when_a_static_cache_advances():
    arguments = arguments_for(NO_BANDS["chunks"], (2, 9, torch.tensor(3), 0))
    mask, expected = describe(**arguments), hf.sdpa_mask(**arguments, allow_is_causal_skip=False)
    arguments["q_offset"] += 2
    assert torch.equal(mask.visible(), expected)


@on_devices
def test_a_mask_has_room_for_every_cell(device):
    """Each of its 2 x 184 x 184 cells is partly visible, which is more than regard.Mask has room for by default."""
    tokens = 184 * 64

    def alternate(b, h, q, k):
        return (q + k + b) & 1 == 0

    arguments = arguments_for(alternate, (tokens, tokens, 0, 0), device=device, dtype=dtype_on(device))
    if device == "cpu":  # which needs no room, and takes long to fill it
        with mock.patch("regard._mask.mask.build"):
            assert describe(**arguments).built.nbytes > 2 * 184 * 184 * 1024
        return
    zeros = torch.zeros(2, 1, tokens, 64, device=device, dtype=dtype_on(device))
    parity = torch.arange(tokens, device=device)[:, None] % 2
    o, _ = _attend(None, zeros, zeros, zeros + parity, describe(**arguments))
    torch.testing.assert_close(o[:, :, 0], zeros[:, 0] + torch.stack([parity, 1 - parity]))


@on_devices
def test_image_tokens(device):
    batches = [with_images(batch(kind, device), (0, 2, 14), (1, 10, 13)) for kind in ("plain", "left", "right")]
    for calls in compare(image_model(device), *batches):
        assert [("mask" in call, call["bias"]) for call in calls] == [(True, None)] * LAYERS


@pytest.mark.parametrize("kind", ["chunks", "a padded step"])
@torch.no_grad()
def test_one_build_serves_all_layers(kind):
    options = CHUNKED | {"num_hidden_layers": 3, "no_rope_layers": [1, 1, 1]}
    model = build("llama4_text" if kind == "chunks" else "llama", "cpu", options)[0]
    (tokens, mask), cache = batch("left", "cpu").values(), None
    if kind != "chunks":
        tokens, cache = tokens[:, -1:], model(tokens[:, :-1], mask[:, :-1]).past_key_values
    with mock.patch("regard._C.build_mask", wraps=regard._C.build_mask) as builds, calls_from("transformers") as calls:
        model(tokens, mask, past_key_values=cache)
    assert (builds.call_count, ["mask" in call for call in calls]) == (1, [True] * 3)


@pytest.mark.parametrize("name", ["chunks", "causal"])
def test_a_built_mask_moves_and_serves_a_declined_layer(name):
    arguments = arguments_for(NO_BANDS.get(name, hf.causal_mask_function), PLACES[2], PADDINGS[2])
    mask, expected = describe(**arguments), hf.sdpa_mask(**arguments, allow_is_causal_skip=False)
    assert mask.to("meta").built.device.type == "meta"
    assert torch.equal(seen_by_the_kernels(mask.to("cpu")), expected)
    refusal = mock.patch("regard.transformers.attention", side_effect=NotImplementedError("too wide"))
    with refusal, mock.patch("regard.transformers._layer_in_torch._warned", set()), pytest.warns(match="too wide"):
        assert torch.equal(seen_by_the_kernels(mask), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "cache"), [*product(["llama", "gemma2", "gpt_oss"], ["dynamic", "static"]), ("llama4_text", "dynamic")]
)
def test_left_padded_decoding_runs_on_the_decode_kernels(name, cache):
    models, inputs, routes = build(name, "cuda", CHUNKED if name == "llama4_text" else None), batch("left", "cuda"), []
    options = {"max_new_tokens": 4, "cache_implementation": cache, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [row + len(tokens)]

    def attention(*tensors, **keywords):
        routes.append(regard.explain(*tensors, **keywords).variants)
        return regard.attention(*tensors, **keywords)

    with mock.patch("regard.transformers.attention", attention):
        logits = [torch.stack(model.generate(**inputs, **options).logits) for model in models]
    assert_close(*(x.bfloat16() for x in logits[:2]), logits[2])
    assert len(routes) == 4 * LAYERS
    assert all(any("decode" in variant for variant in variants) for variants in routes[LAYERS:]), routes
