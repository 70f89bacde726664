"""One run of `abupdate publish`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from abupdate.build import devkey
from abupdate.build.publishing import rclone
from abupdate.build.publishing.channel import Channel
from abupdate.build.publishing.folder import PUBLISHED, Folder
from abupdate.build.publishing.remote import RemoteFolder
from abupdate.errors import Code, Error
from abupdate.release.channel import SUFFIX, Index, Release, decode
from abupdate.release.version import check_name
from abupdate.signing import keys, signers


@dataclass(frozen=True)
class Request:
    to: Path | str  # a folder, or a server's URL
    channel: str
    release: str | None  # a bundle's path, or a version; with neither, the index is only signed anew
    key: Sequence[str] | None
    trust: Sequence[Path]
    origin: str | None
    withdraw: bool
    rollout: float | None
    required: bool | None
    deltas: int
    serial: int | None = None
    prune: bool = False
    look: bool = False  # only list the channel

    @property
    def bundle(self) -> Path | None:
        name = self.release or ""
        return Path(name) if name.lower().endswith(".abu") or Path(name).is_file() else None


class Published(NamedTuple):
    place: str  # the folder's, safe to show
    listed: Index
    written: list[str]
    deleted: list[str]


def publish(request: Request) -> Published:
    _validate(request)
    # Without a release, the index is signed anew, unless all that is asked needs no key.
    is_change = bool(request.release or request.serial is not None or not (request.look or request.prune))
    signing = _signers(request.key) if is_change else []
    trust = list(map(keys.load_public, request.trust))
    location = str(request.to)
    folder = RemoteFolder(location) if rclone.is_remote(location) else Folder(Path(location))
    if request.bundle:
        request.bundle.stat()
        if not folder.is_remote:
            folder.path.mkdir(parents=True, exist_ok=True)
    with folder.opened(write=not request.look):
        written = (
            _change(Channel(folder, request.channel, signing, trust), folder, request) if is_change else []
        )
        index = _look(folder, request.channel)
        return Published(folder.name, index, written, _prune(folder) if request.prune else [])


def _change(channel: Channel, folder: Folder, request: Request) -> list[str]:
    if request.release:
        release = _list(channel, request, request.release)
        release.withdrawn |= request.withdraw
        release.rollout = release.rollout if request.rollout is None else request.rollout
        release.required = release.required if request.required is None else request.required
    channel.sign_deltas(thorough=not request.release)
    index = channel.path.name if channel.save(request.serial) else None
    folder.finish(channel.added, index)
    return [*channel.added, index] if index else channel.added


def _look(folder: Folder, name: str) -> Index:
    if not (path := folder.path / (check_name("channel", name) + SUFFIX)).exists():
        raise Error(
            f"{folder.name} has no channel {name}", hint="Check the folder and the name.", code=Code.NOT_FOUND
        )
    return decode(f"{folder.name}/{path.name}", path.read_bytes(), None, name)


def _prune(folder: Folder) -> list[str]:
    """Deletes only what `publish` has named, and nothing if an index cannot be read."""
    indexes = [_look(folder, path.name.removesuffix(SUFFIX)) for path in folder.path.glob(f"*{SUFFIX}")]
    releases = [release for index in indexes for release in index.releases]
    named = {release.file for release in releases} | {d.file for release in releases for d in release.deltas}
    folder.delete(
        unnamed := [name for name in folder.names() if PUBLISHED.fullmatch(name) and name not in named]
    )
    return unnamed


def _signers(names: Sequence[str] | None) -> list[keys.Signer]:
    if names:
        return list(map(signers.load, names))
    if not devkey.PATH.exists():
        hint = "Name a key that the devices trust, with --key."
        raise Error("the index needs a signature", hint=hint, code=Code.INVALID_ARGUMENT)
    devkey.warn("this channel is signed with")
    return [signers.load(devkey.PATH)]


def _validate(request: Request) -> None:
    if request.look and (request.release or request.prune or request.serial is not None):
        raise Error("--list changes nothing", hint="Run it by itself.", code=Code.INVALID_ARGUMENT)
    needs_version = request.origin or request.withdraw
    if not request.release and (needs_version or (request.rollout, request.required) != (None, None)):
        hint = "Name a bundle, or a version that is published."
        raise Error("no release is named", hint=hint, code=Code.INVALID_ARGUMENT)
    if request.bundle and needs_version:
        hint = "With --from and --withdraw, name the version."
        raise Error(f"{request.release} is a bundle", hint=hint, code=Code.INVALID_ARGUMENT)


def _list(channel: Channel, request: Request, name: str) -> Release:
    if request.bundle:
        release = channel.add(request.bundle)
    elif request.origin:
        release = channel.promote(name, request.origin)
    else:
        return channel.named(name)
    channel.make_deltas(release, request.deltas)
    return release
