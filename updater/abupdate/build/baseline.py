"""`abupdate baseline`: putting the image that a project's tests start from into shipped/."""

from contextlib import closing
from functools import cmp_to_key
from pathlib import Path
from typing import NamedTuple

from abupdate import durable, progress
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import devkey, memory
from abupdate.errors import Code, Error
from abupdate.host import cache, caller
from abupdate.host.archive import Archive
from abupdate.net.settings import HttpSettings
from abupdate.process import run
from abupdate.release import channel
from abupdate.release.bundle import open_bundle
from abupdate.release.header import Header
from abupdate.release.source import open_source
from abupdate.release.version import compare

# The plugin takes the oldest image, and no other has a version as low as this.
_STEM = "shipped/baseline_0~"
_BLOCK = 4 * 1024**2


class Baseline(NamedTuple):
    image: Path
    origin: str  # shipped, published or built
    version: str | None


def _download(location: str, path: Path) -> None:
    with closing(open_source(location, HttpSettings())) as source, durable.replacing(path) as file:
        progress.say(f"Fetching {source.name}")
        while file.tell() != source.size and (
            data := source.read(file.tell(), _BLOCK, until=source.size or 0)
        ):
            file.write(data)


def _newest_built(project: Path) -> tuple[Path, Header, list[bytes]]:
    """With its signers."""
    found = []
    for path in project.glob("mkosi.output/*.abu"):
        with open_bundle(str(path), None) as bundle:
            found += [] if bundle.header.base else [(path, bundle.header, bundle.signers)]
    if not found:
        raise Error("mkosi.output/ has no release to test", hint="Build one first.", code=Code.NOT_FOUND)
    return max(found, key=lambda item: cmp_to_key(compare)(item[1].version))


def _published_before(location: str, new: Header) -> tuple[str, str] | None:
    """The location and the version of the newest release that is older than `new`."""
    with closing(open_source(location.rstrip("/") + channel.SUFFIX, HttpSettings())) as source:
        index = channel.decode(
            source.name, source.read(0, channel.MAX_SIZE), None, location.rstrip("/").rpartition("/")[2]
        )
        if index.compatible != new.compatible:
            raise Error(
                f"the channel is for {index.compatible!r}, and the project for {new.compatible!r}",
                hint="Name the project's own channel.",
                code=Code.INCOMPATIBLE,
            )
        older = [r for r in index.releases if not r.withdrawn and compare(r.version, new.version) < 0]
        return (source.beside(older[-1].file), older[-1].version) if older else None


def _image_of(
    project: Path, compatible: str, bundle: str, image: Path, options: list[str], apt_sources: Path | None
) -> None:
    archive = Archive(apt_sources)
    with cache.slot("build") as slot:
        work = Workspace(project, archive, slot)
        # The project's strategy and sizes.
        environment = {**work.settings([])["Environment"], "PYTHONPATH": str(work.kit / "updater")}
        environment |= (memory.load(project, compatible) or memory.Memory()).disk_variables
        copy, draft = work.folder / "baseline.abu", work.folder / "baseline.img"
        _download(bundle, copy)
        python = ["python3", "-B", "-P", "-m", "abupdate.build.image.from_bundle"]
        run(*archive.tools.command(*python, copy, draft, *options), environment=environment)
        run("mv", "-fT", "--", draft, image)


def make(project: Path, *, image: str, channel: str, apt_sources: Path | None) -> Baseline:
    """From the first of these that there is: the image, a release in the channel, the newest build itself."""
    cache.folder()  # needs root
    (project / "shipped").mkdir(exist_ok=True)
    packed, plain = (project / f"{_STEM}{suffix}" for suffix in (".img.zst", ".img"))
    for earlier in (packed, plain):
        earlier.unlink(missing_ok=True)
    if image:
        result = Baseline(plain if image.partition("?")[0].endswith(".img") else packed, "shipped", None)
        _download(image, result.image)
    else:
        built, new, signers = _newest_built(project)
        if published := channel and _published_before(channel, new):
            # A branch's build has no key that a published release trusts. Any other has to have one.
            own = devkey.public(project) or b""
            _image_of(
                project,
                new.compatible,
                published[0],
                plain,
                [f"--trust={own.hex()}"] if own in signers else [],
                apt_sources,
            )
            result = Baseline(plain, "published", published[1])
        else:
            _image_of(project, new.compatible, str(built), plain, ["--version=0~"], apt_sources)
            result = Baseline(plain, "built", new.version)
    caller.give(project / "shipped", result.image)
    return result
