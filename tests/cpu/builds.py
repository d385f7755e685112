"""The library built in other ways, each on first use, in build/cpu."""

import fcntl
import functools
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.harness.backends import CPU_PATHS, Cpu, Unavailable
from tests.harness.binding import BUILD

PATHS = tuple(CPU_PATHS)  # best first
ON_X86 = platform.machine() == "x86_64"
CROSS = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
CHECKED = "-O1 -g1 -DRG_COMPACT_KERNELS"
MEMORY_CHECKS = f"{CHECKED} -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"


def has_path(path):
    try:
        Cpu(path).open()
    except Unavailable:
        return False
    return True


@dataclass(frozen=True)
class Build:
    name: str
    compiler: str
    flags: str
    options: tuple = ()
    launcher: tuple = ()
    headers: tuple = ()  # that it needs beyond the C library's

    def require_tools(self):
        for tool in ("cmake", self.compiler, *self.launcher[:1]):
            if not shutil.which(tool):
                raise Unavailable(f"{tool} is not installed")
        for header in self.headers:
            probe = subprocess.run([self.compiler, "-E", "-include", header, "-xc", "/dev/null"], capture_output=True)
            if probe.returncode:
                raise Unavailable(f"{header} is not installed")

    def command(self, program):
        return [*self.launcher, made(self) / program]


@functools.cache
def made(build):
    build.require_tools()
    folder = BUILD / "cpu" / build.name
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["cmake", "-S", Path(__file__).parent, "-B", folder, *build.options, "-DCMAKE_BUILD_TYPE=None"]
    configure += [f"-DCMAKE_C_COMPILER={build.compiler}", f"-DCMAKE_C_FLAGS={build.flags}"]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in (configure, ["cmake", "--build", folder, "--parallel", "2"]):
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if result.returncode:
                raise RuntimeError(f"the {build.name} build failed:\n{result.stdout[-6000:]}")
    return folder


SANITIZERS = ("sanitizer/asan_interface.h",)
# Given AVX2, this build has every path of x86. It emulates AMX's tiles, and those vectors that the processor lacks.
EMULATED_PATHS = ("amx", "avx512bf16", "avx512") if has_path("avx2") else ()
FROM_AVX2 = [path for path in EMULATED_PATHS if not has_path("avx512bf16" if path == "amx" else path)]
ASAN = Build(
    "asan",
    "clang",
    MEMORY_CHECKS,
    ("-DFUZZ=ON", f"-DEMULATE_AMX={bool(EMULATED_PATHS)}", f"-DEMULATE_AVX512={','.join(FROM_AVX2)}"),
    headers=SANITIZERS,
)
OPTIMISED = Build("optimised", "cc", "-O3")
TSAN = Build("tsan", "clang", f"{CHECKED} -fsanitize=thread", headers=SANITIZERS)
TSAN_PATH = next(filter(has_path, ("avx2", "neon", "plain")))
ARM = Build("arm", "aarch64-linux-gnu-gcc", "-O2 -static", CROSS, ("qemu-aarch64",))
ARM_ASAN = Build("arm-asan", ARM.compiler, MEMORY_CHECKS, CROSS, ("qemu-aarch64", "-L", ARM_LIBRARIES))
