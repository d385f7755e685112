import inspect
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as torch_attention

import regard
from tests.integrations.support import assert_matches, dtype_on, formula, long_way, normal, on_devices, switched_calls

D = 64
CALLS = {
    "plain": ([(2, 4, 33, D), (2, 4, 70, D), (2, 4, 70, D)], {}),
    "causal is top-left": ([(2, 4, 33, D), (2, 4, 70, D), (2, 4, 70, D)], {"is_causal": True, "scale": 0.3}),
    "more queries": ([(1, 2, 70, D), (1, 2, 33, D), (1, 2, 33, D)], {"is_causal": True}),
    "grouped": ([(2, 6, 20, D), (2, 2, 20, D), (2, 2, 20, 32)], {"enable_gqa": True}),
    "key and value grouped apart": ([(2, 12, 20, D), (2, 2, 30, D), (2, 3, 30, D)], {"enable_gqa": True}),
    "value grouped less": ([(4, 20, D), (2, 30, D), (4, 30, D)], {"enable_gqa": True}),
    "two axes": ([(20, D), (30, D), (30, D)], {}),
    "three axes": ([(3, 20, D), (3, 30, D), (3, 30, D), (3, 1, 30)], {}),
    "five axes": ([(2, 3, 2, 20, D), (2, 1, 2, 30, D), (2, 1, 2, 30, D), (3, 1, 20, 30)], {}),
    "five axes, one mask": ([(2, 3, 2, 20, D)] * 3 + [(1, 1, 2, 20, 20)], {}),
    "shared keys": ([(2, 4, 20, D), (30, D), (1, 4, 30, D)], {}),
    "shared queries": ([(1, 1, 20, D), (2, 4, 30, D), (2, 4, 30, D)], {}),
    "float mask": ([(2, 4, 20, D), (2, 4, 30, D), (2, 4, 30, D), (20, 30)], {}),
}


def math_attention(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch_attention(*args, **kwargs)


def switched(*args, **kwargs):
    with regard.use_in_torch(), switched_calls() as calls:
        o = torch_attention(*args, **kwargs)
    assert len(calls) == 1
    return o


@on_devices
@pytest.mark.parametrize("function", [regard.scaled_dot_product_attention, switched], ids=["direct", "switched"])
@pytest.mark.parametrize("name", CALLS)
def test_has_torchs_meaning(device, function, name):
    shapes, options = CALLS[name]
    assert_matches(partial(function, **options), partial(math_attention, **options), normal(device, *shapes))


@on_devices
@pytest.mark.parametrize("function", [regard.scaled_dot_product_attention, switched], ids=["direct", "switched"])
@pytest.mark.parametrize("empty", ["b", "h", "q", "k", "d", "v", "dv", "hd", "qk", "bhqkdv"])
def test_sizes_of_zero(device, function, empty):
    sizes = {"b": 2, "h": 3, "q": 5, "k": 7, "d": D, "v": 32} | dict.fromkeys(empty, 0)
    q, k, v, mask = normal(device, *([sizes[axis] for axis in axes] for axes in ("bhqd", "bhkd", "bhkv", "bhqk")))
    for inputs, options in (([q, k, v], {"is_causal": True}), ([q, k, v, mask], {})):
        o, expected = function(*inputs, **options), math_attention(*inputs, **options)
        theirs = torch.autograd.grad(expected.sum(), inputs, materialize_grads=True)
        tolerance = {} if device == "cpu" else {"atol": 0.05, "rtol": 0.02}
        torch.testing.assert_close((o, *torch.autograd.grad(o.sum(), inputs)), (expected, *theirs), **tolerance)


@on_devices
def test_boolean_masks_and_causal_biases(device):
    inputs = normal(device, *CALLS["plain"][0])
    keep = torch.rand(2, 1, 33, 70, device=device) < 0.5
    keep[0, 0, 5] = False
    assert_matches(regard.scaled_dot_product_attention, math_attention, [*inputs, keep])
    ours = partial(regard.scaled_dot_product_attention, attn_mask=causal_lower_right(33, 70))
    assert_matches(ours, partial(math_attention, attn_mask=torch.ones_like(keep).tril(70 - 33)), inputs)


@on_devices
@pytest.mark.parametrize("function", [regard.scaled_dot_product_attention, switched], ids=["direct", "switched"])
def test_autocast_and_dropout(device, function):
    q = torch.zeros(1, 2, 64, D, device=device)
    with torch.autocast(device, torch.bfloat16):
        o = function(q, q, torch.eye(D, device=device).expand_as(q), None, 0.25)
    assert o.dtype == torch.bfloat16
    assert (o == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(D,), (4, D), (4, D)], "query has 1 axes"),
        ([(1, 4, 8, D), (1, 2, 8, D), (1, 2, 8, D)], "only with enable_gqa=True"),
        ([(1, 4, 8, D), (1, 2, 8, D), (1, 4, 8, D)], "key has 2 heads and value has 4"),
        ([(1, 4, 8, 0), (1, 4, 8, 1), (1, 4, 8, D)], "head dim 0 and key has 1"),
        ([(2, 1, 8, D), (3, 1, 8, D), (3, 1, 8, D)], "must broadcast"),
    ],
)
def test_bad_input(shapes, message):
    with pytest.raises(ValueError, match=message):
        regard.scaled_dot_product_attention(*normal("cpu", *shapes))


