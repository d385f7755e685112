"""transformers models as graphs, which must stay right for other inputs than those that they were made with."""

import pytest
import torch
import transformers
from transformers import masking_utils

from regard.transformers import _attend
from tests.integrations.models import (
    CHUNKED,
    LAYERS,
    assert_close,
    batch,
    build,
    image_model,
    logits_and_gradients,
    with_images,
)
from tests.integrations.support import on_devices


class Logits(torch.nn.Module):
    def __init__(self, model, name, **options):
        super().__init__()
        self.model, self.name, self.options = model, name, options

    def forward(self, tokens, given):
        return self.model(tokens, **{self.name: given}, **self.options).logits


def trio(name, device, argument, **options):
    bert = name == "bert"
    auto = transformers.AutoModelForMaskedLM if bert else transformers.AutoModelForCausalLM
    return [Logits(model, argument, **options) for model in build(name, device, {} if bert else None, auto)]


def recording(graphs):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    return backend


def biases_in(graphs):
    calls = [node for graph in graphs for node in graph.graph.nodes if "regard.attention" in str(node.target)]
    return [None if node.args[3] is None else node.args[3].meta["example_value"].shape for node in calls]


def builds_in(graphs):
    return sum("regard.build_mask" in str(node.target) for graph in graphs for node in graph.graph.nodes)


RECORDERS = {
    "trace": lambda model, inputs: torch.jit.trace(model, inputs, check_trace=False),
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
}
if not hasattr(torch.jit, "trace"):  # gone from torch 2.16
    del RECORDERS["trace"]


@on_devices
@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("name", ["bert", "mistral"])
@torch.no_grad()
def test_a_recorded_model_serves_any_padding(device, name, recorder):
    ours, eager, precise = trio(name, device, "attention_mask", use_cache=False)
    tokens = batch("plain", device)["input_ids"]
    recorded = RECORDERS[recorder](ours, (tokens, torch.ones_like(tokens)))
    for kind in ("right", "left", "holes"):
        mask = batch(kind, device)["attention_mask"]
        assert_close(*(model(tokens, mask)[mask.bool()] for model in (recorded, eager, precise)), kind)


@on_devices
@pytest.mark.parametrize("recorder", RECORDERS)
@torch.no_grad()
def test_a_recorded_model_serves_any_packing(device, recorder):
    ours, eager, precise = trio("mistral", device, "position_ids", use_cache=False)
    tokens, packed = batch("packed", device).values()
    unpacked = packed[1].repeat(3, 1)
    recorded = RECORDERS[recorder](ours, (tokens, unpacked))
    for positions in (packed, unpacked):
        assert_close(*(model(tokens, positions) for model in (recorded, eager, precise)))


@torch.no_grad()
def test_an_exported_model_serves_any_length():
    ours, eager, _ = trio("mistral", "cpu", "position_ids", use_cache=False)
    inputs = tuple(batch("packed", "cpu").values())
    exported = torch.export.export(ours, inputs, dynamic_shapes=[{1: torch.export.Dim("tokens", max=512)}] * 2).module()
    for length in (1, 2, 13):
        shorter = [x[:, :length].contiguous() for x in inputs]
        assert_close(exported(*shorter), eager(*shorter), None)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama"])
@torch.no_grad()
def test_padding_is_lengths_unless_the_graph_must_be_whole(name, fullgraph):
    ours, eager, _ = trio(name, "cpu", "attention_mask")
    tokens, mask = batch("right", "cpu").values()
    graphs = []
    compiled = torch.compile(ours, backend=recording(graphs), fullgraph=fullgraph, dynamic=fullgraph)
    assert_close(*(model(tokens, mask)[mask.bool()] for model in (compiled, eager)), None)
    assert {shape and tuple(shape[1:3]) for shape in biases_in(graphs)} == {(1, 1) if fullgraph else None}

    graphs.clear()
    assert_close(compiled(tokens, None), eager(tokens, None), None)
    assert (len(graphs), biases_in(graphs)) == (1, [None] * LAYERS)


@torch.no_grad()
def test_packing_is_counted_outside_a_graph_that_may_break():
    ours, eager, _ = trio("mistral", "cpu", "position_ids", use_cache=False)
    inputs, graphs = batch("packed", "cpu").values(), []
    assert_close(torch.compile(ours, backend=recording(graphs))(*inputs), eager(*inputs), None)
    assert biases_in(graphs) == [None] * LAYERS
    assert not any("searchsorted" in graph.code for graph in graphs)


@torch.no_grad()
def test_a_window_breaks_no_graph():
    ours, eager, _ = build("mistral", "cpu")
    inputs, graphs = batch("plain", "cpu"), []
    assert_close(torch.compile(ours, backend=recording(graphs))(**inputs).logits, eager(**inputs).logits, None)
    assert (len(graphs), builds_in(graphs), biases_in(graphs)) == (1, 0, [None] * LAYERS)


def whole_graph_case(name, device):
    """The models, two batches that one graph must serve, and the number of masks that it builds."""
    if name == "images":
        first, second = batch("left", device), batch("right", device)
        return image_model(device), [with_images(first, (0, 2, 14), (1, 12, 20)), with_images(second, (1, 1, 9))], 2
    if name == "chunks":
        return build("llama4_text", device, CHUNKED), [batch("left", device), batch("holes", device)], 1
    if name == "padded window":
        return build("gemma3_text", device), [batch("left", device), batch("right", device)], 0
    packed = batch("packed", device)
    batches = [packed, packed | {"position_ids": packed["position_ids"].roll(1, 0)}]
    return build("llama" if name == "packed" else "gemma3_text", device), batches, 0


