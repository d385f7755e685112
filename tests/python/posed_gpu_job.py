"""A first training step of torch's adapter, with CPU tensors posing as those of the simulated GPU.

It takes the name of a scene, and prints the cache's entries after each pass.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import torch

import regard
from regard import _C
from regard._binding import torch_objects
from tests.sim import simulator

CUDA = 2
BORROW = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
STREAM = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)
CAPSULE_NAME = b"dlpack_exchange_api"

# The options, and which of their tensors require grad beside q, k and v.
SCENES = {
    "direct": ({"causal": True}, ()),
    "through-python": ({"bias": torch.randn(70, 70).T, "sinks": torch.ones(2).bfloat16()}, ("bias", "sinks")),
    "no-grad": ({"causal": True}, ()),
}


class Exchange(ctypes.Structure):
    """As in python/binding/torch/exchange.h."""

    _fields_ = (("head", ctypes.c_uint64 * 5), ("borrow_tensor", BORROW), ("current_stream", STREAM))


def pose_as_gpu():
    """Returns what must stay alive."""
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    make_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    address = address_in(("PyCapsule_GetPointer", ctypes.pythonapi))(torch_objects.EXCHANGE, CAPSULE_NAME)
    real, storages = Exchange.from_address(address), {}

    def borrow_tensor(tensor, description):
        status, storage = real.borrow_tensor(tensor, description), tensor.untyped_storage()
        (ctypes.c_int32 * 4).from_address(description)[2:] = CUDA, 0
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage
            simulator.register(storage.data_ptr(), storage.nbytes())
        return status

    posed = Exchange(real.head, BORROW(borrow_tensor), STREAM(lambda *_: 0))
    capsule = make_capsule(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(posed), CAPSULE_NAME, None)
    torch_objects.EXCHANGE, torch_objects.current_gpu = capsule, lambda: 0
    torch_objects.empty_current_gpu = torch_objects.empty_cpu
    _C.bind_torch(torch_objects)
    simulator.pose(90)
    return posed


def threads():
    return len(os.listdir("/proc/self/task"))


def wait_for_threads(count):
    """A thread that has been joined may stay listed for a moment."""
    deadline = time.monotonic() + 0.2
    while threads() != count and time.monotonic() < deadline:
        time.sleep(0.001)
    assert threads() == count


def report(stage):
    entries = sorted(path.name for path in Path(os.environ["REGARD_CACHE_DIR"]).glob("*.cubin"))
    print(json.dumps([stage, entries]), flush=True)


if __name__ == "__main__":
    options, wanted = SCENES[sys.argv[1]]
    q, k, v, d_o = torch.randn(4, 1, 70, 2, 64).bfloat16()
    inputs = [x.requires_grad_() for x in (q, k, v, *map(options.get, wanted))]
    expected = torch.autograd.grad(regard.attention(q, k, v, **options), inputs, d_o)

    posed, threads_before = pose_as_gpu(), threads()
    with torch.set_grad_enabled(sys.argv[1] != "no-grad"):
        o = regard.attention(q, k, v, **options)
    wait_for_threads(threads_before)
    report("forward")
    gradients = torch.autograd.grad(o if o.requires_grad else regard.attention(q, k, v, **options), inputs, d_o)
    report("backward")
    torch.testing.assert_close(gradients, expected, rtol=0.05, atol=0.05)
