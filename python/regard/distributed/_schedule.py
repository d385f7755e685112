"""Who computes and sends what in context-parallel attention. Arithmetic on positions, the same on every rank."""

from dataclasses import dataclass
from typing import NamedTuple


class Block(NamedTuple):
    """One call of attention, aligned top-left. No row of it is empty."""

    queries: slice  # of the rank's own tokens
    keys: slice  # of its parcel
    window: tuple[int | None, int | None]
    diagonal: bool  # every query is in exactly one such block


class Parcel(NamedTuple):
    """A run of one rank's keys that another rank's queries reach, and the work on it."""

    tokens: slice  # of the owner's own tokens
    blocks: list[Block]


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    """Of 2 * ranks equal chunks. An early one goes with a late one, so every rank has the same causal work."""
    return rank, 2 * ranks - 1 - rank


def _shifted(span: range, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


@dataclass(frozen=True)
class Schedule:
    ranks: int
    chunk: int  # tokens
    left: int | None
    right: int | None

    def parcels(self, reader: int, owner: int) -> list[Parcel]:
        """The keys of `owner` that the queries of `reader` see, and no others."""
        parcels = []
        for place, keys in enumerate(self._spans(owner)):
            pairs = [self._trim(queries, keys) for queries in self._spans(reader)]
            reaches = [(half, *pair) for half, pair in enumerate(pairs) if pair[0] and pair[1]]
            apart = len(reaches) == 2 and reaches[0][2].stop < reaches[1][2].start
            for group in [[reach] for reach in reaches] if apart or not reaches else [reaches]:
                span = range(group[0][2].start, group[-1][2].stop)
                blocks = [self._block(reader, *reach, span, reader == owner and reach[0] == place) for reach in group]
                parcels.append(Parcel(_shifted(span, place * self.chunk - keys.start), blocks))
        return parcels

    def _spans(self, rank: int) -> list[range]:
        return [range(index * self.chunk, (index + 1) * self.chunk) for index in chunks_of(rank, self.ranks)]

    def _bounds(self) -> tuple[int, int]:
        length = 2 * self.ranks * self.chunk
        return length if self.left is None else self.left, length if self.right is None else self.right

    def _trim(self, queries: range, keys: range) -> tuple[range, range]:
        """Leaves the queries that see any of the keys, and the keys that any of the queries see."""
        left, right = self._bounds()
        return (
            range(max(queries.start, keys.start - right), min(queries.stop, keys.stop + left)),
            range(max(keys.start, queries.start - left), min(keys.stop, queries.stop + right)),
        )

    def _block(self, reader: int, half: int, queries: range, keys: range, parcel: range, diagonal: bool) -> Block:
        # After trimming, the first query sees the first key, so neither bound is negative.
        left, right = self._bounds()
        left, right = left - (queries.start - keys.start), right + (queries.start - keys.start)
        window = left if left < len(queries) - 1 else None, right if right < len(keys) - 1 else None
        own = _shifted(queries, half * self.chunk - self._spans(reader)[half].start)
        return Block(own, _shifted(keys, -parcel.start), window, diagonal)
