"""The decode kernels, through both engines. The cache rows of the shared hazards are in tests/engines."""

import math
import shutil
import subprocess

import pytest
import torch

from tests.decode.problems import decode_case
from tests.engines.suites import SCALE
from tests.engines.support import over_backends
from tests.harness.backends import BACKENDS
from tests.harness.binding import BUILD, ROOT
from tests.harness.case import FP8, Case, Data, Packed, Padded, Paged, View
from tests.harness.memory import TORCH_TYPES, bits
from tests.harness.problem import Problem, check

DEVICES = ("gpu-hopper", "gpu-mma", "sim-hopper", "sim-mma-80")
ONE_ENGINE = ("gpu-mma", "sim-hopper")
HOST = "cpu-plain"

# The count of random problems, the profiles among them, and the first seed.
RANDOM = {"gpu-hopper": (300, 300, 0), "gpu-mma": (300, 300, 1000), "sim-hopper": (10, 2, 0), "sim-mma-80": (4, 1, 100)}

STEP = Case(q=1, kv=Paged((700, 0, 33, 290)), heads=8, heads_kv=2, causal=True)
MIX = STEP.but(q=Packed((1, 0, 33, 3), spare=5))
CASES = {
    "one-long-among-short": STEP.but(kv=Paged((20, 3000, 1, 20, 20, 20))),
    "dense-cache": STEP.but(kv=Padded(400, (400, 0, 257, 31)), sinks=True, backward=False),
    "too-short-to-cut": STEP.but(kv=Paged((60, 0, 7))),
    "speculative": STEP.but(q=7, left=100, alibi="bh", softcap=2.0, sinks=True),
    "mix": MIX.but(left=200, alibi="h", sinks=True),
    "mix-with-a-hint-of-1": MIX.but(hints=(1, 1)),
    "group-of-71": STEP.but(q=2, kv=Paged((300, 40)), heads=71, heads_kv=1),
    "group-of-71-invariant": STEP.but(kv=Paged((600, 40)), heads=142, batch_invariant=True),
    "more-sequences-than-threads": STEP.but(kv=Paged(tuple(i * 7 % 40 for i in range(270))), heads=2, heads_kv=1),
    "no-keys": STEP.but(kv=Paged((0, 0)), sinks=True),
    "logits-far-below-zero": STEP.but(data=Data(offset=-2.5e5)),
    "logits-near-1e11": STEP.but(data=Data(q=3e5, k=3e5), only_finite=("o", "lse")),
    "values-near-1e30": STEP.but(data=Data(v=1e30)),
    "scale-0": STEP.but(scale=0.0),
    "negative-scale": STEP.but(scale=-1.0),
    "fp8-mix": MIX.but(kv_dtype="e4m3", descale="bh", sinks=True),
    "fp8-q-beyond-f16": STEP.but(kv_dtype="e4m3", data=Data(q=1e20), scale=1e-21),
    "fp8-q-below-f16": STEP.but(kv_dtype="e4m3", data=Data(q=1e-20), scale=1e19),
}
GPU_CASES = {
    "100k-among-63-of-500": Case(q=1, kv=Paged((*[500] * 40, 100_000, *[500] * 23)), heads=16, heads_kv=1, dim=128),
    "fp8-split-tail": Case(q=1, kv=62208, heads=1, dim=128, kv_dtype="e4m3"),
    "fp8-one-key-in-128k": Case(q=1, kv=2**17, heads=1, kv_dtype="e4m3", data=Data(needle=13.0)),
    "80000-sequences": Case(q=Packed((1,) * 80000), kv=Paged((3, 1, 0, 9) * 20000, 4), heads=1),
    "71280-heads": Case(q=1, kv=Paged((130,), 64), heads=71280, heads_kv=17820, dim=8),
    "long-prefill": Case(q=Packed((2100, 1, 900)), kv=Paged((2100, 5000, 4000)), heads=8, heads_kv=2, causal=True),
}


def judged(case, backend):
    problem = Problem(case, backend)
    problem.run("forward")
    problem.judge("forward", problem.expect(("forward",)))
    return problem


def seeds(backend):
    count, _, first = RANDOM[backend.name]
    return [(first + index,) for index in range(math.ceil(count * SCALE))]