@on_devices
def test_the_switch_reaches_layers_threads_and_inference_mode(device):
    layer = torch.nn.MultiheadAttention(2 * D, 2, device=device, dtype=dtype_on(device))
    (x,) = normal(device, (10, 3, 2 * D), grad=False)
    with regard.use_in_torch(), switched_calls() as calls:
        layer(x, x, x, need_weights=False)[0].sum().backward()
        with torch.inference_mode():
            torch_attention(*[x.clone()] * 3)
        thread = threading.Thread(target=torch_attention, args=(x, x, x))
        thread.start()
        thread.join()
    assert len(calls) == 3
    assert layer.in_proj_weight.grad.abs().sum() > 0


def test_the_switch_nests_and_turns_off():
    (x,) = normal("cpu", (1, 1, 4, D))

    def is_on():
        with switched_calls() as calls:
            torch_attention(x, x, x)
        return bool(calls)

    regard.use_in_torch()
    try:
        assert is_on()
        with regard.use_in_torch(False):
            assert not is_on()
            with pytest.raises(KeyError), regard.use_in_torch():
                assert is_on()
                raise KeyError
            assert not is_on()
        assert is_on()
    finally:
        regard.use_in_torch(False)
    assert not is_on()


@on_devices
def test_a_declined_call_goes_to_torch_with_one_warning(device):
    """No GPU takes fp32 at this dim. The CPU's takes every dense call, so there a refusal is put in its place."""
    q, k, v = (torch.randn(1, heads, 9, 264, device=device, requires_grad=True) for heads in (4, 2, 2))
    call = partial(torch_attention, enable_gqa=True)
    expected = call(q, k, v)
    if device == "cuda":
        with pytest.raises(NotImplementedError, match="f32"):
            regard.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    refusal = mock.patch("regard._sdpa.use_in_torch.attention", side_effect=NotImplementedError("it takes no f32"))
    with (
        refusal if device == "cpu" else nullcontext(),
        long_way() if device == "cpu" else nullcontext(),
        regard.use_in_torch(),
        pytest.warns(match="(?s)Regard declines.*f32") as caught,
    ):
        o = call(q, k, v)
        call(q[:, :, :5], k, v)
        with pytest.raises(RuntimeError):
            call(q, k[..., :8], v)
    assert len(caught) == 1
    assert torch.equal(o, expected)
    torch.testing.assert_close(torch.autograd.grad(o.sum(), k), torch.autograd.grad(expected.sum(), k))


@on_devices
@torch.no_grad()
def test_a_declined_call_goes_to_torch_when_it_is_compiled(device):
    x = torch.randn(1, 3, 9, 272, device=device)
    refusal = mock.patch("regard._ops.engine_checks.explain", partial(regard.explain, target=90))
    with refusal, regard.use_in_torch(), pytest.warns(match="(?s)Regard declines.*f32"):
        o = torch.compile(lambda x: torch_attention(x, x, x), backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(o, torch_attention(x, x, x))


@pytest.mark.parametrize("grad", [False, True])
def test_the_switch_passes_on_an_error_about_lengths(grad):
    """On a GPU it may be that of an earlier call. A refusal of the call's own arguments is left to torch."""
    (x,) = normal("cpu", (1, 2, 8, D), grad=grad)
    earlier = mock.patch("regard._sdpa.use_in_torch.attention", side_effect=ValueError("seqlens_kv[0] was 9"))
    with regard.use_in_torch():
        with earlier, long_way(), pytest.raises(ValueError, match="seqlens_kv"):
            torch_attention(x, x, x)
        cu = torch.tensor([0, 6, 3], dtype=torch.int32)
        with pytest.raises(ValueError, match="cu_seqlens"):
            varlen_attn(*[x[0].transpose(0, 1)] * 3, cu, cu, 6, 6)
        with pytest.raises(RuntimeError):
            torch_attention(x, x[..., :8], x)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [D, 20])
