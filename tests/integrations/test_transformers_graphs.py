"""transformers models as graphs, which must stay right for other inputs than those that they were made with."""

import pytest
import torch
import transformers

from tests.integrations.models import LAYERS, assert_close, batch, build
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
def test_a_window_is_read_outside_the_graph():
    ours, eager, _ = trio("mistral", "cpu", "position_ids", use_cache=False)
    inputs, graphs = batch("packed", "cpu").values(), []
    assert_close(torch.compile(ours, backend=recording(graphs))(*inputs), eager(*inputs), None)
    assert biases_in(graphs) == [None] * LAYERS
    with pytest.raises(torch._dynamo.exc.Unsupported, match="compile without fullgraph=True"):
        torch.compile(ours, backend=recording([]), fullgraph=True)(*inputs)


def test_compiled_decoding_with_a_static_cache():
    ours, eager, _ = build("llama", "cpu")
    graphs = []
    ours.forward = torch.compile(ours.forward, backend=recording(graphs), fullgraph=True)
    options = batch("left", "cpu") | {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(ours.generate(**options, cache_implementation="static"), eager.generate(**options))
    assert len(graphs) == 2  # the prompt, and one for every later step
    assert all("regard.attention" in graph.code for graph in graphs)
