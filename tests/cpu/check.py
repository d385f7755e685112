"""Builds the library, checks a bf16 path on this processor, and then times it beside torch. It needs no network.

python -m tests.cpu.check [--path amx]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.setdefault("REGARD_BUILD", str(ROOT / "build" / "check")))
CORES = len(os.sched_getaffinity(0))
FIRST_SEED = 20000


def build():
    configure = ["cmake", "-S", ROOT, "-B", BUILD, f"-DPython_EXECUTABLE={sys.executable}", "--log-level=WARNING"]
    for command in (configure, ["cmake", "--build", BUILD, "--parallel", str(CORES)]):
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def complaint_about(path, seed):
    from tests.harness.backends import BACKENDS
    from tests.harness.problem import check
    from tests.harness.random_cases import random_case

    backend = BACKENDS[f"cpu-{path}"]
    try:
        case = random_case(backend, seed, "bf16")
        assert check(case, backend) == list(case.passes)
    except AssertionError as error:
        return f"seed {seed}: {error}"
    return None


def problems_pass(path, count):
    """The harness is imported once the library is built."""
    from concurrent.futures import ProcessPoolExecutor

    import torch

    from tests.harness.backends import BACKENDS, Unavailable

    try:
        BACKENDS[f"cpu-{path}"].open()
    except Unavailable as reason:
        sys.exit(str(reason))
    torch.set_num_threads(1)
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool:
        complaints = list(
            filter(None, pool.map(complaint_about, [path] * count, range(FIRST_SEED, FIRST_SEED + count)))
        )
    print(*complaints[:5], f"{count - len(complaints)} of {count} random bf16 problems pass on {path}", sep="\n")
    return not complaints


def benchmark_runs(path, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"REGARD_CPU_PATH": path, "PYTHONPATH": str(BUILD / "python")}
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", choices=("amx", "avx512bf16", "neonbf16"), default="amx")
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--threads", nargs="+", default=["16", "2"])
    parser.add_argument("--clock", default="wall", help="as for the benchmarks")
    options = parser.parse_args()
    start = time.perf_counter()

    def stamp(step):
        print(f"-- {step} after {time.perf_counter() - start:.0f} s", flush=True)

    build()
    stamp("built")
    passed = [problems_pass(options.path, options.problems)]
    stamp("checked")
    shared = ("--threads", *options.threads, "--clock", options.clock)
    passed.append(benchmark_runs(options.path, "bench.cpu_leads", *shared, "--problems", "20"))
    passed.append(benchmark_runs(options.path, "bench.cpu_models", *shared, "--rounds", "3"))
    stamp("timed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
