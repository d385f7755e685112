"""Finding the driver and NVRTC, and what is asked of the driver."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.runtime.programs import (
    COMMAND,
    MOCK_DRIVER,
    ROOT,
    compiled_for,
    mock_load,
    nvrtc_file,
    other_nvrtc,
    pip_files,
    probe,
    run,
    skip_if_nvrtc_lacks,
)


def make_empty(folder, names):
    """An empty file is no NVRTC, so the message names the one that was chosen."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def assert_device_error(result, *parts):
    assert result.returncode == 3
    for part in parts:
        assert part in result.stderr


def test_load_and_launch_restore_the_threads_context_and_capture_mode(tmp_path):
    result = mock_load(tmp_path, device=1)
    assert result.stdout.splitlines()[:-1] == [
        "capture mode 2",
        "context primary1",
        "library",
        "function kernel",
        "attribute 8 = 65536 on device 1",
        "into primary1",
        "context foreign",
        "capture mode 0",
        "context primary1",
        "work in primary1",
        "launch grid 4 3 2, block 128 1 1, shared 65536, parameter 42",
        "with 4 = 2",
        "with 6 = 1",
        "map type 1, interleave 0, swizzle 3, promotion 2, fill 0",
        "axis size 64, stride 0, box 64, step 1",
        "axis size 100, stride 128, box 32, step 1",
        "axis size 7, stride 12800, box 1, step 1",
        "context foreign",
    ]
    assert result.returncode == 0


@pytest.mark.parametrize(("distinct", "modules"), [(0, 1), (1, 4)])
def test_threads_share_a_loaded_kernel_even_with_no_cache(distinct, modules):
    """Distinct programs have one name, and must not share."""
    result = mock_load("/dev/null/cache", threads=4, distinct=distinct)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("library") == modules
    assert result.stdout.count("launch") == 4


def test_a_chip_that_is_not_listed_is_described_by_the_driver(tmp_path):
    env = {"REGARD_CUDA_DRIVER": MOCK_DRIVER, "MOCK_TARGET": 75}
    assert "device 1: Mock 1, sm_75, 101 multiprocessors" in probe(tmp_path, "system", env=env).stdout
    assert mock_load(tmp_path, env).returncode == 0


def test_missing_driver(tmp_path):
    assert_device_error(probe(tmp_path, "load"), "/nonexistent/libcuda.so.1", "install NVIDIA's GPU driver")


def test_driver_that_lacks_a_function(tmp_path):
    assert_device_error(mock_load(tmp_path, {"REGARD_CUDA_DRIVER": "libm.so.6"}), "driver lacks cu", "525 or later")


def test_driver_with_no_gpu(tmp_path):
    assert_device_error(mock_load(tmp_path, {"MOCK_INIT_ERROR": 100}), "finds no GPU")
    assert_device_error(mock_load(tmp_path, {"MOCK_INIT_ERROR": 803}), "cuInit failed with CUDA error 803")


def test_driver_older_than_nvrtc(tmp_path):
    assert_device_error(mock_load(tmp_path, {"MOCK_VERSION": 11080}), "serves CUDA 11", "update the driver")


@pytest.mark.parametrize("index", [-1, 2, 1000])
def test_no_such_device(tmp_path, index):
    assert_device_error(mock_load(tmp_path, device=index), f"device_index is {index}", "below 2")


def test_missing_nvrtc(tmp_path):
    result = probe(tmp_path, env={"REGARD_NVRTC": tmp_path / "gone.so"})
    assert_device_error(result, "gone.so", "pip install nvidia-cuda-nvrtc")


def test_file_that_is_not_nvrtc(tmp_path):
    assert_device_error(probe(tmp_path, env={"REGARD_NVRTC": MOCK_DRIVER}), "lacks nvrtc", "install NVRTC 12 or 13")
    assert_device_error(probe(tmp_path, env={"REGARD_NVRTC": __file__}), "cannot open NVRTC")


def test_target_that_is_older_than_any_of_nvrtcs(tmp_path):
    assert_device_error(probe(tmp_path, target=20), "does not know sm_20", "install NVRTC")


