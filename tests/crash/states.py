"""The states in which a power cut can leave a card, given a log of its writes and flushes."""

import os
import random
from functools import cached_property
from typing import NamedTuple

from abupdate.disk import table
from cards import sh


class State(NamedTuple):
    flushes: int  # that were completed
    arrived: int = 0  # a bit for each of the parts written after them

    def __str__(self):
        return f"after {self.flushes} flushes, with the parts {self.arrived:#x}"[:200]


class Log:
    """`epochs` has the writes between one flush and the next, to a card that was the image `before`."""

    def __init__(self, before, epochs):
        self.before, self.epochs = before, epochs
        self.partitions = table.read(before)

    def partition_at(self, offset):
        inside = (name for name, part in self.partitions.items() if 0 <= offset - part.offset < part.size)
        return next(inside, "table")

    @cached_property
    def parts(self):
        """For each epoch, what a card may lose singly: any block of Btrfs, any sector elsewhere.

        A write that changes nothing is left out, since it makes no state of its own.
        """
        epochs, sectors = [], {}
        with self.before.open("rb") as disk:
            for epoch in self.epochs:
                parts = []
                for offset, data in epoch:
                    size = 512 if self.partition_at(offset) in ("esp", "firmware", "table") else 4096
                    for at in range(0, len(data), size):
                        part = data[at : at + size]
                        new = {offset + at + n: part[n : n + 512] for n in range(0, len(part), 512)}
                        if any((sectors.get(n) or os.pread(disk.fileno(), 512, n)) != new[n] for n in new):
                            sectors.update(new)
                            parts.append((offset + at, part))
                epochs += [parts] if parts else []
        return epochs

    def touched(self, flushes):
        """The partitions that are written next."""
        return {self.partition_at(offset) for epoch in self.parts[flushes:][:1] for offset, _ in epoch}

    def partial_states(self, flushes, count):
        """Up to `count` different ones: any parts, a single one, all but one, or a first stretch."""
        size = len(self.parts[flushes])
        everything = 2**size - 1
        if everything - 1 <= count:
            return [State(flushes, arrived) for arrived in range(1, everything)]
        rng, found = random.Random(flushes), {}
        while len(found) < count:
            a, b, one = rng.getrandbits(size), rng.getrandbits(size), 1 << rng.randrange(size)
            arrived = rng.choice([a, a, a & b, a | b, one, everything - one, one - 1])
            if 0 < arrived < everything:
                found[arrived] = State(flushes, arrived)
        return list(found.values())

    def states(self, *, on_esp, elsewhere):
        """The state at every flush, and so many partial ones after each."""
        for flushes in range(len(self.parts)):
            yield State(flushes)
            on_fat = {"esp", "firmware"} & self.touched(flushes)
            yield from self.partial_states(flushes, on_esp if on_fat else elsewhere)
        yield State(len(self.parts))

    def writes(self, state):
        for epoch in self.parts[: state.flushes]:
            yield from epoch
        if state.arrived:
            yield from (part for n, part in enumerate(self.parts[state.flushes]) if state.arrived >> n & 1)

    def write(self, state, path):
        sh("cp", "--sparse=auto", self.before, path)
        with path.open("r+b") as file:
            for offset, data in self.writes(state):
                os.pwrite(file.fileno(), data, offset)
        return path
