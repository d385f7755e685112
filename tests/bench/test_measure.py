"""The benchmark's machinery on the CPU, with Regard and with contenders that misbehave."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import regard
from bench import measure
from bench.__main__ import main
from bench.baseline import import_build
from bench.contenders import Call, Contender, Regard
from bench.problem import Problem
from bench.results import Limits, read_results
from bench.schedule import run_jobs
from bench.shapes import FEATURES, VARIATIONS
from bench.workers import Setup, WorkerLostError
from tests.bench.rows import BIASED, CACHE, DENSE, FP8, MASKED, MIXED, MLA, PACKED, PADDED, PAGED, SCORED


class CountingTimer:
    """A replay's time is the number of times that it has been timed."""

    device = "cpu"

    def __init__(self):
        torch.set_num_threads(1)

    def name(self):
        return "CPU"

    def memory(self):
        return 1 << 40

    def limits(self):
        return Limits(1e6, None, 1e4)

    def capture(self, run):
        outputs = run()

        def replay():
            for output, result in zip(outputs, run(), strict=True):
                output.copy_(result)

        return replay, outputs

    def time(self, replays):
        return [replays[: i + 1].count(replay) for i, replay in enumerate(replays)]

    def synchronize(self):
        pass

    def release(self):
        pass


class Faulty(Contender):
    def __init__(self, fault):
        self.fault, self.binds = fault, 0

    def bind(self, problem, pass_):
        if self.fault == "declines":
            raise NotImplementedError("not this one")
        if self.fault == "raises":
            raise RuntimeError("broken")
        if self.fault == "crashes":
            os._exit(1)
        if self.fault == "hangs":
            signal.pause()
        self.binds += 1
        if self.fault == "fails in its turn" and self.binds == 2:
            raise RuntimeError("late")
        if self.fault == "wide window":
            problem = Problem(replace(problem.shape, window_left=16), "cpu")
        honest = Regard().bind(problem, pass_)

        def run():
            results = honest.run()
            if self.fault == "first head":
                results[0][0, :, 0] = 0
            if self.fault == "noisy":
                results[0].view(-1)[:32] = torch.rand(32) * 1e-3 + results[0].view(-1)[:32] * 1.004
            return results

        return Call(run)


def run(jobs, contenders, timeout=30):
    return [race for _, race in run_jobs(jobs, Setup(CountingTimer, contenders, 5, timeout), 2)]


