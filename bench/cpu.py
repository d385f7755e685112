"""The cpu engine against torch's fused CPU attention. docs/reference/performance.md gives the method."""

import argparse
import math
import multiprocessing
import random
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import regard
from bench.arguments import positive

Call = Callable[[], Sequence[Tensor]]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SGEMM_SIDE = 1536
WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class Row:
    heads: int
    heads_kv: int
    seq_q: int
    seq_kv: int
    dim: int
    causal: bool = False
    left: int | None = None
    batch: int = 1

    @property
    def is_decode(self) -> bool:
        return self.seq_q == 1

    @property
    def pairs(self) -> int:
        """The unmasked pairs of a query and a key."""
        reach = self.seq_kv if self.left is None else self.left + 1
        keys = (min(row + 1, reach) if self.causal else self.seq_kv for row in range(self.seq_q))
        return self.batch * self.heads * sum(keys)


ROWS = {
    "dense": Row(8, 8, 1024, 1024, 64),
    "causal": Row(8, 8, 2048, 2048, 128, causal=True),
    "window": Row(8, 8, 4096, 4096, 64, causal=True, left=511),
    "decode": Row(32, 8, 1, 8192, 128),
}


@dataclass(frozen=True)
class Settings:
    dtype: str
    layout: str
    rounds: int
    threads: int


class Inputs:
    """[batch, head, token, dim] views. Every contender reads this same memory."""

    def __init__(self, row: Row, settings: Settings) -> None:
        def normal(heads: int, tokens: int) -> Tensor:
            dtype = DTYPES[settings.dtype]
            if settings.layout == "bhsd":
                return torch.randn(row.batch, heads, tokens, row.dim, dtype=dtype)
            return torch.randn(row.batch, tokens, heads, row.dim, dtype=dtype).transpose(1, 2)

        self.row = row
        self.q, self.d_o = normal(row.heads, row.seq_q), normal(row.heads, row.seq_q)
        self.k, self.v = normal(row.heads_kv, row.seq_kv), normal(row.heads_kv, row.seq_kv)

    def call(self, attend: Callable[[Tensor, Tensor, Tensor], Tensor], backward: bool) -> Call:
        if not backward:
            return lambda: [attend(self.q, self.k, self.v)]
        leaves = [tensor.detach().requires_grad_() for tensor in (self.q, self.k, self.v)]
        return lambda: torch.autograd.grad(attend(*leaves), leaves, self.d_o)

    def by_regard(self, backward: bool) -> Call:
        def attend(*bhsd: Tensor) -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in bhsd)
            o = regard.attention(q, k, v, causal=self.row.causal, window=(self.row.left, None), engine="cpu")
            return o.transpose(1, 2)

        return self.call(attend, backward)

    def by_torch(self, backward: bool) -> Call:
        row, mask = self.row, None
        if row.left is not None:
            mask = torch.ones(row.seq_q, row.seq_kv, dtype=torch.bool).tril().triu(-row.left)
        causal, grouped = row.causal and mask is None, row.heads != row.heads_kv
        return self.call(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped),
            backward,
        )

    def by_torch_folded(self) -> Call:
        """Each group's heads become rows of one head, so that torch too reads K and V once."""
        folded = (self.row.batch, self.row.heads_kv, -1, self.row.dim)
        return self.call(
            lambda q, k, v: F.scaled_dot_product_attention(q.reshape(folded), k, v).reshape(q.shape), False
        )


