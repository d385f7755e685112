"""The serving benchmark, at a tiny size."""

import re
import subprocess
import sys
from pathlib import Path

from bench import vllm_serving

TINY = {"layers": 1, "kv-heads": 1, "vocabulary": 256, "requests": 3, "short": 8, "long": 32, "new": 3, "rounds": 1}


def test_it_reports_the_backend_that_vllm_took():
    command = [sys.executable, "-m", "bench.vllm_serving", "--backends", "regard"]
    command += [f"--{name}={size}" for name, size in TINY.items()]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert re.search(r"^regard: [\d.]+ output tokens/s; first token in .* REGARD on a CPU", output, re.MULTILINE)


def test_the_batch_is_the_documented_one():
    lengths = vllm_serving.batch_lengths(vllm_serving.parse_arguments([]))
    assert (len(lengths), min(lengths), max(lengths)) == (64, 128, 4096)
