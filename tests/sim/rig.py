"""Runs the small kernels of tests/sim/kernels on a device, real or simulated, through the library's driver layer."""

import ctypes
import functools
import os
import runpy
import shutil
import tempfile
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import numpy as np

from tests.harness.binding import BUILD, DTYPES, ROOT, fields
from tests.sim import simulator

KERNELS = Path(__file__).parent / "kernels"
PARAMETERS = np.dtype({"names": ["map", "arrays", "n"], "formats": ["128u1", "4u8", "8i4"], "itemsize": 192})


class DeviceError(Exception):
    pass


class Binary(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_size_t, "cubin_bytes log_bytes"))


class MapShape(ctypes.Structure):
    _fields_ = (
        ("base", c_void_p),
        *fields(c_int, "element_bytes rank"),
        *fields(c_uint64 * 5, "sizes strides"),
        ("box", c_uint32 * 5),
        ("swizzle_bytes", c_int),
    )


class View(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "batch token head dim"))


class Compiler:
    """Real NVRTC, unless `environment` names another. A library keeps the first that it opens, so each has a copy."""

    def __init__(self, environment=None):
        self.environment = environment or {}
        with tempfile.TemporaryDirectory() as folder:
            self.c = ctypes.CDLL(shutil.copy(BUILD / "sim" / "librig.so", folder))
        self.c.regard_last_error.restype = c_char_p
        for folder in runpy.run_path(ROOT / "python/regard/_nvrtc.py")["nvrtc_folders"]():
            self.c.regard_add_nvrtc_folder(os.fsencode(folder))

    def call(self, name, *arguments):
        with mock.patch.dict(os.environ, self.environment):
            if getattr(self.c, f"rig_{name}")(*arguments):
                raise DeviceError(self.c.regard_last_error().decode())

    def compile(self, file, target, dtype="bf16"):
        text = f"#define IN_DTYPE {DTYPES[dtype]}\n"
        body = (KERNELS / file).read_text().replace('#include "test.h"', "")
        text += f'{(KERNELS / "test.h").read_text()}\n#line 1 "{file}"\n{body}'
        binary = Binary()
        self.call("compile", file.encode(), text.encode(), target, byref(binary))
        return binary


class Device(Compiler):
    def __init__(self, environment=None):
        super().__init__(environment)
        self.driver = ctypes.CDLL(self.environment.get("REGARD_CUDA_DRIVER", "libcuda.so.1"))
        self.modules, self.allocations, self.target = {}, [], c_int()

    def __enter__(self):
        self.call("open", byref(self.target))
        return self

    def __exit__(self, *exception):
        while self.allocations:
            self.driver.cuMemFree_v2(self.allocations.pop())

    def drive(self, name, *arguments):
        if error := getattr(self.driver, name)(*arguments):
            raise DeviceError(f"{name} failed with error {error}")

    def upload(self, array):
        array, address = np.ascontiguousarray(array), c_uint64()
        self.drive("cuMemAlloc_v2", byref(address), c_size_t(array.nbytes))
        self.allocations.append(address)
        self.drive("cuMemcpyHtoD_v2", address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        return Array(self, address.value, array)

    def blank(self, shape, dtype=np.uint32):
        """An array with every bit set."""
        return self.upload(np.full(np.prod(shape) * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype).reshape(shape))

    def encode(self, function, *arguments):
        memory = np.zeros(192, np.uint8)
        aligned = memory[-memory.ctypes.data % 64 :][:128]
        self.call(function, *arguments, c_void_p(aligned.ctypes.data))
        return aligned

    def module(self, file, dtype):
        if (file, dtype) not in self.modules:
            module = c_void_p()
            code = c_void_p(self.compile(file, self.target.value, dtype).data)
            self.drive("cuLibraryLoadData", byref(module), code, None, None, 0, None, None, 0)
            self.modules[file, dtype] = module
        return self.modules[file, dtype]

    def launch(
        self, kernel, *arrays, n=(), map=0, dtype="bf16", blocks=1, threads=32, shared=0, overlap=False, cluster=0
    ):
        """`kernel` is FILE.NAME. It finds the arrays in params.out, .a, .b and .c, and the rest as in test.h."""
        file, entry = kernel.split(".")
        parameters = np.zeros((), PARAMETERS)
        parameters["map"] = map
        parameters["arrays"][: len(arrays)] = [array.address for array in arrays]
        parameters["n"][: len(n)] = n
        module, address = self.module(f"{file}.cu", dtype), c_void_p(parameters.ctypes.data)
        self.call("launch", module, f"test_{entry}".encode(), blocks, threads, shared, overlap, cluster, address)

    def run(self, kernel, shape, result_type, *inputs, **options):
        """Launches with a blank output and these inputs, and returns the output."""
        out = self.blank(shape, result_type)
        self.launch(kernel, out, *map(self.upload, inputs), **options)
        return out.download()


class Array:
    def __init__(self, device, address, like):
        self.device, self.address, self.like = device, address, like

    def download(self):
        array = np.empty_like(self.like)
        self.device.drive(
            "cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(self.address), c_size_t(array.nbytes)
        )
        return array


@functools.cache
def gpu():
    return Device()


@functools.cache
def _simulated(target):
    """A library keeps what it has learnt of a device, so each target has its own."""
    return Device(simulator.environment())


def simulated(timing, seed=0, target=90, **pose):
    simulator.pose(target, **pose)
    simulator.seed(seed, timing)
    simulator.clear()
    return _simulated(target)
