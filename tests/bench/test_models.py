"""python -m bench.models, with one small layer."""

import pytest

from bench import models
from tests.integrations.support import switched_calls


@pytest.mark.parametrize("name", models.MODELS)
def test_only_regards_turns_reach_it(name, capsys):
    with switched_calls() as calls:
        models.main(f"--models {name} --dtype fp32 --batch 1 --tokens 8 --layers 1 --vocabulary 16 --rounds 1".split())
    calls_a_pass = {"bert": 1, "t5": 3, "vit": 1, "swin": 4}[name]
    assert len(calls) == calls_a_pass * (1 + 4 * (models.WARM_UP_ROUNDS + 1))
    rows = [line.rsplit(maxsplit=3) for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == [f"{name} inference", f"{name} training step"]
