"""Lowers calls as for a GPU, and runs the GPU's handlers and kernels on the simulator. Takes posed_gpu.c's library."""

import ctypes
import math
import os
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import regard.jax
from regard.jax import _custom_call, _primitives
from tests.engines.cases import CASES
from tests.engines.suites import DENSE, PACKED, PADDED
from tests.harness.backends import BACKENDS
from tests.jax.cases import check, drawn
from tests.jax.support import SCALE
from tests.sim import simulator


def pose_as_gpu(shim):
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    driver = ctypes.CDLL(str(simulator.library_path()))
    for name, function in (("register_memory", driver.sim_register), ("forget_memory", driver.sim_clear)):
        ctypes.c_void_p.in_dll(shim, name).value = ctypes.cast(function, ctypes.c_void_p).value
    for which, primitive in _primitives.PRIMITIVES.items():
        ctypes.c_void_p.in_dll(shim, f"gpu_{which}").value = address_in(_custom_call.HANDLERS["cuda"][which], None)
        target = _custom_call.TARGETS[which] = f"posed_{which}"
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(shim, target)))
        mlir.register_lowering(primitive, partial(_primitives._lower, which, "cuda"), platform="cpu")
    mock.patch.object(_primitives, "_first_gpu", lambda: 0).start()


def check_start_up():
    """Only a forward is lowered, each time. The cache starts empty."""

    def entries_after(function):
        jax.jit(function).lower(np.zeros((1, 70, 2, 64), jnp.bfloat16))
        return " ".join(os.listdir(os.environ["REGARD_CACHE_DIR"]))

    assert "backward" not in entries_after(lambda q: regard.jax.attention(q, q, q))
    other_plan = partial(regard.jax.attention, seqlens_kv=np.array([9], np.int32))
    assert "backward" in entries_after(lambda q: jax.vjp(other_plan, q, q, q)[0])


if __name__ == "__main__":
    shim = ctypes.CDLL(sys.argv[1])
    pose_as_gpu(shim)
    simulator.pose(90)
    check_start_up()
    odd_dims = DENSE.but(q=40, kv=50, dim=60, dim_v=61, bias="f32", d_bias=True, dropout=0.2)
    cases = [PACKED.but(sinks=True, d_sinks=True, d_lse=True), odd_dims, CASES["paged-packed-rows"]]
    if SCALE > 1:
        cases += [PADDED, *(drawn(BACKENDS["sim-hopper"], seed, profiles=8) for seed in range(math.ceil(2 * SCALE)))]
    for case in cases:
        check(case)
    assert ctypes.c_int.in_dll(shim, "streams_given").value == sum(len(case.passes) for case in cases)

    q = np.zeros((1, 8, 2, 264), np.float32)
    with pytest.raises(NotImplementedError, match="dim_qk is 264"):
        regard.jax.attention(q, q, q)
