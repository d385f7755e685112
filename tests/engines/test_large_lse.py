"""The backward uses the weights that the forward used, however much of them the rounding of lse has lost.

The oracle does not round a logit to fp32, as an engine does when it adds -1e9 to it. So either the logits are exact in
fp32 and the oracle judges, or the weights are read out of the engine's own forward.
"""

import pytest
import torch

from tests.decode.test_merge import BACKENDS as MERGING_BACKENDS
from tests.decode.test_merge import Merge
from tests.engines.support import over_backends
from tests.harness.case import Case, Data, Packed, Padded, View
from tests.harness.memory import TORCH_TYPES
from tests.harness.problem import Problem

LOWEST = torch.finfo(torch.float32).min
HUGE = 2.0**30
BASE = Case(q=70, kv=300, heads=2, heads_kv=1, scale=0.125, d_lse=True)
BIASED = BASE.but(bias="f32", d_bias=True)
SINKS = {"sinks": True, "d_sinks": True}


def with_zero_logits(case, backend):
    """q and k use different dims, so their product is exactly 0 and their gradients are not."""
    problem = Problem(case, backend)
    problem.tensors["q"][..., case.dim // 2 :] = 0
    problem.tensors["k"][..., : case.dim // 2] = 0
    return problem


def filled(**values):
    def fill(problem):
        for name, value in values.items():
            problem.tensors[name].fill_(value)

    return fill


def lowest_of_its_type(problem):
    bias = problem.tensors["bias"]
    bias.fill_(torch.finfo(bias.dtype).min)


def left_padding(problem):
    """The first rows see padding alone, and share their blocks with rows that see more."""
    bias = problem.tensors["bias"].zero_()
    bias[0, ..., :150] = torch.finfo(bias.dtype).min


def some_rows(problem):
    bias = problem.tensors["bias"]
    bias[:, 3], bias[:, 40, 1], bias[:, 69] = LOWEST, -1e9, 1e9
    bias[:, 41] = -torch.inf


def equal_logits(value, sink=None):
    def fill(problem):
        problem.tensors["q"][..., 0], problem.tensors["k"][..., 0] = value / problem.case.scale, 1.0
        if sink is not None:
            problem.tensors["sinks"].fill_(sink)

    return fill


def steep_alibi(problem):
    """With the diagonal hidden, its two neighbours share the row."""
    problem.tensors["alibi_slopes"].fill_(HUGE)
    problem.tensors["bias"].fill_(1)[0, :, 0].diagonal().fill_(0)


def merged(own, others):
    def fill(problem):
        equal_logits(own)(problem)
        problem.other_keys["other_lse"] += others

    return fill


def exact_problems():
    one_query = BIASED.but(q=1, kv=256, heads=1, heads_kv=None, d_lse=False)
    yield "one-query-1e9", one_query, filled(bias=-1e9)
    yield "one-query-lowest", one_query, filled(bias=LOWEST)
    for dim in (64, 128, 256):
        padded = BIASED.but(q=200, kv=None, dim=dim, causal=True, bias="bf16", bias_axes="bd", d_bias=False)
        yield f"left-padding-{dim}", padded, left_padding
        yield f"equal-logits-{dim}", BASE.but(dim=dim), equal_logits(-HUGE if dim == 128 else HUGE)
    for dtype in ("bf16", "f16", "f32", "f64"):
        yield f"bias-1e9-{dtype}", BIASED.but(dtype=dtype), filled(bias=-1e9)
        yield f"bias-lowest-{dtype}", BIASED.but(dtype=dtype, bias=dtype, bias_axes="hd"), lowest_of_its_type
    for size in (60, 70, 300, 5000, 10**5, 10**7):
        yield f"bias-{size}-f32", BIASED.but(dtype="f32"), filled(bias=-size)
    yield "some-rows", BIASED.but(deterministic=True, empty_lse_positive=True), some_rows
    yield "dropout-softcap", BIASED.but(dropout=0.3, softcap=20.0), filled(bias=LOWEST)
    yield "strided", BIASED.but(dim=40, views={"all": View(offset=1), "lse": View(step=3)}), filled(bias=-1e9)
    yield "padded", BIASED.but(q=Padded(70, (33, 70)), kv=Padded(300, (290, 20)), causal=True), filled(bias=-1e9)
    yield "packed-window", BASE.but(q=Packed((150, 0, 3, 40), first=5), kv=None, left=70, right=3), equal_logits(HUGE)
    yield "several-blocks", BASE.but(q=600, kv=None, heads=1, causal=True, left=280), equal_logits(HUGE)
    yield "few-queries", BASE.but(q=2, kv=1100, dim=128), equal_logits(HUGE)
    yield "alibi-steep", BASE.but(alibi="h", bias="bool", bias_axes="sd", top_left=True), steep_alibi
    yield "alibi-far-f32", BASE.but(q=4096, kv=8, dtype="f32", alibi="h"), filled(alibi_slopes=1.0)
    yield "sink-as-low-as-the-bias", BIASED.but(kv=20, **SINKS), filled(bias=-1e9, sinks=-1e9)
    yield "sink-as-high-as-the-logits", BASE.but(causal=True, q=140, kv=130, **SINKS), equal_logits(HUGE, HUGE)
    yield "sink-above-the-logits", BASE.but(**SINKS), equal_logits(HUGE, 2 * HUGE)
    yield "sink-below-the-logits", BASE.but(**SINKS), equal_logits(HUGE, 1.0)
    for dtype in ("bf16", "f32"):
        part = BASE.but(dtype=dtype, merged=True)
        yield f"merged-shares-{dtype}", part, merged(-96.0, -96.0)
        yield f"merged-holds-nothing-{dtype}", part, merged(HUGE, HUGE + 2**12)
        yield f"merged-holds-all-{dtype}", part, merged(HUGE, 0.0)
    yield "merged-shares-4096", BASE.but(merged=True), merged(4096.0, 4096.0)


def rounded_problems():
    for size in (1e4, 1e6, 1e9):
        for dtype in ("bf16", "f32"):
            yield f"bias-{size:.0e}-{dtype}", BIASED.but(kv=192, dtype=dtype, **SINKS), lowered_by(size)
    yield "few-queries-f32", BASE.but(q=3, kv=192, dtype="f32"), large_products
    yield "many-queries-f32", BASE.but(kv=192, dtype="f32"), large_products


def lowered_by(size):
    def fill(problem):
        problem.tensors["bias"] -= size
        problem.tensors["sinks"] -= size

    return fill


def large_products(problem):
    """Logits near 1e5 and near each other, whose last bits depend on the order of the dot product's sum."""
    q, k = problem.tensors["q"], problem.tensors["k"]
    q.copy_(1e4 + q)
    k.copy_(1 + k * 1e-4)


EXACT = {name: rest for name, *rest in exact_problems()}
ROUNDED = {name: rest for name, *rest in rounded_problems()}


def served(problems):
    return lambda backend: [(name,) for name, (case, _) in problems.items() if backend.serves(case, "backward")]


@over_backends("name", served(EXACT))
def test_exact_logits(backend, name):
    case, fill = EXACT[name]
    problem = with_zero_logits(case, backend)
    fill(problem)
    expected = problem.expect(case.passes)
    for which in case.passes:
        if which == "backward":
            problem.hand_over(expected.exact if case.merged else None)
        problem.run(which)
        problem.judge(which, expected)
    if case.deterministic:
        problem.run_again("backward")


def forward_weights(problem):
    """[query, head, key]. With rows of the identity as v, o is the weights of those keys."""
    v, dim = problem.tensors["v"], problem.case.v_dim
    given, parts = v.clone(), []
    for columns in torch.eye(v.shape[1], device=v.device).split(dim, 1):
        v.copy_(columns[None, :, None])
        problem.run("forward")
        parts.append(problem.tensors["o"][0].double())
    v.copy_(given)
    return torch.cat(parts, 2)


@over_backends("name", served(ROUNDED))
def test_rounded_logits(backend, name):
    case, fill = ROUNDED[name]
    problem = Problem(case, backend)
    fill(problem)
    p = forward_weights(problem)
    for which in case.passes:
        problem.run(which)
    x = {name: tensor[0].double() for name, tensor in problem.tensors.items()}
    delta = (x["d_o"] * x["o"]).sum(2, keepdim=True) - x["d_lse"]
    d_scores = p * (x["d_o"] @ x["v"][:, 0].T - delta)
    sink_terms = (p.sum(2, keepdim=True) - 1) * delta
    expected = {
        "dq": case.scale * d_scores @ x["k"][:, 0],
        "dk": case.scale * torch.einsum("ihj,ihd->jd", d_scores, x["q"])[:, None],
        "dv": torch.einsum("ihj,ihd->jd", p, x["d_o"])[:, None],
        "d_bias": d_scores,
        "d_sinks": sink_terms.sum(0, keepdim=True),
    }
    # The weights were rounded on their way out, the backward rounds them again, and then its results.
    tolerance = max(3 * torch.finfo(TORCH_TYPES[case.dtype]).eps, 1e-5)
    for output in problem.outputs("backward"):
        size = sink_terms.abs().sum(0).max() if output == "d_sinks" else expected[output].abs().max()
        error = (x[output] - expected[output]).abs().max()
        assert error.item() == pytest.approx(0, abs=tolerance * max(size.item(), 1)), output


@over_backends(prefixes=MERGING_BACKENDS)
def test_a_merge_s_weights_sum_to_one(backend):
    lse = torch.tensor([LOWEST, -1e9, -1e6, -100.0, 100.0, 1e6, 1e9, -LOWEST]).view(1, -1, 1, 1)
    merge = Merge(backend, (1, lse.numel(), 2, 8), ("f32",) * 3)
    x = merge.tensors
    x["lse_a"].copy_(lse)
    x["lse_b"].copy_(lse + torch.tensor([[0.0], [1.0]]))
    assert backend.watch(merge.call, merge.buffers, 0) == []
    share = (x["lse_b"] - x["lse_a"]).sigmoid()
    torch.testing.assert_close(x["o"], x["o_a"].lerp(x["o_b"], share), rtol=0, atol=1e-5)


@over_backends(
    "queries dim spread",
    lambda backend: [(1, 128, 3e4), (70, 64, 3e4), (70, 128, 3e3), (70, 256, 3e4)],
    ("cpu-avx2", "cpu-avx512bf16", "cpu-amx", "cpu-neonbf16", "sim-hopper", "sim-mma-80", "gpu"),
)
def test_weights_of_huge_products_sum_to_one(backend, queries, dim, spread):
    """The last bit of such a logit changes its weight manyfold, so every kernel must round it alike."""
    problem = Problem(Case(q=queries, kv=100, heads=4, dim=dim, data=Data(q=spread, k=spread)), backend)
    problem.tensors["d_o"].fill_(1)
    problem.run("forward")
    problem.run("backward")
    assert (problem.tensors["dv"].double().sum(1) / queries - 1).abs().max() < 0.01
