"""Choosing among several bundles, as a USB stick or a hawkBit deployment holds them."""

from collections.abc import Iterable
from functools import cmp_to_key
from typing import NamedTuple

from abupdate.device.record.device import Device
from abupdate.errors import Code, Error, Outage, explain
from abupdate.fleet.sources import authenticated
from abupdate.release.header import Header
from abupdate.release.version import compare


class Offer(NamedTuple):
    location: str
    header: Header


def fitting(device: Device, locations: Iterable[str]) -> tuple[list[Offer], list[Error]]:
    """Those that this device can use, the newest and then the smallest first; and the faults of the rest."""
    running, offers, refusals = device.running, [], []
    for location in locations:
        try:
            with authenticated(device, location) as bundle:
                header, name = bundle.header, bundle.source.name
            if header.compatible != running.compatible:
                raise Error(
                    f"{name} is for {header.compatible!r}, and this device is {running.compatible!r}",
                    code=Code.INCOMPATIBLE,
                )
            if header.base and header.base.version != running.version and header.id != running.id:
                raise Error(
                    f"{name} is a delta from {header.base.version}, and {running.version} is running",
                    code=Code.NEEDS_FULL_BUNDLE,
                )
            offers.append(Offer(location, header))
        except Outage:
            raise
        except (Error, OSError) as error:
            refusals.append(explain(error))

    def order(a: Offer, b: Offer) -> int:
        return compare(b.header.version, a.header.version) or a.header.size - b.header.size

    return sorted(offers, key=cmp_to_key(order)), refusals


def by_release(found: Iterable[Offer]) -> list[tuple[Header, list[str]]]:
    """Each release with the locations of its files, in the order given."""
    releases: dict[str, tuple[Header, list[str]]] = {}
    for location, header in found:
        releases.setdefault(header.id, (header, []))[1].append(location)
    return list(releases.values())
