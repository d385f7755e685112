"""Spreads the rows over worker processes.

Nearly all of a run is compiling, which holds the GIL. So each core has a worker, which takes the next row and runs
every contender on it once. Prepared rows then take turns at being checked and timed, and while one is timed the other
workers are stopped. A contender that hangs, crashes or ruins its CUDA context costs its own cell and one worker, which
is replaced.
"""

import math
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from bench.results import FAILED, Outcome, Race
from bench.shapes import Job, Shape
from bench.workers import Setup, Task, Worker, WorkerLostError

WORKER_BYTES = 4 << 30  # of the device's memory, for a context and a row that is being prepared
DRAIN_SECONDS = 0.01  # for the kernels that stopped workers had launched

Result = tuple[Shape, str, dict[str, Outcome]]  # of one pass


def _new_kernels_first(jobs: Sequence[Job]) -> list[Job]:
    """Neighbouring rows tend to share kernels, which workers would all compile at once. Later they are cached."""
    met: Counter[object] = Counter()

    def repeats(job: Job) -> int:
        shape = job[0]
        layout = bool(shape.lengths), shape.page_size, shape.heads_q // shape.heads_kv, shape.pattern
        kind = shape.dtype, shape.dim_qk, shape.window_left < 0, shape.window_right < 0, layout
        met[kind] += 1
        return met[kind]

    return sorted(jobs, key=repeats)


class Schedule:
    def __init__(self, jobs: Sequence[Job], setup: Setup, workers: Sequence[Worker]) -> None:
        self._setup, self._workers = setup, workers
        self._queue = deque(Task(shape, list(passes)) for shape, passes in _new_kernels_first(jobs))
        self._tasks: dict[Worker, Task] = {}
        self._turns: deque[Worker] = deque()  # those with a prepared row; it is the first one's turn
        self._stopped: list[Worker] = []
        self._stopped_at = 0.0
        self._timed: list[tuple[float, Task]] = []  # each pass that has been timed, and when

    def __iter__(self) -> Iterator[Result]:
        while self._queue or self._tasks:
            for worker in self._workers:
                if self._queue and worker not in self._tasks:
                    self._tasks[worker] = self._queue.popleft()
                    worker.send("run", self._tasks[worker])
            active = [worker for worker in self._busy() if worker not in self._stopped]
            first = min(active, key=lambda worker: worker.deadline)
            ready = wait([worker.pipe for worker in active], max(0, first.deadline - time.monotonic()))
            worker = first if first.deadline < time.monotonic() else next((w for w in active if w.pipe in ready), first)
            try:
                yield from self._answer(worker)
            except WorkerLostError as error:
                yield from self._recover(worker, Outcome(FAILED, note=str(error)))

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.deadline < math.inf]

    def _answer(self, worker: Worker) -> Iterator[Result]:
        kind, value = worker.receive()
        task = self._tasks[worker]
        if kind == "prepared":
            self._turns.append(worker)
            if len(self._turns) == 1:
                worker.send("go")
        elif kind == "checked":
            self._stop_others()
            worker.send("go")
        elif kind == "timed":
            self._resume_others()
            pass_ = task.passes.pop(0)
            self._timed.append((time.monotonic(), Task(task.shape, [pass_], dict(task.untimed))))
            yield value[0], pass_, value[1]
        elif kind == "done":
            self._dismiss(worker)

    def _stop_others(self) -> None:
        self._stopped, self._stopped_at = self._busy(), time.monotonic()
        for worker in self._stopped:
            worker.signal(signal.SIGSTOP)
        if self._stopped:
            time.sleep(DRAIN_SECONDS)

    def _resume_others(self) -> None:
        for worker in self._stopped:
            worker.signal(signal.SIGCONT)
            worker.deadline += time.monotonic() - self._stopped_at
        self._stopped = []

    def _dismiss(self, worker: Worker) -> None:
        del self._tasks[worker]
        if worker in self._turns:  # a worker that waits is not watched, so this one had the turn
            self._turns.popleft()
            if self._turns:
                self._turns[0].send("go")

    def _recover(self, worker: Worker, failure: Outcome) -> Iterator[Result]:
        """Queues the rest of a lost worker's row, without what brought the worker down."""
        task, (culprit, pass_) = self._tasks[worker], worker.running
        self._resume_others()
        if worker.hung:  # perhaps in a kernel, which then shared the device with all that was timed meanwhile
            self._queue.extend(again for when, again in self._timed if when > worker.heard)
            self._timed = [(when, other) for when, other in self._timed if when <= worker.heard]
        self._dismiss(worker)
        if culprit:
            for lost in task.passes if pass_ == "fwd" else [pass_]:  # a backward runs the forward first
                task.untimed[culprit, lost] = failure
        elif task.passes:
            pass_ = task.passes.pop(0)
            yield (
                task.shape,
                pass_,
                {name: task.untimed.get((name, pass_), failure) for name in self._setup.names(task.shape)},
            )
        if task.passes:
            self._queue.appendleft(task)


def run_jobs(jobs: Sequence[Job], setup: Setup, count: int | None = None) -> Generator[tuple[Shape, Race], None, None]:
    """Yields each race as it ends, on `count` workers. One that comes twice was timed again, and the later stands.

    Raises WorkerLostError only if the device cannot be used at all.
    """
    workers = [Worker(setup)]
    try:
        device, memory = workers[0].call("describe")
        limits = None
        with suppress(WorkerLostError):  # as on a card with too little memory: the report then lacks that column
            limits = workers[0].call("limits")
        count = count or min(len(os.sched_getaffinity(0)), memory // WORKER_BYTES)
        workers += [Worker(setup) for _ in range(count - 1)]
        for shape, pass_, outcomes in Schedule(jobs, setup, workers):
            if limits and (least := limits.least_time(shape, pass_)):
                outcomes["limit"] = least
            yield shape, Race(shape.suite, shape.name, pass_, shape.dtype, device, outcomes)
    finally:
        for worker in workers:
            worker.signal(signal.SIGKILL)  # all at once, since closing a context takes a while
        for worker in workers:
            worker.stop()
