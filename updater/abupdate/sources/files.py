"""Bundles as files: one that somebody names, or several, as a stick or a hawkBit deployment holds them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cmp_to_key

from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error, Outage, explain
from abupdate.release import source as bytes_source
from abupdate.release.bundle import Bundle, open_bundle
from abupdate.release.version import compare
from abupdate.signing import keys
from abupdate.sources import network
from abupdate.sources.source import File, Offer


@contextmanager
def authenticated(
    device: Device, location: str | bytes_source.Source, *, size: int = 0, limited: bool = True
) -> Iterator[Bundle]:
    """Every bundle is opened here: it is signed by a key of the device's, and made for its kind."""
    is_web = isinstance(location, str) and bytes_source.is_web(location)
    http, compatible = network.http_settings(device) if is_web else None, device.running.compatible
    if http and not limited:
        http.limit = 0
    try:
        with open_bundle(location, trust.current(device), http, size=size) as bundle:
            if bundle.header.compatible != compatible:
                raise Error(
                    f"{bundle.source.name} is for {bundle.header.compatible!r}, "
                    f"and this device is {compatible!r}",
                    hint="Use a bundle that was built for this device.",
                    code=Code.INCOMPATIBLE,
                )
            yield bundle
    except keys.Untrusted as refusal:
        raise trust.explained(device, refusal) from None


def offers(device: Device, locations: Iterable[str]) -> tuple[list[Offer], list[Error]]:
    """The releases in these files, the oldest first; and why each of the other files cannot serve."""
    running, found, refusals = device.running, [], []
    for location in locations:
        try:
            with authenticated(device, location) as bundle:
                header, name = bundle.header, bundle.source.name
            if header.base and header.base.version != running.version and header.id != running.id:
                raise Error(
                    f"{name} is a delta from {header.base.version}, and {running.version} is running",
                    code=Code.NEEDS_FULL_BUNDLE,
                )
            found.append((header, location))
        except Outage:
            raise
        except (Error, OSError) as error:
            refusals.append(explain(error))
    files: dict[tuple[str, str], list[File]] = {}
    for header, location in sorted(found, key=lambda item: item[0].size):
        files.setdefault((header.id, header.version), []).append(File(location))
    listed = (Offer(*release, some) for release, some in files.items())
    return sorted(listed, key=lambda offer: cmp_to_key(compare)(offer.version)), refusals
