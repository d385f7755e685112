"""Programs that use CUDA contexts in ways that torch does not: python -m tests.runtime.context_scenes SCENE"""

import ctypes
import os
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

import pytest

from tests.harness import binding

TOKENS, HEADS, DIM = 256, 2, 64
BYTES = 2 * TOKENS * HEADS * DIM
DELAY_MICROSECONDS = 100_000
NON_BLOCKING = 1

driver = ctypes.CDLL(os.environ.get("REGARD_CUDA_DRIVER", "libcuda.so.1"))
library = binding.Library()


def drive(name, *arguments):
    error = getattr(driver, name)(*arguments)
    assert error == 0, f"{name} failed with error {error}"


def handle(name, *arguments):
    result = c_void_p()
    drive(name, byref(result), *arguments)
    return result


def fill(address, byte, size, stream=None):
    drive("cuMemsetD8Async", c_uint64(address), byte, c_size_t(size), stream)


def zeros(size):
    address = handle("cuMemAlloc_v2", c_size_t(size)).value
    fill(address, 0, size)
    drive("cuStreamSynchronize", None)
    return address


class Calls:
    """A forward and a backward in the current context's memory. With q and k of 0, o is v and dV is dO."""

    def __init__(self, plans=None, **lengths):
        def tensor():
            return binding.Tensor(zeros(BYTES), binding.DTYPES["bf16"], 0, BYTES // 2, HEADS * DIM, DIM, 1)

        self.context = handle("cuCtxGetCurrent")
        sizes = {"batch": 1, "seq_q": TOKENS, "seq_kv": TOKENS, "heads_q": HEADS, "dim_qk": DIM, **lengths}
        self.problem = binding.Problem(device_type=binding.CUDA, q=tensor(), k=tensor(), v=tensor(), **sizes)
        lse = binding.Tensor(zeros(4 * TOKENS * HEADS), binding.DTYPES["f32"], 0, TOKENS * HEADS, 1, TOKENS, 1)
        self.forward = binding.ForwardArgs(o=tensor(), lse=lse)
        gradients = {name: tensor() for name in ("d_o", "dq", "dk", "dv")}
        self.backward = binding.BackwardArgs(o=self.forward.o, lse=lse, **gradients)
        self.passes = (self.forward, self.backward)
        self.plans = plans or [binding.Plan(library, self.problem, args) for args in self.passes]
        for plan, args in zip(self.plans, self.passes, strict=True):
            args.run.workspace_bytes = plan.workspace_size(self.problem)
            args.run.workspace = zeros(args.run.workspace_bytes + 1)

    def check(self, stream=None, called_in=None):
        """The inputs arrive late, so only calls that are in the stream's order see them."""
        for byte in (0x3F, 0x40):
            drive("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, c_void_p(DELAY_MICROSECONDS))
            for tensor in (self.problem.v, self.backward.d_o):
                fill(tensor.data, byte, BYTES, stream)
            context = self.context if called_in is None else called_in
            drive("cuCtxSetCurrent", context)
            for plan, args in zip(self.plans, self.passes, strict=True):
                args.run.stream = stream
                plan.run(self.problem, args)
            assert handle("cuCtxGetCurrent").value == context.value
            drive("cuCtxSetCurrent", self.context)
            drive("cuStreamSynchronize", stream)
            for tensor in (self.forward.o, self.backward.dv):
                found = ctypes.create_string_buffer(BYTES)
                drive("cuMemcpyDtoH_v2", found, c_uint64(tensor.data), c_size_t(BYTES))
                assert set(found.raw) == {byte}, f"{set(found.raw)} in place of {byte}"


def check_mailbox():
    """A kernel reports a bad length through pinned memory, which the current context must reach."""
    calls = Calls(seqlens_kv=zeros(4))
    fill(calls.problem.seqlens_kv, 1, 4)
    calls.plans[0].run(calls.problem, calls.forward)
    drive("cuStreamSynchronize", None)
    with pytest.raises(binding.RegardError, match=str(0x01010101)):
        calls.plans[0].run(calls.problem, calls.forward)


def enter_primary():
    drive("cuCtxSetCurrent", handle("cuDevicePrimaryCtxRetain", 0))


def check_another_context(enter):
    enter_primary()
    first = Calls()
    first.check()
    check_mailbox()
    enter()
    Calls(first.plans).check()
    calls, stream = Calls(), handle("cuStreamCreate", NON_BLOCKING)
    calls.check()
    for context in (calls.context, first.context, c_void_p()):
        calls.check(stream, called_in=context)
    check_mailbox()


def enter_created():
    """In place of the current one. On top of it, setting no context would bring that one back."""
    drive("cuCtxSetCurrent", None)
    handle("cuCtxCreate_v2", 0, 0)


def created():
    check_another_context(enter_created)


def enter_green():
    from cuda.bindings import driver as cuda

    def results(returned):
        assert returned[0] == cuda.CUresult.CUDA_SUCCESS, returned[0]
        return returned[1]

    device = results(cuda.cuDeviceGet(0))
    whole = results(cuda.cuDeviceGetDevResource(device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts = results(cuda.cuDevSmResourceSplitByCount(1, whole, 0, 8))
    description = results(cuda.cuDevResourceGenerateDesc(parts[:1], 1))
    flags = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = results(cuda.cuCtxFromGreenCtx(results(cuda.cuGreenCtxCreate(description, device, flags))))
    drive("cuCtxSetCurrent", c_void_p(int(context)))


def green():
    check_another_context(enter_green)


def reset():
    enter_primary()
    first = Calls()
    first.check()
    check_mailbox()
    for plans in (None, first.plans):
        drive("cuDevicePrimaryCtxReset_v2", 0)
        enter_primary()
        Calls(plans).check()
        check_mailbox()


if __name__ == "__main__":
    drive("cuInit", 0)
    {"created": created, "green": green, "reset": reset}[sys.argv[1]]()