@over_backends("seed", seeds, DEVICES)
def test_random(backend, seed):
    assert check(decode_case(backend, seed, RANDOM[backend.name][1]), backend) == ["forward"]


@over_backends(
    "name", lambda backend: [(x,) for x in CASES | (GPU_CASES if backend.marker == "gpu" else {})], ONE_ENGINE
)
def test_case(backend, name):
    case = (CASES | GPU_CASES)[name]
    assert b"gpu.decode" in backend.routes(case)["forward"].variants
    judged(case, backend)


@over_backends("dtype", lambda backend: [(dtype,) for dtype in FP8], ("gpu-mma", "sim-mma-80"))
def test_every_fp8_value_is_read_exactly(backend, dtype):
    """With one key, o is that key's value. Chips before sm_89 have no instruction that converts FP8."""
    problem = Problem(Case(q=1, kv=Padded(1, (1,) * 4), heads=1, kv_dtype=dtype), backend)
    codes = torch.arange(256, dtype=torch.uint8, device=backend.device).view(TORCH_TYPES[dtype])
    bits(problem.tensors["v"]).view(-1).copy_(bits(codes))
    problem.run("forward")
    torch.testing.assert_close(problem.tensors["o"].view(-1).float(), codes.float(), rtol=0, atol=0, equal_nan=True)


@over_backends("name", lambda backend: [("q",), ("k",), ("v",)], ONE_ENGINE)
def test_nan_survives_the_combine_and_stays_in_its_sequence_and_head(backend, name):
    problem = Problem(STEP, backend)
    expected = problem.expect(("forward",))
    place = (0, 0, 4) if name == "q" else (problem.keys.table[0, 20], 5, 1)
    problem.tensors[name][(*place, 3)] = torch.nan
    problem.run("forward")
    heads = slice(4, 5 if name == "q" else 8)
    assert problem.tensors["o"][0, 0, heads, 3].isnan().all()
    for output in ("o", "lse"):
        problem.tensors[output][0, 0, heads] = expected.exact[output][0, 0, heads]
    problem.judge("forward", expected)


