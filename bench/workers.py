"""A worker process, which prepares, checks and times one row at a time. schedule.py says when."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import torch

# A process's first backward imports this, which takes seconds. Forked workers inherit it.
import torch.fx.experimental.symbolic_shapes

from bench.contenders import Call, Contender
from bench.measure import Checker, Entry, Timer, outcome_of, race
from bench.problem import Problem
from bench.results import Limits, Outcome
from bench.shapes import Shape

SLOW_COMPILERS = 10  # times the timeout: nvcc and torch.compile take minutes
TINY = Shape("", "", ("fwd", "bwd"), "bf16", 1, 2, 1, 64, 64, 64, 64, 8, 0)


@dataclass(frozen=True)
class Setup:
    timer: Callable[[], Timer]
    contenders: Mapping[str, Callable[[], Contender]]  # the first that is right is what the others are compared with
    rounds: int
    timeout: float  # seconds for any one step

    def names(self, shape: Shape) -> list[str]:
        """A variation adds `plain`: Regard on the row that it varies, timed in the same turns."""
        return [*self.contenders, "plain"] if shape.origin else list(self.contenders)


@dataclass
class Task:
    """A row, its passes that are still to time, and the contenders that will have no time, by name and pass."""

    shape: Shape
    passes: list[str]
    untimed: dict[tuple[str, str], Outcome] = field(default_factory=dict)


class WorkerLostError(RuntimeError):
    """The worker crashed, hung or lost the device, and has been ended."""


class Server:
    """The worker's side. Each request ends with the message "done" or "lost". Before that, `run` sends:

    - "running", with whose code runs next, so that a hang or a crash can be laid at the right door;
    - "prepared", and waits for its turn, since one row at a time may fill the device's memory;
    - for each pass "checked", waits until the other workers are still, and sends "timed".
    """

    def __init__(self, setup: Setup, pipe: Connection) -> None:
        self._setup, self._pipe = setup, pipe
        self._timer = setup.timer()
        self._contenders: dict[str, Contender] = {}
        tiny = Problem(TINY, self._timer.device)  # loads the check's kernels now, and not during a turn
        tiny.error("bwd", (tiny.q, tiny.k, tiny.v))

    def describe(self) -> tuple[str, int]:
        return self._timer.name(), self._timer.memory()

    def limits(self) -> Limits | None:
        limits = self._timer.limits()
        self._timer.release()
        return limits

    def run(self, task: Task) -> None:
        self._run(task)
        self._timer.release()

    def _run(self, task: Task) -> None:
        problem = cache(lambda shape: Problem(shape, self._timer.device))
        counted = problem(task.shape).counted()
        for name in self._setup.names(task.shape):
            for pass_ in task.passes:
                if (name, pass_) not in task.untimed:
                    self._prepare(task, name, problem(task.shape.asked_of(name)), pass_)
        self._ask("prepared")
        for pass_ in task.passes:
            outcomes = self._race(task, problem, pass_)
            outcomes |= {name: outcome for (name, which), outcome in task.untimed.items() if which == pass_}
            self._pipe.send(("timed", (counted, outcomes)))

    def _prepare(self, task: Task, name: str, problem: Problem, pass_: str) -> None:
        slow = name == "flashinfer" or task.shape.flexible
        self._announce(name, pass_, SLOW_COMPILERS if slow else 1)
        try:
            self._bind(name, problem, pass_).run()
        except torch.OutOfMemoryError:  # there may be more in the row's turn
            pass
        except Exception as error:
            task.untimed[name, pass_] = outcome_of(error)
        self._timer.synchronize()
        self._timer.release()

    def _race(self, task: Task, problem: Callable[[Shape], Problem], pass_: str) -> dict[str, Outcome]:
        """An error here ends the worker, since a capture that fails can spoil the next."""
        checker = cache(lambda shape: Checker(problem(shape), pass_))
        entries = {}
        for name in self._setup.names(task.shape):
            if (name, pass_) not in task.untimed:
                self._announce(name, pass_)
                asked = task.shape.asked_of(name)
                call = self._bind(name, problem(asked), pass_)
                replay, outputs = self._timer.capture(call.run)
                entries[name] = Entry(call, replay, checker(asked).complaint(name, call, replay, outputs))
                self._timer.synchronize()
        self._announce("", pass_)
        self._ask("checked")
        return race(entries, self._timer, self._setup.rounds)

    def _bind(self, name: str, problem: Problem, pass_: str) -> Call:
        if name not in self._contenders:
            self._contenders[name] = self._setup.contenders["regard" if name == "plain" else name]()
        return self._contenders[name].bind(problem, pass_)

    def _announce(self, name: str, pass_: str, patience: int = 1) -> None:
        self._pipe.send(("running", (name, pass_, patience)))

    def _ask(self, message: str) -> None:
        self._pipe.send((message, None))
        self._pipe.recv()


def _serve(setup: Setup, pipe: Connection, parent_end: Connection) -> None:
    parent_end.close()  # so that the worker ends when its parent does
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    try:
        server = Server(setup, pipe)
        while True:
            method, arguments = pipe.recv()
            pipe.send(("done", getattr(server, method)(*arguments)))
    except Exception as error:
        with suppress(OSError):
            pipe.send(("lost", outcome_of(error).note))


class Worker:
    """The parent's side. The parent never touches CUDA, so it can fork, and torch is imported only once."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process: multiprocessing.process.BaseProcess | None = None
        self.running = "", ""  # a contender and a pass
        self.hung = False
        self.heard = 0.0  # the time of the last message either way
        self.deadline = math.inf  # for the next message; infinite while the worker waits for the parent

    def send(self, method: str, *arguments: Any) -> None:
        """Makes a request, or answers a worker that waits. A process is started if there is none."""
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self.pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._setup, theirs, self.pipe), daemon=True)
            self._process.start()
            theirs.close()
        self.running = "", ""
        self._expect(1)
        with suppress(BrokenPipeError):  # receive() finds out why
            self.pipe.send((method, arguments))

    def receive(self) -> tuple[str, Any]:
        """The next message, or WorkerLostError."""
        value: Any
        self.hung = not self.pipe.poll(max(0, self.deadline - time.monotonic()))
        if self.hung:
            kind, value = "lost", f"no answer in {self._patience:g} s"
        else:
            try:
                kind, value = self.pipe.recv()
            except (EOFError, ConnectionResetError):
                kind, value = "lost", "the process crashed"
        if kind == "lost":
            self.stop()
            raise WorkerLostError(value)
        if kind == "running":
            self.running = value[:2]
        self._expect(value[2] if kind == "running" else 1 if kind == "timed" else math.inf)
        return kind, value

    def call(self, method: str) -> Any:
        self.send(method)
        return self.receive()[1]

    def signal(self, number: int) -> None:
        if self._process is not None and self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def stop(self) -> None:
        self.deadline = math.inf
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.pipe.close()
            self._process = None

    def _expect(self, timeouts: float) -> None:
        self.heard, self._patience = time.monotonic(), timeouts * self._setup.timeout
        self.deadline = self.heard + self._patience
