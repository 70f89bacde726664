"""Following a channel."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from abupdate import log, progress
from abupdate.boot.deployment import Deployment
from abupdate.device.install import apply
from abupdate.device.lifecycle import rollback
from abupdate.device.lifecycle.change import changing
from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.errors import Code, Error
from abupdate.fleet import routes
from abupdate.fleet.step import Request, Step, server_answered
from abupdate.net import web
from abupdate.net.client import Client
from abupdate.net.settings import HttpSettings
from abupdate.progress import format_size
from abupdate.release import channel
from abupdate.release.channel import Index, Release
from abupdate.release.version import compare
from abupdate.sources import network

# Seconds. Where files have a fixed date, a server gives two indexes of one size the same ETag.
_ETAG_LIFE = 7 * 86400


def _url(device: Device) -> str:
    parts = urlsplit(device.config.channel)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(channel.SUFFIX) + channel.SUFFIX).geturl()


def _fetch(device: Device, http: HttpSettings, trusted: set[bytes], *, keep: bool = False) -> Index:
    """The last index is kept, so that asking for an unchanged one costs only headers."""
    client = Client(url := _url(device), http)
    name = unquote(urlsplit(url).path.rpartition("/")[2]).removesuffix(channel.SUFFIX)
    kept, known, headers = device.data.mount / "channel.json", None, {}
    with log.ignoring("reading the last index", Error, OSError, ValueError, KeyError, TypeError):
        last = json.loads(kept.read_bytes())
        is_recent = abs(time.time() - kept.stat().st_mtime) < _ETAG_LIFE
        if is_recent and last["url"] == client.name and last["etag"].isprintable() and last["etag"]:
            known = channel.decode(client.name, last["index"].encode("latin-1"), trusted, name)
            headers = {"If-None-Match": last["etag"]}
    reply = client.ask(headers, most=channel.MAX_SIZE)
    if reply.status == 304 and known:
        return known
    index = channel.decode(client.name, reply.body, trusted, name)
    if keep and index != known:
        _keep(kept, {"url": client.name, "etag": reply.etag, "index": reply.body.decode("latin-1")})
    return index


def _keep(path: Path, values: dict[str, str]) -> None:
    # It is verified when it is read, and only saves bytes.
    with log.ignoring("keeping the index", OSError):
        if values["etag"]:
            path.write_text(json.dumps(values))


def _check(device: Device, index: Index, serials: Mapping[str, int]) -> None:
    if index.compatible != device.running.compatible:
        raise Error(
            f"the channel is for {index.compatible!r}, and this device is {device.running.compatible!r}",
            hint="Check Channel=.",
            code=Code.INCOMPATIBLE,
        )
    if index.serial < (seen := serials.get(index.channel, 0)):
        raise Error(
            f"the index of {index.channel} is older than one seen before: serial {index.serial}, not {seen}",
            hint="A cache may be stale. If the folder was lost or restored, or a publisher's clock was "
            f"ahead, run 'abupdate publish --serial {seen + 1}'.",
            code=Code.STALE_INDEX,
        )


def fetch(device: Device, http: HttpSettings, *, keep: bool = False) -> Index:
    """Raises unless the index is one that this device follows."""
    index = _fetch(device, http, trust.current(device), keep=keep)
    _check(device, index, device.state.channels)
    return index


def probe(device: Device, http: HttpSettings) -> None:
    """Asks all that the next update would. In a trial, that is an update after the commit."""
    trusted = trust.for_next_update(device)
    forgets_serials = bool(trust.current(device) - trusted)  # as it retires a key
    _check(device, _fetch(device, http, trusted), {} if forgets_serials else device.state.channels)


def _note_serial(device: Device, index: Index) -> None:
    if index.serial > device.state.channels.get(index.channel, 0):
        device.state.channels[index.channel] = index.serial
        device.save_state()


def choose(device: Device, index: Index, *, retry: bool = False) -> tuple[Release | None, str]:
    """The newest release that this device may take, and what stands in the way of a newer one."""
    running, name, choice, why = device.running, network.device_id(device), None, ""
    for release in index.releases:
        if release.withdrawn or compare(release.version, running.version) <= 0:
            continue
        if device.state.rejection(release.id) and not retry:
            why = f"Release {release.version} was rejected"
        elif not release.reaches(name) and not (device.pending and device.pending.id == release.id):
            why = f"Release {release.version} is not yet rolled out to this device"
        else:
            choice = release
        if release.required:
            return choice, "" if choice is release else f"{why}, and cannot be skipped."
    return choice, why and f"{why}."


def follow(device: Device, request: Request) -> Step:
    index = fetch(device, network.http_settings(device), keep=True)
    _note_serial(device, index)
    choice, why = choose(device, index, retry=request.retry)
    running, dropped = device.running, ""
    if staged := device.staged:
        if not (reason := _reason_to_drop(device, staged, index, choice)):
            # With nothing on offer, the reboot is left to whoever has staged it.
            return _keep_staged(device, staged, request) if choice else Step(apply.waiting(staged))
        if not request.look:
            progress.warn(dropped := f"The staged release {staged.version} gives way: {reason}.")
            # Any other stays until its successor is ready to be written.
            if _is_listed(staged, index) and compare(staged.version, running.version) > 0:
                rollback.unstage(device, reason)
    if not choice:
        if any(release.withdrawn and release.id == running.id for release in index.releases):
            why += " The running release is withdrawn."
        parts = (
            f"The channel {index.channel} has nothing for release {running.version}.",
            why.strip(),
            dropped,
        )
        return Step(Outcome(Result.NOTHING_TO_DO, running.version, " ".join(filter(None, parts))))
    outcome = _apply(device, choice, request)
    return Step(outcome, ready=outcome.result is Result.REBOOT_NEEDED)


def _is_listed(staged: Deployment, index: Index) -> bool:
    return any(release.id == staged.id for release in index.releases)


def _reason_to_drop(device: Device, staged: Deployment, index: Index, choice: Release | None) -> str:
    """Empty if the staged release stays."""
    if choice and compare(choice.version, staged.version) > 0:
        return f"the channel offers release {choice.version}"
    # A channel stages neither a repair nor a downgrade.
    if (choice and choice.id == staged.id) or compare(staged.version, device.running.version) <= 0:
        return ""
    if any(release.withdrawn and release.id == staged.id for release in index.releases):
        return "it is withdrawn from the channel"
    if _is_listed(staged, index) and device.state.staged_by_hand != staged.number:
        return "the channel no longer offers it to this device"
    return ""


def _keep_staged(device: Device, staged: Deployment, request: Request) -> Step:
    if not request.look and not request.download_only and device.armed != staged:
        with changing(device):
            return Step(apply.arm(device, staged, server_answered), ready=True)
    return Step(apply.waiting(staged), ready=True)


def _apply(device: Device, release: Release, request: Request) -> Outcome:
    # A delta is published only if it is smaller than the blocks that it stands for.
    fitting = (delta for delta in release.deltas if delta.base == device.running.id)
    delta = min(fitting, key=lambda delta: delta.size, default=None)
    if delta and request.look:
        message = f"Release {release.version} is available, as a delta of {format_size(delta.size)}."
        return Outcome(Result.UPDATE_AVAILABLE, release.version, message, {"bytes_to_fetch": delta.size})
    files = [routes.Route(web.beside(_url(device), f.file), f.size) for f in (delta, release) if f]
    options = apply.Options(request.retry, dry_run=request.look, download_only=request.download_only)
    return routes.take(device, release.id, files, options, server_answered)
