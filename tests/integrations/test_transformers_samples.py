"""Samples that share a row, and that only their position_ids tell apart. Each must come out as it does alone."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

from regard.transformers import _attend
from regard.transformers._mask_reader import describe
from tests.integrations.models import CHUNKED, LAYERS, assert_close, batch, build
from tests.integrations.support import calls_from, on_devices
from tests.integrations.test_transformers_graphs import RECORDERS, biases_in, recording
from tests.integrations.test_transformers_keywords import SPARSE

LENGTHS = (9, 1, 11)


def flattened(device, lengths=LENGTHS):
    samples = [{"input_ids": torch.randint(1, 64, (n,)).tolist()} for n in lengths]
    inputs = transformers.DataCollatorWithFlattening()(samples)
    return {name: inputs[name].to(device) for name in ("input_ids", "position_ids")}


def padded(inputs, place):
    """Two tokens of padding go in at `place`, with a first token's position, as generate() gives them."""
    inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
    if place is None:
        return inputs
    return {name: torch.cat([x[:, :place], x.new_zeros(len(x), 2), x[:, place:]], 1) for name, x in inputs.items()}


def alone(model, inputs, lengths=LENGTHS):
    return torch.cat([model(tokens).logits[0] for tokens in inputs["input_ids"].split(lengths, 1)])


def real_logits(model, inputs, **options):
    return model(**inputs, **options).logits[inputs.get("attention_mask", inputs["input_ids"]).bool()]


@on_devices
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss", "qwen3", "gpt2", "persimmon", "eurobert"])
def test_flattened_samples_stay_apart(device, name):
    auto = transformers.AutoModelForMaskedLM if name == "eurobert" else transformers.AutoModelForCausalLM
    options = {"qwen3": {}, "gpt2": {}, "persimmon": {"hidden_size": 256}, "eurobert": {"mask_token_id": 1}}.get(name)
    ours, *others = build(name, device, options, auto)
    inputs = flattened(device)
    expected = [alone(model, inputs) for model in others]
    for given in (inputs, *(padded(inputs, place) for place in (None, 0, sum(LENGTHS)))):
        with calls_from("transformers") as calls:
            assert_close(real_logits(ours, given), *expected)
        assert len(calls) == LAYERS
        assert name == "eurobert" or all(call["bias"] is None for call in calls)
    assert_close(real_logits(ours, padded(inputs, LENGTHS[0])), *expected)


def test_gradients_of_several_rows_with_a_cache():
    ours, eager, _ = build("mistral", "cpu")
    inputs = batch("packed", "cpu")
    for model, use_cache in ((ours, True), (eager, False)):
        model(**inputs, use_cache=use_cache).logits.square().mean().backward()
    for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad, None)


@torch.no_grad()
def test_a_static_cache():
    inputs = flattened("cpu")
    ours, eager, _ = build("llama", "cpu")
    cache = transformers.StaticCache(ours.config, max_cache_len=40)
    assert_close(real_logits(ours, inputs, past_key_values=cache), alone(eager, inputs), None)
    with pytest.raises(NotImplementedError, match=r"position_ids restart.*while the cache is empty"):
        ours(**flattened("cpu", (3, 4)), past_key_values=cache)


@pytest.mark.parametrize(
    ("name", "options"),
    [("deepseek_v32", SPARSE["deepseek_v32"]), ("doge", {}), ("llama4_text", CHUNKED | {"attention_chunk_size": 32})],
)
@torch.no_grad()
def test_models_that_keep_positions_from_their_attention(name, options):
    """The first two compute with their mask, and the last one's is no band."""
    (ours, eager, _), inputs = build(name, "cpu", options), flattened("cpu")
    assert_close(real_logits(ours, inputs), alone(eager, inputs), None)


@torch.no_grad()
def test_positions_that_start_no_sample():
    """Padding, a jump, repeated positions after cached tokens, and restarts under the caller's own mask."""
    ours, eager, _ = build("llama", "cpu")
    inputs = flattened("cpu", (12,))
    tokens, positions = inputs.values()
    own = {"position_ids": positions % 6, "attention_mask": torch.full((1, 1, 12, 12), -torch.inf).triu(1)}
    for given in (padded(inputs, 0), padded(inputs, 5), inputs | {"position_ids": positions + 7 * (positions > 5)}):
        assert_close(real_logits(ours, given), real_logits(eager, given), None)
    assert_close(ours(tokens, **own).logits, eager(tokens, **own).logits, None)
    results = [
        model(tokens, position_ids=12 + positions // 4, past_key_values=model(tokens).past_key_values).logits
        for model in (ours, eager)
    ]
    assert_close(*results, None)


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return function(*args, **kwargs or {})


@torch.no_grad()
def test_positions_are_read_once_for_all_layers_and_not_while_decoding():
    model = build("llama", "cpu")[0]
    with HostReads() as prompt:
        cache = model(batch("plain", "cpu")["input_ids"]).past_key_values
    with HostReads() as step:
        model(torch.ones(3, 1, dtype=torch.long), past_key_values=cache)
    with HostReads() as training:  # transformers looks for samples itself
        model(batch("plain", "cpu")["input_ids"], use_cache=False)
    assert (prompt.count, step.count, training.count) == (1, 0, 1)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, positions, mask=None):
        return self.model(tokens, position_ids=positions, attention_mask=mask, use_cache=mask is None).logits


