"""torch.compile, torch.export and opcheck."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import regard
from regard._arguments import INPUTS
from regard._binding.call import make_call
from regard._ops.operators import ATTENTION, ATTENTION_BACKWARD, ATTENTION_INTO
from tests.engines.cases import CASES
from tests.engines.suites import DENSE, PACKED
from tests.harness.case import Case, Packed, View
from tests.python.support import arguments, as_argument, assert_same, check, judge, lengths, normal, problem_on

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
compiles_once = torch._dynamo.config.patch(error_on_recompile=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """torch's caches on disk do not know when the package has changed."""
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def compiled(function=regard.attention, backend="aot_eager", dynamic=True):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


@pytest.mark.parametrize("name", ["everything", "sinks-packed", "paged-packed-rows", "fp8-e4m3", "dims-33-7"])
def test_options_compile_in_one_graph(device, name):
    check(CASES[name].but(dropout=0.0), device, compiled())


@compiles_once
def test_new_lengths_and_windows_compile_nothing(device):
    attention = compiled()
    for rows, keys, batch, left in ((150, 270, 3, 40), (33, 500, 5, 200), (200, 90, 4, 7)):
        check(
            Case(q=rows, kv=keys, batch=batch, causal=True, left=left, views={"all": View("bhsd")}), device, attention
        )


@compiles_once
def test_new_packed_batches_compile_nothing(device):
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q):
        options = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_kv, "max_seqlen_q": max_seqlen_q}
        return regard.attention(q, k, v, **options, causal=True, return_lse=True)

    function = compiled(attention, "inductor")
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q")
    for sizes in ((100, 30, 7), (5, 0, 200, 64), (9,) * 12):
        case = Case(q=Packed(sizes, spare=3), causal=True, hints=(max(sizes), 0), d_lse=True, views={"q": View("bhsd")})
        check(case, device, lambda **given: function(*(given[name] for name in names)))


def test_a_compiled_graph_is_not_reused_for_another_order_of_strides(device):
    """Inductor checks the strides that the operator returns against those that tracing promised."""
    attention = compiled(backend="inductor")
    for order in ("bshd", "bhsd", "sbhd"):
        case = DENSE.but(batch=3, backward=False, views={"q": View(order)})
        assert check(case, device, attention)["o"].stride() == check(case, device)["o"].stride()


@compiles_once
def test_a_compiled_layer_matches_eager(device):
    def layer(qkv, cu_seqlens):
        options = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens, "deterministic": True}
        q, k, v = (qkv * 2).unflatten(1, (3, 2, 64)).unbind(1)
        return regard.attention(q, k, v, causal=True, window=(50, None), **options).flatten(1) * 4

    function = compiled(layer, "inductor" if device == "cuda" else "aot_eager")
    for offsets in ((0, 100, 170), (0, 3, 3, 200, 333)):
        qkv, cu_seqlens = normal(device, offsets[-1], 384, grad=True)[0], lengths(device, *offsets)
        outputs = [call(qkv, cu_seqlens) for call in (function, layer)]
        assert_same(*outputs)
        assert_same(*(torch.autograd.grad(o.square().sum(), qkv) for o in outputs))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_out_in_a_compiled_graph(device, backend):
    problem = problem_on(device, DENSE.but(views={"o": View("sbhd", gap=8)}, backward=False, lse=False))
    problem.clear("forward")
    compiled(backend=backend)(**arguments(problem), out=as_argument(problem, "o"))
    problem.require(problem.stray_writes([problem.places["o"]]))
    judge(problem, {})


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_dropout_is_new_in_each_call_and_shared_with_its_backward(device, checkpointed):
    q, k, _ = normal(device, 1, 64, 1, 64)
    v = torch.eye(64, dtype=q.dtype, device=device).view(q.shape).requires_grad_()  # o is then the weights

    def weights(v):
        return regard.attention(q, k, v, dropout_p=0.5)

    function = compiled(lambda v: checkpoint(weights, v, use_reentrant=False) if checkpointed else weights(v))
    first, second = function(v), function(v)
    assert not torch.equal(first, second)
    (dv,) = torch.autograd.grad(first, v, v.detach())
    assert torch.equal(dv[0, :, 0].T == 0, first[0, :, 0] == 0)


def test_bad_input_is_named_while_tracing():
    q, k, v = normal("cpu", 1, 8, 4, 16)
    with pytest.raises(Exception, match="heads_q is 4; it must be a multiple of heads_kv, which is 3"):
        compiled()(q, k[:, :, :3], v[:, :, :3])


@compiles_once
def test_a_length_that_depends_on_data(device):
    def attention(q, k, v, count):
        used = count.item()
        torch._check(used >= 1)
        torch._check(used <= q.shape[1])
        return regard.attention(q[:, :used], k, v, max_seqlen_q=used)

    inputs = normal(device, 2, 70, 2, 64)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        function = compiled(attention)
        for count in map(torch.tensor, (40, 1, 70)):
            assert_same(function(*inputs, count), attention(*inputs, count))


class PackedLayer(torch.nn.Module):
    def forward(self, qkv, cu_seqlens):
        return regard.attention(*qkv.unbind(1), causal=True, cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens)


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(device, strict):
    example = normal(device, 90, 3, 2, 64)[0], lengths(device, 0, 30, 90)
    shapes = {0: torch.export.Dim("tokens")}, {0: torch.export.Dim("offsets")}
    file = io.BytesIO()
    torch.export.save(torch.export.export(PackedLayer(), example, dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    program = torch.export.load(file)
    assert torch.ops.regard.attention.default in {node.target for node in program.graph.nodes}
    other = normal(device, 300, 3, 2, 64)[0], lengths(device, 0, 1, 1, 170, 300)
    assert_same(program.module()(*other), PackedLayer()(*other))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_of_real_tensors_holds_the_call(pre_dispatch):
    graph = make_fx(lambda q, k, v: regard.attention(q, k, v), pre_dispatch=pre_dispatch)(*normal("cpu", 1, 8, 2, 16))
    other = normal("cpu", 1, 8, 2, 16)
    assert_same(graph(*other), regard.attention(*other))


def operator_inputs(case, device):
    """opcheck compares results bit for bit, and takes NaN in an input for a change to it."""
    problem = problem_on(device, case.but(deterministic=True))
    for name in ("q", "k", "v", "d_o"):
        if name in problem.tensors:
            problem.tensors[name].nan_to_num_()
    return problem, tuple(make_call(**arguments(problem))[:INPUTS])


@pytest.mark.parametrize("case", [DENSE.but(views={"all": View("bhsd")}), PACKED], ids=["dense", "packed"])
def test_opcheck(device, case):
    problem, inputs = operator_inputs(case.but(sinks=True, d_sinks=True), device)
    torch.library.opcheck(torch.ops.regard.attention, ATTENTION.pack(inputs))
    inputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
    o, lse = torch.ops.regard.attention(*ATTENTION.pack(inputs))
    torch.library.opcheck(torch.ops.regard.attention_into, ATTENTION_INTO.pack((*inputs, torch.zeros_like(o), None)))
    d_o = as_argument(problem, "d_o")
    args = ATTENTION_BACKWARD.pack((*inputs, False, True, o, lse, d_o, None))
    torch.library.opcheck(torch.ops.regard.attention_backward, args)