@pytest.mark.parametrize(("target", "base"), [(85, "sm_80"), (109, "sm_100"), (129, "sm_120")])
def test_a_chip_that_nvrtc_lacks_gets_the_cubin_of_its_major_version(tmp_path, target, base):
    skip_if_nvrtc_lacks(target // 10 * 10, tmp_path)
    assert (
        compiled_for(probe(tmp_path, target=target, inner=f"#define INNER 1\nstatic_assert(TARGET == {target});"))
        == base
    )
    assert mock_load(tmp_path, {"MOCK_TARGET": target}).returncode == 0


def test_a_major_version_that_nvrtc_lacks_gets_ptx(tmp_path):
    for _ in ("compiled", "cached"):
        result = mock_load(tmp_path, {"MOCK_TARGET": 990})
        assert result.returncode == 0, result.stderr
        assert re.search(r"^\.target sm_\d+0$", result.stdout, re.MULTILINE)


def compile_with(compiler, cache, target, name):
    env = {"REGARD_NVRTC": compiler, "REGARD_CACHE_DIR": cache}
    return run(COMMAND, "compile", "--target", target, "--verbose", name, env=env)


@pytest.mark.parametrize("name", ["gpu.decode.bf16.d64.e4m3.m16", "mma.dqdkdv.bf16.d32.v32.r32.m64.s2"])
def test_real_kernels_compile_for_a_chip_that_nvrtc_lacks(tmp_path, name):
    assert compiled_for(compile_with(nvrtc_file(), tmp_path, 107, name)) in ("sm_100", "sm_107a")
    result = compile_with(other_nvrtc("nvrtc-oldest"), tmp_path, 121, name)
    assert result.returncode == 0, result.stderr


def test_a_kernel_of_one_chip_alone_names_the_nvrtc_that_it_needs(tmp_path):
    source = 'extern "C" __global__ void kernel() { asm volatile("tcgen05.fence::before_thread_sync;"); }'
    result = probe(tmp_path, target=107, main=source)
    if result.returncode == 0 and compiled_for(result) == "sm_107a":
        pytest.skip("this NVRTC knows every listed target")
    assert_device_error(result, "does not know sm_107", "NVRTC 13.4 or later")


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (89, "gpu.decode.bf16.d64.e4m3.m16"),
        (89, "mma.forward_fp8.e4m3.d64"),
        (90, "mma.dqdkdv.bf16.d32.v32.r32.m64.s2"),
    ],
)
def test_an_nvrtc_that_lacks_an_instruction_names_the_version_needed(tmp_path, target, name):
    result = compile_with(other_nvrtc("nvrtc-oldest"), tmp_path, target, name)
    assert result.returncode == 1
    assert "NVRTC 12.0" in result.stderr
    assert "install NVRTC 12.4 or later" in result.stderr
    assert "ptxas" not in result.stderr


@pytest.mark.parametrize(
    ("driver", "files", "chosen"),
    [
        (12080, ["added/libnvrtc.so.13", "added/libnvrtc.so.12"], 1),
        (12000, ["added/libnvrtc.so.13", "home/lib/libnvrtc.so.12"], 1),
        (12080, ["listed/libnvrtc.so.13", "second/libnvrtc.so.12"], 1),
        (13000, ["added/libnvrtc.so.13", "added/libnvrtc.so.12"], 0),
        (13000, ["added/libnvrtc.so.12", "home/lib/libnvrtc.so.13"], 0),
    ],
)
def test_the_search_takes_an_nvrtc_that_the_driver_runs(tmp_path, driver, files, chosen):
    make_empty(tmp_path, files)
    env = {"REGARD_NVRTC": None, "CUDA_HOME": tmp_path / "home", "REGARD_CUDA_DRIVER": MOCK_DRIVER}
    env |= {"MOCK_VERSION": driver, "REGARD_NVRTC_FOLDERS": f"{tmp_path}/listed:{tmp_path}/second"}
    assert f"{tmp_path / files[chosen]}:" in probe(tmp_path, "system", env=env, folder=tmp_path / "added").stdout


