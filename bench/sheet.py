"""Reads a CSV table in the forms that spreadsheets save: any usual encoding and separator, titles, empty rows."""

import csv
import difflib
import io
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import charset_normalizer

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]

# Any other column may be meant to change the problem, so only these are ignored.
REMARKS = re.compile(r"#.*|(note|comment|remark|description|source|link|url|owner|author|date|id)s?")


class SheetError(ValueError):
    """A file that cannot be read. The message names the line and the cause."""


def read_sheet(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), thousands: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row below the header as its line number and its cells by column name.

    `thousands` are the columns whose numbers are often large enough to be written with a comma.
    """
    text, known = _decode(path), [*required, *optional]
    separator, header_line, header = _find_header(path, text, required)
    _check_header(f"{path}, line {header_line}", header, required, known)
    rows = [
        (line, cells)
        for line, cells in _rows(path, text, separator)
        if line > header_line and any(cells) and not cells[0].startswith("#") and _names(cells) != header
    ]
    named = max(i for i, name in enumerate(header) if name) + 1
    least = max(i for i, name in enumerate(header) if name in known)  # editors may drop a last empty cell
    usual = min([len(header), *(len(cells) for _, cells in rows)])
    for line, cells in rows:
        if any(cells[named:]) or len(cells) < least:
            raise SheetError(f"{path}, line {line}: {len(cells)} cells, but the header has {named} columns")
        if separator == "," and len(cells) > least:
            _check_commas(f"{path}, line {line}", header, cells, thousands, overlong=len(cells) > usual)
        yield line, dict.fromkeys(known, "") | dict(zip(header, cells, strict=False))


def _check_commas(where: str, header: list[str], cells: list[str], thousands: Sequence[str], overlong: bool) -> None:
    """An unquoted 4,096 makes two cells, and a row that omits its last cell has room for both.

    A pair such as 1,128 is more often two cells. It is refused only in a row that is longer than others, if it is
    within one of a multiple of 1,024, or if it would give a head dim that is no multiple of 8.
    """
    for (name, following), (left, right) in zip(pairwise([*header, ""]), pairwise(cells), strict=False):
        if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", f"{left},{right}"):
            continue
        odd_dim = following.startswith("dim_") and int(right) % 8
        if right.startswith("0") or (
            name in thousands and (overlong or odd_dim or (int(left + right) + 1) % 1024 <= 2)
        ):
            raise SheetError(
                f"{where}: {left},{right} under {name} can be read two ways; "
                f"write {left}{right} for one number, or {left},{int(right)}.0 for two"
            )


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SheetError(f"{path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SheetError(f"{path}: this is a workbook; save it as CSV")
    readings = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=1)
    if not readings:
        raise SheetError(f"{path}: this is not text in UTF-8, UTF-16 or Windows-1252")
    return str(max(readings, key=lambda reading: reading.encoding == "utf_8"))  # its own ranking distrusts symbols


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise SheetError(f"{path}, line {reader.line_num}: {error}") from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The header is the first row that holds the most required names, under any separator."""
    rows = [(sep, line, _names(cells)) for sep in SEPARATORS for line, cells in _rows(path, text, sep)]
    best = max(rows, key=lambda row: len(set(row[2]) & set(required)), default=None)
    if best is None or not set(best[2]) & set(required):
        raise SheetError(f"{path}: no header; one line must name the columns {', '.join(required)}")
    return best


def _check_header(where: str, header: list[str], required: Sequence[str], known: Sequence[str]) -> None:
    if missing := [name for name in required if name not in header]:
        raise SheetError(f"{where}: the header lacks the column {', '.join(missing)}")
    for name in filter(None, header):
        if name in known and header.count(name) > 1:
            raise SheetError(f"{where}: the column {name} appears twice")
        if name not in known and not REMARKS.fullmatch(name):
            absent = [column for column in known if column not in header]
            meant = difflib.get_close_matches(name, absent, cutoff=0.75)
            advice = f"is it {meant[0]}?" if meant else f"the columns are {', '.join(known)}."
            raise SheetError(f"{where}: unknown column {name}; {advice} To have it ignored, name it #{name}")
