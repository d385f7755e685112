"""The variants are frozen, fit their chips, and include all that routing can ask for."""

import itertools
import subprocess

import pytest

from tests.harness import binding
from tests.harness.backends import shared_library
from tests.harness.case import Case, Paged, View
from tests.harness.layout import describe, lay_out
from tests.runtime.programs import TARGETS
from tests.variants.registry import FROZEN, summary, variants

SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99}
BASE = Case(q=600, heads=4, heads_kv=2)
FEATURES = (
    {},
    {"causal": True, "left": 100},
    {"q": 1, "kv": 900},
    {"q": 100},
    {"softcap": 30.0},
    {"alibi": "h"},
    {"bias": "bool"},
    {"bias": "f32", "d_bias": True},
    {"dropout": 0.1},
    {"bias": "f32", "d_bias": True, "dropout": 0.1, "sinks": True, "d_sinks": True},
    {"views": {"all": View(offset=1)}},
    {"views": {"all": View(offset=1)}, "bias": "f32", "d_bias": True},
)


def routes(case, target, engine=None):
    problem, args = describe(case, lay_out(case), device_type=binding.CUDA, target=target, engine=engine)
    return {which: shared_library().explain(problem, args[which]) for which in args}


def test_names_and_counts_are_frozen():
    assert summary() == FROZEN.read_text(), "if this change is meant, run python -m tests.variants.registry"


def test_the_frozen_patterns_expand_to_the_names():
    patterns = [line.split()[-1] for line in FROZEN.read_text().splitlines() if line.startswith(" ")]
    expanded = subprocess.run(["bash", "-c", " ".join(["echo", *patterns])], capture_output=True, text=True, check=True)
    assert sorted(expanded.stdout.split()) == sorted(name for name, _, _ in variants())


def test_every_variant_fits_some_chip():
    listed = set()
    for target in TARGETS:
        own = variants(target)
        assert max(shared_bytes for _, _, shared_bytes in own) <= SHARED_KIB[target] * 1024
        listed.update(own)
    assert listed == set(variants())


@pytest.fixture(scope="module")
def sweep():
    dims = [*((dim, dim) for dim in range(8, 257, 8)), *itertools.product((8, 64, 136, 256), repeat=2), (192, 128)]
    dims += [(264, 264), (512, 512), (64, 320), (512, 8)]
    cases = [
        BASE.but(dim=dim, dim_v=dim_v, dtype="f16" if dim % 16 else "bf16", **features)
        for (dim, dim_v), features in itertools.product(dims, FEATURES)
    ]
    return [describe(case, lay_out(case), device_type=binding.CUDA) for case in cases]


def chosen(sweep, target, engine=None):
    for problem, args in sweep:
        problem.target, problem.engine = target, engine
        for own in args.values():
            route = shared_library().explain(problem, own)
            assert route.engine, route.text.decode()
            yield route.variants.decode()


@pytest.mark.parametrize("target", TARGETS)
def test_routing_asks_only_for_variants_that_run_on_the_chip(sweep, target):
    asked = set(" ".join(chosen(sweep, target)).split())
    assert asked
    assert asked <= {name for name, _, _ in variants(target)}


def test_mma_on_an_h100_takes_the_variants_of_sm_120(sweep):
    def own(target):
        return [line for line in chosen(sweep, target, b"mma") if line.startswith("mma.")]

    assert own(90) == own(120) != []


def test_an_unused_feature_is_not_compiled_in():
    tokens = {"softcap", "alibi", "bias", "dropout", "any", "strided"}
    for features, wanted in (({}, set()), ({"softcap": 2.0}, {"softcap"}), ({"dropout": 0.5}, {"dropout"})):
        for route in routes(BASE.but(**features), 120).values():
            assert set(route.variants.decode().replace(" ", ".").split(".")) & tokens == wanted


# ---- What a spec would reject never gets as far as a compiler ----


def refusal(case, which, engine=None, change=lambda problem, args: None):
    """The error of planning on a simulated H100."""
    from tests.harness.backends import BACKENDS

    problem, args = describe(case, lay_out(case), device_type=binding.CUDA, engine=engine)
    change(problem, args[which])
    with pytest.raises(binding.RegardError) as caught:
        BACKENDS["sim-hopper"].plan(problem, args[which])
    return caught.value


@pytest.mark.parametrize("engine", [None, b"mma", b"hopper"])
@pytest.mark.parametrize("which", ["forward", "backward"])
@pytest.mark.parametrize(("dim", "rule"), [(584, "head dims up to"), (36, "multiples of 8"), (300, "multiples of 8")])
def test_an_unsupported_head_dim_is_declined(engine, which, dim, rule):
    error = refusal(BASE.but(dim=dim), which, engine)
    assert error.status == binding.UNSUPPORTED
    assert f"dim_qk is {dim}" in str(error) and rule in str(error)


def test_an_unsupported_head_dim_is_declined_with_pages():
    error = refusal(Case(q=1, kv=Paged((300,)), dim=584, dim_v=512), "forward")
    assert error.status == binding.UNSUPPORTED and "head dims up to 576" in str(error)


def test_d_bias_without_a_bias_is_refused():
    def drop_bias(problem, _):
        problem.bias = binding.Tensor()

    error = refusal(BASE.but(bias="f32", d_bias=True), "backward", b"mma", drop_bias)
    assert error.status == binding.INVALID and "d_bias" in str(error)


@pytest.mark.parametrize("target", [86, 120])
def test_a_variant_with_too_much_shared_memory_is_refused(target):
    name, _, shared_bytes = max(variants(), key=lambda variant: variant[2])
    assert shared_bytes > SHARED_KIB[target] * 1024
    with pytest.raises(binding.RegardError, match="does not run on it") as caught:
        shared_library().compile_variant(name, target)
    assert caught.value.status == binding.UNSUPPORTED
