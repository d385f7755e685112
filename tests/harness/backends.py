"""The ways to run an engine, and what each engine must serve."""

import collections
import ctypes
import functools
import os
import runpy
import shutil
import tempfile
from unittest import mock

from tests.harness import binding
from tests.harness.layout import describe, lay_out
from tests.harness.random_cases import Size
from tests.harness.support import PROMISES, promises

SCHEDULES = ("random", "latest", "random", "earliest", "latest")  # when simulated asynchronous work completes

# Best first, with the flags that each needs in /proc/cpuinfo.
CPU_PATHS = {
    "amx": {"amx_bf16", "amx_tile", "avx512_bf16"},
    "avx512bf16": {"avx512_bf16"},
    "avx512": {"avx512f"},
    "avx2": {"avx2", "fma", "f16c"},
    "neonbf16": {"asimd", "bf16"},
    "neon": {"asimd"},
    "plain": set(),
}
BF16_PATHS = {"amx": "avx512", "avx512bf16": "avx512", "neonbf16": "neon"}  # and what runs the other dtypes

served = collections.Counter()  # problems that passed, by (backend, pass)


class Unavailable(Exception):
    """This machine cannot run the backend."""


@functools.cache
def shared_library():
    """It compiles with the Python package's NVRTC, so that the two share the kernel cache."""
    library = binding.Library()
    for folder in runpy.run_path(binding.ROOT / "python/regard/_nvrtc.py")["nvrtc_folders"]():
        library.call("add_nvrtc_folder", os.fsencode(folder))
    return library


class Backend:
    device = "cpu"  # where torch keeps the tensors
    device_type = binding.CPU
    target = 0
    multiprocessors = 132  # the most for which problems are drawn
    marker = None
    runner = "tests.harness"  # the module that runs a case again
    size = Size(short=150, long=(385, 600), work=2**22)

    def __init__(self, name, engine):
        self.name, self.engine = name, engine
        self.fields = {"device_type": self.device_type, "engine": engine.encode()}

    def __repr__(self):
        return self.name

    @property
    def library(self):
        return shared_library()

    def open(self):
        """Raises Unavailable."""

    def must_serve(self, case, which):
        return promises(self.engine, self.target, case, which)

    def serves(self, case, which):
        """Whether the engine must serve this pass, or says that it does."""
        try:
            return self.must_serve(case, which) or bool(self.routes(case)[which].engine)
        except binding.RegardError:
            return True  # running the case then reports it

    @functools.cached_property
    def support(self):
        """What random problems draw from."""
        return PROMISES[self.engine].widened(lambda case: self.serves(case, "forward"))

    def routes(self, case):
        """What the library says of each pass, with the engine pinned."""
        case = case.as_planned
        problem, args = describe(case, lay_out(case), target=self.target, **self.fields)
        return {which: shared_library().explain(problem, args[which]) for which in args}

    def plan(self, problem, args):
        plan = binding.Plan(self.library, problem, args)
        assert plan.engine == self.engine, f"{plan.engine} took a problem that was pinned to {self.engine}"
        return plan

    def build_mask(self, args):
        self.library.call("build_mask", ctypes.byref(args))

    def stream(self):
        return None

    def watch(self, launch, buffers, seed):
        """Runs `launch` to its end, and returns the faults that the backend saw."""
        launch()
        return []


class Cpu(Backend):
    size = Size(short=200, long=(385, 900), work=2**25)

    def __init__(self, path):
        super().__init__(f"cpu-{path}", "cpu")
        self.path = path

    def open(self):
        with open("/proc/cpuinfo") as info:
            present = set(info.read().split())
        if not CPU_PATHS[self.path] <= present:
            raise Unavailable(f"this CPU has no {self.path}")

    def plan(self, problem, args):
        with mock.patch.dict(os.environ, REGARD_CPU_PATH=self.path):
            return super().plan(problem, args)


class Gpu(Backend):
    device, device_type, marker = "cuda", binding.CUDA, "gpu"
    size = Size(short=450, long=(512, 1700), work=2**31, crowd=4 * 132)

    @functools.cached_property
    def present_target(self):
        try:
            return self.library.device_info().target
        except binding.RegardError:
            return None

    @functools.cached_property
    def target(self):
        """With no GPU, problems can still be drawn and routed for an H100."""
        return self.present_target or 90

    def open(self):
        if not self.present_target:
            raise Unavailable("needs a GPU: make test-gpu")
        if self.engine == "hopper" and self.target != 90:
            raise Unavailable("needs a Hopper GPU")

    def stream(self):
        import torch

        return torch.cuda.current_stream().cuda_stream

    def watch(self, launch, buffers, seed):
        import torch

        launch()
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise AssertionError(f"the GPU faulted: {str(error).splitlines()[0]}") from None
        return []


class Simulated(Backend):
    device_type, marker = binding.CUDA, "sim"
    multiprocessors = 3
    size = Size(short=260, long=(400, 640), work=2**25)

    def __init__(self, name, engine, target):
        super().__init__(name, engine)
        self.target = target

    @functools.cached_property
    def library(self):
        """A library keeps the first driver that it opens, and what it learnt of the device, so this is a copy."""
        with tempfile.TemporaryDirectory() as folder:
            return binding.Library(ctypes.CDLL(shutil.copy(binding.BUILD / "libregard.so", folder)))

    def plan(self, problem, args):
        from tests.sim import simulator

        simulator.pose(self.target, self.multiprocessors)
        with mock.patch.dict(os.environ, simulator.environment()):
            return super().plan(problem, args)

    def build_mask(self, args):
        from tests.sim import simulator

        with mock.patch.dict(os.environ, simulator.environment()):
            super().build_mask(args)

    def watch(self, launch, buffers, seed):
        from tests.sim import simulator

        simulator.pose(self.target, self.multiprocessors)
        simulator.seed(seed, SCHEDULES[seed % len(SCHEDULES)])
        simulator.clear()
        for name, buffer in buffers.items():
            simulator.register(buffer.address, buffer.size, name)
        try:
            launch()
        except binding.RegardError as error:
            return [simulator.last_fault() or str(error)]
        finally:
            simulator.clear()
        return []


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("reference", "reference"),
        *(Cpu(path) for path in CPU_PATHS),
        Gpu("gpu-hopper", "hopper"),
        Gpu("gpu-mma", "mma"),
        Simulated("sim-hopper", "hopper", 90),
        Simulated("sim-mma-80", "mma", 80),
        Simulated("sim-mma-120", "mma", 120),
    )
}
