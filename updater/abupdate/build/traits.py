"""The few facts of a release that decide which releases may come before and after it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import log
from abupdate.boot import boot_set
from abupdate.device.record import config
from abupdate.disk import initrd
from abupdate.release import channel, opening, record
from abupdate.release.bundle import open_bundle
from abupdate.release.manifest import Manifest
from abupdate.signing import keys
from abupdate.tree import listing
from abupdate.tree.listing import Entry

_SETTINGS = (config.RELEASE_FILE, config.LOCAL_FILE)
_SMALL_FILES = (*_SETTINGS, record.FILE, initrd.TRIAL_DATA, f"{boot_set.FOLDER}/{boot_set.CONFIG}")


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
    tree: Path  # has at least its keys and its settings

    def settings(self, ignored: list[str] | None) -> config.Config:
        return config.load(((name, self.tree / name) for name in _SETTINGS), ignored)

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


@contextmanager
def _opened(
    release: Manifest, parts_of: Callable[[Entry], Iterator[bytes]], signers: Sequence[bytes]
) -> Iterator[Opened]:
    folder = f"{keys.TRUSTED_FOLDER}/".encode()
    inside = release.entries[listing.find(release.entries, folder[:-1]) :][:1000]
    names = [entry.path for entry in inside if entry.path.startswith(folder)]
    with tempfile.TemporaryDirectory() as tree:
        for name in (*map(listing.text, names), *_SMALL_FILES):
            if file := release.file(name.encode(errors="surrogateescape")):
                (path := Path(tree, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"".join(parts_of(file)))
        yield Opened(release, lambda file: next(parts_of(file), b""), signers, Path(tree))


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
