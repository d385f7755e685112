"""Processes for running another library's tests, any of which may crash or cost its process the GPU."""

import multiprocessing
import multiprocessing.connection
import os
import time

import torch

CONTEXT = multiprocessing.get_context("fork")
USUAL_JOBS = min(16, len(os.sched_getaffinity(0)))
KEPT_BYTES = 1 << 30  # of the GPU's memory, by a process between its cases


def take_next(counter):
    with counter.get_lock():
        index, counter.value = counter.value, counter.value + 1
    return index


def with_room(run):
    """Runs a case again if memory ran out, since the other processes may have been on large cases too."""
    result = run()
    if "OutOfMemoryError" not in result.get("kind", ""):
        return result
    torch.cuda.empty_cache()
    time.sleep(1)
    return run()


def settle_gpu():
    """Raises if a case has cost the process its GPU."""
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > KEPT_BYTES:
        torch.cuda.empty_cache()


def run_workers(work, arguments, jobs, seconds):
    """Replaces each process that ends with an error. Returns the ids of those that were stopped when time ran out."""
    deadline, workers = time.monotonic() + seconds, {}

    def start():
        worker = CONTEXT.Process(target=work, args=arguments, daemon=True)
        worker.start()
        workers[worker.sentinel] = worker

    for _ in range(jobs):
        start()
    while workers and time.monotonic() < deadline:
        for sentinel in multiprocessing.connection.wait(list(workers), deadline - time.monotonic()):
            worker = workers.pop(sentinel)
            worker.join()
            if worker.exitcode:
                start()
    for worker in workers.values():
        worker.kill()
    return {worker.pid for worker in workers.values()}
