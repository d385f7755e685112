"""The cpu engine's lead over torch's attention, on four common shapes and on a random sweep."""

import argparse
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import regard
from bench.arguments import positive
from bench.cpu import Inputs, Row, Settings, check_agreement, path_of, race

TABLE = (
    Row(12, 12, 512, 512, 64, batch=16),
    Row(12, 12, 197, 197, 64),
    Row(32, 8, 2048, 2048, 128, causal=True),
    Row(32, 8, 1, 4096, 128, batch=4),
)
MOST_ROUNDS = 50
SWEEP_FLOPS = (2e8, 6e9)  # of the forward
MOST_KV_ELEMENTS = 2**23
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


@dataclass(frozen=True)
class Result:
    row: Row
    backward: bool
    ours: float
    theirs: float

    @property
    def lead(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        row = self.row
        shape = f"B{row.batch} H{row.heads}/{row.heads_kv} S{row.seq_q}:{row.seq_kv} D{row.dim}"
        return (
            f"  {shape + ' causal' * row.causal:38}{'fwd+bwd' if self.backward else 'fwd':8}"
            f"{self.ours * 1e3:10.2f}{self.theirs * 1e3:10.2f}{self.lead:7.2f}"
        )


def measure(row: Row, backward: bool, settings: Settings, seconds: float, clock: Callable[[], float]) -> Result:
    """Both get the same arguments, as under the switch. The check of their results warms them up."""
    inputs = Inputs(row, settings)
    functions = {"regard": regard.scaled_dot_product_attention, "torch": F.scaled_dot_product_attention}
    options: dict[str, Any] = {"is_causal": row.causal, "enable_gqa": row.heads != row.heads_kv}
    calls = {name: inputs.call(partial(function, **options), backward) for name, function in functions.items()}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        start = time.perf_counter()
        check_agreement(calls)
        rounds = min(max(int(seconds / (time.perf_counter() - start)), settings.rounds), MOST_ROUNDS)
        times = race(calls, rounds, warm_up=0, clock=clock)
    return Result(row, backward, times["regard"], times["torch"])


def draw_row(rng: random.Random) -> Row:
    """Self-attention, cross-attention or decode."""

    def length(least: int, most: int) -> int:
        return round(math.exp(rng.uniform(math.log(least), math.log(most))))

    heads_kv, group = rng.choice((1, 2, 4, 8, 8, 12, 16)), rng.choice((1, 1, 1, 2, 4, 8))
    kind, keys = rng.choice(("self", "causal", "self", "causal", "cross", "decode")), length(32, 4096)
    queries = {"cross": length(8, 4096), "decode": 1}.get(kind, keys)
    dim, batch = rng.choice((32, 40, 64, 64, 64, 80, 96, 128, 128, 256)), length(1, 32)
    return Row(heads_kv * group, heads_kv, queries, keys, dim, causal=kind == "causal", batch=batch)


def sweep(seed: int, count: int) -> Iterator[tuple[Row, bool]]:
    """Problems, and whether each includes the backward."""
    rng = random.Random(seed)
    while count:
        row = draw_row(rng)
        flops = 4 * row.pairs * row.dim * (8 if row.is_decode else 1)
        elements = row.batch * row.dim * max(row.heads_kv * row.seq_kv, row.heads * row.seq_q)
        if SWEEP_FLOPS[0] <= flops <= SWEEP_FLOPS[1] and elements <= MOST_KV_ELEMENTS and row.heads <= 64:
            count -= 1
            yield row, not row.is_decode and rng.random() < 0.4


def summary(results: list[Result]) -> str:
    leads = [result.lead for result in results]
    return f"least {min(leads):.2f}, geometric mean {geometric_mean(leads):.2f}, of {len(leads)}" if leads else "none"


def report(problems: list[tuple[Row, bool]], run: Callable[[Row, bool], Result]) -> list[Result]:
    results = []
    for problem in problems:
        results.append(run(*problem))
        print(results[-1], flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu_leads", description=__doc__)
    parser.add_argument("--threads", type=positive, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--dtypes", choices=("bf16", "fp32", "fp16"), nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--parts", choices=("table", "sweep"), nargs="+", default=["table", "sweep"])
    parser.add_argument("--problems", type=positive, default=24, help="of the sweep")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the sweep; fresh by default")
    parser.add_argument("--rounds", type=positive, default=3, help="the least")
    parser.add_argument("--seconds", type=float, default=0.4, help="for more rounds of a row; a quarter in the sweep")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")
    options = parser.parse_args()
    torch.manual_seed(0)

    print(f"torch {torch.__version__}, {options.clock} time. Columns: Regard's ms, torch's ms, lead.")
    for threads in options.threads:
        torch.set_num_threads(threads)
        for dtype in options.dtypes:
            settings = Settings(dtype, "bshd", options.rounds, threads)
            run = partial(measure, settings=settings, clock=CLOCKS[options.clock])
            title = f"{dtype}, {threads} threads, {path_of(dtype)} path"
            for backward in (False, True) if "table" in options.parts else ():
                rows = [(row, backward) for row in TABLE if not (backward and row.is_decode)]
                results = report(rows, partial(run, seconds=options.seconds))
                print(f"{title}, table, {'fwd+bwd' if backward else 'fwd'}: {summary(results)}")
            if "sweep" in options.parts:
                results = report(list(sweep(options.seed, options.problems)), partial(run, seconds=options.seconds / 4))
                slow = [result for result in results if result.ours > 1e-3]
                print(f"{title}, sweep {options.seed}: {summary(results)}; over 1 ms: {summary(slow)}")


if __name__ == "__main__":
    main()
