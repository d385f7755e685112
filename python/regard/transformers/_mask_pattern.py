"""Finds in the graph of a mask function what needs no regard.Mask: a band, within sequences or not.

Each node gets a meaning from those of its arguments, or None. A rule holds for every value of the indices and tensors.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._binding.torch_objects import DTYPES
from regard._function import graph as op
from regard._function.graph import MOST_AXES, Program, Value

_FIELDS = 3 + MOST_AXES  # of a node: its operation, dtype, arguments and index
_INDICES = -1
_BOOL = DTYPES.index(torch.bool)
_SAFE = {DTYPES.index(torch.int32): 2**30, DTYPES.index(torch.int64): 2**62}  # with less added, no position wraps


class Pattern(NamedTuple):
    """A query sees the keys of its own sequence, from `left` before it to `right` after it. None is no bound."""

    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None  # [batch, tokens]
    positions: Tensor | None = None  # [batch, tokens], where the band is over these and not over the indices


class _Sum(NamedTuple):
    """of_query * x[query] + of_key * x[key] + constant, where x is the indices or an array of [batch, tokens]."""

    of_query: int
    of_key: int
    constant: int
    x: int | None  # None for a number


class _Distance(NamedTuple):
    """abs(x[key] - x[query])."""

    x: int


class _Band(NamedTuple):
    """low <= x[key] - x[query] <= high. An end that is None is open."""

    low: int | None
    high: int | None
    x: int


class _All(NamedTuple):
    """True where all of the bands hold, of which no two have the same x."""

    bands: tuple[_Band, ...]


def _is_number(meaning: Any) -> bool:
    return isinstance(meaning, _Sum) and meaning.x is None


def _is_difference(meaning: Any) -> bool:
    return isinstance(meaning, _Sum) and (meaning.of_query, meaning.of_key) in ((1, -1), (-1, 1))


def _add(a: Any, b: Any, sign: int) -> _Sum | None:
    if not isinstance(a, _Sum) or not isinstance(b, _Sum) or (a.x is not None and b.x is not None and a.x != b.x):
        return None
    x = b.x if a.x is None else a.x
    return _Sum(a.of_query + sign * b.of_query, a.of_key + sign * b.of_key, a.constant + sign * b.constant, x)


def _integer(code: int, a: Any, b: Any) -> _Sum | _Distance | None:
    if code in (op.ADD, op.SUBTRACT):
        return _add(a, b, 1 if code == op.ADD else -1)
    if code == op.MULTIPLY and _is_number(b) and b.constant == -1:
        return _add(_Sum(0, 0, 0, None), a, -1)
    if code == op.ABS and _is_difference(a) and a.constant == 0:
        return _Distance(a.x)
    return None


def _at_most(a: Any, b: Any, gap: int) -> _All | None:
    """a + gap <= b."""
    if isinstance(a, _Distance) and _is_number(b):
        return _All((_Band(gap - b.constant, b.constant - gap, a.x),))
    room = _add(b, a, -1)
    if room is None or room.x is None:
        return None
    spare = room.constant - gap
    if _is_difference(room):
        return _All((_Band(-spare, None, room.x) if room.of_key == 1 else _Band(None, spare, room.x),))
    is_never_negative = room.x == _INDICES and room.of_query >= 0 and room.of_key >= 0 and spare >= 0
    return _All(()) if is_never_negative else None


def _equal(a: Any, b: Any) -> _All | None:
    gap: Any = _add(a, b, -1)
    return _All((_Band(0, 0, gap.x),)) if _is_difference(gap) and gap.constant == 0 else None


def _tighter(choose: Any, a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else choose(a, b)


def _overlap(a: _Band, b: _Band) -> _Band:
    return _Band(_tighter(max, a.low, b.low), _tighter(min, a.high, b.high), a.x)


def _both(a: Any, b: Any) -> _All | bool | None:
    if a is False or b is False:
        return False
    if a is None or b is None:
        return None
    bands = {band.x: band for band in a.bands}
    for band in b.bands:
        bands[band.x] = _overlap(bands[band.x], band) if band.x in bands else band
    return _All(tuple(bands.values()))


def _either(a: Any, b: Any) -> Any:
    if a is False or b is False:
        return b if a is False else a
    if a is None or b is None or len(a.bands) != 1 or len(b.bands) != 1 or a.bands[0].x != b.bands[0].x:
        return None
    first, second = a.bands[0], b.bands[0]
    shared = _overlap(first, second)
    if shared.low is not None and shared.high is not None and shared.low > shared.high + 1:
        return None  # there is a gap between them
    low = None if first.low is None or second.low is None else min(first.low, second.low)
    high = None if first.high is None or second.high is None else max(first.high, second.high)
    return _All((_Band(low, high, first.x),))


def _truth(code: int, a: Any, b: Any) -> Any:
    if code in (op.LESS, op.LESS_EQUAL):
        return _at_most(a, b, 1 if code == op.LESS else 0)
    if code == op.CONVERT and _is_number(a):
        return _All(()) if a.constant else False
    if code == op.EQUAL:
        return _equal(a, b)
    if code == op.AND:
        return _both(a, b)
    return _either(a, b) if code == op.OR else None


def _meaning_of_result(program: Program, batch: Value, query: Value, key: Value) -> Any:
    meanings: list[Any] = []
    for start in range(0, len(program.nodes), _FIELDS):
        code, dtype, first, second, _, _, index = program.nodes[start : start + _FIELDS]
        meaning: Any = None
        if len(meanings) in (query.node, key.node):
            meaning = _Sum(1, 0, 0, _INDICES) if len(meanings) == query.node else _Sum(0, 1, 0, _INDICES)
        elif code <= op.KEY or (dtype != _BOOL and dtype not in _SAFE):
            pass
        elif dtype == _BOOL and code == op.SCALAR:
            meaning = _All(()) if program.integers[index] else False
        elif dtype == _BOOL:
            meaning = _truth(code, meanings[first], meanings[second])
        elif code == op.SCALAR:
            meaning = _Sum(0, 0, program.integers[index], None)
        elif code == op.LOAD:
            if program.arrays[index].ndim == 2 and first == batch.node and second in (query.node, key.node):
                meaning = _Sum(1, 0, 0, index) if second == query.node else _Sum(0, 1, 0, index)
        else:
            meaning = _integer(code, meanings[first], meanings[second])
        if isinstance(meaning, _Sum) and not _cannot_wrap(meaning, _SAFE[dtype]):
            meaning = None
        meanings.append(meaning)
    return meanings[-1]


def _cannot_wrap(meaning: _Sum, safe: int) -> bool:
    return abs(meaning.of_query) <= 1 and abs(meaning.of_key) <= 1 and -safe < meaning.constant < safe


def pattern_of(program: Program, batch: Value, query: Value, key: Value) -> Pattern | None:
    """The last three are what the function was given. Neither token's is ever negative."""
    meaning = _meaning_of_result(program, batch, query, key)
    if not isinstance(meaning, _All):
        return None
    whole, ids, positions = _Band(None, None, _INDICES), [], []
    for band in meaning.bands:
        if band.x != _INDICES and band.low == 0 and band.high == 0:
            ids.append(program.arrays[band.x])
            continue
        if band.x != _INDICES:
            positions.append(program.arrays[band.x])
        whole = _overlap(whole, band)
    left = None if whole.low is None else -operator.index(whole.low)
    right = None if whole.high is None else operator.index(whole.high)
    if max(len(ids), len(positions)) > 1 or (left is not None and left < 0) or (right is not None and right < 0):
        return None
    return Pattern(left, right, ids[0] if ids else None, positions[0] if positions else None)
