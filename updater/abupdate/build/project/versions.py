"""A release's version: from git, whose tags cannot have the ~ that marks a pre-release, or after the last."""

import re
from collections.abc import Iterable
from functools import cmp_to_key
from pathlib import Path

from abupdate.errors import Code, Error
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.release.version import check_name, compare

_MARK = "(?:alpha|beta|dev|pre|rc|snapshot)"
# The release, and what marks a candidate for it. A number alone may be a date or a ticket, unless it has a v.
_TAG = re.compile(rf"(?:v|(?=\d+\.))(\d+(?:\.\d+)*)(?:[._-]?({_MARK}(?:[.-]?\d+)*))?", re.I | re.A)


def check(version: str) -> str:
    """Refuses one that reads as a pre-release, and is not sorted as one."""
    if match := re.fullmatch(rf"([^~]*?\d)[._+-]?({_MARK}(?![a-z]).*)", check_name("version", version), re.I):
        final, mark = match.groups()
        raise Error(
            f"{version} sorts after {final}, so devices would refuse {final} as older",
            hint=f"Write {final}~{mark}.",
            code=Code.INVALID_ARGUMENT,
        )
    return version


def of_tag(tag: str) -> str:
    """v1.1-rc1 is 1.1~rc1. Any other suffix could mean "before" as well as "after"."""
    if not (match := _TAG.fullmatch(tag)):
        raise Error(
            f"the tag {tag[:80]!r} is not a version",
            hint="Tag a release as v1.2 or v1.2.1, and a candidate for it as v1.2-rc1, -beta1 or -alpha1.",
            code=Code.INVALID_ARGUMENT,
        )
    return check_name("version", "~".join(filter(None, match.groups())))


def of_commit(tools: Tools, project: Path) -> str:
    """Later than every tag, so that a test can update to it from whatever has been published."""

    def git(*arguments: str) -> str:
        result = run(*tools.command("git", "-c", "safe.directory=*", "-C", project, *arguments), check=False)
        if result.returncode:
            raise Error(f"{project} has no commit in git", hint="Use --version.", code=Code.BAD_PROJECT)
        return result.stdout.decode(errors="replace").strip()

    tags = [tag for tag in git("tag", "--list").split() if len(tag) <= 40 and _TAG.fullmatch(tag)]
    highest = max(map(of_tag, tags), key=cmp_to_key(compare), default="0")
    return f"{highest}^{git('rev-list', '--count', 'HEAD')}.g{git('rev-parse', '--short=7', 'HEAD')}"


def following(earlier: Iterable[str]) -> str:
    """After 1.0 come 1.0^1 and 1.0^2, which are older than any version that a maker would give next."""
    if not (last := max(earlier, key=cmp_to_key(compare), default="")):
        return "1"
    match = re.fullmatch(r"(.*)\^(\d+)[^^]*", last)
    return check_name("version", f"{match[1]}^{int(match[2]) + 1}" if match else f"{last}^1")


def is_made_up(version: str) -> bool:
    """By `following`."""
    return bool(re.search(r"\^\d+$", version))
