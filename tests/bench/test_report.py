import csv
from dataclasses import replace

import pytest

from bench.__main__ import main
from bench.peers import PEERS
from bench.report import summary, table
from bench.results import Limits, Outcome, Race, Writer, add_recorded, read_results
from bench.shapes import read_shapes

H100 = "NVIDIA H100 80GB HBM3"
SHAPE = read_shapes()[0]  # recorded forward: cuDNN 108.9, FlashAttention-3 85.8, FlashAttention-4 86.5


def race(shape=SHAPE, device=H100, **times):
    outcomes = {name: us if isinstance(us, Outcome) else Outcome("measured", us) for name, us in times.items()}
    result = Race(shape.suite, shape.name, "fwd", shape.dtype, device, outcomes)
    add_recorded(result, shape)
    return result


def test_only_a_lead_that_rests_on_the_record_is_marked():
    assert "geometric mean lead 0.858*;" in table([race(regard=100, cudnn=214.6, fa4=90)], PEERS)
    assert "geometric mean lead 0.800;" in table([race(regard=100, cudnn=214.6, fa4=80)], PEERS)


def test_with_no_peers_the_lead_is_labelled_as_recorded():
    text = table([race(regard=42.9)], PEERS)
    assert "2.000*" in text
    assert "not the same run" in text


def test_a_measured_peer_is_never_replaced():
    assert race(regard=100, cudnn=200, fa3=300).outcomes["fa3"] == Outcome("measured", 300)


def test_a_failed_peer_is_reported_beside_its_record():
    text = table([race(regard=85.8, cudnn=Outcome("failed", note="out of memory"))], PEERS)
    assert "failed in this run: out of memory" in text
    assert "1.000*" in text


@pytest.mark.parametrize(
    "other", [{"shape": replace(SHAPE, dtype="fp16")}, {"device": "NVIDIA H200"}, {"device": "NVIDIA H100 PCIe"}]
)
def test_the_record_is_only_for_its_own_problem_and_device(other):
    assert set(race(regard=1, cudnn=2, **other).outcomes) == {"regard", "cudnn"}


def test_the_mean_leaves_out_and_counts_rows_without_a_result():
    ours = [100, 25, Outcome("wrong", 1, "differs"), Outcome("declined", note="no such head dim")]
    text = table([race(device="other", regard=us, fa2=200) for us in ours], PEERS)
    assert "geometric mean lead 4.000 (2 of 4 rows)" in text
    assert "regard wrong: differs" in text
    assert "regard declined: no such head dim" in text
    assert "| window | fwd | 4 | 1 | 4.000 (2 of 4 rows) |" in summary(
        [race(device="other", regard=us, fa2=200) for us in ours], PEERS
    )


def test_a_baseline_gives_each_suites_ratio_and_counts_in_no_lead():
    races = [
        race(replace(SHAPE, name=name), "other", regard=us, baseline=100, fa2=200)
        for name, us in (("a", 100), ("b", 121))
    ]
    assert "| 1.818 | 1.653 b | +10.0% | +21.0% b |" in summary(races, PEERS)
    assert "+10.0% vs base" in table(races, PEERS)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@sum(1)", "#1", "'x"])
def test_a_name_stays_text_in_the_results(tmp_path, name):
    original = race(replace(SHAPE, suite=name, name=name), "other", regard=Outcome("failed", note=name))
    Writer(tmp_path / "run.csv").write(original, SHAPE)
    (row,) = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert row["suite"] == row["name"] == row["note"] == "'" + name
    assert read_results(tmp_path / "run.csv") == [original]


def test_the_limit_is_the_slower_of_arithmetic_and_memory():
    assert Limits(800e6, None, 3e6).least_time(SHAPE, "fwd").us == pytest.approx(34.37e9 / 800e6, rel=1e-3)
    assert Limits(800e6, None, 3e5).least_time(SHAPE, "fwd").us == pytest.approx(33.55e6 / 3e5, rel=1e-3)
    assert Limits(800e6, None, 3e6).least_time(replace(SHAPE, dtype="e4m3"), "fwd") is None


def test_a_variation_reports_its_cost_its_lead_and_its_share_of_the_limit():
    result = race(SHAPE.varied("softcap"), regard=110, plain=100, cudnn=214.6, limit=Outcome("bound", 55, "so fast"))
    assert "50% of limit; +10.0% vs plain" in table([result], PEERS)
    assert f"| window+softcap | fwd | 1 | 0 | 0.780* | 0.780* {SHAPE.name} | 50% | +10.0% |" in summary([result], PEERS)


def test_a_later_file_replaces_a_race_whole(tmp_path):
    first, second = race(device="other", regard=50, fa2=100), race(device="other", regard=40, cudnn=90)
    Writer(tmp_path / "a.csv").write(first, SHAPE)
    Writer(tmp_path / "b.csv").write(second, SHAPE)
    assert read_results(tmp_path / "a.csv", tmp_path / "b.csv") == [second]


def test_a_report_is_redrawn_from_its_csv(tmp_path, capsys):
    original = race(regard=50, cudnn=107.3, fa2=Outcome("declined", note='no, "never"'))
    Writer(tmp_path / "run.csv").write(original, SHAPE)
    assert read_results(tmp_path / "run.csv") == [original]
    assert main(["--report", str(tmp_path / "run.csv"), "--peers", "cudnn"]) == 0
    assert "geometric mean lead 2.146;" in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("--suite window", 51),
        ("--suite Window --rows b4-*-w255 --passes fwd bwd-det", 4),
        ("--suite models decode --passes bwd-det", 12),
        ("--suite window --dtype e4m3", 17),
        ("--suite sweep", 96),
        ("--suite sdpa-sweep", 88),
        ("--suite paged-sweep", 48),
        ("--suite sweep --seed 1 --rows *-w* --passes bwd", 16),
        ("--suite window --passes fwd --variations plain fp16 sinks", 51),
    ],
)
def test_selection(capsys, arguments, count):
    assert main(["--list", *arguments.split()]) == 0
    assert len(capsys.readouterr().out.splitlines()) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--suite windows", "the file's suites are window, grid"),
        ("--seed 3", "only --suite sweep or sdpa-sweep or paged-sweep is drawn"),
        ("--rows nothing", "matches no row"),
        ("--suite fp8 --passes bwd", "only a forward"),
        ("--suite fp8 --variations alibi", "needs 16-bit rows"),
        ("--variations real", "--tensors go together"),
        (f"--variations real --tensors {__file__}", "not a file that python -m bench.tensors wrote"),
        ("missing.csv", "missing.csv: No such file"),
    ],
)
def test_bad_selection(capsys, arguments, message):
    assert main(["--list", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
