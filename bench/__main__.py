"""Times Regard beside its peers on a GPU, for the rows of a shapes file."""

import argparse
import importlib.util
import os
import random
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from bench.arguments import positive
from bench.baseline import find_package
from bench.peers import PEERS, choose_peers
from bench.report import draw_chart, summary, table
from bench.results import FAILED, WRONG, Race, Writer, add_recorded, read_results
from bench.shapes import DTYPES, MASKS, PADDINGS, PASSES, SHAPES, VARIATIONS, Job, Shape, read_shapes
from bench.sweep import SWEEPS


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="?", type=Path, default=SHAPES, help="a CSV file of problems (default: bench/shapes.csv)")
    add(
        "--suite",
        nargs="+",
        type=str.lower,
        help="only these suites; sweep, sdpa-sweep and paged-sweep are drawn at random",
    )
    add("--seed", type=int, help="of the sweeps (default: a fresh one)")
    add("--rows", nargs="+", type=str.lower, metavar="PATTERN", help="only rows with these names; * and ? match")
    add("--passes", nargs="+", choices=PASSES, help="default: those that each row lists")
    add("--dtype", choices=DTYPES, help="in place of each row's own")
    add("--variations", nargs="+", choices=VARIATIONS, default=["plain"], help="run each row so (default: plain)")
    add("--tensors", type=Path, metavar="FILE", help="for the variation real: what python -m bench.tensors wrote")
    add("--engine", help="pin Regard's engine")
    add("--baseline", type=Path, metavar="FOLDER", help="also time the Regard in this build or python folder")
    add("--peers", nargs="+", choices=(*PEERS, "none"), help="the peers to time (default: all that are installed)")
    add("--rounds", type=positive, default=15, help="replays whose median is reported (default: 15)")
    add("--jobs", type=positive, help="processes that prepare rows (default: one a core, as far as the GPU has memory)")
    add("--timeout", type=positive, default=60, metavar="SECONDS", help="when a call counts as hung (default: 60)")
    add("--out", type=Path, default=Path("results.csv"), metavar="CSV", help="the chart goes beside it, as a PNG")
    add("--list", action="store_true", help="print the chosen rows and their work, and run nothing")
    add("--report", nargs="+", type=Path, metavar="CSV", help="print and draw earlier runs' results; needs no GPU")
    return parser.parse_args(argv)


def load_shapes(arguments: argparse.Namespace) -> list[Shape]:
    """The file's rows, and a sweep if that is asked for and the file has no suite of its name."""
    shapes = read_shapes(arguments.shapes)
    listed = {shape.suite for shape in shapes}
    if drawn := [name for name in SWEEPS if name in (arguments.suite or ()) and name not in listed]:
        seed = random.randrange(10**5) if arguments.seed is None else arguments.seed
        print(f"the sweep is that of --seed {seed}", file=sys.stderr, flush=True)
        return shapes + [shape for name in drawn for shape in SWEEPS[name](seed)]
    if arguments.seed is not None:
        raise ValueError(f"--seed is {arguments.seed}, but only --suite {' or '.join(SWEEPS)} is drawn from a seed")
    return shapes


def select(shapes: list[Shape], arguments: argparse.Namespace) -> list[Job]:
    """The chosen rows, each with its passes. Either backward can be asked of a row that lists one."""
    suites = list(dict.fromkeys(shape.suite for shape in shapes))
    for suite in arguments.suite or ():
        if suite not in suites:
            drawn = " and ".join(SWEEPS)
            raise ValueError(f"--suite is {suite}; the file's suites are {', '.join(suites)}, and {drawn} are drawn")
    shapes = [shape for shape in shapes if shape.suite in (arguments.suite or suites)]
    for pattern in arguments.rows or ():
        if not any(fnmatchcase(shape.name, pattern) for shape in shapes):
            raise ValueError(f"--rows is {pattern}, which matches no row; --list shows them")
    jobs = []
    for row in shapes:
        shape = replace(row, dtype=arguments.dtype or row.dtype)
        if shape.fp8 or shape.page_size:
            shape = replace(shape, passes=("fwd",))
        asked = arguments.passes or shape.passes
        passes = tuple(name for name in PASSES if name in asked and (name == "fwd" or shape.training))
        if passes and any(fnmatchcase(shape.name, pattern) for pattern in arguments.rows or "*"):
            jobs.append((shape, passes))
    if not jobs:
        raise ValueError(f"--passes is {' '.join(arguments.passes)}, but the chosen rows have only a forward")
    return jobs


