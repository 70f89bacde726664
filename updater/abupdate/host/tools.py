"""Making the tool tree, and running programs from it."""

import os
import platform
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from abupdate import parsing, progress
from abupdate.errors import Code, Error
from abupdate.host import cache
from abupdate.host.logged import run_logged
from abupdate.process import BASE_ENVIRONMENT, Argument

SUITE = "trixie"
COMPONENTS = ("main", "non-free-firmware")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

_HERE = Path(__file__).parent
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")


def environment() -> dict[str, str]:
    proxies = {name: os.environ[name] for name in _PROXIES if name in os.environ}
    return {**BASE_ENVIRONMENT, **proxies, "DEBIAN_FRONTEND": "noninteractive"}


class Source(NamedTuple):
    """A line of a sources.list."""

    uri: str
    suite: str
    components: tuple[str, ...]
    options: str = ""

    @property
    def is_security(self) -> bool:
        return self.suite.endswith("-security")

    def line(self, kind: str) -> str:
        return " ".join(filter(None, (kind, self.options, self.uri, self.suite, *self.components)))


@dataclass(frozen=True)
class Tools:
    tree: Path

    def command(self, *command: Argument) -> list[Argument]:
        """The command line that runs `command` from the tree, whose /usr and /etc hide the host's."""
        if os.environ.get("ABUPDATE_TOOL_TREE") == str(self.tree):
            return list(command)
        return ["unshare", "--mount", "sh", _HERE / "enter.sh", self.tree, *command]

    def sources(self) -> list[Source]:
        """The archives that the tree came from."""
        lines = (self.tree / "etc/apt/sources.list").read_text().splitlines()
        matches = (
            re.fullmatch(r"deb\s+(\[.*\])?\s*(\S+)\s+(\S+)(.*)", line.partition("#")[0].strip())
            for line in lines
        )
        return [Source(m[2].rstrip("/"), m[3], tuple(m[4].split()), m[1] or "") for m in matches if m]

    def apt_sources(self, more_components: Sequence[str] = (), *, backports: bool = False) -> str:
        """The same, in deb822 form."""
        stanzas = []
        for uri, suite, components, _ in self.sources():
            suites = f"{suite} {suite}-backports" if backports and suite == SUITE else suite
            components += tuple(name for name in more_components if name not in (*components, *COMPONENTS))
            stanzas.append(
                f"Types: deb\nURIs: {uri}\nSuites: {suites}\n"
                f"Components: {' '.join(components)}\nSigned-By: {KEYRING}\n"
            )
        return "\n".join(stanzas)


def read_sources(path: Path) -> list[str]:
    lines = [(number, line.split()) for number, line in parsing.lines(path.read_bytes(), path)]
    hint = f"Write one archive on each line: deb URL {SUITE} {' '.join(COMPONENTS)}"
    for number, words in lines:
        if words[0] not in ("deb", "deb-src") or len(words) < 4:
            raise Error(
                f"{path}, line {number}: this is not a line of a sources.list",
                hint=hint,
                code=Code.INVALID_ARGUMENT,
            )
    if not (sources := [" ".join(words) for _, words in lines if words[0] == "deb"]):
        raise Error(f"{path} names no archive", hint=hint, code=Code.INVALID_ARGUMENT)
    return sources


def packages() -> list[str]:
    return (_HERE / "packages.txt").read_text().split()


def ensure(apt_sources: Path | None = None, *, more: Sequence[str] = ()) -> Tools:
    """The tool tree, made now if the cache lacks it. With `more` packages, it is another tree."""
    return tree_of([*packages(), *more], apt_sources)


def tree_of(packages: Sequence[str], apt_sources: Path | None = None) -> Tools:
    if not apt_sources and (name := os.environ.get("ABUPDATE_APT_SOURCES")):
        apt_sources = Path(name)
    sources = read_sources(apt_sources) if apt_sources else []
    tree = cache.folder("tools") / cache.key(*packages, SUITE, platform.machine(), "\n".join(sources))
    with cache.locked("tools"):
        if not tree.exists():
            _bootstrap(tree, list(packages), sources)
    return Tools(tree)


def _bootstrap(tree: Path, packages: list[str], sources: list[str]) -> None:
    if os.environ.get("ABUPDATE_TOOL_TREE"):  # its apt would work on the host's database
        raise Error(
            "a tool tree cannot be made inside another",
            hint="Run this on the host first.",
            code=Code.BUILD_FAILED,
        )
    log = cache.folder("logs") / "tools.log"
    if not shutil.which("mmdebstrap") or not Path(KEYRING).exists():
        if not shutil.which("apt-get"):
            raise Error(
                "mmdebstrap is missing",
                hint="Install it and Debian's archive keyring, or use Debian.",
                code=Code.MISSING_DEPENDENCY,
            )
        progress.say("Installing mmdebstrap and Debian's archive keyring on this machine")
        # A host may list an archive that it cannot reach, so only the installation has to succeed.
        # A fresh one is often busy with its own upgrades.
        script = "apt-get update; apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "
        script += "mmdebstrap debian-archive-keyring gpg"
        run_logged("installing mmdebstrap", ["sh", "-c", script], log, environment=environment())

    progress.say(f"Making the Debian 13 tool tree in {tree} (once; about a minute)")
    partial = tree.with_suffix(".part")
    shutil.rmtree(partial, ignore_errors=True)
    command: list[Argument] = ["unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=apt"]
    command += [f"--components={','.join(COMPONENTS)}", f"--include={','.join(packages)}"]
    # As in mkosi: a snapshot or a lagging mirror is still signed.
    command += ['--aptopt=Acquire::Check-Valid-Until "false"', SUITE, partial]
    command += [f"--keyring={KEYRING}", *sources] if sources else []
    run_logged("making the tool tree", command, log, environment=environment())
    for name in ("resolv.conf", "hosts"):
        # enter.sh mounts the host's on these.
        (partial / "etc" / name).unlink(missing_ok=True)
        (partial / "etc" / name).touch()
    partial.rename(tree)
