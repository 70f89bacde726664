"""A channel: a signed index on a web server, beside the files that it lists."""

import hashlib
import json
import time
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from abupdate import log
from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.state import State
from abupdate.errors import Code, Error
from abupdate.net import web
from abupdate.net.client import Client
from abupdate.net.settings import HttpSettings
from abupdate.release import channel
from abupdate.release.channel import Index, Recall, Release
from abupdate.release.version import compare
from abupdate.sources.network import hurried
from abupdate.sources.source import Answer, File, Offer, Source

# Seconds. Where files have a fixed date, a server gives two indexes of one size the same ETag.
_ETAG_LIFE = 7 * 86400


def name_of(url: str) -> str:
    return unquote(urlsplit(url).path.rstrip("/").removesuffix(channel.SUFFIX).rpartition("/")[2])


class Channel(Source):
    def __init__(self, device: Device, http: HttpSettings, *, rehearsal: bool = False) -> None:
        """A rehearsal in a trial asks as the device would after the commit."""
        self._device, self._http, self._rehearsal = device, http, rehearsal
        parts = urlsplit(device.config.channel)
        path = parts.path.rstrip("/").removesuffix(channel.SUFFIX)
        self._url = parts._replace(path=path + channel.SUFFIX).geturl()
        self._name, self._serial = name_of(device.config.channel), 0
        self._notes: dict[str, str | None] = {}  # their hashes, by the release's ID

    def hurry(self) -> None:
        self._http = hurried(self._http)

    def ask(self) -> Answer:
        index, running = self.index(), self._device.running
        self._notes = {release.id: release.notes for release in index.releases}
        withdrawn = [release for release in index.releases if release.withdrawn]
        message = f"The channel {index.channel} has nothing for release {running.version}."
        if any(release.id == running.id for release in withdrawn):
            message += " The running release is withdrawn."
        name = self._device.id
        return Answer(
            [self._offer(release, name) for release in index.releases if not release.withdrawn],
            Outcome(Result.NOTHING_TO_DO, running.version, message),
            # A channel stages neither a repair nor a downgrade, so it calls neither off.
            {
                release.id: "it is withdrawn from the channel"
                for release in withdrawn
                if compare(release.version, running.version) > 0
            },
            recalls=self._recalls(withdrawn),
        )

    def notes(self, offer: Offer) -> str | None:
        """They are fetched once, and no update waits long for them."""

        def verified(data: bytes) -> str:
            if hashlib.sha256(data).hexdigest() != digest:
                raise ValueError("they do not match their hash")
            return data.decode()[: channel.MOST_NOTES]

        if not (digest := self._notes.get(offer.id)):
            return None
        cache = self._device.data.mount / "notes.txt"
        with suppress(OSError, ValueError):
            return verified(cache.read_bytes())
        with log.ignoring("fetching the release's notes", Error, OSError, ValueError):
            client = Client(web.beside(self._url, channel.notes_file(digest)), hurried(self._http))
            text = verified(data := client.ask({}, most=4 * channel.MOST_NOTES).body)
            with log.ignoring("caching the notes", OSError):
                cache.write_bytes(data)
            return text
        return None

    def _recalls(self, withdrawn: list[Release]) -> dict[str, Recall]:
        """What `abupdate run` has made of a release goes with it."""
        changed = [deployment for deployment in self._device.deployments if deployment.local]
        return {
            release_id: release.recall
            for release in withdrawn
            if release.recall
            for release_id in (release.id, *(d.id for d in changed if d.version == release.version))
        }

    def _offer(self, release: Release, device_id: str) -> Offer:
        # A delta is published only if it is smaller than the blocks that it stands for.
        fitting = sorted(
            (d for d in release.deltas if d.base == self._device.running.id), key=lambda d: d.size
        )
        files = [File(web.beside(self._url, delta.file), delta.size, is_delta=True) for delta in fitting[:1]]
        return Offer(
            release.id,
            release.version,
            [*files, self.bundle(release)],
            rolled_out=release.reaches(device_id),
            required=release.required,
            urgent=bool(release.urgent),
        )

    def bundle(self, release: Release) -> File:
        return File(web.beside(self._url, release.file), release.size)

    def remember(self, state: State) -> None:
        if self._serial > state.channels.get(self._name, 0):
            state.channels[self._name] = self._serial

    def index(self) -> Index:
        """Raises unless it is one that this device follows."""
        device, now = self._device, trust.current(self._device)
        trusted = trust.for_next_update(device) if self._rehearsal else now
        index = self._fetch(trusted)
        if index.compatible != device.running.compatible:
            raise Error(
                f"the channel is for {index.compatible!r}, and this device is {device.running.compatible!r}",
                hint="Check Channel=.",
                code=Code.INCOMPATIBLE,
            )
        seen = 0 if now - trusted else device.state.channels.get(self._name, 0)  # retiring a key forgets it
        if index.serial < seen:
            raise Error(
                f"the index of {index.channel} is older than one seen before: "
                f"serial {index.serial}, not {seen}",
                hint="A cache may be stale. If the folder was lost or restored, or a publisher's clock was "
                f"ahead, run 'abupdate publish --serial {seen + 1}'.",
                code=Code.STALE_INDEX,
            )
        self._serial = index.serial
        return index

    def _fetch(self, trusted: set[bytes]) -> Index:
        """The last index is cached, and verified when it is read. An unchanged one costs only headers."""
        client, cache = Client(self._url, self._http), self._device.data.mount / "channel.json"
        known, headers = None, {}
        with log.ignoring("reading the last index", Error, OSError, ValueError, KeyError, TypeError):
            last = json.loads(cache.read_bytes())
            is_recent = abs(time.time() - cache.stat().st_mtime) < _ETAG_LIFE
            if is_recent and last["url"] == client.name and last["etag"].isprintable() and last["etag"]:
                known = channel.decode(client.name, last["index"].encode("latin-1"), trusted, self._name)
                headers = {"If-None-Match": last["etag"]}
        reply = client.ask(headers, most=channel.MAX_SIZE)
        if reply.status == 304 and known:
            return known
        index = channel.decode(client.name, reply.body, trusted, self._name)
        if reply.etag and (index != known or reply.etag != headers["If-None-Match"]):
            with log.ignoring("caching the index", OSError):
                values = {"url": client.name, "etag": reply.etag, "index": reply.body.decode("latin-1")}
                cache.write_text(json.dumps(values))
        return index
