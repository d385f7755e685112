"""How evenly small and uneven problems spread over 16 and 64 threads. balance.c has the method.

python -m tests.cpu.balance [f32|bf16]
"""

import subprocess
import sys
from typing import NamedTuple

from tests.cpu import builds

# The mask, the heads, the KV heads, the head dim, and each sequence's queries and keys.
PROBLEMS = {
    "H12 S197 D64": "full 12 12 64 197:197",
    "H12 S512 D64": "full 12 12 64 512:512",
    "H32/8 S128 D128 causal": "causal 32 8 128 128:128",
    "H32/8 S1024 D128 causal": "causal 32 8 128 1024:1024",
    "H8/1 S1024 D128 causal": "causal 8 1 128 1024:1024",
    "H1 S2048 D64": "full 1 1 64 2048:2048",
    "H8 D64, 4096 queries, 77 keys": "full 8 8 64 4096:77",
    "H8 D64 causal, 30 of 128 and one of 2048": "causal 8 8 64" + " 128:128" * 30 + " 2048:2048",
    "H12 D64, six of 60 to 500": "full 12 12 64 100:100 300:300 200:200 250:250 60:60 500:500",
}


class Spread(NamedTuple):
    rounds: int
    items: int
    speed_up: float


def spreads(build, dtype, problem):
    """By pass and thread count."""
    command = [*build.command("balance"), dtype, *problem.split()]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {(w, int(n)): Spread(int(r), int(i), float(s)) for w, n, r, i, s in map(str.split, lines)}


def main(dtype="f32"):
    columns = [(which, threads) for which in ("forward", "backward") for threads in (16, 64)]
    print(f"{'speed-up (items)':42}", *(f"{which}, {threads}".rjust(13) for which, threads in columns))
    for name, problem in PROBLEMS.items():
        found = spreads(builds.OPTIMISED, dtype, problem)
        print(f"{name:42}", *(f"{found[at].speed_up} ({found[at].items})".rjust(13) for at in columns), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
