"""Runs the harness's cases through the Python package, and judges them by the same oracle and rule as the engines."""

import functools
from unittest import mock

import pytest
import torch

import regard
from tests.harness import functions
from tests.harness.backends import BACKENDS
from tests.harness.case import FP8, Packed
from tests.harness.layout import JUNK_STRIDE, mask_shape
from tests.harness.memory import TORCH_TYPES
from tests.harness.problem import Problem

GRADIENT_OF = {"dq": "q", "dk": "k", "dv": "v", "d_bias": "bias", "d_sinks": "sinks"}
VECTORS = ("seqlens_q", "seqlens_kv", "cu_seqlens_q", "cu_seqlens_kv", "sinks", "d_sinks", "out_scale", "out_amax")
OPTIONAL = ("bias", "alibi_slopes", "page_table", "q_descale", "k_descale", "v_descale", *VECTORS)


def backend_on(device):
    if device == "cpu":
        return BACKENDS["cpu-plain"]
    return BACKENDS["gpu-hopper" if torch.cuda.get_device_capability() == (9, 0) else "gpu-mma"]


def problem_on(device, case):
    return Problem(case, backend_on(device))


def as_argument(problem, name):
    """The problem's own memory, with the axes that the package gives this tensor."""
    tensor, place = problem.tensors[name], problem.places[name]
    if name in VECTORS:
        return tensor.view(-1)
    if name in ("bias", "d_bias"):
        tensor = tensor.expand(problem.tensors.get("d_bias", tensor).shape).transpose(1, 2)
        return tensor.view(torch.bool) if place.dtype == "bool" else tensor
    tensor = tensor.expand(place.shape)
    if name == "page_table":
        return tensor[:, 0, 0]
    if name in OPTIONAL:
        return tensor[:, 0, :, 0]
    if place.junk:
        strides = [JUNK_STRIDE if size == 1 else step for size, step in zip(place.shape, place.strides, strict=True)]
        tensor = tensor.as_strided(place.shape, strides)
    if name in ("lse", "d_lse"):
        tensor = tensor[..., 0].transpose(1, 2)
    side = problem.case.keys if name in ("k", "v", "dk", "dv") else problem.case.q
    return tensor[0] if isinstance(side, Packed) else tensor


def mask_of(problem):
    """The problem's mask, built again from its source."""
    kind, parts, shape = problem.case.mask.kind, problem.mask_source.parts, mask_shape(problem.case)
    device = problem.backend.device
    parts = {name: part.to(device) if isinstance(part, torch.Tensor) else part for name, part in parts.items()}
    if kind == "function":
        function = functools.partial(functions.apply, parts["function"], device=device)
        return regard.Mask.from_function(function, *shape, device)
    if kind == "dense":
        return regard.Mask.from_dense(parts["seen"].expand(shape))
    if kind == "intervals":
        return regard.Mask.from_intervals(parts["begin"], parts["end"], shape[3])
    return regard.Mask.from_blocks(parts["chosen"], problem.case.mask.block, *shape[2:])


def arguments(problem):
    """The keywords of regard.attention, q, k and v among them."""
    case = problem.case
    given = {name: as_argument(problem, name) for name in ("q", "k", "v", *OPTIONAL) if name in problem.tensors}
    given.pop("d_sinks", None)
    for gradient, name in GRADIENT_OF.items():
        if gradient in problem.tensors:
            given[name] = given[name].detach().requires_grad_()
    return given | {
        "causal": case.causal,
        "window": (case.left, case.right),
        "align": "top_left" if case.top_left else "bottom_right",
        "mask": mask_of(problem) if case.mask else None,
        "scale": case.scale,
        "softcap": case.softcap,
        "dropout_p": case.dropout,
        "max_seqlen_q": case.hints[0] or None,
        "max_seqlen_kv": case.hints[1] or None,
        "out_dtype": TORCH_TYPES[case.o_type] if case.dtype in FP8 else None,
        "deterministic": case.deterministic,
        "batch_invariant": case.batch_invariant,
        "sm_margin": case.sm_margin or None,
        **({"allow_tf32": True} if case.tf32 else {}),  # regard.jax has no such option
        "return_lse": case.lse,
    }


def step(problem, given, attention=regard.attention):
    """A forward and, if the case has one, a backward. Returns the results by name, and waits for no GPU."""
    outputs = attention(**given)
    results = dict(zip(("o", "lse"), outputs, strict=True)) if given["return_lse"] else {"o": outputs}
    if wanted := [name for name in GRADIENT_OF if name in problem.tensors]:
        roots = [name for name in results if f"d_{name}" in problem.tensors]
        gradients = torch.autograd.grad(
            [results[name] for name in roots],
            [given[GRADIENT_OF[name]] for name in wanted],
            [as_argument(problem, f"d_{name}") for name in roots],
        )
        results |= zip(wanted, gradients, strict=True)
    return {name: result.detach() for name, result in results.items()}


def judge(problem, results):
    for name, result in results.items():
        place = as_argument(problem, name)
        assert (result.shape, result.dtype) == (place.shape, place.dtype), name
        place.copy_(result)
    expected = problem.expect(problem.case.passes)
    for which in problem.case.passes:
        problem.judge(which, expected)


def check(case, device, attention=regard.attention):
    """Dropout draws the case's own random state, which the oracle knows."""
    if case.dtype in FP8 and not backend_on(device).serves(case, "forward"):
        pytest.skip("this GPU's engine takes no FP8 q")
    problem = problem_on(device, case)
    state = torch.tensor(case.dropout_state, dtype=torch.uint64).view(torch.int64).to(device)
    with mock.patch("regard._ops.autograd.draw_dropout_state", lambda device: state):
        results = step(problem, arguments(problem), attention)
    judge(problem, results)
    return results


def normal(device, *shape, grad=False):
    """q, k and v, in a dtype that the device's fastest engine takes."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=grad) for _ in range(3)]


def lengths(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
