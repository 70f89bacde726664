"""Getting files of Debian's archives by their hash: from the cache, a mirror, or the snapshot service."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property, cmp_to_key
from pathlib import Path
from typing import Any

from abupdate import durable, log, progress
from abupdate.errors import Code, Error
from abupdate.host import cache, expiry, indexes, saved_trees, tools
from abupdate.host.indexes import File, Files
from abupdate.host.tools import Source, Tools
from abupdate.process import Argument, output, run

SERVICE = "ABUPDATE_SNAPSHOT_SERVICE"
# In the folder that `abupdate vendor` fills.
FILES, TREES = "debian", "tools"

# The module `expiry` checks Valid-Until, where it counts.
_APT = ("APT::Sandbox::User=root", "Acquire::Check-Valid-Until=false", "Acquire::Languages=none")


class Archive:
    """With `vendor`, all comes from that folder, the tool trees too."""

    def __init__(self, apt_sources: Path | None = None, *, vendor: Path | None = None) -> None:
        self._apt_sources, self.vendor = apt_sources, vendor
        self.tools = self.tree_of(tools.packages())
        self.sources = self.tools.sources()
        self._causes: dict[File, str] = {}

    def tree_of(self, packages: Sequence[str]) -> Tools:
        if self.vendor:
            return saved_trees.restore(self.vendor / TREES, packages)
        return tools.tree_of(packages, self._apt_sources)

    def _apt(self, program: str, *arguments: Argument, options: Iterable[str] = ()) -> str:
        """Returns apt's first error, if it has failed."""
        named = [word for option in (*_APT, *options) for word in ("-o", option)]
        command = self.tools.command(program, *named, *arguments)
        result = run(*command, environment=tools.environment(), check=False)
        said = log.without_secrets(result.stderr.decode(errors="replace")).splitlines()
        errors = [line.removeprefix("E: ") for line in said if line.startswith("E: ")]
        return " ".join([*errors, "apt failed"][0].split()) if result.returncode else ""

    @contextmanager
    def indexes(self, kind: str, sources: Sequence[Source], *, first_choice: bool = False) -> Iterator[Path]:
        """A folder with these archives' indexes, to choose versions by. `kind` is deb or deb-src."""
        with self.indexes_of_any_age(kind, sources) as lists:
            expiry.check(lists, (source.line(kind) for source in sources), first_choice=first_choice)
            yield lists

    @contextmanager
    def indexes_of_any_age(self, kind: str, sources: Iterable[Source]) -> Iterator[Path]:
        """For looking up versions that are already chosen."""
        with tempfile.TemporaryDirectory(dir=cache.folder("inputs")) as work:
            (lists := Path(work, "lists")).joinpath("partial").mkdir(parents=True)
            Path(work, "sources.list").write_text("".join(f"{source.line(kind)}\n" for source in sources))
            options = [f"Dir::Etc::SourceList={work}/sources.list", "Dir::Etc::SourceParts=-"]
            options += [f"Dir::State::Lists={lists}", "Dir::State::Status=/dev/null", "Dir::Cache::pkgcache="]
            options += ["Dir::Cache::srcpkgcache=", "APT::Architecture=arm64", "APT::Architectures=arm64"]
            options += ["pkgCacheFile::Generate=false"]
            if cause := self._apt("apt-get", "update", "--error-on=any", options=options):
                hint = "Check the network, or name another mirror with --apt-sources."
                raise Error(f"cannot read Debian's archive: {cause}", hint=hint, code=Code.UNREACHABLE)
            yield lists

    def by_age(self, version: str) -> Any:
        """A key that sorts versions as dpkg does."""

        def compare(a: str, b: str) -> int:
            is_older = run(*self.tools.command("dpkg", "--compare-versions", "--", a, "lt", b), check=False)
            return -1 if not is_older.returncode else 1

        return cmp_to_key(lambda a, b: 0 if a == b else compare(str(a), str(b)))(version)

    @cached_property
    def _service(self) -> str:
        if named := os.environ.get(SERVICE):
            return named.rstrip("/")
        setting = "Acquire::Snapshots::URI::Origin::Debian"
        known = output(*self.tools.command("apt-config", "dump", "--format=%v%n", setting))
        return known.partition("/archive/")[0]

    def snapshots(self, file: File) -> list[str]:
        """Its archive as it was then. The service takes in each state some hours after its date."""
        if file.archive == indexes.OTHER:
            return []
        start = datetime.strptime(file.date, indexes.DATE)
        dates = (start + timedelta(hours=hours) for hours in (0, 12, 48))
        return [f"{self._service}/archive/{file.archive}/{date.strftime(indexes.DATE)}" for date in dates]

    def past_sources(self, file: File) -> list[Source]:
        """The same, as apt takes them."""
        component = file.path.replace("/updates/", "/").split("/")[1]
        like = self.sources[0]._replace(
            suite=file.suite, components=tuple(dict.fromkeys(("main", component)))
        )
        return [like._replace(uri=uri) for uri in self.snapshots(file)]

    def _urls(self, file: File) -> list[str]:
        if file.archive == indexes.OTHER:
            return []  # the project's own apt sources lead to it
        is_security = file.archive == indexes.SECURITY
        urls = [f"{s.uri}/{file.path}" for s in self.sources if s.is_security == is_security]
        if is_security:  # a point release moves it there
            urls += [f"{s.uri}/{file.path.replace('/updates/', '/', 1)}" for s in self.sources]
        return list(dict.fromkeys(urls))

    def _get(self, file: File) -> Path | None:
        if (path := stored(file)).exists():
            return path
        with tempfile.TemporaryDirectory(dir=path.parent) as work:
            if not (self._copy if self.vendor else self._download)(file, draft := Path(work, "file")):
                return None
            draft.rename(path)
        return path

    def _copy(self, file: File, draft: Path) -> bool:
        assert self.vendor
        self._causes[file] = f"it is missing or damaged in {self.vendor / FILES}"
        with suppress(FileNotFoundError):
            shutil.copyfile(self.vendor / FILES / file.name, draft)
        return _matches(draft, file)

    def _download(self, file: File, draft: Path) -> bool:
        for url in [*(mirrors := self._urls(file)), *(f"{top}/{file.path}" for top in self.snapshots(file))]:
            draft.unlink(missing_ok=True)
            command: list[Argument] = ["download-file", url, draft, f"SHA256:{file.sha256}"]
            if not (cause := self._apt("/usr/lib/apt/apt-helper", *command)):
                if url not in mirrors:
                    progress.say(f"Took {file.name} from the snapshot of {file.date}")
                return True
            self._causes[file] = cause
        return False

    def fetch(self, files: Iterable[File]) -> dict[File, Path]:
        """Those that can be had."""
        wanted = list(dict.fromkeys(files))
        with ThreadPoolExecutor(4) as threads:
            paths = list(threads.map(self._get, wanted))
        return {file: path for file, path in zip(wanted, paths, strict=True) if path}

    def cause(self, file: File) -> str:
        """Why it could not be had."""
        return self._causes.get(file, "it is from an archive of the project's own")

    def copy_into(self, folder: Path, files: Iterable[File]) -> None:
        """Gives each its name in the archive."""
        found = self.fetch(wanted := list(files))
        folder.mkdir(parents=True, exist_ok=True)
        for file in wanted:
            if file not in found:
                raise Error(
                    f"cannot get {file.name}: {self.cause(file)}",
                    hint="Build with --vendor, or take today's version with --refresh.",
                    code=Code.LOCK_MISMATCH,
                )
            with found[file].open("rb") as source, durable.replacing(folder / file.name) as copy:
                shutil.copyfileobj(source, copy)

    def choose(self, what: str, pinned: Files, newest: Callable[[], Files], *, refresh: bool) -> Files:
        """What is pinned, or else what the last build has used. So a cached build needs no network."""
        note = cache.folder("inputs") / f"{what}.json"
        if not pinned and not refresh and note.exists():
            return load(note)
        files = pinned or newest()
        if not pinned or not note.exists():
            save(note, files)
        return files


def stored(file: File) -> Path:
    return cache.folder("inputs") / file.sha256


def _matches(path: Path, file: File) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256
    return False


def adopt(path: Path, file: File) -> None:
    """Keeps a file that apt has downloaded."""
    if not stored(file).exists() and _matches(path, file):
        with suppress(FileExistsError):
            os.link(path, stored(file))


def save(path: Path, files: Files) -> None:
    durable.write(path, json.dumps({name: str(file) for name, file in files.items()}).encode())


def load(path: Path) -> Files:
    return {name: File.decode(text) for name, text in json.loads(path.read_bytes()).items()}