def race(
    calls: Mapping[str, Call],
    rounds: int,
    warm_up: int = WARM_UP_ROUNDS,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The median seconds of each call. They take turns in shuffled order."""
    shuffler = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(warm_up + rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            start = clock()
            calls[name]()
            times[name].append(clock() - start)
    return {name: median(values[warm_up:]) for name, values in times.items()}


def check_agreement(calls: Mapping[str, Call]) -> None:
    ours = calls["regard"]()
    faults = []
    for name in sorted(calls.keys() - {"regard"}):
        for mine, theirs in zip(ours, calls[name](), strict=True):
            error = float((mine.float() - theirs.float()).norm() / theirs.float().norm())
            if not error <= max(8 * torch.finfo(mine.dtype).eps, 1e-5):
                faults.append(f"regard and {name} differ by {error:.2g}")
    if faults:
        raise RuntimeError("\n".join(faults))


def path_of(dtype: str) -> str:
    return regard.explain(*[torch.zeros(1, 1, 1, 1, dtype=DTYPES[dtype])] * 3, engine="cpu").variants[0]


def sgemm_calls() -> dict[str, Call]:
    """Which of torch's two libraries is the faster depends on the processor's maker."""
    square = torch.randn(SGEMM_SIDE, SGEMM_SIDE)
    product = torch.empty_like(square)
    calls: dict[str, Call] = {"BLAS": lambda: [torch.mm(square, square, out=product)]}
    if torch.backends.mkldnn.is_available():
        opaque = square.to_mkldnn()
        calls["oneDNN"] = lambda: [F.linear(opaque, opaque)]
    return calls


def read_calls(inputs: Inputs) -> dict[str, Call]:
    """Two ways to read each byte of K and V once, in the order of memory."""
    k, v = (tensor.as_strided([tensor.numel()], [1]).view(torch.float32) for tensor in (inputs.k, inputs.v))
    return {"sum": lambda: [k.sum(), v.sum()], "dot": lambda: [k.dot(v)]}


def measure_row(name: str, row: Row, settings: Settings, backward: bool) -> str:
    inputs = Inputs(row, settings)
    calls = {"regard": inputs.by_regard(backward), "torch": inputs.by_torch(backward)}
    if row.is_decode:
        calls["folded"] = inputs.by_torch_folded()
    yardsticks = read_calls(inputs) if row.is_decode else sgemm_calls()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        check_agreement(calls)
        seconds = race(calls | yardsticks, settings.rounds)
    ours, best = seconds["regard"], min(yardsticks, key=seconds.__getitem__)
    if row.is_decode:
        rate, limit = ((inputs.k.nbytes + inputs.v.nbytes) / each for each in (ours, seconds[best]))
    else:
        rate, limit = row.pairs * row.dim * (14 if backward else 4) / ours, 2 * SGEMM_SIDE**3 / seconds[best]

    def line(label: str, theirs: float) -> str:
        return (
            f"{label:16}{'fwd+bwd' if backward else 'fwd':8}{ours * 1e3:10.2f}{theirs * 1e3:10.2f}{theirs / ours:7.2f}"
        )

    share = (
        f"{rate / 1e9:6.1f} {'GB/s' if row.is_decode else 'GFLOP/s'}, {rate / limit:.0%} of {best}'s {limit / 1e9:.1f}"
    )
    folded = f"\n{line(f'{name}, folded', seconds['folded'])}" if row.is_decode else ""
    return f"{line(name, seconds['torch'])}  {share}{folded}"


def peak_bytes(row: Row, settings: Settings) -> int:
    """For a fresh process: how far the inputs, a forward and a backward raise its peak of resident memory."""
    torch.set_num_threads(settings.threads)
    Inputs(replace(row, seq_q=64, seq_kv=64), settings).by_regard(True)()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Inputs(row, settings).by_regard(True)()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def measure_scaling(row: Row, settings: Settings) -> str:
    rows = {"short": row, "long": replace(row, seq_q=10 * row.seq_q, seq_kv=10 * row.seq_kv)}
    megabytes = {}
    for name in rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            megabytes[name] = pool.submit(peak_bytes, rows[name], settings).result() / 1e6
    seconds = race(
        {name: Inputs(rows[name], settings).by_regard(True) for name in rows}, math.ceil(settings.rounds / 3)
    )
    lines = [f"{'tokens':>10}{'Mpairs':>10}{'fwd+bwd ms':>12}{'peak MB':>10}"]
    lines += [
        f"{at.seq_q:10}{at.pairs / 1e6:10.1f}{seconds[n] * 1e3:12.1f}{megabytes[n]:10.0f}" for n, at in rows.items()
    ]
    time_ratio, memory_ratio = (values["long"] / values["short"] for values in (seconds, megabytes))
    return "\n".join(
        [*lines, f"{'growth':>10}{rows['long'].pairs / row.pairs:10.1f}{time_ratio:12.1f}{memory_ratio:10.1f}"]
    )


def main() -> None:
    parts = [*ROWS, "scaling"]
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=parts, default=parts)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--layout", choices=("bshd", "bhsd"), default="bshd", help="the order of the axes in memory")
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    options = parser.parse_args()
    settings = Settings(options.dtype, options.layout, options.rounds, options.threads)
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)

    path = path_of(settings.dtype)
    print(f"{path} path, {settings.threads} threads, {settings.dtype}, {settings.layout}, torch {torch.__version__}\n")
    print(f"{'row':16}{'pass':8}{'regard ms':>10}{'torch ms':>10}{'lead':>7}  regard's rate")
    for name, row in ROWS.items():
        for backward in [False] if row.is_decode else [False, True]:
            if name in options.rows:
                print(measure_row(name, row, settings, backward), flush=True)
    if "scaling" in options.rows:
        print(f"\n{measure_scaling(ROWS['window'], settings)}")


if __name__ == "__main__":
    main()
