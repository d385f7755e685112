"""Head dims from 264 to 512. tests/engines draws random problems with many queries, and test_mla.py with few."""

import pytest

from tests.engines import suites
from tests.engines.long_sums import Row, check_equal_keys
from tests.engines.spoiling import BAD_LENGTHS, check_spoilt
from tests.engines.support import over_backends
from tests.engines.test_large_lse import HUGE, equal_logits, merged, with_zero_logits
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, Data, Masked, Packed, Paged, View
from tests.harness.problem import Problem, check, run_and_judge_problem
from tests.harness.random_cases import HUGE_BATCH
from tests.sim import simulator

ENGINES = ("gpu-hopper", "gpu-mma", "sim-hopper", "sim-mma-120")
WIDE = Case(q=70, kv=140, heads=2, heads_kv=1, dim=512)
FLOAT_MASK = WIDE.but(bias="bf16", bias_axes="bd", bias_values="mask", plan_batch=HUGE_BATCH)
CASES = {
    "causal": WIDE.but(q=200, kv=None, causal=True, sinks=True, d_sinks=True, d_lse=True, deterministic=True),
    "window": WIDE.but(q=130, kv=260, dim=264, dim_v=392, left=70, right=5, views={"all": View("bhsd", gap=8)}),
    "only-v-is-wide": WIDE.but(dim=64, dim_v=320, scale=-0.1),
    "packed": WIDE.but(q=Packed((65, 0, 1, 33), gaps=(0, 5, 0, 1)), kv=Packed((17, 9, 0, 129)), dim_v=8, causal=True),
    "rows-that-see-nothing": WIDE.but(q=150, kv=20, causal=True, fused="kv"),
    "pairs": WIDE.but(q=530, kv=200, heads=1, heads_kv=None, causal=True, top_left=True, d_lse=True),
    "no-keys": WIDE.but(kv=0),
    "no-queries": WIDE.but(q=0),
    "rising-logits": WIDE.but(data=Data(slope=-0.2)),
    "values-near-1e30": WIDE.but(data=Data(v=1e30), backward=False),
}
GPU_CASES = {
    "gemma-4": Case(q=2100, heads=16, heads_kv=2, dim=512, causal=True),
    "vae": Case(q=9000, heads=1, dim=512, dtype="f16"),
    "bools": WIDE.but(q=300, kv=700, batch=2, bias="bool", bias_axes="bsd", bias_values="runs"),
    "bools-of-a-decode": WIDE.but(q=1, kv=700, batch=2, bias="bool", bias_axes="bd", bias_values="runs"),
    "float-mask": FLOAT_MASK,
    "nearly-a-float-mask": FLOAT_MASK.but(bias_values="nearly_mask"),
    "float-mask-of-a-decode": FLOAT_MASK.but(q=1),
    "shared-d-bias": WIDE.but(batch=5, bias="f32", bias_axes="hsd", d_bias=True),
    "more-items-than-ctas": WIDE.but(q=Packed((1, 2, 3) * 60 + (400,)), kv=None, causal=True),
}


def variants(case, backend, which="forward"):
    return backend.routes(case)[which].variants.decode()


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, "hopper.wide.o"),
        ({"q": 513}, ".pair"),
        ({"bias": "bool"}, ".mask"),
        ({"q": 16}, "hopper.wide_cache"),
        ({"kv": Paged((300,))}, "hopper.wide_cache"),
        ({"dim": 576, "dim_v": 512}, "hopper.wide_cache"),
        ({"q": 1, "softcap": 2.0}, "mma.wide_cache"),
        ({"q": 1, "bias": "bool"}, "mma.wide_cache"),
        ({"q": 1, "bias": "f32"}, "hopper.wide.o"),
        ({"dim": 256}, "hopper.forward"),
    ],
)
def test_which_kernel_a_call_gets(changes, kernel):
    assert kernel in variants(WIDE.but(**changes), BACKENDS["sim-hopper"]).split()[0]


