"""Random score functions in random problems. REGARD_TEST_SCALE=5 runs 300."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from regard._function import graph
from regard._function.score import trace_score
from tests.cpu.builds import PATHS, has_path
from tests.engines.suites import SCALE
from tests.scores.random_functions import RandomFunction
from tests.scores.support import check, inputs, normal

COUNT = int(60 * SCALE)


def check_seed(seed, dtypes=(torch.float32,) * 3 + (torch.bfloat16,), **more):
    rng = random.Random(seed)
    batch, (heads, heads_kv) = rng.choice((1, 2)), rng.choice(((1, 1), (2, 2), (3, 1), (4, 2)))
    rows, keys = rng.choice((1, 3, 17, 40, 70, 135)), rng.choice((2, 33, 64, 100, 140))
    q, k, v = inputs(batch, rows, keys, heads, heads_kv, dtype=rng.choice(dtypes))
    drawn = {
        "causal": True,
        "window": (rng.randint(3, 70), None),
        "seen": normal(1, heads, rows, keys, grad=False) > -0.5,
        "sinks": normal(heads),
        "dropout_p": 0.25,
    }
    options = {name: value for name, value in drawn.items() if rng.random() < 0.4}
    fn = RandomFunction(seed, (batch, heads, rows, keys), keys - rows if "causal" in options else None)
    check(q, k, v, fn, fn.learned, oracle=fn.on_pairs, terms=fn.term_sizes, **options, **more)


# In this one's 3 queries and 2 keys, an array's gradient would miss the rule by the rounding of o alone.
ROUNDED_O = 176


@pytest.mark.parametrize("seed", sorted({*range(COUNT), ROUNDED_O}))
def test_a_random_function_meets_the_rule(seed):
    check_seed(seed)


def test_the_sample_has_every_operation():
    q = torch.empty(0)
    assert {op for seed in range(60) for op in trace_score(RandomFunction(seed, (2, 2, 9, 9)), q, q).nodes[::7]} == set(
        range(graph.POW + 1)
    )


@pytest.mark.parametrize("path", [path for path in PATHS if has_path(path)][1:])
def test_on_each_other_path(path, monkeypatch):
    """In a process of its own, since plans are kept."""
    monkeypatch.setenv("REGARD_CPU_PATH", path)
    subprocess.run([sys.executable, "-m", "tests.scores.test_random"], check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    for seed in range(COUNT // 3):
        check_seed(seed, engines=["cpu"])
