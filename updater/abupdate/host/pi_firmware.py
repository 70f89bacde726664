"""Choosing the package that has the Pi's boot firmware. The base's script 10-firmware unpacks it."""

from functools import partial

from abupdate import progress
from abupdate.errors import Code, Error
from abupdate.host import expiry, indexes
from abupdate.host.archive import Archive
from abupdate.host.indexes import Files
from abupdate.host.tools import SUITE, Source

PACKAGE = "raspi-firmware"
_SUITE = "forky"


def sources(archive: Archive) -> list[Source]:
    ours = [source for source in archive.sources if source.suite == SUITE][:1]
    return [source._replace(suite=_SUITE, components=("non-free-firmware",)) for source in ours]


def _newest(archive: Archive, *, refresh: bool) -> Files:
    with archive.indexes("deb", sources(archive), first_choice=not refresh) as lists:
        found = {version: file for _, version, file in indexes.binaries(lists, {PACKAGE})}
    if not found:
        hint = f"Use a mirror that has {_SUITE} too."
        raise Error(f"no archive has the package {PACKAGE}", hint=hint, code=Code.NOT_FOUND)
    version = max(found, key=archive.by_age)
    return {f"{PACKAGE}={version}": found[version]}


def choose(archive: Archive, locked: Files, *, refresh: bool) -> Files:
    newest = partial(_newest, archive, refresh=refresh)
    try:
        return archive.choose(PACKAGE, {} if refresh else locked, newest, refresh=refresh)
    except expiry.Expired as error:
        if not locked:
            raise
        # A mirror may let this suite lag alone, which must not hold up the security fixes of the others.
        progress.warn(f"{error}; {PACKAGE} stays as it is locked")
        return locked
