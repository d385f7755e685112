"""kernels/mask is written for the GPU too, where no kernel includes it yet."""

import ctypes
from pathlib import Path

import pytest

from tests.runtime.programs import ROOT, nvrtc_file, other_nvrtc


@pytest.mark.parametrize("folder", [None, "nvrtc-oldest"])
def test_every_step_compiles_without_a_warning(folder):
    library = other_nvrtc(folder) if folder else nvrtc_file()
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc, program, size = ctypes.CDLL(str(library)), ctypes.c_void_p(), ctypes.c_size_t()
    source = Path(__file__).with_name("steps.cu").read_bytes()
    options = [b"--std=c++20", b"-arch=compute_80", b"-DTARGET=80", b"-I" + bytes(ROOT / "kernels")]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"steps.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert (status, log.value.decode()) == (0, "")