WHOLE = ["packed", "packed window", "padded window", "chunks", "images"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_a_model_trains_in_one_graph(name, dynamic):
    (ours, eager, _), batches, builds = whole_graph_case(name, "cpu")
    graphs = []
    ours.forward = torch.compile(ours.forward, backend=recording(graphs), fullgraph=True, dynamic=dynamic)
    if dynamic:
        batches.append({key: x[:, :19].contiguous() for key, x in batches[0].items()})
    for inputs in batches:
        mine, theirs = logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs)
        for key in mine:
            assert_close(mine[key], theirs[key], None)
    assert (len(graphs), builds_in(graphs)) == (1, builds)
    assert all(shape is None or ("packed" not in name and shape[2] == 1) for shape in biases_in(graphs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", WHOLE)
def test_inductor_compiles_a_model_whole(name):
    models, batches, _ = whole_graph_case(name, "cuda")
    torch._dynamo.reset()
    models[0].forward = torch.compile(models[0].forward, fullgraph=True)
    for inputs in batches:
        results = [logits_and_gradients(model, inputs) for model in models]
        for key in results[0]:
            assert_close(*(result[key] for result in results), key)


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_model_serves_any_images(strict):
    ours, eager, _ = (Logits(model, "token_type_ids", use_cache=False) for model in image_model("cpu"))
    inputs = tuple(with_images(batch("plain", "cpu"), (0, 2, 14)).values())
    shapes = [{1: torch.export.Dim("tokens", max=512)}] * 2
    exported = torch.export.export(ours, inputs, dynamic_shapes=shapes, strict=strict)
    assert builds_in([exported]) == 2
    longer = with_images({"input_ids": torch.randint(1, 64, (3, 150))}, (1, 50, 140), (2, 0, 3)).values()
    assert_close(exported.module()(*longer), eager(*longer), None)


@pytest.mark.parametrize("traceable", [False, True])
def test_a_models_own_function_compiles_whole(traceable):
    """Its ids fall and return, so they are no packed sequences."""
    config, (q, k, v) = transformers.LlamaConfig(attn_implementation="regard"), torch.randn(3, 2, 2, 9, 16)
    ids = torch.tensor([[0, 0, 1, 1, 0, 0, 2, 2, 2], [3, 3, 3, 1, 1, 1, 3, 1, 0]])

    def same(b, h, i, j):
        return ids[b, i] == ids[b, j] if traceable else torch.fmod(ids[b, i] - ids[b, j], 4) == 0

    def layer(q, k, v):
        mask = masking_utils.create_causal_mask(config, q[:, 0], None, past_key_values=None, and_mask_function=same)
        return _attend(None, q, k, v, mask)[0].transpose(1, 2)

    graphs = []
    o = torch.compile(layer, backend=recording(graphs), fullgraph=True)(q, k, v)
    seen = (ids[:, :, None] == ids[:, None]).tril()[:, None]
    torch.testing.assert_close(o, torch.nn.functional.scaled_dot_product_attention(q, k, v, seen))
    assert (builds_in(graphs), biases_in(graphs)) == (1, [None])


@pytest.mark.parametrize("name", ["llama", "images"])
def test_compiled_decoding_with_a_static_cache(name):
    ours, eager, _ = build("llama", "cpu") if name == "llama" else image_model("cpu")
    graphs = []
    ours.forward = torch.compile(ours.forward, backend=recording(graphs), fullgraph=True)
    inputs = batch("left", "cpu") if name == "llama" else with_images(batch("left", "cpu"), (0, 2, 14), (1, 12, 20))
    options = inputs | {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(ours.generate(**options, cache_implementation="static"), eager.generate(**options))
    assert len(graphs) == 2  # the prompt, and one for every later step
    assert all("regard.attention" in graph.code for graph in graphs)
    assert biases_in(graphs[1:]) == [None] * LAYERS


@pytest.mark.parametrize("name", ["mistral", "llama4_text"])
@torch.no_grad()
def test_a_whole_step_of_decoding_builds_its_padding_into_a_mask(name):
    ours, eager, _ = build(name, "cpu", None if name == "mistral" else CHUNKED)
    graphs, (tokens, mask) = [], batch("left", "cpu").values()
    compiled = torch.compile(ours, backend=recording(graphs), fullgraph=True, dynamic=True)
    caches = [model(tokens[:, :21], mask[:, :21]).past_key_values for model in (ours, eager)]
    for end in (22, 23, 24):
        step = tokens[:, end - 1 : end].clone(), mask[:, :end].clone()
        assert_close(
            *(x(*step, past_key_values=y).logits for x, y in zip((compiled, eager), caches, strict=True)), None
        )
    masks = 1 if name == "mistral" else 2
    assert (builds_in(graphs), biases_in(graphs)) == (len(graphs) * masks, [None] * LAYERS * len(graphs))


@pytest.mark.gpu
def test_left_padded_decoding_replays_as_a_cuda_graph():
    """generate() compiles the steps of a static cache by itself. Each model is led along the same tokens."""
    models, inputs = build("llama", "cuda"), batch("left", "cuda")
    options = {"max_new_tokens": 8, "cache_implementation": "static", "do_sample": False, "output_logits": True}
    options |= {"return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda row, tokens: [row + len(tokens)]}
    torch._dynamo.reset()
    ours = models[0].generate(**inputs, **options, compile_config=transformers.CompileConfig(fullgraph=True))
    assert hasattr(models[0], "_compiled_call")
    others = [model.generate(**inputs, **options, disable_compile=True) for model in models[1:]]
    logits = [torch.stack(x.logits) for x in (ours, *others)]
    assert_close(*(x.bfloat16() for x in logits[:2]), logits[2])
