"""Looking for the file of requests beside the channel, on the connection that the check has left open."""

from dataclasses import replace

from abupdate.device.record.device import Device
from abupdate.errors import Code, Error
from abupdate.net import web
from abupdate.net.client import Client, Refused
from abupdate.release import request
from abupdate.sources import network

FETCHED = "requests"  # in this boot's folder, until they are answered
_TAG = "requests-tag"
_ABSENT = (401, 403, 404, 410)  # S3 hides whether a file is there from those who may not list


def _download(client: Client) -> bytes:
    """One that is too large counts as empty, so that it is not fetched at each check."""
    try:
        return client.ask({}, most=request.MAX_SIZE).body
    except Error as error:
        if error.code is not Code.BAD_ANSWER:
            raise
        return b""


def fetch(device: Device, host_key: bytes) -> None:
    """Most of the time there is none, and HEAD spares the page that says so."""
    assert device.boot
    name = request.name_for(host_key)
    http = replace(network.hurried(network.http_settings(device)), limit=0)
    client, known = (
        Client(web.beside(device.config.channel.rstrip("/"), name), http),
        device.boot.folder / _TAG,
    )
    try:
        tag = client.ask({}, most=0, method="HEAD").etag
        if not (tag and known.exists() and known.read_text() == tag):
            device.boot.replace(FETCHED, _download(client).decode(errors="replace"))
            device.boot.replace(_TAG, tag)
    except Refused as refusal:
        if refusal.status not in _ABSENT:
            raise
        known.unlink(missing_ok=True)
        (device.boot.folder / FETCHED).unlink(missing_ok=True)