@pytest.mark.parametrize("name", ["sim-hopper", "sim-mma-80"])
@pytest.mark.parametrize(
    ("changes", "which", "reason"),
    [
        ({"dim": 584, "dim_v": 512}, "forward", "dim_qk is 584, and it takes head dims up to 576"),
        ({"dim_v": 520}, "forward", "dim_v is 520, and it takes head dims up to 512"),
        ({"dim": 576, "dim_v": 512}, "backward", "dim_qk is 576, and it takes head dims up to 512"),
        ({"dim": 576, "dim_v": 512, "dropout": 0.1}, "forward", "does not support dropout"),
        (
            {"mask": Masked(), "batch_invariant": True, "dropout": 0.1},
            "forward",
            "a mask with batch_invariant rules out",
        ),
    ],
)
def test_what_lies_beyond_is_declined_by_name(name, changes, which, reason):
    route = BACKENDS[name].routes(WIDE.but(**changes))[which]
    assert not route.engine
    assert reason in route.text.decode()


@over_backends(prefixes=("sim-hopper", "sim-mma-120"))
def test_its_random_problems_reach_it(backend):
    drawn = [suites.drawn(backend, kind, seed) for kind, seed in suites.draws(backend) if kind == "wide"]
    assert drawn and all(".wide" in variants(case, backend, case.passes[0]) for case in drawn)


@over_backends("name", lambda backend: [(x,) for x in CASES | (GPU_CASES if backend.marker == "gpu" else {})], ENGINES)
def test_case(backend, name):
    case = (CASES | GPU_CASES)[name]
    assert check(case, backend) == list(case.passes)


@over_backends(prefixes=ENGINES)
def test_large_lse(backend):
    case = WIDE.but(scale=0.125, d_lse=True)
    for changes, fill in (({"causal": True}, equal_logits(HUGE)), ({"merged": True}, merged(4096.0, 4096.0))):
        problem = with_zero_logits(case.but(**changes), backend)
        fill(problem)
        run_and_judge_problem(problem, problem.case.passes)


@over_backends("queries", lambda backend: [(1,), (70,)], ENGINES)
def test_every_kernel_rounds_a_huge_product_alike(backend, queries):
    problem = Problem(WIDE.but(q=queries, heads_kv=None, data=Data(q=3e4, k=3e4)), backend)
    problem.tensors["d_o"].fill_(1)
    problem.run("forward")
    problem.run("backward")
    assert (problem.tensors["dv"].double().sum(1) / queries - 1).abs().max() < 0.01


@over_backends("kind", lambda backend: [("under-dense-queries",), ("falling-keys",)], ENGINES[:3])
def test_bad_lengths_give_nan_and_the_next_call_is_refused(backend, kind):
    bad = BAD_LENGTHS[kind]
    check_spoilt(bad.on(bad.case.but(dim=264)), backend)


# ---- Long sums ----


@over_backends("slope", lambda backend: [(0.004,), (-0.004,)], ENGINES)
def test_the_forward_s_runs_join_up(backend, slope):
    check(WIDE.but(q=17, kv=17_000, heads=1, sinks=True, data=Data(slope=slope), backward=False), backend)


@over_backends(prefixes="gpu")
def test_millions_of_keys(backend):
    for queries in (1, 17):
        case = Case(q=queries, kv=2**22, heads=1, dim=512, dtype="f16")
        check_equal_keys(backend, case)
        Row(backend, case.but(kv=2**19), spread=0).check_heavy_key(0, 17.5)


@over_backends(prefixes="gpu")
def test_the_backward_s_runs_join_up(backend):
    for shape in ({"q": 9000, "kv": 70, "heads": 8}, {"q": 70, "kv": 70_000}):
        check(WIDE.but(dtype="f16", **shape), backend)


@over_backends(prefixes="sim-hopper")
def test_short_runs_of_a_backward_join_up(backend):
    """Runs of 256 terms stand in for the real ones, which are too long to simulate."""
    with simulator.patched("sum/carry.h", r"(?<=#define RUN_TERMS ).*", "256"):
        check(WIDE.but(q=300, kv=330), backend, ["backward"])