def test_order_of_the_search_for_nvrtc(tmp_path):
    order = ["added/libnvrtc.so.13", "added/libnvrtc.so.12", "home/lib64/libnvrtc.so.12", "home/lib/libnvrtc.so.13"]
    order += ["path/lib64/libnvrtc.so.13", "loader/libnvrtc.so.13"]
    make_empty(tmp_path, order)
    env = {"REGARD_NVRTC": None, "CUDA_HOME": tmp_path / "home", "CUDA_PATH": tmp_path / "path"}
    env["LD_LIBRARY_PATH"] = f"{tmp_path}/nothing:{tmp_path}/loader"
    for name in order:
        assert f"{tmp_path / name}:" in probe(tmp_path, "system", env=env, folder=tmp_path / "added").stdout
        (tmp_path / name).unlink()


# ---- Our declarations against NVIDIA's headers ----

DECLARATIONS = """
#include <cuda.h>
#include <nvrtc.h>
#include <type_traits>
#define _Alignas alignas
#include "cuda/driver_api.h"
#include "cuda/nvrtc_api.h"

// Alike for the calling convention, and for what a pointer lets the function read or write.
template <class A, class B> constexpr bool alike() {
    if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
        using a = std::remove_pointer_t<A>;
        using b = std::remove_pointer_t<B>;
        if constexpr (std::is_void_v<a>) return true;
        else return alike<a, b>();
    } else return std::is_pointer_v<A> == std::is_pointer_v<B> && sizeof(A) == sizeof(B) &&
                  std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}
template <class R, class... A, class... B> constexpr bool same(int (*)(A...), R (*)(B...)) {
    return sizeof(R) == sizeof(int) && (alike<A, B>() && ...);
}
#define CHECK(name, parameters) static_assert(same((int (*) parameters) nullptr, (decltype(&name)) nullptr), #name);
RG_DRIVER_FUNCTIONS(CHECK) RG_DRIVER_BENCH_FUNCTIONS(CHECK) RG_DRIVER_GRAPH_FUNCTIONS(CHECK) RG_NVRTC_FUNCTIONS(CHECK)

#define FIELD(ours, field, theirs, their_field) static_assert(offsetof(ours, field) == offsetof(theirs, their_field));
FIELD(rg_cu_launch_config, block, CUlaunchConfig, blockDimX)
FIELD(rg_cu_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes)
FIELD(rg_cu_launch_config, stream, CUlaunchConfig, hStream)
FIELD(rg_cu_launch_config, attributes, CUlaunchConfig, attrs)
FIELD(rg_cu_launch_config, attribute_count, CUlaunchConfig, numAttrs)
FIELD(rg_cu_launch_attribute, value.cluster, CUlaunchAttribute, value.clusterDim)
FIELD(rg_cu_launch_attribute, value.allowed, CUlaunchAttribute, value.programmaticStreamSerializationAllowed)
static_assert(sizeof(rg_cu_launch_attribute) == sizeof(CUlaunchAttribute));
"""


def test_declarations_match_nvidias_headers(tmp_path):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [toolkit / "include", nvrtc_file().parent.parent / "include"]
    folders += [path.parent for path in pip_files("include/cuda.h")]
    if not all(any((folder / name).exists() for folder in folders) for name in ("cuda.h", "nvrtc.h")):
        pytest.skip("needs cuda.h and nvrtc.h")
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler, to take function types apart")
    ours = "".join((ROOT / "src/cuda" / name).read_text() for name in ("driver_api.h", "nvrtc_api.h"))
    constants = re.findall(r"RG_(\w+) = ", ours)
    assert len(constants) > 20
    checks = [f"static_assert((int)RG_{name} == (int){name.replace('CU_ERROR', 'CUDA_ERROR')});" for name in constants]
    source = tmp_path / "check.cpp"
    source.write_text(DECLARATIONS + "\n".join(checks))
    result = run("c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/src", *(f"-I{folder}" for folder in folders), source)
    assert result.returncode == 0, result.stderr
