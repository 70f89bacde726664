"""Opening a bundle for a device, with its keys and its network settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.release.bundle import Bundle, open_bundle
from abupdate.release.source import Source, is_web
from abupdate.signing import keys
from abupdate.sources import network


@contextmanager
def authenticated(device: Device, source: str | Source, *, size: int = 0) -> Iterator[Bundle]:
    http = network.http_settings(device) if isinstance(source, str) and is_web(source) else None
    try:
        with open_bundle(source, trust.current(device), http, size=size) as bundle:
            yield bundle
    except keys.Untrusted as refusal:
        raise trust.explained(device, refusal) from None
