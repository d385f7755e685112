"""The logic of bench/cpu.py. Nothing here judges a time."""

import time

import pytest
import torch

from bench import cpu, cpu_leads, cpu_models

SMALL = {
    "dense": cpu.Row(2, 2, 40, 40, 16),
    "causal": cpu.Row(2, 2, 40, 40, 16, causal=True),
    "window": cpu.Row(2, 2, 40, 40, 16, causal=True, left=9),
    "decode": cpu.Row(8, 2, 1, 90, 16),
}
SETTINGS = cpu.Settings("fp32", "bshd", rounds=1, threads=1)


def test_only_unmasked_pairs_count():
    assert [row.pairs for row in SMALL.values()] == [2 * 1600, 2 * 820, 2 * (55 + 300), 8 * 90]


@pytest.mark.parametrize("name", SMALL)
def test_the_contenders_agree_and_each_gets_a_line(monkeypatch, name):
    monkeypatch.setattr(cpu, "SGEMM_SIDE", 32)
    lines = cpu.measure_row(name, SMALL[name], SETTINGS, backward=name != "decode").splitlines()
    assert [line[:16].strip() for line in lines] == ([name, "decode, folded"] if name == "decode" else [name])


@pytest.mark.parametrize("wrong", [1.001, torch.nan])
def test_contenders_that_disagree_are_not_timed(wrong):
    with pytest.raises(RuntimeError, match="regard and torch differ"):
        cpu.check_agreement({"regard": lambda: [torch.full((4,), wrong)], "torch": lambda: [torch.ones(4)]})


@pytest.mark.parametrize(("name", "backward"), [("causal", True), ("decode", False)])
def test_a_lead_is_torch_s_time_over_regard_s(name, backward):
    result = cpu_leads.measure(SMALL[name], backward, SETTINGS, 0.0, time.perf_counter)
    assert result.lead == result.theirs / result.ours > 0
    assert str(result).endswith(f"{result.lead:.2f}")


def test_a_sweep_follows_its_seed():
    first, again, other = (list(cpu_leads.sweep(seed, 30)) for seed in (1, 1, 2))
    assert first == again != other and len(first) == 30
    assert {backward for _, backward in first} == {False, True}


@pytest.mark.parametrize("layer", [cpu_models.BertLayer, cpu_models.LlamaLayer])
def test_a_model_agrees_with_and_without_the_switch(layer):
    shape = cpu_models.Shape(1, 4, 2, 16, 32, batch=2, tokens=20)
    seconds = cpu_models.prefill_seconds(layer(shape), torch.randn(2, 20, 64), 1, "cpu")
    assert seconds.keys() == {"regard", "torch"}
