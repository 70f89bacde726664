"""One run of `abupdate publish`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from abupdate.build import devkey
from abupdate.build.publishing.channel import Channel, locked
from abupdate.errors import Code, Error
from abupdate.release.channel import Index, Release
from abupdate.signing import keys, signers


@dataclass(frozen=True)
class Request:
    folder: Path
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

    @property
    def bundle(self) -> Path | None:
        name = self.release or ""
        return Path(name) if name.lower().endswith(".abu") or Path(name).is_file() else None


def publish(request: Request) -> tuple[Index, list[str]]:
    """Returns the index, and the names of the files that were written."""
    signing = _signers(request.key)
    trust = list(map(keys.load_public, request.trust))
    _validate(request)
    if request.bundle:
        request.bundle.stat()
        request.folder.mkdir(parents=True, exist_ok=True)
    with locked(request.folder):
        channel = Channel(request.folder, request.channel, signing, trust)
        if request.release:
            release = _list(channel, request, request.release)
            release.withdrawn |= request.withdraw
            release.rollout = release.rollout if request.rollout is None else request.rollout
            release.required = release.required if request.required is None else request.required
        channel.sign_deltas(thorough=not request.release)
        changed = channel.save(request.serial)
    return channel.index, [*channel.added, channel.path.name] if changed else channel.added


def _signers(names: Sequence[str] | None) -> list[keys.Signer]:
    if names:
        return list(map(signers.load, names))
    if not devkey.PATH.exists():
        hint = "Name a key that the devices trust, with --key."
        raise Error("the index needs a signature", hint=hint, code=Code.INVALID_ARGUMENT)
    devkey.warn("this channel is signed with")
    return [signers.load(devkey.PATH)]


def _validate(request: Request) -> None:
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
