"""The few facts of a release that decide which releases may come before and after it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from abupdate import log
from abupdate.boot import boot_set
from abupdate.device.lifecycle import dropins, hooks, rehearsal
from abupdate.device.record import config
from abupdate.disk import initrd
from abupdate.release import channel, opening, record
from abupdate.release.bundle import open_bundle
from abupdate.release.manifest import Manifest
from abupdate.signing import keys
from abupdate.tree import listing
from abupdate.tree.listing import Entry

SETTINGS = (config.RELEASE_FILE, config.LOCAL_FILE)
_TOP = Path("/")
_SMALL_FILES = (record.FILE, initrd.TRIAL_DATA, f"{boot_set.FOLDER}/{boot_set.CONFIG}")


class Traits(NamedTuple):
    """Keys stand here as their fingerprints."""

    keys: tuple[str, ...] = ()  # that it trusts
    signers: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    server: str = ""  # a short hash of the address that it takes updates from
    development_key: str = ""
    gives_up: tuple[str, ...] = ()
    ignores_urgent: str = ""  # why: "old-updater" or "opted-out"

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> "Traits":
        known = {name: value for name, value in fields.items() if name in cls._fields}
        return cls(**{name: v if isinstance(v, str) else tuple(v) for name, v in known.items()})  # type: ignore[arg-type]

    def encode(self) -> dict[str, Any]:
        """Without the empty ones, since every device fetches this."""
        return {name: v if isinstance(v, str) else list(v) for name, v in self._asdict().items() if v}

    @property
    def to_keep(self) -> set[str]:
        """What a later release has to keep, in the words of `gives_up`."""
        named = {f"key:{key}" for key in self.keys if key != self.development_key}
        named |= {f"profile:{name}" for name in self.profiles}
        return named | ({f"channel:{self.server}"} if self.server else set())


@dataclass(frozen=True)
class Opened:
    """A release, in a bundle or in a tree."""

    manifest: Manifest
    start_of: Callable[[Entry], bytes]  # a file's first chunk, or more
    signers: Sequence[bytes]
    tree: Path  # has its keys, its settings and the start of each hook

    def has_program(self, name: str) -> bool:
        paths = (_resolved(self.manifest, place) for place in rehearsal.places_of(name))
        return any(
            rehearsal.is_unseen(_TOP, path)
            or ((file := self.manifest.file(_name(path))) and file.mode & 0o111)
            for path in paths
        )

    def settings(self, ignored: list[str] | None) -> config.Config:
        return config.load(((name, self.tree / name) for name in SETTINGS), ignored)

    def traits(self) -> Traits:
        signers = tuple(map(keys.fingerprint, self.signers))
        stated = record.of(self.tree) or self._unstated(signers)
        settings = self.settings([])
        is_old = not record.of(self.tree) and self.manifest.file(record.UPDATER)
        server = log.without_secrets(settings.server).rstrip("/").removesuffix(channel.SUFFIX)
        return Traits(
            tuple(sorted(map(keys.fingerprint, keys.trusted_by(self.tree)))),
            signers,
            stated.profiles,
            server and listing.digest(server.encode()).hex()[:8],
            stated.development_key,
            stated.gives_up,
            "old-updater" if is_old else "" if settings.allow_urgent else "opted-out",
        )

    def _unstated(self, signers: Sequence[str]) -> record.Record:
        """Devices run releases from before there were records. Each profile has left its trace in those."""
        release, settings = self.manifest, self.tree / config.RELEASE_FILE
        kernel = release.packages.get("linux-image-arm64", "")
        traces = {
            "containers": release.file(b"usr/lib/abupdate/restore-volumes"),
            "encrypted": release.file(initrd.DATA_OPENER.encode()),
            "multipath": "multipath-tools" in release.packages and release.file(b"etc/multipath.conf"),
            "own-kernel": "systemd-boot-efi" in release.packages and not kernel,
            "pi5": "~bpo" in kernel,
        }
        is_development = (
            signers and settings.exists() and settings.read_bytes().startswith(b"AllowPush=yes\n#")
        )
        return record.Record(
            profiles=tuple(name for name, trace in traces.items() if trace),
            development_key=signers[0] if is_development else "",
        )


def _name(path: Path) -> bytes:
    return bytes(path)[1:]


def _resolved(release: Manifest, name: str | PurePath) -> Path:
    """Where that path leads on a device."""

    def target_of(path: Path) -> str | None:
        at = listing.find(release.entries, _name(path))
        links = (e for e in release.entries[at : at + 1] if (e.path, e.type) == (_name(path), "symlink"))
        return next((listing.text(link.target) for link in links), None)

    return rehearsal.inside(_TOP, name, target_of)


def _names_in(release: Manifest, folder: bytes) -> list[str]:
    start, end = (listing.find(release.entries, path) for path in (folder, folder + b"\0"))
    parts = (entry.path.rpartition(b"/") for entry in release.entries[start:end])
    return [listing.text(name) for parent, _, name in parts if parent == folder]


@contextmanager
def _opened(
    release: Manifest, parts_of: Callable[[Entry], Iterator[bytes]], signers: Sequence[bytes]
) -> Iterator[Opened]:
    def start_of(file: Entry) -> bytes:
        return next(parts_of(file), b"")

    def place(name: str) -> Path:
        (path := Path(tree, name)).parent.mkdir(parents=True, exist_ok=True)
        return path

    trusted = [f"{keys.TRUSTED_FOLDER}/{name}" for name in _names_in(release, keys.TRUSTED_FOLDER.encode())]
    with tempfile.TemporaryDirectory() as tree:
        for name in (*trusted, *SETTINGS, *_SMALL_FILES):
            if file := release.file(_name(_resolved(release, name) if name in SETTINGS else _TOP / name)):
                place(name).write_bytes(b"".join(parts_of(file)))
        for folder in dropins.folders(Path(), hooks.FOLDER):
            for name in (f"{folder}/{n}" for n in _names_in(release, _name(_resolved(release, folder)))):
                if file := release.file(_name(target := _resolved(release, name))):
                    place(name).write_bytes(start_of(file))
                    place(name).chmod(0o700 if file.mode & 0o111 else 0o600)
                else:  # it is masked, lies on the data partition, or is no file
                    place(name).symlink_to(target)
        yield Opened(release, start_of, signers, Path(tree))


@contextmanager
def in_bundle(path: Path) -> Iterator[Opened]:
    """It has to be a full one."""
    with open_bundle(str(path.absolute()), None) as bundle:
        reader = opening.reader_of(bundle)

        def parts_of(file: Entry) -> Iterator[bytes]:
            return (reader.chunk(chunk[0]) for chunk in file.chunks())

        with _opened(reader.manifest, parts_of, bundle.signers) as release:
            yield release


@contextmanager
def in_tree(tree: Path, release: Manifest, signers: Sequence[bytes]) -> Iterator[Opened]:
    """Only the files that it lists count, so no link leads to this machine's."""

    def parts_of(file: Entry) -> Iterator[bytes]:
        with (tree / listing.text(file.path)).open("rb") as stream:
            yield from iter(lambda: stream.read(listing.CHUNK_SIZE), b"")

    with _opened(release, parts_of, signers) as opened:
        yield opened
