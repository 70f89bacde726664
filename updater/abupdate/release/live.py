"""The paths that a release can change without a reboot, and whether two releases differ only in those."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from abupdate import parsing
from abupdate.errors import Code, Error
from abupdate.tree import listing
from abupdate.tree.listing import Entry

FILE = "usr/lib/abupdate/live"
OS_RELEASE = "usr/lib/os-release"
CONTAINERS = "containers"  # a line that the build replaces by the paths of each container
REBOOT = "reboot"  # in place of the units: a change to this part of a live path is not live
MOST_LINES = 1000

# For each path, the units to restart if anything in it changes. Only the outermost paths are mounted.
Declaration = Mapping[str, Sequence[str]]

UNIT = re.compile(r"(?!abupdate-|systemd-|dbus\.|-)[\w:.@\\-]{1,240}\.(service|socket|timer|path)", re.A)
_UNIT_FOLDERS = ("usr/lib/systemd/system", "etc/systemd/system")
_DEVICE_OWN = ("boot", "dev", "home", "proc", "root", "run", "sys", "tmp", "var")
# No live trial shows whether the device still boots and updates after a change to these.
_OF_THE_BOOT = (
    *(
        "abupdate",
        "binfmt.d",
        "ca-certificates*",
        "dbus-1",
        "environment",
        "environment.d",
        "factory",
        "firmware",
    ),
    *(
        "fstab",
        "group",
        "gshadow",
        "hostname",
        "kernel",
        "ld-*",
        "ld.so*",
        "machine-id",
        "modprobe.d",
        "modules",
    ),
    *(
        "modules-load.d",
        "multipath.conf",
        "nsswitch.conf",
        "os-release",
        "pam.d",
        "passwd",
        "python3*",
        "shadow",
    ),
    *("ssh", "ssl", "sysctl.*", "sysimage", "systemd", "sysusers.d", "tmpfiles.d", "udev", "*-linux-gnu*"),
)
_SYSTEM_FOLDERS = ("etc", "usr/lib", "usr/share", "usr/local/lib", "usr/local/share")
_SHARED_FOLDERS = (*_SYSTEM_FOLDERS, "usr/bin", "usr/sbin", "usr/libexec", "usr/local/bin", "usr/local/sbin")


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _objection(path: str, units: Sequence[str]) -> str:
    folder, name = posixpath.split(path)
    if path != posixpath.normpath(f"/{path}")[1:] or not path.isprintable() or set("*?") & set(path):
        return "it is no plain path"
    if not path or any(is_within(shared, path) for shared in _SHARED_FOLDERS):
        return "it holds the system's own files"
    if path.partition("/")[0] in _DEVICE_OWN:
        return "no release has files there"
    if bad := [unit for unit in units if not UNIT.fullmatch(unit) and list(units) != [REBOOT]]:
        return f"{bad[0][:60]!r} is not a service, socket, timer or path unit of the application's"
    if folder in _UNIT_FOLDERS and name.removesuffix(".d") in units:
        return ""
    for system in (system for system in _SYSTEM_FOLDERS if is_within(path, system)):
        if any(fnmatchcase(path[len(system) + 1 :].partition("/")[0], own) for own in _OF_THE_BOOT):
            return "the boot or the updater uses it"
    return ""


def mistake(text: str) -> Error:
    hint = "Write a folder or file of your application's on each line, and after it the units that use it."
    return Error(f"/{FILE}{text}", hint=hint, code=Code.BAD_RELEASE)


def parse(lines: Iterable[tuple[int, str]]) -> dict[str, list[str]]:
    declared: dict[str, list[str]] = {}
    for number, line in lines:
        if line.lower() == CONTAINERS:
            raise mistake(
                f", line {number}: only 'abupdate build' with Profiles=containers knows the containers"
            )
        quoted = re.match(r"[\"'\u201c\u2018].*[\"'\u201d\u2019]", line)
        first = quoted[0] if quoted else line.split()[0]
        path, units = parsing.unquoted(first).strip("/"), line[len(first) :].replace(",", " ").split()
        units = [unit if "." in unit or unit == REBOOT else f"{unit}.service" for unit in units]
        units = sorted({*declared.get(path, ()), *units})
        declared[path] = [REBOOT] if REBOOT in units else units
        if objection := _objection(path, declared[path]):
            raise mistake(f", line {number}: /{path[:100]} cannot be live, since {objection}")
        if len(declared) > MOST_LINES:
            raise mistake(f" may have at most {MOST_LINES} paths")
    return dict(sorted(declared.items()))


def _parents(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)).strip("/"):
        yield path


def outermost(declared: Declaration) -> list[str]:
    return [path for path in declared if declared.keys().isdisjoint(_parents(path))]


def check(declared: Declaration, entries: Sequence[Entry]) -> None:
    """Only a folder or a file can be mounted, and only over one."""
    for path in outermost(declared):
        at = listing.find(entries, name := path.encode())
        if not any(entry.path == name and entry.type in ("dir", "file") for entry in entries[at : at + 1]):
            raise mistake(f": the release has no folder or file /{path}, or only by way of a link")


class Switch(NamedTuple):
    """From one release to another, without a reboot."""

    obstacle: str = ""  # why it cannot be done
    path: str | None = None  # the first that prevents it
    mounts: Sequence[str] = ()  # the outermost paths in which something differs
    units: Sequence[str] = ()  # to stop, and to start again
    removed: Sequence[str] = ()  # those of them that the new release does not have
    changes_units: bool = False  # systemd has to read its files anew
    is_declared: bool = True  # by either release

    def as_json(self) -> dict[str, object]:
        facts = {"obstacle": self.obstacle or None, "path": self.path, "units": list(self.units)}
        return {"possible": not self.obstacle, **facts}

    def __str__(self) -> str:
        if self.obstacle:
            return f"needs a reboot, since {self.obstacle}"
        return f"is live, and restarts {', '.join(self.units) or 'nothing'}"


def _differences(old: Iterator[bytes], new: Iterator[bytes]) -> Iterator[tuple[str, bool]]:
    """Each path that differs in more than its date, and whether it has kept its type.

    Nearly all lines are equal, and are not decoded.
    """
    changed, was, now = set[bytes](), next(old, b""), next(new, b"")
    while was or now:
        if was == now and not (changed and b'"type":"hardlink"' in now):
            was, now = next(old, b""), next(new, b"")
            continue
        before, after = (listing.decode(line) if line else None for line in (was, now))
        path = min((entry.path for entry in (before, after) if entry), key=listing.sort_key)
        before, after = (entry if entry and entry.path == path else None for entry in (before, after))
        is_same = before and after and before._replace(mtime=0) == after._replace(mtime=0)
        if not is_same or (after and after.type == "hardlink" and after.target in changed):
            changed.add(path)
            yield listing.text(path), bool(before and after and before.type == after.type)
        was, now = next(old, b"") if before else was, next(new, b"") if after else now


def compare(old: Iterable[bytes], new: Iterable[bytes]) -> Switch:
    """Takes the lines of two manifests."""
    old, new = iter(old), iter(new)
    before, after = (json.loads(next(lines)).get("live", {}) for lines in (old, new))
    if not before and not after:
        return Switch("the release declares no live paths", is_declared=False)
    # With the same mounts in each release, a comparison with the last also holds for the one that was booted.
    tops = outermost(after)
    if odd := sorted(set(tops) ^ set(outermost(before))):
        return Switch(f"only one of the two releases declares /{odd[0]} as live", f"/{odd[0]}")
    for path, units in (*before.items(), *after.items()):
        if objection := _objection(path, units):
            return Switch(f"/{path} cannot be live: {objection}", f"/{path}")
    mounts, restarts, changes_units = set[str](), set[str](), False
    for path, keeps_type in _differences(old, new):
        if path in (OS_RELEASE, FILE):
            continue
        way = [path, *_parents(path)]
        top = next((line for line in reversed(way) if line in after), None)
        users = {unit for line in way for unit in (*before.get(line, ()), *after.get(line, ()))}
        if not top or REBOOT in users or (path == top and not keeps_type):
            shown = posixpath.normpath(f"/{path}")
            return Switch(f"{shown} differs", shown)
        mounts.add(top)
        restarts |= users
        changes_units |= "/systemd/" in f"{path}/"
    removed = restarts.difference(*after.values())
    return Switch("", None, sorted(mounts), sorted(restarts), sorted(removed), changes_units)
