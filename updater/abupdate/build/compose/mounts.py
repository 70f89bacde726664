"""Where each mount of a Compose file lies on a device: in the release, or among its data."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from abupdate import compose
from abupdate.build.compose.model import EXTENSION, PROJECT, Model, Section
from abupdate.build.project import checkout, dates, ignored, lock, reads, trees

DATA = PurePosixPath("/var/lib/compose")
VOLUMES = PurePosixPath("/var/lib/containers/storage/volumes")

_LISTS = ("release", "data", "no-fallback")
_PLACEHOLDERS = (".gitkeep", ".keep", ".gitignore")
_SYSTEM = re.compile(
    r"/|/(dev|sys|proc|run|tmp|etc|media|mnt|usr/src|(usr/)?lib/modules|var/(run|lock|log|tmp))(/.*)?|/var(/lib)?"
)
_MADE_IF_MISSING = re.compile(r"/(run|tmp|var/(run|log|tmp))/[^.]*")
_DEVICE_DATA = re.compile(r"/(var|home|root)(/.*)?")
_OPTIONS = ("type", "source", "target", "read_only", "bind", "volume", "consistency")


class Mount(NamedTuple):
    source: str  # a path on the device, or the name of one of Podman's volumes
    target: str
    options: list[str]
    shipped: Path | None = None  # what the release has there, from the project
    folder: str = ""  # to make before the service starts


class Mounts:
    def __init__(self, model: Model) -> None:
        self._model, self._project = model, model.project
        self._lists = self._read_lists()
        self.listed_for_release = [self._project / name for name in self._lists["release"]]
        self._data: dict[PurePosixPath, str] = {}  # each place on the device, with its name in the file
        self._laptop_data = {self._project / name for name in self._lists["data"]}
        for service in model.services.values():
            for entry in service.get("volumes", ()):
                path = self._in_project(entry)
                if path and not entry.get("read_only") and self._is_data(path):
                    self._laptop_data.add(path)

    def _read_lists(self) -> dict[str, set[str]]:
        section = self._model.written.get(EXTENSION) or {}
        is_valid = isinstance(section, dict) and all(
            key in _LISTS and isinstance(names, list) and all(isinstance(name, str) for name in names)
            for key, names in section.items()
        )
        if not is_valid:
            hint = f"It may have the lists {', '.join(_LISTS)}, as in 'data: [./uploads]'."
            raise self._model.refusal(EXTENSION, "abupdate cannot read this", hint)
        lists = {key: set(map(os.path.normpath, section.get(key, ()))) for key in _LISTS}
        for name in sorted(lists["release"] & (lists["data"] | lists["no-fallback"])):
            raise self._model.refusal(EXTENSION, f"{name} is both data and in the release", "Choose one.")
        return lists

    def _in_project(self, entry: Section) -> Path | None:
        source = os.path.normpath(entry.get("source", ""))
        is_inside = entry["type"] == "bind" and not re.match(r"/|~|\.\.(/|$)", source)
        return self._project / source if is_inside else None

    def _is_listed(self, path: Path, *keys: str) -> bool:
        return any(path == self._project / name for key in keys for name in self._lists[key])

    def _is_data(self, path: Path) -> bool:
        """For one that a service may write to. The answer is the same in a fresh clone."""
        if self._is_listed(path, *_LISTS):
            return not self._is_listed(path, "release")
        if path.is_file():
            return False
        if not path.exists() or self._model.git.has(path):
            return True
        content = trees.files(path.resolve(), set(self._model.git.under(path.resolve())))
        return all(file.name in _PLACEHOLDERS for file in content)

    def copy(self, source: Path, target: Path) -> None:
        """Without secrets, the laptop's data, or what else git ignores."""
        source = source.resolve()
        wanted = self.listed_for_release
        left_out = set(self._model.git.under(source))
        while above := {path for path in left_out if any(path in inner.parents for inner in wanted)}:
            left_out = (left_out - above).union(*(path.iterdir() for path in above))
        left_out = left_out.difference(wanted) | self._laptop_data | self._model.secret_files()
        left_out |= {self._project / name for name in (*reads.PRODUCTS, lock.FILE, dates.FILE, ".abupdate")}
        left_out |= {source / name for name in ignored.REPOSITORIES}
        inside = {path for path in left_out if source in path.parents and os.path.lexists(path)}
        target.parent.mkdir(parents=True, exist_ok=True)
        ordinary = self._model.file.stat().st_mode
        checkout.copy_tree(source, target, ordinary=ordinary, is_root=False, without=inside)

    def shipped(self, key: str, service: str, path: Path, target: str) -> Mount:
        """A file or folder of the project's, which follows the release."""
        shown = f"./{os.path.relpath(path, self._project)}"
        as_data = f"If it is the device's data, list its folder under 'data' in {EXTENSION}."
        if not path.exists():
            raise self._model.refusal(key, f"there is no {shown}", f"Check the path. {as_data}")
        is_ignored = self._model.git.has(path.resolve()) and not self._is_listed(path, "release")
        if is_ignored or path.resolve() in self._model.secret_files():
            hint = f"Give it under 'secrets'. {as_data} If anyone may read it, list it under 'release'."
            raise self._model.refusal(key, f"{shown} is a secret or ignored by git, so it cannot ship", hint)
        place = PurePosixPath("/", compose.RELEASE, service, "files", target.lstrip("/"))
        return Mount(str(place), target, ["ro"], path)

    def _of_project(self, key: str, service: str, entry: Section, path: Path) -> Mount | PurePosixPath:
        name = os.path.relpath(path, self._project)
        shown = "." if name == "." else f"./{name}"
        is_inside_data = any(path.is_relative_to(folder) for folder in self._laptop_data)
        if is_inside_data and not self._is_listed(path, "release") and not path.is_file():
            self._data[DATA / name] = name
            return DATA / name
        if self._is_listed(path, "data", "no-fallback") and path.is_file():
            raise self._model.refusal(
                key, f"{shown} is a file, and data has to be a folder", "Mount its folder."
            )
        mount = self.shipped(key, service, path, entry["target"])
        if not (entry.get("read_only") or self._is_listed(path, "release") or _is_text(path)):
            raise self._model.refusal(
                key,
                f"{shown} could be part of the release, or the device's data",
                f"If the service only reads it, add :ro. If it is data, which starts empty on a device, add "
                f"'{EXTENSION}: {{data: [{shown}]}}'.",
            )
        return mount

    def _of_device(self, key: str, entry: Section) -> PurePosixPath:
        source = os.path.normpath(entry["source"])
        if re.search(r"/docker\.sock$|^/var/lib/docker\b", source):
            hint = "Take the service out, or give it 'profiles: [laptop]'. systemd runs the containers."
            raise self._model.refusal(key, f"a device has no Docker, and so no {source}", hint)
        place = DATA / source if source.startswith("~") else PurePosixPath(source)
        if source.startswith("/") and (entry.get("read_only") or _SYSTEM.fullmatch(source)):
            return place
        if not _DEVICE_DATA.fullmatch(str(place)):
            hint = (
                "For data, use a named volume or a folder such as ./data. To read a device's file, add :ro."
            )
            where = "read-only on a device" if source.startswith("/") else "outside the project"
            raise self._model.refusal(key, f"{source} is {where}", hint)
        self._data[place] = source
        return place

    def _volume(self, key: str, service: str, entry: Section) -> str:
        if not (source := entry.get("source")):
            name = re.sub(r"[^\w.-]", "_", f"{PROJECT}_{service}_{entry['target']}", flags=re.A)
        else:
            volume = self._model.config["volumes"][source]
            volume = {k: v for k, v in volume.items() if (k, v) != ("driver", "local")}
            self._model.allow_only(f"volumes.{source}", volume, ("name", "external", "labels"))
            name = volume["name"]
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.A):
            raise self._model.refusal(key, f"{name!r} is no name for a volume", "Use letters and digits.")
        self._data[VOLUMES / name] = source or entry["target"]
        return name

    def place(self, service: str, entry: Section) -> Mount:
        """For an entry of its `volumes`."""
        key, options = f"services.{service}.volumes", ["ro"] if entry.get("read_only") else []
        self._model.allow_only(key, entry, _OPTIONS)
        if entry["type"] == "volume":
            self._model.allow_only(f"{key}.volume", volume := entry.get("volume", {}), ["nocopy"])
            options += ["nocopy"] if volume.get("nocopy") else []
            return Mount(self._volume(key, service, entry), entry["target"], options)
        if entry["type"] != "bind":
            raise self._model.refusal(key, f"a device has no mounts of type {entry['type']}", "Use a volume.")
        bind = entry.get("bind", {})
        self._model.allow_only(f"{key}.bind", bind, ("create_host_path", "selinux", "propagation"))
        options += filter(None, [bind.get("propagation")])
        if entry["source"] == "/etc/timezone":
            return Mount(f"/{compose.RUNTIME}/{service}/timezone", entry["target"], options)
        path = self._in_project(entry)
        found = self._of_project(key, service, entry, path) if path else self._of_device(key, entry)
        if isinstance(found, Mount):
            return found
        is_made = found in self._data or _MADE_IF_MISSING.fullmatch(str(found))
        return Mount(str(found), entry["target"], options, folder=str(found) if is_made else "")

    def falling_back(self) -> list[PurePosixPath]:
        """Once all are placed. While all data falls back, the list is fixed, so adding some stays live."""
        exempt = self._lists["no-fallback"]
        for name in sorted(exempt - set(self._data.values())):
            raise self._model.refusal(EXTENSION, f"no service mounts {name} as data", "Check the name.")
        found = {place for place, name in self._data.items() if name not in exempt}
        for place in (place for place in self._data.keys() - found if found.intersection(place.parents)):
            reason = f"{self._data[place]} lies in a folder that falls back"
            raise self._model.refusal(EXTENSION, reason, "Move it out of that folder.")
        found |= set() if exempt else {DATA, VOLUMES}
        return sorted(place for place in found if found.isdisjoint(place.parents))


def _is_text(path: Path) -> bool:
    """A configuration file is, and a database is not. Neither is the empty file that stands in for one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(8192)
    return bool(start) and b"\0" not in start
