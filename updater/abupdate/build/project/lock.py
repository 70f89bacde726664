"""abupdate.lock: what must not change from one release to the next unless the maker asks."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from abupdate import durable
from abupdate.errors import Code, Error
from abupdate.host.indexes import File, Files

FILE = "abupdate.lock"
FORMAT = 1
_FILES = ("debs", "pi_firmware", "u_boot", "kernel_source")


@dataclass
class Lock:
    """The part for one kind of device."""

    base: dict[str, str] = field(default_factory=dict)  # the versions of abupdate's packages
    added: dict[str, str] = field(default_factory=dict)  # and of the project's
    users: dict[str, int] = field(default_factory=dict)
    groups: dict[str, int] = field(default_factory=dict)
    firmware: dict[str, str] = field(default_factory=dict)  # the hashes of its files outside the boot set
    partitions: dict[str, int] = field(default_factory=dict)  # the smallest in any image so far
    containers: dict[str, str] = field(default_factory=dict)  # the digest of each image from a registry
    # Files of Debian's archives: each package's, by NAME=VERSION, and those of U-Boot's source, by name.
    debs: dict[str, str] = field(default_factory=dict)
    pi_firmware: dict[str, str] = field(default_factory=dict)
    u_boot: dict[str, str] = field(default_factory=dict)
    u_boot_patches: dict[str, str] = field(default_factory=dict)  # the hash of each of abupdate's
    kernel_source: dict[str, str] = field(default_factory=dict)  # and its headers, if a module is compiled

    def files(self, section: str) -> Files:
        return {name: File.decode(text) for name, text in getattr(self, section).items()}

    def all_files(self) -> list[File]:
        return [file for section in _FILES for file in self.files(section).values()]

    def without_versions(self) -> "Lock":
        """What is left after --refresh."""
        return replace(
            self, base={}, added={}, containers={}, debs={}, pi_firmware={}, u_boot={}, kernel_source={}
        )

    def with_files(self, **sections: Files) -> "Lock":
        """A file that was locked before keeps its date."""
        changes: dict[str, Any] = {}
        for section, files in sections.items():
            old = self.files(section)
            same = {
                name: old[name]
                for name in files.keys() & old.keys()
                if old[name].sha256 == files[name].sha256
            }
            changes[section] = {name: str(file) for name, file in sorted((files | same).items())}
        return replace(self, **changes)

    def other_bytes(self, built: "Lock") -> list[str]:
        """The files that a build has found under a locked name, but with another hash."""
        return [
            file.name
            for section in _FILES
            for name, file in built.files(section).items()
            if getattr(self, section).get(name, file.sha256).split()[0] != file.sha256
        ]

    def base_pins(self) -> dict[str, str]:
        """A newer abupdate may put into the base what the project used to add. That keeps its version.

        The base has no backports, so the project's layer goes on raising those.
        """
        return {name: version for name, version in self.added.items() if "~bpo" not in version} | self.base

    def outdated(self, built: "Lock") -> list[str]:
        """The sections that a build contradicts. Which packages the base has is not the project's choice."""
        sections = [name for name, value in vars(built).items() if value != getattr(self, name)]
        base_holds = self.base and all(built.base.get(name, held) == held for name, held in self.base.items())
        holds = {"base": base_holds, **dict.fromkeys(_FILES, not self.other_bytes(built))}
        holds["u_boot_patches"] = not self.u_boot_patches  # earlier releases had none
        return [name for name in sections if not holds.get(name)]

    def changed_firmware(self, now: dict[str, str]) -> list[str]:
        """The first release also listed the files that have since moved into the boot set."""
        old = self.firmware
        if "u-boot.bin" in old:
            old = {name: old[name] for name in old.keys() & now.keys()}
        return sorted({name for name, _ in now.items() ^ old.items()})


_NUMBERS = ("users", "groups", "partitions")


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": FORMAT, "devices": {}}
    try:
        whole: dict[str, Any] = json.loads(path.read_bytes())
        if whole["format"] != FORMAT:
            raise Error(
                f"{path} has format {whole['format']}", hint="Upgrade abupdate.", code=Code.UNSUPPORTED_FORMAT
            )
        for record in whole["devices"].values():
            for section in asdict(Lock()):
                for name, value in record.get(section, {}).items():
                    if section in _FILES:
                        File.decode(value)
                        continue
                    plain = isinstance(value, str) and len(f"{name} {value}".split()) == 2
                    if not (type(value) is int if section in _NUMBERS else plain or section == "firmware"):
                        raise ValueError(f"{name!r} cannot be {value!r}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise unreadable(path.parent, error) from None
    return whole


def unreadable(folder: Path, cause: Exception) -> Error:
    hint = "Correct it, or take it from git again."
    return Error(f"{folder / FILE} cannot be read: {cause}", hint=hint, code=Code.BAD_PROJECT)


def _write(folder: Path, whole: dict[str, Any]) -> None:
    durable.write(folder / FILE, json.dumps(whole, indent=1, sort_keys=True).encode() + b"\n")


def load(folder: Path, compatible: str) -> Lock:
    record = _read(folder / FILE)["devices"].get(compatible, {})
    return Lock(**{section: record.get(section, {}) for section in asdict(Lock())})


def load_all(folder: Path) -> dict[str, Lock]:
    """By the kind of device."""
    return {compatible: load(folder, compatible) for compatible in _read(folder / FILE)["devices"]}


def save(folder: Path, compatible: str, lock: Lock) -> None:
    whole = _read(folder / FILE)
    record = whole["devices"].setdefault(compatible, {})
    record.update(asdict(lock))
    for section in ("containers", "u_boot_patches", *_FILES):
        if not record[section]:
            del record[section]
    _write(folder, whole)


def section(folder: Path, compatible: str, name: str) -> Any:
    """One that `Lock` does not have, or None."""
    return _read(folder / FILE)["devices"].get(compatible, {}).get(name)


def save_section(folder: Path, compatible: str, name: str, value: object) -> None:
    whole = _read(folder / FILE)
    whole["devices"].setdefault(compatible, {})[name] = value
    _write(folder, whole)