def test_an_earlier_calls_bad_length_is_raised_through_the_switch(dim):
    (x,) = normal("cuda", (1, 8, 8, dim), grad=False)
    regard.attention(x, x, x, seqlens_kv=torch.tensor([9], dtype=torch.int32, device="cuda"))
    torch.cuda.synchronize()
    with regard.use_in_torch():
        with pytest.raises(ValueError, match="seqlens_kv"):
            torch_attention(x, x, x)
        assert torch_attention(x, x, x).isfinite().all()


def test_a_call_whose_backward_is_declined_goes_to_torch_at_once():
    (x,) = normal("cpu", (1, 3, 9, 40))
    forward_only = replace(regard.explain(x, x, x), backward_engine=None, _text="no backward")
    with (
        regard.use_in_torch(),
        long_way(),
        switched_calls() as calls,
        mock.patch("regard._ops.engine_checks.explain") as explain,
    ):
        explain.return_value = forward_only
        with pytest.warns(match="no backward"):
            torch_attention(x, x, x).sum().backward()
        assert not calls
        with torch.no_grad():
            torch_attention(x, x, x)
        assert len(calls) == 1


@on_devices
def test_the_switch_takes_varlen_attn(device):
    cu = torch.tensor([0, 30, 37, 90], dtype=torch.int32, device=device)

    options, expected = {"window_size": (9, 0), "scale": 0.2}, ((9, 0), 0.2)
    if "window_size" not in inspect.signature(varlen_attn).parameters:  # torch 2.10
        options, expected = {"is_causal": True}, ((None, 0),)

    def ours(*inputs):
        with regard.use_in_torch(), switched_calls() as calls:
            o, lse = varlen_attn(*inputs, cu, cu, 53, 53, **options, return_aux=AuxRequest(True))
        assert (len(calls), lse.shape) == (1, (2, 90))
        return o

    def reference(*inputs):
        parts = zip(*(x.split([30, 7, 53]) for x in inputs), strict=True)
        return torch.cat([formula(*part, *expected) for part in parts])

    assert_matches(ours, reference, normal(device, *[(90, 2, D)] * 3))


def test_compiled_code_follows_the_switch():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def compiler(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=compiler)
    inputs = normal("cpu", *CALLS["plain"][0])
    torch.compile(lambda *x: torch_attention(*x), backend=backend, fullgraph=True)(*inputs)
    with regard.use_in_torch():
        compiled = torch.compile(lambda *x: torch_attention(*x, is_causal=True), backend=backend, fullgraph=True)
        assert_matches(compiled, formula_top_left, inputs)
    torch.compile(lambda *x: torch_attention(*x, scale=2), backend=backend, fullgraph=True)(*inputs)
    direct = torch.compile(regard.scaled_dot_product_attention, backend=backend, fullgraph=True)
    assert_matches(direct, math_attention, inputs)
    assert ["regard.attention" in code for code in graphs] == [False, True, True, False, True, True]


def formula_top_left(*inputs):
    with regard.use_in_torch(False):
        return math_attention(*inputs, is_causal=True)


def second_derivative(x):
    (gradient,) = torch.autograd.grad(math_attention(x, x, x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (second_derivative, "only the MATH backend"),
        (torch.func.grad(lambda x: torch_attention(x, x, x).square().sum()), "torch.func"),
        (lambda x: torch_attention(*[x.double()] * 3), "float64"),
    ],
)
def test_calls_that_stay_with_torch(function, reason):
    (x,) = normal("cpu", (1, 2, 5, 8))
    with regard.use_in_torch(), switched_calls() as calls, pytest.warns(match=reason) as caught:
        results = function(x), function(x)
    assert (len(caught), calls) == (1, [])
    assert torch.equal(results[1], function(x))


@on_devices
def test_batched_gradients(device):
    def jacobian(function):
        def of(q, k, v):
            return torch.autograd.functional.jacobian(lambda k: function(q, k, v)[0, 0, :, 0], k, vectorize=True)

        return of

    assert_matches(jacobian(switched), jacobian(math_attention), normal(device, *[(1, 2, 5, D)] * 3, grad=False))


def test_the_switch_as_a_decorator():
    (x,) = normal("cpu", (1, 1, 4, D))
    with switched_calls() as calls:
        decorated = regard.use_in_torch()(lambda: torch_attention(x, x, x))
        for count in range(2):
            torch_attention(x, x, x)
            assert len(calls) == count
            decorated()
    assert len(calls) == 2