@pytest.mark.parametrize("fullgraph", [False, True])
@torch.no_grad()
def test_a_compiled_model_finds_samples_without_the_host(fullgraph):
    ours, eager, _ = build("llama" if fullgraph else "persimmon", "cpu", {"hidden_size": 256})
    graphs = []
    compiled = torch.compile(ours, backend=recording(graphs), fullgraph=fullgraph, dynamic=fullgraph)
    for lengths in (LENGTHS, (21,), (1,) * 21):
        inputs = flattened("cpu", lengths)
        assert_close(real_logits(compiled, inputs), alone(eager, inputs, lengths), None)
    assert (len(graphs), biases_in(graphs)) == (1, [None] * LAYERS)
    assert "nonzero" not in graphs[0].code
    for lengths in (LENGTHS, (21,)):
        inputs = flattened("cpu", lengths)
        for place in (0, 21):
            assert_close(real_logits(compiled, padded(inputs, place)), alone(eager, inputs, lengths), None)
    assert all(shape is None or shape[2] == 1 for shape in biases_in(graphs))


@pytest.mark.parametrize("fullgraph", [False, True])
@torch.no_grad()
def test_a_built_mask_holds_the_samples(fullgraph):
    ours, eager, _ = build("llama4_text", "cpu", CHUNKED | {"attention_chunk_size": 32, "no_rope_layers": [1, 1]})
    graphs = []
    compiled = torch.compile(ours, backend=recording(graphs), fullgraph=fullgraph)
    for lengths in (LENGTHS, (21,)):
        inputs = flattened("cpu", lengths)
        assert_close(real_logits(compiled, padded(inputs, 0)), alone(eager, inputs, lengths), None)
    assert biases_in(graphs) == [None] * LAYERS


def test_positions_that_a_built_mask_was_made_without():
    """An eager layer keeps the samples apart by a bias, which a graph would always have to pay for."""
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    chunks = masking_utils.chunked_causal_mask_function(6, torch.tensor([0]))

    def layer(positions):
        mask = describe(batch_size=1, q_length=8, kv_length=8, mask_function=chunks)
        return _attend(None, q, k, v, mask, is_causal=True, position_ids=positions)[0].transpose(1, 2)

    positions, parts = torch.arange(8)[None], torch.tensor([[0, 0, 0, 0, 1, 1, 2, 2]])
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, (parts == parts.T).tril())
    torch.testing.assert_close(layer(positions % 4), expected)
    compiled = torch.compile(layer, backend=recording([]), fullgraph=True)
    torch.testing.assert_close(compiled(positions), layer(positions))
    with pytest.raises(RuntimeError, match="made with these position_ids"):
        compiled(positions % 4)


@pytest.mark.parametrize("recorder", RECORDERS)
@torch.no_grad()
def test_a_recorded_model_finds_samples_beside_a_mask(recorder):
    ours, eager, _ = build("mistral", "cpu")
    plain, inputs = flattened("cpu", (21,)), flattened("cpu")
    recorded = RECORDERS[recorder](Logits(ours), tuple(padded(plain, 5).values()))
    assert_close(recorded(*padded(inputs, 21).values())[0, :21], alone(eager, inputs), None)
    with pytest.raises((RuntimeError, torch.jit.Error), match="padding between their tokens"):
        recorded(*padded(inputs, 5).values())

    several = padded(batch("packed", "cpu"), None)
    recorded = RECORDERS[recorder](
        Logits(ours), tuple((several | {"position_ids": torch.arange(24).repeat(3, 1)}).values())
    )
    with pytest.raises((RuntimeError, torch.jit.Error), match="position_ids restart"):
        recorded(*several.values())


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_a_captured_model_replays_with_other_samples(masked):
    ours, *others = build("llama", "cuda")
    given, inputs = flattened("cuda", (21,)), flattened("cuda")
    given = padded(given, None) if masked else given
    ours(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ours(**given).logits
    for name, x in inputs.items():
        given[name].copy_(x)
    graph.replay()
    assert_close(logits[0], *(alone(model, inputs) for model in others))
