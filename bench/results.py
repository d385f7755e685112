"""Times, where each comes from, and their CSV file."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.peers import PEERS
from bench.shapes import PASSES, Shape, read_shapes
from bench.sheet import SheetError, read_sheet

RECORDED = Path(__file__).with_name("h100.csv")
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"  # the PCIe and NVL cards are slower

MEASURED = "measured"
FROM_RECORD = "recorded"  # not the same run
WRONG = "wrong"  # timed, but its result disagrees, so it counts in no lead
DECLINED = "declined"
FAILED = "failed"
BOUND = "bound"  # of the contender "limit": worked out from the card's limits

COLUMNS = ("suite", "name", "pass", "dtype", "contender", "status", "us", "tflops", "gb_per_s", "device", "note")

# A spreadsheet runs a cell that starts with one of the first four, and read_sheet skips a row that starts with #.
# A leading apostrophe keeps such a cell text.
ESCAPED = ("=", "+", "-", "@", "#", "'")


@dataclass(frozen=True)
class Outcome:
    """What became of one contender on one pass of one row."""

    status: str
    us: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Limits:
    """What a card does in a microsecond."""

    flop: float
    flop_fp8: float | None
    bytes: float

    def least_time(self, shape: Shape, pass_: str) -> Outcome | None:
        flop = self.flop_fp8 if shape.fp8 else self.flop
        if flop is None:
            return None
        note = f"{flop / 1e6:.0f} TFLOP/s in {'FP8' if shape.fp8 else '16 bits'} and {self.bytes / 1e6:.2f} TB/s"
        return Outcome(BOUND, max(shape.flop(pass_) / flop, shape.bytes(pass_) / self.bytes), note)


@dataclass
class Race:
    """One pass of one row."""

    suite: str
    name: str
    pass_: str
    dtype: str
    device: str
    outcomes: dict[str, Outcome]

    def time(self, contender: str) -> float | None:
        outcome = self.outcomes.get(contender)
        return outcome.us if outcome and outcome.status != WRONG else None

    def fastest(self, peers: Iterable[str] = PEERS) -> str | None:
        times = {peer: us for peer in peers if (us := self.time(peer))}
        return min(times, key=times.__getitem__, default=None)

    def lead(self, peers: Iterable[str] = PEERS) -> float | None:
        """The fastest peer's time divided by Regard's."""
        return self.ratio(self.fastest(peers) or "")

    def ratio(self, contender: str) -> float | None:
        """The contender's time divided by Regard's."""
        ours, theirs = self.time("regard"), self.time(contender)
        return theirs / ours if ours and theirs else None


@cache
def _recorded() -> dict[tuple[Shape, str], dict[str, float]]:
    shapes = {(shape.suite, shape.name): shape for shape in read_shapes()}
    times: dict[tuple[Shape, str], dict[str, float]] = {}
    with RECORDED.open(newline="") as file:
        for row in csv.DictReader(file):
            key = shapes[row["suite"], row["name"]], row["pass"]
            times.setdefault(key, {peer: float(row[f"{peer}_us"]) for peer in PEERS if row[f"{peer}_us"]})
    return times


def add_recorded(race: Race, shape: Shape) -> None:
    """Stands the H100's record in for peers that were not timed, so that a missing peer never inflates a lead."""
    if race.device != RECORDED_DEVICE:
        return
    for peer, us in _recorded().get((shape.origin or shape, race.pass_), {}).items():
        if not race.time(peer):
            own = race.outcomes.get(peer)
            race.outcomes[peer] = Outcome(FROM_RECORD, us, f"{own.status} in this run: {own.note}" if own else "")


class Writer:
    """Appends race by race: a killed run keeps what it has measured, and one that measures nothing erases nothing."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._started = False

    def write(self, race: Race, shape: Shape) -> None:
        flop, size = shape.flop(race.pass_), shape.bytes(race.pass_)
        with self._path.open("a" if self._started else "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not self._started:
                writer.writerow(COLUMNS)
            for contender, outcome in race.outcomes.items():
                us = outcome.us
                figures = [f"{us:.2f}", f"{flop / us / 1e6:.1f}", f"{size / us / 1e3:.0f}"] if us else ["", "", ""]
                where = [race.suite, race.name, race.pass_, race.dtype]
                cells = [*where, contender, outcome.status, *figures, race.device, outcome.note]
                writer.writerow(f"'{cell}" if cell.startswith(ESCAPED) else cell for cell in cells)
        self._started = True


def read_results(*paths: Path) -> list[Race]:
    """Where files hold the same race, the last one's stands, whole."""
    races: dict[tuple[str, ...], Race] = {}
    for path in paths:
        races |= _read_races(path)
    return list(races.values())


def _read_races(path: Path) -> dict[tuple[str, ...], Race]:
    races: dict[tuple[str, ...], Race] = {}
    for line, cells in read_sheet(path, COLUMNS):
        row = {column: cell.removeprefix("'") for column, cell in cells.items()}
        if row["pass"] not in PASSES:
            raise SheetError(f"{path}, line {line}: pass is {row['pass']!r}; it must be one of {', '.join(PASSES)}")
        try:
            us = float(row["us"].replace(",", ".")) if row["us"] else None
        except ValueError:
            raise SheetError(f"{path}, line {line}: us is {row['us']!r}; it must be a number") from None
        key = row["suite"], row["name"], row["pass"], row["dtype"], row["device"]
        races.setdefault(key, Race(*key, {})).outcomes[row["contender"]] = Outcome(row["status"], us, row["note"])
    if not races:
        raise SheetError(f"{path}: there are no rows below the header")
    return races
