"""The table of times and leads, and the chart."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from bench.peers import PEERS
from bench.results import DECLINED, FROM_RECORD, MEASURED, WRONG, Race
from bench.shapes import PASSES

MARKS = {MEASURED: "", FROM_RECORD: "*", WRONG: "!"}
LEGEND = {
    FROM_RECORD: "is, or rests on, a time recorded earlier on an H100: not the same run",
    WRONG: "the result disagrees, so the time counts in no lead",
}
RATIOS = {"limit": "of limit", "plain": "vs plain", "baseline": "vs base"}


def _groups(races: Sequence[Race]) -> dict[tuple[str, str], list[Race]]:
    suites = list(dict.fromkeys(race.suite for race in races))
    groups: dict[tuple[str, str], list[Race]] = {}
    for race in sorted(races, key=lambda race: (suites.index(race.suite), PASSES.index(race.pass_))):
        groups.setdefault((race.suite, race.pass_), []).append(race)
    return groups


def _time_cell(race: Race, contender: str) -> str:
    outcome = race.outcomes.get(contender)
    if outcome is None:
        return "- "
    return f"{outcome.us:.1f}{MARKS.get(outcome.status, '*'):1}" if outcome.us else f"{outcome.status} "


def mean_lead(races: Sequence[Race], peers: Sequence[str]) -> str:
    """The geometric mean of the rows that have a lead, marked if any of them rests on a time from another run."""
    led = [(race, lead) for race in races if (lead := race.lead(peers))]
    if not led:
        return "-"
    statuses = {race.outcomes[race.fastest(peers) or ""].status for race, _ in led}
    marks = "" if statuses == {MEASURED} else MARKS[FROM_RECORD]
    coverage = f" ({len(led)} of {len(races)} rows)" if len(led) < len(races) else ""
    return f"{geometric_mean(lead for _, lead in led):.3f}{marks}{coverage}"


def _ratio_cells(races: Sequence[Race], columns: Sequence[str]) -> list[str]:
    """Geometric means: Regard's share of the card's limit, and how much longer it takes than another contender."""
    cells = []
    for column in columns:
        ratios = [ratio for race in races if (ratio := race.ratio(column))]
        mean = geometric_mean(ratios) if ratios else None
        cells.append("-" if mean is None else f"{mean:.0%}" if column == "limit" else f"{1 / mean - 1:+.1%}")
    return cells


def _remarks(races: Sequence[Race], contenders: Sequence[str]) -> list[str]:
    """One line for each reason why a contender has no time of its own, with the rows that it covers."""
    rows: dict[str, list[str]] = {}
    statuses = set()
    for race in races:
        for contender in filter(race.outcomes.__contains__, contenders):
            outcome = race.outcomes[contender]
            statuses.add(outcome.status)
            if outcome.status != MEASURED and outcome.note:
                rows.setdefault(f"{contender} {outcome.status}: {outcome.note}", []).append(f"{race.name} {race.pass_}")
    lines = [f"{MARKS[status]} {text}" for status, text in LEGEND.items() if status in statuses]
    bounds = {race.outcomes["limit"].note for race in races if race.time("limit")}
    lines += [f"the card's limits, measured in this run: {note}" for note in sorted(bounds)]
    for reason, names in rows.items():
        lines.append(f"{reason} [{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}]")
    return lines


def table(races: Sequence[Race], peers: Sequence[str]) -> str:
    width = max(len(text) for race in races for text in (race.name, f"{race.suite} {race.pass_}"))
    lines = [f"{races[0].device}; microseconds; a lead is the fastest peer's time divided by Regard's"]
    for (suite, pass_), group in _groups(races).items():
        taken = {name for race in group for name, outcome in race.outcomes.items() if outcome.status != DECLINED}
        rivals, ratios = [peer for peer in peers if peer in taken], [name for name in RATIOS if name in taken]
        contenders = ["regard", *taken & {"baseline"}, *rivals]
        titles = "".join(f"{name:>10} " for name in (*contenders, *map(RATIOS.get, ratios)))
        lines += ["", f"{suite} {pass_}".ljust(width) + f"{titles}  lead"]
        for race in group:
            cells = "".join(_time_cell(race, name).rjust(11) for name in contenders)
            cells += "".join(f"{cell:>10} " for cell in _ratio_cells([race], ratios))
            lines.append(f"{race.name:{width}}{cells}  {mean_lead([race], peers)}")
        each = ", ".join(f"{peer} {mean_lead(group, [peer])}" for peer in rivals)
        means = [f"geometric mean lead {mean_lead(group, peers)}", *([f"over {each}"] if each else [])]
        means += [f"{cell} {RATIOS[name]}" for name, cell in zip(ratios, _ratio_cells(group, ratios), strict=True)]
        lines.append("; ".join(means))
    return "\n".join([*lines, "", *_remarks(races, ["regard", "baseline", "plain", *peers])]).rstrip()


def summary(races: Sequence[Race], peers: Sequence[str]) -> str:
    """A Markdown table with a line for each suite and pass."""
    ratios = [name for name in RATIOS if any(name in race.outcomes for race in races)]
    titles = ["suite", "pass", "rows", "declined", "lead", "lowest lead", *(RATIOS[name] for name in ratios)]
    lines = [[*titles, "worst vs base"] if "baseline" in ratios else titles]
    lines.append(["---"] * len(lines[0]))
    for (suite, pass_), group in _groups(races).items():
        declined = sum(
            race.outcomes[name].status == DECLINED for race in group for name in race.outcomes.keys() & {"regard"}
        )
        lowest = min((race for race in group if race.lead(peers)), key=lambda race: race.lead(peers) or 0, default=None)
        leads = [mean_lead(group, peers), f"{mean_lead([lowest], peers)} {lowest.name}" if lowest else "-"]
        lines.append([suite, pass_, str(len(group)), str(declined), *leads, *_ratio_cells(group, ratios)])
        if "baseline" in ratios:
            worst = min(group, key=lambda race: race.ratio("baseline") or math.inf)
            lines[-1].append(
                f"{_ratio_cells([worst], ['baseline'])[0]} {worst.name}" if worst.ratio("baseline") else "-"
            )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw_chart(races: Sequence[Race], peers: Sequence[str], path: Path) -> None:
    """A panel for each suite and pass, and a bar for each row, in the colour of the row's fastest peer."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    groups = _groups(races)
    suites = list(dict.fromkeys(suite for suite, _ in groups))
    passes = [name for name in PASSES if any(name == pass_ for _, pass_ in groups)]
    names = {suite: list(dict.fromkeys(race.name for race in races if race.suite == suite)) for suite in suites}
    heights = [0.22 * len(names[suite]) + 0.7 for suite in suites]
    figure = Figure(figsize=(max(8.5, 2.5 + 3.4 * len(passes)), sum(heights) + 1), layout="constrained")
    grid = figure.add_gridspec(len(suites), len(passes), height_ratios=heights)
    for (suite, pass_), group in groups.items():
        axes = figure.add_subplot(grid[suites.index(suite), passes.index(pass_)])
        for race in group:
            lead, peer, y = race.lead(peers) or 0, race.fastest(peers), names[suite].index(race.name)
            if lead and peer:
                hatch = "" if race.outcomes[peer].status == MEASURED else "//"
                axes.barh(y, lead, color=PEERS[peer].colour, hatch=hatch, edgecolor="white", linewidth=0)
            status = race.outcomes["regard"].status if "regard" in race.outcomes else "no result"
            label = f"{lead:.2f}" if lead else "no peer" if status == MEASURED else status
            axes.text(lead, y, f" {label}", va="center", fontsize=8)
        first = all((suite, earlier) not in groups for earlier in passes[: passes.index(pass_)])
        axes.set_yticks(range(len(names[suite])), names[suite] if first else [], fontsize=8, parse_math=False)
        axes.set_ylim(len(names[suite]) - 0.4, -0.6)
        axes.set_xlim(0, 1.18 * max(1, *(race.lead(peers) or 0 for race in group)))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{suite} {pass_}: mean {mean_lead(group, peers)}", fontsize=10, parse_math=False)
    fastest = {race.fastest(peers) for race in races}
    keys = [Patch(color=PEERS[peer].colour, label=PEERS[peer].title) for peer in peers if peer in fastest]
    keys.append(Patch(facecolor="grey", edgecolor="white", hatch="//", label="recorded (*)"))
    figure.legend(handles=keys, loc="outside lower center", ncols=min(5, len(keys)), fontsize=8, frameon=False)
    figure.suptitle(f"Fastest peer's time divided by Regard's, {races[0].device}")
    figure.savefig(path, dpi=110)