@pytest.fixture(scope="module")
def fresh():
    """Calls a function in another process. torch cannot fork workers from one that has run a backward."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def test_regard_agrees_with_the_formula_on_every_kind_of_row(fresh):
    shapes = DENSE, PACKED, PAGED, CACHE, FP8, MIXED, MLA, MASKED, PADDED, BIASED
    races = fresh(run, [(shape, shape.passes) for shape in shapes], {"regard": Regard})
    assert sorted((race.name, race.pass_) for race in races) == sorted((s.name, p) for s in shapes for p in s.passes)
    for race in races:
        # The median of the third to the seventh turn: two warm the graph up.
        assert (race.outcomes["regard"].status, race.time("regard")) == ("measured", 5), race


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "real.pt"
    torch.save(dict(zip("qkv", torch.randn(3, 64, 3, 8).bfloat16(), strict=True)), path)
    return path


def test_regard_agrees_with_the_formula_in_every_variation(fresh, tensors):
    shapes = [DENSE.varied(variation, tensors) for variation in VARIATIONS[1:]]
    for race in fresh(run, [(shape, ("fwd", "bwd")) for shape in shapes], {"regard": Regard}):
        statuses = {name: outcome.status for name, outcome in race.outcomes.items()}
        assert statuses == {"regard": "measured", "plain": "measured", "limit": "bound"}, race


@pytest.mark.parametrize("feature", FEATURES)
def test_the_check_notices_a_feature_that_is_left_out(feature):
    results = Regard().bind(Problem(DENSE, "cpu"), "fwd").run()
    problem = Problem(DENSE.varied(feature), "cpu")
    assert problem.error("fwd", results) > problem.tolerance("fwd")


def test_peers_get_a_variations_data_but_not_its_feature():
    assert DENSE.varied("sinks").asked_of("cudnn") == DENSE != DENSE.varied("sinks").asked_of("regard")
    assert DENSE.varied("fp16").asked_of("cudnn").dtype == "fp16"
    assert DENSE.varied("fp16").asked_of("plain") == DENSE


def test_the_logits_are_what_the_variations_promise(tensors):
    def logits(q, k):
        return q.float() @ k.float().T / q.shape[-1] ** 0.5

    steep = Problem(DENSE.varied("steep"), "cpu")
    assert logits(steep.q[0, :, 0], steep.k[0, :, 0]).std() == pytest.approx(30, rel=0.1)
    rising, offset = (Problem(DENSE.varied(name), "cpu") for name in ("rising", "offset"))
    assert logits(rising.q[0, :, 0], rising.k[0, :, 0]).diff().mean() == pytest.approx(0.25, rel=0.1)
    assert logits(offset.q[0, :, 0], offset.k[0, :, 0]).mean() == pytest.approx(10_000, rel=0.01)
    real, saved = Problem(DENSE.varied("real", tensors), "cpu"), torch.load(tensors)
    expected = logits(saved["q"][16:56, 2], saved["k"][:56, 2])  # the third KV head of all, and the last queries
    torch.testing.assert_close(logits(real.q[1, :, 1], real.k[1, :, 0]), expected, atol=0.03, rtol=0)


def test_each_fault_is_laid_at_its_contender(fresh):
    expected = {
        "declines": ("declined", "not this one"),
        "raises": ("failed", "RuntimeError: broken"),
        "crashes": ("failed", "the process crashed"),
        "hangs": ("failed", "no answer in 4 s"),
        "fails in its turn": ("failed", "RuntimeError: late"),
        "wide window": ("wrong", "differs from the formula"),
        "first head": ("wrong", "differs from regard"),
        "noisy": ("wrong", "two runs give different bits"),
    }
    contenders = {"regard": Regard} | {fault: partial(Faulty, fault) for fault in expected}
    (race,) = fresh(run, [(DENSE, ("bwd-det",))], contenders, 4)
    assert race.outcomes["regard"].status == "measured"
    for fault, (status, note) in expected.items():
        assert (race.outcomes[fault].status, race.outcomes[fault].note[: len(note)]) == (status, note)


def test_a_missing_device_is_one_error():
    def timer():
        raise RuntimeError("no device")

    with pytest.raises(WorkerLostError, match="no device"):
        list(run_jobs([(DENSE, ("fwd",))], Setup(timer, {"regard": Regard}, 1, 30), 1))


def test_a_row_that_regard_declines_is_reported_as_declined(fresh):
    races = fresh(run, [(SCORED, SCORED.passes)], {"regard": partial(Regard, "hopper")})  # on the CPU
    assert [(race.outcomes["regard"].status, race.lead()) for race in races] == [("declined", None)] * 2


def test_regard_is_timed_on_a_score_function(fresh):
    races = fresh(run, [(SCORED, SCORED.passes)], {"regard": Regard})
    assert [race.outcomes["regard"].status for race in races] == ["measured"] * 2


class HangsOnPacked(Contender):
    def bind(self, problem, pass_):
        if problem.shape.lengths:
            signal.pause()
        return Regard().bind(problem, pass_)


def test_a_hang_holds_up_no_other_row_and_what_ran_beside_it_is_timed_again(fresh):
    races = fresh(run, [(PACKED, ("fwd", "bwd")), (DENSE, ("fwd",))], {"peer": HangsOnPacked, "regard": Regard}, 4)
    seen = [(race.name, race.outcomes["peer"].status, race.outcomes["regard"].status) for race in races]
    assert seen[0] == ("dense", "measured", "measured")
    assert sorted(seen[1:]) == [seen[0], *[("packed", "failed", "measured")] * 2]


def stillness(folder):
    """One worker prepares until the other has timed its row. Returns how far it got during that."""
    ticks, timed = folder / "ticks", folder / "timed"

    class Busy(Contender):
        def bind(self, problem, pass_):
            while problem.shape.lengths and not timed.exists():
                with ticks.open("a") as file:
                    file.write(".")
                time.sleep(0.005)
            while not ticks.exists():
                time.sleep(0.005)
            return Regard().bind(problem, pass_)

    class Watch(CountingTimer):
        def time(self, replays):
            time.sleep(0.1)
            before = ticks.stat().st_size
            time.sleep(0.2)
            timed.touch()
            return [1 + ticks.stat().st_size - before] * len(replays)

    jobs = [(PACKED, ("fwd",)), (DENSE, ("fwd",))]
    return [
        (race.name, race.time("regard") - 1) for _, race in run_jobs(jobs, Setup(Watch, {"regard": Busy}, 1, 30), 2)
    ]


def test_other_workers_are_still_while_a_row_is_timed(fresh, tmp_path):
    assert fresh(stillness, tmp_path) == [("dense", 0), ("packed", 0)]


def two_builds():
    other = import_build(Path(regard.__file__).parent)
    q = torch.randn(1, 8, 2, 16)
    same = torch.equal(other.attention(q, q, q), regard.attention(q, q, q))
    return (
        same,
        other._C.__file__ != regard._C.__file__,
        other._ops.operators.attention.name(),
        __import__("regard") is regard,
    )


def test_a_baseline_shares_neither_its_library_nor_its_operators(fresh):
    assert fresh(two_builds) == (True, True, "regard_baseline::attention", True)


def command(*arguments):
    measure.GraphTimer = CountingTimer
    return main([str(argument) for argument in arguments])


def test_the_command_from_a_shapes_file_to_its_results(fresh, tmp_path):
    shapes, out = tmp_path / "shapes.csv", tmp_path / "out.csv"
    shapes.write_text(
        "name,passes,batch,heads_q,seq_q,dim_qk,pattern\n"
        "a,fwd bwd,1,2,40,16,\nb,fwd,1,2,50,16,\n=1+1,fwd,1,1,64,16,prefix_lm 32\n$\\x$,fwd,1,1,64,16,capped_alibi 5\n"
    )
    build = Path(regard.__file__).parents[2]
    assert fresh(command, shapes, "--peers", "sdpa", "--baseline", build, "--out", out, "--jobs", 2) == 0
    races = read_results(out)
    assert [race.name for race in races] == ["a", "a", "b", "=1+1", "$\\x$"]
    assert [race.ratio("baseline") for race in races] == [1, 1, 1, 1, 1]
    assert [race.lead() for race in races] == [1, 1, 1, None, None]
    assert out.with_suffix(".png").exists()