@over_backends("queries", lambda backend: [(1,), (20,)], ONE_ENGINE)
def test_what_lies_outside_the_window_is_never_read(backend, queries):
    """A server may give such pages to others, and leave anything in the table."""
    case = STEP.but(q=queries, kv=Paged((700, 290)), left=150)
    problem = Problem(case, backend)
    expected = problem.expect(("forward",))
    for sequence, length in enumerate(case.kv.lengths):
        first = length - queries - case.left
        slots = torch.from_numpy(problem.keys.index([sequence], 0, first)[0]).to(backend.device)
        for name in "kv":
            problem.tensors[name].flatten(0, 1)[slots] = torch.nan
        problem.tensors["page_table"][sequence, ..., : first // 16] = -1
    problem.run("forward")
    problem.judge("forward", expected)


@over_backends(prefixes=ONE_ENGINE)
def test_stale_workspace(backend):
    problem = judged(MIX, backend)
    place = problem.workspaces["forward"]
    problem.buffers[place.buffer].view(place).random_(0, 3)
    problem.run_again("forward")


# ---- Batch invariance ----


def slots_of(side, sequence, device):
    return torch.from_numpy(side.index([sequence], 0, side.lengths[sequence])[0]).to(device)


def rows_of(problem, name, sequence):
    """The index of a sequence's tokens in a tensor."""
    side = problem.keys if name in ("k", "v") else problem.rows
    slots = slots_of(side, sequence, problem.backend.device)
    return slots // side.shape[1], slots % side.shape[1]


def companies(queries, keys):
    """Batches of every form that hold a sequence of these lengths, and its place in each."""
    yield {"q": queries, "kv": keys}, 0
    yield {"q": queries, "kv": Paged((5, keys, 1500), 7)}, 1
    yield {"q": Padded(queries + 9, (queries, 2)), "kv": Padded(keys + 300, (keys, keys + 300))}, 0
    yield {"q": Packed((30, 1, queries), spare=600), "kv": Paged((40, 300, keys), 64), "hints": (1, 0)}, 2
    yield {"q": Packed((1, queries, 1, 1)), "kv": Paged((1, keys, 0, 9)), "views": {"all": View("bhsd")}}, 1


def invariant_lengths(backend):
    return [(1, 1100), (3, 300), (21, 300), *([(1, 20000), (700, 1500)] if backend.marker == "gpu" else [])]


@over_backends("queries keys", invariant_lengths, ("gpu-hopper", *ONE_ENGINE, HOST))
def test_a_sequence_has_the_same_bits_in_any_company(backend, queries, keys):
    options = Case(heads=4, heads_kv=1, causal=True, sinks=True, batch_invariant=True, backward=False)
    alone = None
    for shape, place in companies(queries, keys):
        problem = Problem(options.but(**shape), backend)
        alone = alone or problem
        problem.tensors["sinks"].copy_(alone.tensors["sinks"])
        for name in "qkv":
            problem.tensors[name][rows_of(problem, name, place)] = alone.tensors[name][rows_of(alone, name, 0)]
        problem.run("forward")
        for name in ("o", "lse"):
            ours, theirs = (bits(p.tensors[name])[rows_of(p, name, at)] for p, at in ((problem, place), (alone, 0)))
            assert torch.equal(ours, theirs), f"{name} differs in {shape}"
    alone.judge("forward", alone.expect(("forward",)))


# ---- Graphs and the example ----


def step_of(queries, keys, seed):
    """Tensors of the same shapes, whatever the lengths."""
    pages = Paged(keys)
    q = Packed(queries, spare=200 - sum(queries))
    return STEP.but(q=q, kv=pages.but(spare=700 - sum(pages.pages)), hints=(64, 0), seed=seed, left=3000)


@over_backends(prefixes=("gpu-hopper", "gpu-mma"))
def test_one_graph_serves_every_step(backend):
    captured, graph = Problem(step_of((1, 1, 1), (9000, 0, 0), 0), backend), torch.cuda.CUDAGraph()
    captured.prepare("forward")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        captured.launch("forward")
        graph.capture_end()
    steps = (
        ((64, 64, 64), (64, 64, 64)),
        ((1, 130, 1), (65, 194, 65)),
        ((1, 1, 1), (66, 8000, 3000)),
        ((0, 4, 0), (0, 8004, 0)),
        ((0, 0, 0), (0, 0, 0)),
        ((1, 1, 1), (1, 17, 9000)),
    )
    for seed, lengths in enumerate(steps, 1):
        fresh = Problem(step_of(*lengths, seed), backend)
        for name in ("q", "k", "v", "cu_seqlens_q", "seqlens_kv"):
            captured.tensors[name].copy_(fresh.tensors[name])
        used = max(fresh.case.kv.pages)
        captured.tensors["page_table"][..., :used] = fresh.tensors["page_table"][..., :used]
        captured.clear("forward")
        graph.replay()
        for name in ("o", "lse"):
            fresh.tensors[name].copy_(captured.tensors[name])
        fresh.judge("forward", fresh.expect(("forward",)))


def run_example(program, engines):
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines()[-1] in [f"115 steps on the {name} engine; 0 values are wrong" for name in engines]


def test_generation_example():
    run_example(BUILD / "examples/generate", ["cpu"])


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc, to find the CUDA runtime")
def test_generation_example_on_a_gpu(tmp_path):
    shutil.copy(BUILD / "libregard.so", tmp_path / "libregard.so.0")
    flags = ["-DUSE_CUDA", f"-I{ROOT}/include", f"-L{tmp_path}", "-l:libregard.so.0", f"-Xlinker=-rpath={tmp_path}"]
    subprocess.run(["nvcc", ROOT / "examples/generate.c", *flags, "-o", tmp_path / "generate"], check=True)
    run_example(tmp_path / "generate", ["hopper", "mma", "blackwell"])


# ---- What is declined ----


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dropout": 0.1}, "does not support dropout"),
        ({"views": {"k": View(offset=1)}}, "the layout of k is strided"),
        ({"kv_dtype": "e4m3", "dim": 40, "views": {"k": View(gap=8), "v": View(gap=8)}}, "multiples of 16"),
    ],
)
def test_a_cache_that_the_kernels_cannot_read_is_declined_by_name(changes, reason):
    route = BACKENDS["sim-mma-80"].routes(STEP.but(**changes))["forward"]
    assert not route.engine
    assert reason in route.text.decode()
