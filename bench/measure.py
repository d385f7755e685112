"""The method: capture each contender's call, check that the results agree, then time the graphs in turns."""

import random
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bench.contenders import Call
from bench.problem import Problem, difference
from bench.results import DECLINED, FAILED, MEASURED, WRONG, Limits, Outcome

FLUSH_BYTES = 256 << 20
WARM_UP_ROUNDS = 2
NOTE_LENGTH = 400
PRODUCT_SIZE = 8192

Replay = Callable[[], object]


class Timer(Protocol):
    device: str

    def name(self) -> str: ...

    def memory(self) -> int:
        """The device's free bytes."""

    def limits(self) -> Limits | None: ...

    def capture(self, run: Callable[[], Sequence[Tensor]]) -> tuple[Replay, Sequence[Tensor]]:
        """Returns a function that repeats the work of `run`, and the tensors that it writes."""

    def time(self, replays: Sequence[Replay]) -> list[float]:
        """Runs them in order, each on a cold cache, and returns their microseconds."""

    def synchronize(self) -> None:
        """Raises if the device is lost to this process."""

    def release(self) -> None:
        """Leaves the device's memory to the other processes."""


class GraphTimer:
    device = "cuda"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no CUDA GPU; without one, use --report or python -m bench.cpu")
        # Autograd runs a backward on its forward's stream, and the default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
        self._flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def limits(self) -> Limits:
        """The best of ten of cuBLAS's large products, and of ten copies."""

        def per_us(work: float, run: Callable[[], object]) -> float:
            return work / min(self.time([run] * 10))

        a, b = torch.randn(2, PRODUCT_SIZE, PRODUCT_SIZE, device="cuda", dtype=torch.bfloat16)
        flop, flop_fp8 = per_us(2 * PRODUCT_SIZE**3, lambda: a @ b.T), None
        if torch.cuda.get_device_capability() >= (8, 9):
            a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
            flop_fp8 = per_us(2 * PRODUCT_SIZE**3, lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype))
        source, target = torch.empty(2, 4 * FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        return Limits(flop, flop_fp8, per_us(2 * len(source), lambda: target.copy_(source)))

    def capture(self, run: Callable[[], Sequence[Tensor]]) -> tuple[Replay, Sequence[Tensor]]:
        run()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="relaxed"):
            results = run()
        return graph.replay, results

    def time(self, replays: Sequence[Replay]) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in replays]
        # A head start for the host, so that no pair of events ever includes a wait for its launch.
        for _ in range(8):
            self._flush.zero_()
        for replay, (start, end) in zip(replays, events, strict=True):
            self._flush.zero_()
            start.record()
            replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.empty_cache()


def outcome_of(error: Exception) -> Outcome:
    text = " ".join(str(error).split())[:NOTE_LENGTH]
    if isinstance(error, NotImplementedError):
        return Outcome(DECLINED, note=text)
    return Outcome(FAILED, note=f"{type(error).__name__}: {text}")


class Checker:
    """Holds each result against the formula on one head, and in whole against the first result that passed."""

    def __init__(self, problem: Problem, pass_: str) -> None:
        self._problem, self._pass = problem, pass_
        self._first: tuple[str, list[Tensor]] | None = None

    def complaint(self, name: str, call: Call, replay: Replay, outputs: Sequence[Tensor]) -> str:
        def results() -> list[Tensor]:
            for output in outputs:
                output.fill_(torch.nan)  # only what the replay itself writes may pass
            replay()
            return [output.float() / call.scale for output in outputs]

        ours, tolerance = results(), self._problem.tolerance(self._pass)
        if not all(bool(result.isfinite().all()) for result in ours):
            return "the result is not finite"
        if (error := self._problem.error(self._pass, ours)) > tolerance:
            return f"differs from the formula by {error:.2g}"
        if self._first and (error := difference(ours, self._first[1])) > tolerance:
            return f"differs from {self._first[0]} by {error:.2g}"
        if self._pass == "bwd-det" and not all(map(torch.equal, ours, results())):
            return "two runs give different bits"
        self._first = self._first or (name, ours)
        return ""


class Entry(NamedTuple):
    """A contender that is ready to be timed."""

    call: Call  # keeps the graph's tensors alive
    replay: Replay
    complaint: str


def race(entries: Mapping[str, Entry], timer: Timer, rounds: int) -> dict[str, Outcome]:
    shuffler = random.Random(0)
    turns = [name for _ in range(WARM_UP_ROUNDS + rounds) for name in shuffler.sample(list(entries), len(entries))]
    times = list(zip(turns, timer.time([entries[name].replay for name in turns]), strict=True))
    outcomes = {}
    for name, (call, _, complaint) in entries.items():
        us = median([us for turn, us in times if turn == name][WARM_UP_ROUNDS:])
        outcomes[name] = Outcome(WRONG, us, complaint) if complaint else Outcome(MEASURED, us, call.note)
    return outcomes
