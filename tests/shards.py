"""Dividing the tests among machines, for `ci/test full --shard K/N`."""

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

# What a test counts for, unless it has the mark `minutes`.
USUAL_MINUTES = 2


class Shard(NamedTuple):
    number: int
    total: int

    def share(self, costs):
        """This shard's names out of `costs`. The longest goes first, to the shard that has least to do."""
        loads, mine = {}, set()
        for position, name in enumerate(sorted(costs, key=lambda name: (-costs[name], name))):
            number = position + 1 if position < self.total else min(loads, key=loads.get)
            loads[number] = loads.get(number, 0) + costs[name]
            if number == self.number:
                mine.add(name)
        return mine


def parse(text):
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ArgumentTypeError(f"{text!r} is not a shard; write K/N, with K from 1 to N, as in 3/16")
    return Shard(int(match[1]), int(match[2]))


def minutes(test):
    mark = test.get_closest_marker("minutes")
    return mark.args[0] if mark else USUAL_MINUTES
