"""The locked packages of which Debian has a newer version."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from abupdate import progress
from abupdate.build.project.lock import Lock
from abupdate.host import expiry, indexes, pi_firmware
from abupdate.host.archive import Archive
from abupdate.host.indexes import File
from abupdate.host.tools import SUITE, Source

_COMPONENTS = ("main", "contrib", "non-free", "non-free-firmware")


class Newer(NamedTuple):
    name: str
    locked: str
    newest: str
    security: bool  # the security archive has a version that is newer than the locked one


def sources_for(archive: Archive, lock: Lock) -> list[Source]:
    """The build's archives, with the components and the backports that the lock has taken from."""
    used = {part for file in lock.files("debs").values() for part in file.path.split("/")[:3]}
    sources = [
        source._replace(components=tuple(c for c in _COMPONENTS if c in used or c in source.components))
        for source in archive.sources
    ]
    if any("~bpo" in version for version in lock.added.values()):
        sources += [
            source._replace(suite=f"{SUITE}-backports") for source in sources if source.suite == SUITE
        ]
    return sources


def _compare(
    archive: Archive, locked: dict[str, str], offers: Iterable[tuple[str, str, File]]
) -> tuple[list[Newer], list[str]]:
    offered = defaultdict(list)
    for name, version, file in offers:
        # A build takes a backport only where the project has asked for one.
        if not file.suite.endswith("-backports") or "~bpo" in locked[name]:
            offered[name].append((version, file.archive == indexes.SECURITY))
    found = []
    for name, choices in sorted(offered.items()):
        if newer := [
            choice for choice in choices if archive.by_age(choice[0]) > archive.by_age(locked[name])
        ]:
            newest = max((version for version, _ in newer), key=archive.by_age)
            found.append(Newer(name, locked[name], newest, any(security for _, security in newer)))
    return found, sorted(locked.keys() - offered.keys())


def check(archive: Archive, lock: Lock) -> tuple[list[Newer], list[str]]:
    """Also returns the names that Debian lacks, such as a replaced kernel or a third party's package."""
    locked = lock.base | lock.added
    with archive.indexes("deb", sources_for(archive, lock)) as lists:
        newer, unknown = _compare(archive, locked, indexes.binaries(lists, locked))
    if firmware := dict(key.split("=", 1) for key in lock.pi_firmware):
        try:
            with archive.indexes("deb", pi_firmware.sources(archive)) as lists:
                more = _compare(archive, firmware, indexes.binaries(lists, firmware))
        except expiry.Expired as error:
            if not newer:
                raise  # "up to date" would be a guess, while "outdated" holds either way
            progress.warn(str(error))
            more = [], list(firmware)
        newer, unknown = sorted(newer + more[0]), sorted(unknown + more[1])
    return newer, unknown
