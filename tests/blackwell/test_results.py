"""The engine's results, on the simulator with each chip's geometry, and on a GPU."""

import math

import pytest
import torch

from tests.blackwell.engines import BACKENDS, FAR, NAMED, in_fp8, random_case
from tests.engines import long_sums
from tests.engines.spoiling import BAD_LENGTHS, check_spoilt
from tests.engines.suites import PACKED, SCALE
from tests.engines.support import over_backends
from tests.harness.case import FP8, Case, Packed, Padded
from tests.harness.problem import Problem, check

SEEDS = {
    "sim-blackwell-100": (0, 96),
    "sim-blackwell-103": (1000, 2),
    "sim-blackwell-107": (2000, 104),
    "gpu-blackwell": (0, 400),
}
SIMULATED_WORK = 2**29
SINGLE_EDGES = ("edge-square", "edge-rows", "edge-keys")  # edge-packed and edge-padded have the same lengths


def over(names, values, backends=("sim-blackwell-100", "sim-blackwell-107", "gpu-blackwell")):
    """As over_backends, with one more parameter at most."""
    timeout = pytest.mark.timeout(120, method="thread", func_only=True)
    return over_backends(names, lambda backend: [(x,) for x in values(backend)], tuple(backends), BACKENDS, timeout)


def seeds(backend):
    first, count = SEEDS[backend.name]
    return range(first, first + math.ceil(count * SCALE))


def names(backend):
    """The simulator's two geometries take the cases in turn."""
    if backend.marker == "gpu":
        return NAMED
    small = [name for name, case in NAMED.items() if case.work <= SIMULATED_WORK or name == "one-key-in-128k"]
    small = [name for name in small if not name.startswith(SINGLE_EDGES)]
    return small[backend.target == 107 :: 2]


@over("seed", seeds, BACKENDS)
def test_random(backend, seed):
    assert check(random_case(backend, seed), backend) == ["forward"]


@pytest.mark.parametrize("name", ["sim-blackwell-100", "sim-blackwell-107", "gpu-blackwell"])
def test_random_problems_are_long_and_crowded_enough(name):
    backend = BACKENDS[name]
    first, count = SEEDS[name]
    cases = [random_case(backend, seed) for seed in range(first, first + count)]
    tiles = [case.heads * sum(-(-rows // 512) for rows in case.lengths(case.q)) for case in cases]
    pairs = 106 if backend.marker == "gpu" else backend.multiprocessors // 2
    assert sum(max(case.lengths(case.keys)) > 3 * 128 for case in cases) >= count / 3
    assert sum(number >= 3 * pairs for number in tiles) >= count / 10
    assert sum(max(case.lengths(case.q)) > 3 * 128 for case in cases) >= count / 5


@over("name", names)
def test_case(backend, name):
    assert check(NAMED[name], backend) == ["forward"]


@over("name", lambda backend: FAR, ["sim-blackwell-100"])
def test_offsets_past_2_31(backend, name):
    assert check(FAR[name], backend) == ["forward"]


@over("name", lambda backend: "qkv")
def test_nan_reaches_its_rows_and_no_other_sequence_or_head(backend, name):
    problem = Problem(in_fp8(Case(q=Packed((70, 300, 40)), causal=True)).but(out_amax=False), backend)
    expected, token = problem.expect(["forward"]), 70 + 270
    problem.tensors[name].view(torch.uint8)[0, token, 1, 3] = 0x7F
    problem.run("forward")
    reached = problem.tensors["o"][0, token : token + 1 if name == "q" else 370, 1]
    assert (reached[:, 3] if name == "v" else reached).isnan().all()
    for output in problem.outputs("forward"):
        problem.tensors[output][0, 70:370, 1] = expected.exact[output][0, 70:370, 1]
    problem.judge("forward", expected)


@over("kind", lambda backend: [kind for kind in BAD_LENGTHS if kind != "page-ids"])
def test_bad_lengths_give_nan_and_an_error(backend, kind):
    bad = BAD_LENGTHS[kind]
    check_spoilt(bad.on(in_fp8(bad.case)), backend)


@over("dtype", lambda backend: ["e4m3"])
def test_a_stale_workspace_and_out_amax_change_nothing(backend, dtype):
    problem = Problem(in_fp8(PACKED.but(dtype=dtype)), backend)
    problem.run("forward")
    problem.judge("forward", problem.expect(["forward"]))
    problem.run_again("forward")


@over("dtype", lambda backend: ["e5m2"])
def test_batch_invariance(backend, dtype):
    lengths = Padded(700, (600, 700, 30))
    problem = Problem(Case(q=lengths, dim=128, dtype=dtype, causal=True, batch_invariant=True), backend)
    problem.run("forward")
    together = problem.results("forward")
    problem.struct.batch = 1
    problem.prepare("forward")
    problem.run("forward")
    assert all(torch.equal(alone[0], together[name][0]) for name, alone in problem.results("forward").items())


@over("dtype", lambda backend: ["e4m3", "e5m2"])
def test_one_hot_rows_are_exact(backend, dtype):
    """The accuracy rule allows FP8 much. Here each row picks one key, so a misplaced element cannot hide."""
    problem = Problem(Case(q=600, kv=128 * 5, heads=1, dim=128, dtype=dtype, scale=8.0), backend)
    q, k, v = (problem.tensors[name][0, :, 0] for name in "qkv")
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(0, 2, (640, 128), generator=generator) * 2.0 - 1
    picked = torch.randperm(640, generator=generator)[:600]
    k.copy_(signs)
    q.copy_(signs[picked])
    problem.run("forward")
    assert torch.equal(problem.tensors["o"][0, :, 0].float().cpu(), v.float().cpu()[picked])


def fp8_types(backend):
    """The simulator's two geometries take one each."""
    return FP8 if backend.marker == "gpu" else [FP8[backend.target == 107]]


@over("dtype", fp8_types)
def test_light_keys_count(backend, dtype):
    long_sums.check_light_keys_count(backend, dtype, 2**17 if backend.marker == "gpu" else 2**15 + 200, lse=True)


@over("dtype", fp8_types)
def test_any_gap(backend, dtype):
    for keys in (1056, 2**21 if backend.marker == "gpu" else 5000):
        long_sums.check_any_gap(backend, dtype, keys, (9.1, 10.5, 17.5, 200))


@over("dtype", fp8_types, ["gpu-blackwell"])
def test_equal_keys(backend, dtype):
    long_sums.check_equal_keys(backend, long_sums.fp8_case(dtype, 2**26, lse=True))
