"""Learning how far things have moved, from the references to them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abupdate.delta.patch import Numbers, Table
from abupdate.delta.references import Indices, Keys, Words


class Votes(NamedTuple):
    """How many references say that a key has moved by an amount."""

    keys: NDArray[np.uint64]
    amounts: Words
    counts: Numbers

    @classmethod
    def of(cls, keys: Keys, amounts: Words) -> "Votes":
        return cls(keys.astype(np.uint64), amounts, np.ones(len(keys), np.int64))

    def only(self, which: Indices | NDArray[np.bool_]) -> "Votes":
        return Votes(self.keys[which], self.amounts[which], self.counts[which])

    def joined(self, starts: Indices) -> "Votes":
        return Votes(self.keys[starts], self.amounts[starts], np.add.reduceat(self.counts, starts))


def _starts(*columns: Keys) -> Indices:
    """Where each run of equal rows starts."""
    differs = np.zeros(len(columns[0]), np.bool_)
    differs[:1] = True
    for column in columns:
        differs[1:] |= column[1:] != column[:-1]
    return differs.nonzero()[0]


def tally(parts: Iterable[Votes]) -> Votes:
    """All the votes, in order of key."""
    none = Votes.of(np.zeros(0, np.uint32), np.zeros(0, np.uint32))
    votes = Votes(*map(np.concatenate, zip(none, *parts, strict=True)))
    keys, amounts, _ = votes
    wide = keys.max(initial=0) >> 32
    votes = votes.only(np.lexsort((amounts, keys)) if wide else np.argsort(keys << 32 | amounts))
    return votes.joined(_starts(votes.keys, votes.amounts))


def learn(parts: Iterable[Votes]) -> Table:
    """The table that most votes agree with, without the rows that would cost more than they correct."""
    votes = tally(parts)
    starts = _starts(votes.keys)
    most = np.maximum.reduceat(votes.counts, starts).repeat(np.diff(starts, append=len(votes.keys)))
    votes = votes.only(votes.counts == most)
    votes = votes.only(_starts(votes.keys))
    # When a weak run goes, its neighbours may join and become strong.
    for least in (2, 3, 0):
        votes = votes.joined(_starts(votes.amounts))
        votes = votes.only(votes.counts >= least)
    skip = int(len(votes.keys) > 0 and votes.amounts[0] == 0)
    return Table(votes.keys[skip:], np.r_[np.uint32(0), votes.amounts[skip:]])
