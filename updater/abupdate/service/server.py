"""The device's own server, which is a channel or hawkBit."""

from dataclasses import replace

from abupdate.device.record.device import Device
from abupdate.errors import Code, Error, explain, printable
from abupdate.net.settings import HttpSettings
from abupdate.sources import network
from abupdate.sources.channel import Channel
from abupdate.sources.hawkbit import HawkBit


def _http(device: Device) -> HttpSettings:
    """DownloadLimit= is for releases. It must not hide the index that calls one urgent."""
    return replace(network.http_settings(device), limit=0)


def connect(device: Device) -> Channel | HawkBit:
    if not device.config.server:
        hint = "Set Channel= or HawkBit= in /etc/abupdate/abupdate.conf, or give 'apply' a SOURCE."
        raise Error("this device has no channel", hint=hint, code=Code.NO_SERVER)
    return HawkBit(device, _http(device)) if device.config.hawkbit else Channel(device, _http(device))


def connection_error(device: Device) -> str | None:
    """Why the next update could not come from the server just now. A captive portal's page does not pass."""
    try:
        http = network.hurried(_http(device))
        if device.config.hawkbit:
            HawkBit(device, http).ddi.poll()
        else:
            Channel(device, http, rehearsal=True).ask()
    except (Error, OSError) as error:
        return printable(str(explain(error)))
    return None
