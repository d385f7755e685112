"""A 16-bit bias in aligned rows, which Hopper stages, and whose gradient has a kernel for the sum over the batch."""

import pytest

from tests.engines.support import over_backends
from tests.engines.test_costs import logged, workspace_bytes
from tests.engines.test_large_lse import HUGE, equal_logits, with_zero_logits
from tests.harness.backends import BACKENDS
from tests.harness.case import Case, View
from tests.harness.problem import check, run_and_judge_problem
from tests.sim import simulator

ENGINES = ("sim-hopper", "gpu-hopper", "gpu-mma")
T5 = Case(q=200, kv=264, batch=3, heads=2, bias="bf16", bias_axes="hsd", d_bias=True)
FEW_TILES = T5.but(q=100, kv=104, batch=11, heads=1)


@pytest.mark.sim
@pytest.mark.parametrize("keys", [24, 23])
def test_a_run_launches_the_staged_kernels(keys):
    place = r"KERNEL\(regard_(?:hopper_forward|hopper_backward|batch_dbias), .*\{"
    rows = logged(T5.but(q=20, kv=keys), BACKENDS["sim-hopper"], "*.cu", place, "STAGED_BIAS, (int)sizeof params, 0")
    assert [is_staged for is_staged, _, _ in set(map(tuple, rows))] == [1, 1, 1]


@over_backends(prefixes=ENGINES)
def test_the_same_plans_serve_a_bias_that_cannot_be_staged(backend):
    small = T5.but(q=20, kv=24)
    for changes in ({"kv": 23}, {"views": {"bias": View(offset=4)}}, {"left": 5, "q": 200, "kv": 200, "batch": 1}):
        check(small.but(**changes), backend)


@over_backends(prefixes=ENGINES)
def test_a_shared_bias_in_any_layout(backend):
    odd = T5.but(q=70, kv=131)
    for changes in (
        {"views": {"bias": View("hdsb")}},
        {"bias_axes": "bsd"},
        {"bias_axes": "bd"},
        {"bias_axes": "bhsd"},
    ):
        check(odd.but(**changes), backend)


@over_backends(prefixes=ENGINES)
def test_the_general_kernel_shares_out_the_batch_too(backend):
    for axes in "hsd", "sd", "hd":
        case = FEW_TILES.but(q=40, kv=45, batch=20, heads=2, bias="f32", bias_axes=axes)
        assert workspace_bytes(case, backend) > workspace_bytes(case.but(d_bias=False), backend)
        check(case.but(deterministic=True), backend)


@over_backends(prefixes=ENGINES)
def test_several_tiles_and_blocks(backend):
    check(T5.but(deterministic=True), backend)
    check(T5.but(q=300, causal=True, heads=4, heads_kv=2, batch=2, bias_values="holes"), backend)


@over_backends(prefixes=ENGINES)
def test_few_tiles_share_out_the_batch(backend):
    assert workspace_bytes(FEW_TILES, backend) > workspace_bytes(FEW_TILES.but(d_bias=False), backend)
    check(FEW_TILES.but(deterministic=True), backend)


@over_backends(prefixes=ENGINES)
def test_large_lse(backend):
    problem = with_zero_logits(FEW_TILES.but(batch=2, scale=0.125), backend)
    problem.tensors["bias"].zero_()
    equal_logits(HUGE)(problem)
    run_and_judge_problem(problem, problem.case.passes)


@pytest.mark.sim
def test_a_dropped_wait_for_the_bias_is_noticed():
    with simulator.patched("score/staged_bias.h", r"COPY_WAIT\(0\);", ""), pytest.raises(AssertionError):
        check(T5, BACKENDS["sim-hopper"], wanted=("forward",))


@over_backends(prefixes=ENGINES)
def test_width_32(backend):
    check(T5.but(dim=32, q=130, kv=392, batch=2), backend)


@over_backends(prefixes=("sim-hopper", "sim-mma-80"))
def test_the_workspace_does_not_depend_on_the_address_of_the_bias(backend):
    for case, which in (T5.but(q=128, kv=4096, batch=1), "forward"), (FEW_TILES, "backward"):
        shifted = case.but(views={"bias": View(offset=4)})
        assert workspace_bytes(case, backend, which) == workspace_bytes(shifted, backend, which)