def vary(jobs: list[Job], variations: Sequence[str], tensors: Path | None) -> list[Job]:
    """Each job in each variation. `real` leaves out the rows that its tensors cannot fill."""
    if ("real" in variations) != (tensors is not None):
        raise ValueError("--variations real and --tensors go together; python -m bench.tensors makes the file")
    varied = []
    for variation in dict.fromkeys(variations):
        chosen = jobs
        if variation == "real" and tensors:
            from bench.problem import fits_tensors  # brings in torch

            chosen = [job for job in jobs if fits_tensors(job[0], tensors)]
            rule = f"a dense row no longer than {tensors}, with head dims that are multiples of that file's"
            if not chosen:
                raise ValueError(f"the variation real needs {rule}")
            if len(chosen) < len(jobs):
                print(f"real leaves out {len(jobs) - len(chosen)} rows: it needs {rule}", file=sys.stderr)
        for shape, passes in chosen:
            if shape.fp8 and variation != "plain":
                raise ValueError(f"the variation {variation} needs 16-bit rows, but {shape.name} is {shape.dtype}")
            varied.append((shape.varied(variation, tensors), passes))
    return varied


def measure(jobs: list[Job], arguments: argparse.Namespace) -> list[Race]:
    peers = choose_peers(arguments.peers)
    baseline = find_package(arguments.baseline) if arguments.baseline else None
    for peer in peers:
        for variable, value in PEERS[peer].environment.items():
            os.environ.setdefault(variable, value)

    # These bring in torch, which --list and --report do without.
    from tqdm import tqdm

    from bench.contenders import Regard
    from bench.measure import GraphTimer
    from bench.schedule import run_jobs
    from bench.workers import Setup, WorkerLostError

    contenders: dict[str, Callable[[], Any]] = {peer: PEERS[peer].make for peer in peers}
    if baseline:
        contenders["baseline"] = partial(Regard, arguments.engine, baseline)
    contenders["regard"] = partial(Regard, arguments.engine)
    setup = Setup(GraphTimer, contenders, arguments.rounds, arguments.timeout)
    cells = [(shape.suite, shape.name, pass_) for shape, passes in jobs for pass_ in passes]
    tqdm.monitor_interval = 0  # no thread may be running when a worker is forked
    done: dict[tuple[str, str, str], tuple[Race, Shape]] = {}
    writer = Writer(arguments.out)
    with (
        tqdm(total=len(cells), desc="preparing", leave=False, mininterval=0.1 if sys.stderr.isatty() else 10) as bar,
        closing(run_jobs(jobs, setup, arguments.jobs)) as results,
    ):
        try:
            for shape, race in results:
                add_recorded(race, shape)
                writer.write(race, shape)
                done[race.suite, race.name, race.pass_] = race, shape
                bar.set_description(shape.name, refresh=False)
                bar.update(len(done) - bar.n)
        except WorkerLostError as error:
            raise ValueError(f"the GPU cannot be used: {error}") from None
        except KeyboardInterrupt:
            if not done:
                raise
            bar.write(f"interrupted after {len(done)} of {len(cells)}", file=sys.stderr)
    ordered, writer = [done[cell] for cell in cells if cell in done], Writer(arguments.out)
    for race, shape in ordered:  # the file again, now in the order of the rows
        writer.write(race, shape)
    return [race for race, _ in ordered]


def report(races: list[Race], peers: Sequence[str], results: Path) -> None:
    print(table(races, peers), summary(races, peers), sep="\n\n", flush=True)
    if importlib.util.find_spec("matplotlib") is None:
        print("there is no chart: matplotlib is not installed", file=sys.stderr)
    else:
        draw_chart(races, peers, results.with_suffix(".png"))
        print(f"results: {results}; chart: {results.with_suffix('.png')}")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if Regard failed or was wrong on a row, and 2 for bad input."""
    arguments = parse_arguments(argv)
    try:
        if arguments.report:
            peers = [peer for peer in PEERS if peer in (arguments.peers or PEERS)]
            report(read_results(*arguments.report), peers, arguments.report[0])
            return 0
        jobs = vary(select(load_shapes(arguments), arguments), arguments.variations, arguments.tensors)
        if arguments.list:
            for shape, passes in jobs:
                for name in passes:
                    work = f"{shape.flop(name) / 1e9:.2f} GFLOP, {shape.bytes(name) / 1e6:.1f} MB"
                    masked = " before its mask" if shape.pattern in MASKS | PADDINGS else ""
                    print(f"{shape.suite} {shape.name} {name}: {shape.dtype}, {work}{masked}")
            return 0
        if arguments.out.resolve() == arguments.shapes.resolve():
            raise ValueError(f"--out is {arguments.out}; it must not be the shapes file")
        races = measure(jobs, arguments)
        report(races, list(PEERS), arguments.out)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(any(race.outcomes["regard"].status in (FAILED, WRONG) for race in races))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a run that is ended still reports what it has
    sys.exit(main())
