"""What a project's earlier builds were told, so that no later one has to be told again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cmp_to_key
from pathlib import Path

from abupdate import log
from abupdate.build import traits
from abupdate.build.project import builds, lock
from abupdate.build.traits import Opened, Traits
from abupdate.errors import Code, Error
from abupdate.release.bundle import open_bundle
from abupdate.release.header import Header
from abupdate.release.version import compare
from abupdate.signing import keys

_SECTION = "memory"


@dataclass(frozen=True)
class Memory:
    # In hex, by their fingerprints. A key that the project's own files bring has no value here.
    keys: dict[str, str] = field(default_factory=dict)
    profiles: list[str] = field(default_factory=list)
    strategy: str = ""
    sizes: dict[str, int] = field(default_factory=dict)
    server: str = ""
    given_up: list[str] = field(default_factory=list)
    flashed: dict[str, str] = field(default_factory=dict)  # the ID of each version that has an image

    @property
    def public_keys(self) -> list[bytes]:
        return [bytes.fromhex(key) for key in self.keys.values() if key]

    @property
    def traits(self) -> Traits:
        return Traits(keys=tuple(self.keys), profiles=tuple(self.profiles), server=self.server)

    @property
    def disk_variables(self) -> dict[str, str]:
        """As a project would write them in Environment=."""
        sizes = {f"ABUPDATE_SIZE_{name.upper()}": str(size) for name, size in self.sizes.items()}
        return sizes | ({"ABUPDATE_STRATEGY": self.strategy} if self.strategy else {})

    def giving_up(self, retired: Iterable[str], profiles: Sequence[str], *, channel: str | None) -> "Memory":
        """A key is named by its file or its fingerprint, and a channel by its hash, or "" for the last."""
        named = {f"key:{self._fingerprint(name)}" for name in retired}
        if channel is not None:
            if not re.fullmatch("[0-9a-f]{8}", channel := channel or self.server):
                hint = "Add the eight digits that 'abupdate publish' has named."
                raise Error("the project remembers no such channel to drop", hint=hint, code=Code.NOT_FOUND)
            named.add(f"channel:{channel}")
        for name in profiles:
            if name not in self.profiles and f"profile:{name}" not in self.given_up:
                hint = f"It has: {', '.join(self.profiles) or 'none'}."
                raise Error(f"the project has no profile {name!r} to drop", hint=hint, code=Code.NOT_FOUND)
            named.add(f"profile:{name}")
        return replace(
            self,
            keys={name: key for name, key in self.keys.items() if f"key:{name}" not in named},
            profiles=[name for name in self.profiles if name not in profiles],
            server="" if channel == self.server else self.server,
            given_up=sorted({*self.given_up, *named}),
        )

    def _fingerprint(self, name: str) -> str:
        is_fingerprint = len(name) == 16 and not name.strip("0123456789abcdef") and not Path(name).exists()
        return name if is_fingerprint else keys.fingerprint(keys.load_public(Path(name)))

    def trusting(self, added: Iterable[bytes], signer: bytes | None) -> "Memory":
        """`signer` is trusted too, unless it is retired. Devices have to know it already."""
        named = {keys.fingerprint(key): key.hex() for key in added}
        if again := [name for name in named if f"key:{name}" in self.given_up]:
            hint = "Make a new key with 'abupdate keygen'."
            raise Error(
                f"the key {again[0]} is retired, and no device takes it back", hint=hint, code=Code.BAD_KEY
            )
        if signer and f"key:{(name := keys.fingerprint(signer))}" not in self.given_up:
            if self.keys and name not in self.keys | named:
                raise Error(
                    f"devices would refuse the key {name}: the project's keys are {', '.join(self.keys)}",
                    hint="Sign with one of those. To bring in a new key, name it with --trust KEY.pub.",
                    code=Code.UNTRUSTED,
                )
            named[name] = signer.hex()
        return replace(self, keys=self.keys | named)

    def having(self, profiles: Iterable[str]) -> "Memory":
        names = list(dict.fromkeys([*self.profiles, *profiles]))
        back = {f"profile:{name}" for name in names}
        return replace(self, profiles=names, given_up=[name for name in self.given_up if name not in back])

    def after(self, release: Traits) -> "Memory":
        """With what the project's files have put into a release that is meant for devices."""
        return replace(
            self,
            keys=dict.fromkeys(release.keys, "") | self.keys,
            server=release.server,
            given_up=[name for name in self.given_up if name != f"channel:{release.server}"],
        )


def load(project: Path, compatible: str) -> Memory | None:
    """None if the lock file is from before it had this."""
    if (fields := lock.section(project, compatible, _SECTION)) is None:
        return None
    try:
        found = Memory(**{name: fields.get(name, empty) for name, empty in asdict(Memory()).items()})
        if any(type(getattr(found, name)) is not type(empty) for name, empty in asdict(Memory()).items()):
            raise TypeError("a value has the wrong type")
        if any(found.keys.get(keys.fingerprint(key)) != key.hex() for key in found.public_keys):
            raise ValueError("a key does not have its fingerprint")
    except (ValueError, TypeError, AttributeError) as error:
        raise lock.unreadable(project, error) from None
    return found


def save(project: Path, compatible: str, memory: Memory) -> None:
    lock.save_section(project, compatible, _SECTION, {k: v for k, v in asdict(memory).items() if v})


def bundles_at_hand(project: Path | None, output: Path, compatible: str) -> list[tuple[Path, Header]]:
    """The full bundles that earlier builds have left, the newest first."""
    own = [project / name for name in ("mkosi.output", "shipped", builds.FOLDER)] if project else []
    found = []
    for path in (path for folder in dict.fromkeys([output, *own]) for path in sorted(folder.glob("*.abu"))):
        with log.ignoring(f"reading {path}"), open_bundle(str(path.absolute()), None) as bundle:
            if not bundle.header.base and bundle.header.compatible == compatible:
                found.append((path, bundle.header))
    return sorted(found, key=lambda item: cmp_to_key(compare)(item[1].version), reverse=True)


def _keys_of(release: Opened) -> Mapping[str, str]:
    paths = (release.tree / keys.TRUSTED_FOLDER).glob("*.pub")
    found = {path.stem: keys.load_public(path) for path in paths}
    return {keys.fingerprint(key): key.hex() * (keys.fingerprint(key) in found) for key in found.values()}


def of_bundles(bundles: Sequence[tuple[Path, Header]], development_key: str) -> Memory:
    """For a project that has no memory yet: that of its newest release, and of the newest real one."""
    memory = Memory()
    for number, (path, _) in enumerate(bundles):
        with traits.in_bundle(path) as release:
            found, trusted = release.traits(), _keys_of(release)
        if not number:
            memory = Memory(profiles=list(found.profiles), given_up=list(found.gives_up))
        if not found.development_key and development_key not in found.keys:
            flashed = {
                header.version: header.id
                for other, header in bundles[number:]
                if other.with_suffix(".img.zst").exists() and _is_signed_by(other, trusted)
            }
            memory = replace(memory, keys=dict(trusted), server=found.server, flashed=flashed)
            return memory.having(name for name in found.profiles if f"profile:{name}" not in memory.given_up)
    return memory


def _is_signed_by(path: Path, trusted: Iterable[str]) -> bool:
    with open_bundle(str(path.absolute()), None) as bundle:
        return not set(map(keys.fingerprint, bundle.signers)).isdisjoint(trusted)
