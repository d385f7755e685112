"""What all tests share: the markers, the build's Python package, care for the GPU, and the count of problems served."""

import collections
import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.harness.backends import BACKENDS, Unavailable, served
from tests.harness.binding import BUILD

GPU_TEST_SECONDS = 120
KEPT_GPU_BYTES = 2**30
MARKERS = (
    "gpu: needs a real GPU",
    "sim: runs GPU kernels on the simulator",
    "memcheck: the sample that runs under compute-sanitizer",
)
collect_ignore = ["vllm"]  # it has an environment of its own: make test-vllm
totals = collections.Counter()
gpu_is_lost = False

if (BUILD / "python").is_dir():
    sys.path.insert(0, str(BUILD / "python"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")]))


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if hasattr(config, "workerinput"):
        os.environ["REGARD_TEST_TRAIL"] = config.workerinput["trail"]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Gives each worker a file in which it notes the problem that it is running."""
    descriptor, node.workerinput["trail"] = tempfile.mkstemp(prefix="regard-trail-")
    os.close(descriptor)
    node.config.add_cleanup(Path(node.workerinput["trail"]).unlink)


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report):
    if last := Path(report.node.workerinput["trail"]).read_text():
        report.longrepr += f"\nIt hung, crashed or lost the GPU. Its last problem:\n  again: {last}"


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    try:
        if on_gpu:
            BACKENDS["gpu-mma"].open()
        # A signal cannot interrupt a wait for a hung kernel, so the timeout ends the whole worker.
        mark = pytest.mark.timeout(GPU_TEST_SECONDS, method="thread")
    except Unavailable as reason:
        mark = pytest.mark.skip(reason=str(reason))
    for item in on_gpu:
        item.add_marker(mark)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    global gpu_is_lost
    report = yield
    if call.when == "call":
        report.served = [(*key, count) for key, count in served.items()]
        served.clear()
        if report.failed and item.get_closest_marker("gpu"):
            try:
                importlib.import_module("torch").cuda.synchronize()
            except RuntimeError:
                gpu_is_lost = True
    return report


def pytest_runtest_setup(item):
    """After a kernel has faulted, every CUDA call of the process fails. xdist replaces a worker that ends."""
    if gpu_is_lost and hasattr(item.config, "workerinput"):
        os._exit(1)
    if gpu_is_lost:
        pytest.exit("a kernel faulted, and this process has lost the GPU", 1)


def pytest_runtest_teardown(item):
    """Workers share one GPU, so none may keep the memory of its largest test."""
    torch = sys.modules.get("torch")
    if torch and item.get_closest_marker("gpu") and not gpu_is_lost and torch.cuda.memory_reserved() > KEPT_GPU_BYTES:
        gc.collect()
        torch.cuda.empty_cache()


def pytest_runtest_logreport(report):
    for backend, which, count in getattr(report, "served", ()):
        totals[backend, which] += count


def pytest_terminal_summary(terminalreporter):
    if totals:
        terminalreporter.section("problems served within the accuracy rule")
    for name in sorted({backend for backend, _ in totals}):
        terminalreporter.line(f"{name:12} {totals[name, 'forward']:5} forward {totals[name, 'backward']:5} backward")
