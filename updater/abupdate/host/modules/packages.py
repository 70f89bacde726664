"""Choosing the packages that have the source and the headers of one of Debian's kernels."""

from collections.abc import Iterable
from typing import NamedTuple

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.host import indexes
from abupdate.host.archive import Archive
from abupdate.host.indexes import File, Files
from abupdate.host.tools import SUITE, Source


class Kernel(NamedTuple):
    release: str  # as uname prints it
    version: str  # of its package

    @property
    def source_package(self) -> str:
        return f"linux-source-{'.'.join(self.release.split('.')[:2])}"

    @property
    def keys(self) -> set[str]:
        """Those of its source and its headers in a lock."""
        return {f"{name}={self.version}" for name in (self.source_package, f"linux-headers-{self.release}")}


def _look_up(archive: Archive, sources: Iterable[Source], kernel: Kernel) -> Files:
    with archive.indexes_of_any_age("deb", sources) as lists:
        offers = indexes.binaries(lists, {key.partition("=")[0] for key in kernel.keys})
        return {key: file for name, version, file in offers if (key := f"{name}={version}") in kernel.keys}


def _find(archive: Archive, kernel: Kernel, image: File | None) -> Files:
    sources = [source._replace(components=("main",)) for source in archive.sources]
    if "~bpo" in kernel.version:
        sources = [s._replace(suite=f"{SUITE}-backports") for s in sources if s.suite == SUITE]
    found = _look_up(archive, sources, kernel)
    for past in archive.past_sources(image) if image else ():
        if kernel.keys - found.keys():
            with log.ignoring("reading a snapshot's index"):
                found |= _look_up(archive, [past], kernel)
    if lacking := sorted(kernel.keys - found.keys()):
        raise Error(
            f"no archive has {lacking[0].replace('=', ' ')}, which compiling a module needs",
            hint="Take today's kernel with --refresh.",
            code=Code.LOCK_MISMATCH,
        )
    return found


def choose(archive: Archive, kernel: Kernel, locked: Files, image: File | None, *, refresh: bool) -> Files:
    """`image` is the kernel's own locked file. Its date finds the others once Debian has dropped them."""
    pinned = locked if locked.keys() == kernel.keys else {}
    name = f"linux-{kernel.release}-{kernel.version}"
    return archive.choose(name, pinned, lambda: _find(archive, kernel, image), refresh=refresh)
