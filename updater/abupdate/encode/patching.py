"""Making a patch, given its copies: choosing regions, learning their tables, and correcting the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from abupdate.delta import references
from abupdate.delta.patch import LITERAL, Column, Copies, Numbers, Patch, Region, Table
from abupdate.delta.references import Kind, Words
from abupdate.encode import elf, regions, tables
from abupdate.encode.tables import Votes
from abupdate.tree.listing import CHUNK_SIZE

# What a region and a table's row cost, in corrections.
_REGION, _ROW = 4, 3


class _Candidate:
    """A region's references, and how they would have to change."""

    def __init__(
        self, column: Column, copies: Copies, guess: bytes, new: bytes, predicted: bytearray
    ) -> None:
        self.column = column
        self.found, copied = column.references(guess, 0, copies)
        which = self.found.which
        self._copied, self._guessed = copied[which], column.words(guess)[which]
        self._needed = (column.words(new)[which] - column.words(predicted)[which]) * self._copied

        wanted = self._guessed + self._needed
        if column.region.kind is Kind.ARM64:
            amounts = self._targets_in(new) - self.found.keys.astype(np.uint32)
        else:
            amounts = wanted - self.found.moved(np.zeros_like(wanted))
            # Some words count backwards.
            amounts = np.where(self.found.moved(amounts) == wanted, amounts, -amounts)
        usable = self._copied & (self.found.moved(amounts) == wanted)
        self.votes = Votes.of(self.found.keys[usable], amounts[usable])

    def _targets_in(self, new: bytes) -> Words:
        words = self.column.words(new)
        places = np.arange(len(words), dtype=np.uint32) * 4
        places += (self.column.offset - self.column.region.new_origin) % 2**32
        found = references.find(Kind.ARM64, words, words, places, places)
        targets = np.zeros_like(words)
        targets[found.which] = found.keys
        return targets[self.found.which]

    def change(self, table: Table) -> Words:
        return (self.found.moved(table.look_up(self.found.keys)) - self._guessed) * self._copied

    def gain(self, table: Table) -> int:
        """The corrections that the table saves here, less the region's cost."""
        return np.count_nonzero(self._needed) - np.count_nonzero(self._needed != self.change(table)) - _REGION


class Patcher:
    def __init__(self, old: bytes, new: bytes, bounds: Numbers, shifts: Numbers, codec: int) -> None:
        self._codec = codec
        self._old, self._new, self._files = old, new, list(elf.find(new))
        literals = (new[bounds[step] : bounds[step + 1]] for step in np.flatnonzero(shifts == LITERAL))
        self._copies = Copies(bounds, shifts, b"".join(literals))
        self._guess = self._copies.guess(self._read, 0, len(new))
        self._predicted = bytearray(self._guess)
        self._regions: list[Region] = []

    def _read(self, offset: int, size: int) -> bytes:
        return self._old[offset : offset + size]

    def _candidates(self, group: regions.Group, *, wrong: int = _REGION + 1) -> Iterator[_Candidate]:
        """Those of the regions that have at least so many wrong words."""
        for column in (Column.of(region, 0, len(self._new)) for region in group):
            if (
                column.size
                and np.count_nonzero(column.words(self._new) != column.words(self._predicted)) >= wrong
            ):
                yield _Candidate(column, self._copies, self._guess, self._new, self._predicted)

    def votes(self) -> Iterator[tuple[int, Votes]]:
        """For the shared tables, by number."""
        for candidate in self._candidates(list(regions.shared(self._new, self._files)), wrong=0):
            yield candidate.column.region.table, candidate.votes

    def _adopt(self, candidate: _Candidate, table: Table, number: int) -> None:
        candidate.column.words(self._predicted)[candidate.found.which] += candidate.change(table)
        region = candidate.column.region._replace(table=number)
        last = self._regions[-1] if self._regions else None
        adjoins = last and last.end == region.start and not (last.end - last.start) % last.stride
        if last and adjoins and last._replace(start=region.start, end=region.end) == region:
            region = region._replace(start=self._regions.pop().start)
        self._regions.append(region)

    def patch(self, shared: Sequence[Table]) -> Patch:
        for candidate in self._candidates(list(regions.shared(self._new, self._files)), wrong=1):
            number = candidate.column.region.table
            if candidate.gain(shared[number]) + _REGION > 1:  # such regions are alike, and compress well
                self._adopt(candidate, shared[number], number)
        own: list[Table] = []
        for group in regions.own(
            self._new, self._files, list(elf.find(self._old)), self._copies, self._codec
        ):
            if chosen := _choose(list(self._candidates(group))):
                for candidate in chosen[0]:
                    self._adopt(candidate, chosen[1], len(shared) + len(own))
                own.append(chosen[1])

        # By the very steps that a device takes, so that the result is exact whatever was assumed above.
        patch = Patch(self._copies, self._regions, own, np.zeros(0, np.int64), np.zeros(0, np.uint32))
        size = len(self._new)
        predicted = b"".join(patch.predict(self._read, shared, n) for n in range(-(-size // CHUNK_SIZE)))
        difference = np.frombuffer(self._new + bytes(-size % 4), "<u4") - np.frombuffer(predicted, "<u4")
        wrong = np.flatnonzero(difference)
        return replace(patch, wrong=wrong, corrections=difference[wrong])


def _choose(candidates: list[_Candidate]) -> tuple[list[_Candidate], Table] | None:
    """The regions that agree on a table, and that table, if it pays."""
    for rounds_left in (3, 2, 1, 0) if candidates else ():
        table = tables.learn(candidate.votes for candidate in candidates)
        gains = [(gain, candidate) for candidate in candidates if (gain := candidate.gain(table)) > 0]
        settled, candidates = len(gains) == len(candidates), [candidate for _, candidate in gains]
        if settled or not rounds_left:
            return (candidates, table) if sum(gain for gain, _ in gains) > _ROW * len(table.keys) else None
    return None
