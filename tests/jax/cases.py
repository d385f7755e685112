"""Runs the harness's cases through regard.jax.attention, and judges them by the same oracle and rule as the engines."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

import regard.jax
from tests.harness.case import FP8
from tests.harness.random_cases import random_case
from tests.python.support import GRADIENT_OF, arguments, as_argument, judge, problem_on


def to_numpy(tensor):
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return (tensor.double() if tensor.is_floating_point() else tensor).detach().cpu().numpy().astype(dtype)


def to_torch(array, device):
    return torch.from_numpy(np.asarray(array).astype(np.float64)).to(device, getattr(torch, array.dtype.name))


def drawn(backend, seed, profiles=0):
    """JAX's arrays have one layout, and its functions take no FP8 descales."""
    for attempt in range(100):
        case = random_case(backend, 100 * seed + attempt, profiles=profiles)
        if case.kv_type not in FP8 and not case.merged:
            return case.but(views={}, fused=None)
    raise AssertionError("every draw has FP8")


def mask_of(problem):
    """A function's mask comes as the pairs that it shows."""
    mask, source = problem.case.mask, problem.mask_source
    parts = {name: to_numpy(part) for name, part in source.parts.items() if torch.is_tensor(part)}
    seq_q, seq_kv = source.seen.shape[2:]
    if mask.kind == "intervals":
        return regard.jax.Mask.from_intervals(parts["begin"], parts["end"], seq_kv)
    if mask.kind == "blocks":
        return regard.jax.Mask.from_blocks(parts["chosen"], mask.block, seq_q, seq_kv)
    return regard.jax.Mask.from_dense(to_numpy(source.seen))


def check(case, device="cpu"):
    """Dropout draws the case's own random state, which the oracle knows."""
    problem = problem_on(device, case)
    given = {name: to_numpy(x) if torch.is_tensor(x) else x for name, x in arguments(problem).items()}
    del given["out_dtype"]
    given["mask"] = mask_of(problem) if case.mask else None
    wanted = [name for name in GRADIENT_OF if name in problem.tensors]
    roots = [name for name in ("o", "lse") if f"d_{name}" in problem.tensors]

    def forward(inputs):
        outputs = regard.jax.attention(**given | inputs, dropout_key=jax.random.key(0))
        results = dict(zip(("o", "lse"), outputs, strict=True)) if case.lse else {"o": outputs}
        return [results[name] for name in roots], results

    @jax.jit
    def step(inputs, d_outputs):
        if not wanted:
            return forward(inputs)[1]
        _, pull_back, results = jax.vjp(forward, inputs, has_aux=True)
        (gradients,) = pull_back(d_outputs)
        return results | {name: gradients[GRADIENT_OF[name]] for name in wanted}

    inputs = {name: given[name] for name in ("q", "k", "v", *map(GRADIENT_OF.get, wanted))}
    state = np.array(case.dropout_state, np.uint64).view(np.uint32)
    with mock.patch("regard.jax._attention.draw_dropout_state", lambda key: state):
        results = step(inputs, [to_numpy(as_argument(problem, f"d_{name}")) for name in roots])
    judge(problem, {name: to_torch(x, device) for name, x in results.items()})
