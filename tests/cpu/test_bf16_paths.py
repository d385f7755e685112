"""What is particular to the paths that multiply bf16: subnormals, the same bits from any schedule, and AMX's rules."""

import pytest
import torch

from tests.cpu import builds
from tests.cpu.replay import Replayed
from tests.cpu.suites import SCHEDULES
from tests.engines.support import over_backends, reason_to_skip
from tests.harness.backends import BACKENDS, BF16_PATHS
from tests.harness.case import Case, Packed
from tests.harness.memory import bits
from tests.harness.problem import Problem, check

NATIVE = {path: BACKENDS[f"cpu-{path}"] for path in BF16_PATHS}
EMULATED = {"amx": Replayed(builds.ASAN, "amx"), "neonbf16": Replayed(builds.ARM, "neonbf16")}
SMALL = Case(q=70, kv=135, heads=2, heads_kv=1, dim=40, causal=True)
TINY, HUGE = 2.0**-128, 2.0**124

over_paths = over_backends(backends={backend.name: backend for backend in (*NATIVE.values(), *EMULATED.values())})


@pytest.fixture(autouse=True)
def no_complaints():
    yield
    assert not [complaint for backend in EMULATED.values() for complaint in backend.stop()]


def judged(problem, names):
    """Only some outputs: the others lie beyond fp32 on the way."""
    expected = problem.expect(problem.case.passes)
    for which in problem.case.passes:
        problem.run(which)
    for name in names:
        assert expected.exact[name].abs().max() > 0.5, f"{name} is too small to tell"
    problem.outputs = lambda which: names
    problem.judge("backward", expected)


@over_paths
@pytest.mark.parametrize(
    ("factors", "names"),
    [
        ({"q": TINY, "k": HUGE}, ["o", "lse", "dv"]),
        ({"k": TINY, "q": HUGE}, ["o", "lse", "dv"]),
        ({"d_o": TINY, "v": HUGE / 16, "q": 2.0**20, "k": 2.0**-24}, ["dk"]),
        ({"k": TINY, "d_o": 2.0**60, "v": 2.0**58, "scale": 2.0**14}, ["dq"]),
        ({"q": TINY, "d_o": 2.0**60, "v": 2.0**58, "scale": 2.0**14}, ["dk"]),
    ],
    ids=["q-in-scores", "k-in-scores", "do-in-dp", "k-in-dq", "q-in-dk"],
)
def test_a_subnormal_times_a_huge_value_counts(backend, factors, names):
    problem = Problem(SMALL.but(scale=factors.get("scale", 4.0), d_lse=False), backend)
    for name in factors.keys() - {"scale"}:
        problem.tensors[name].mul_(factors[name])
    judged(problem, names)


@over_paths
def test_subnormal_values_count_in_both_passes(backend):
    """The weights are equal and every other value is normal, so o is too. dQ needs it, and dO times v."""
    problem = Problem(SMALL.but(scale=1.0), backend)
    x = problem.tensors
    x["q"].zero_()
    x["v"][:, 0::2], x["v"][:, 1::2] = 11 * TINY, 3 * TINY
    x["d_o"].mul_(HUGE / 4)
    x["k"].mul_(1024)
    judged(problem, ["dq"])


@over_paths
def test_same_bits_for_any_thread_count_among_subnormals(backend):
    """Blocks of other sizes find the subnormals in other company."""
    results = []
    for threads in (1, 5):
        problem = Problem(Case(q=300, heads=1, dim=40, causal=True, left=150, threads=threads), backend)
        for name in ("q", "k", "v", "d_o"):
            problem.tensors[name][0, 5::131, 0, ::3] *= TINY
        for which in problem.case.passes:
            problem.run(which)
        results.append(problem.results("forward") | problem.results("backward"))
    assert all(torch.equal(result[name], results[0][name]) for result in results for name in result)


@over_paths
@pytest.mark.parametrize("rows", [5, 12, 40, 150])
def test_a_sequence_s_bits_do_not_depend_on_its_batch(backend, rows):
    """Alone, a few rows are multiplied in fp32. So they must be beside a long sequence too."""
    alone = Problem(Case(q=Packed((rows,)), kv=Packed((170,)), heads=1, causal=True), backend)
    batched = Problem(alone.case.but(q=Packed((rows, 300)), kv=Packed((170, 90)), threads=3), backend)
    for name in "qkv":
        batched.tensors[name][:, : alone.tensors[name].shape[1]] = alone.tensors[name]
    for problem in (alone, batched):
        problem.run("forward")
    for name in ("o", "lse"):
        assert torch.equal(bits(batched.tensors[name])[:, :rows], bits(alone.tensors[name]))


@pytest.fixture
def default_path(monkeypatch):
    """The emulated processor with AMX, left to choose, where the system or the processor has this trouble."""
    backends = []

    def posed(trouble, expected):
        monkeypatch.setenv("EMULATED_AMX", trouble)
        backends.append(Replayed(builds.ASAN, expected, forced=False))
        return backends[-1]

    yield posed
    assert not [complaint for backend in backends for complaint in backend.stop()]


needs_emulation = pytest.mark.skipif(bool(reason_to_skip(EMULATED["amx"])), reason="needs clang and AVX2")


@needs_emulation
@pytest.mark.parametrize(("trouble", "path"), [("", "amx"), ("refused", "avx512bf16"), ("wrong", "avx512bf16")])
def test_the_default_is_amx_unless_it_is_refused_or_wrong(default_path, trouble, path):
    check(SCHEDULES["parts-ragged"], default_path(trouble, path))


@needs_emulation
@pytest.mark.parametrize(("trouble", "cause"), [("refused", "the operating system refuses"), ("wrong", "trial")])
def test_forced_amx_says_why_it_cannot_run(monkeypatch, trouble, cause):
    monkeypatch.setenv("EMULATED_AMX", trouble)
    with pytest.raises(AssertionError, match=cause):
        check(SMALL, EMULATED["amx"])
    check(SMALL.but(dtype="f32"), EMULATED["amx"])  # which asks for nothing
