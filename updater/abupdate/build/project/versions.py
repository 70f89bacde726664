"""A release's version from git, whose tags cannot have the ~ that marks a pre-release."""

import re
from functools import cmp_to_key
from pathlib import Path

from abupdate.errors import Code, Error
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.release.version import check_name, compare

# The release, and what marks a candidate for it.
PRE_RELEASE = re.compile(r"(.*?[0-9])[._+-]?((?:alpha|beta|dev|pre|rc|snapshot).*)", re.I)


def of_tag(tag: str) -> str:
    """As in semantic versioning, a word after a hyphen marks a pre-release: v1.1-rc1 is 1.1~rc1."""
    text = re.sub(r"^[vV](?=\d)", "", tag)
    match = PRE_RELEASE.fullmatch(text) or re.fullmatch(r"([0-9.]+)-([A-Za-z].*)", text)
    return check_name("version", "~".join(match.groups()) if match else text)


def of_commit(tools: Tools, project: Path) -> str:
    """Later than every tag, so that a test can update to it from whatever has been published."""

    def git(*arguments: str) -> str:
        result = run(*tools.command("git", "-c", "safe.directory=*", "-C", project, *arguments), check=False)
        if result.returncode:
            raise Error(f"{project} has no commit in git", hint="Use --version.", code=Code.BAD_PROJECT)
        return result.stdout.decode(errors="replace").strip()

    tags = [tag for tag in git("tag", "--list").split() if re.fullmatch(r"[vV]?\d[\w.+-]{0,39}", tag, re.A)]
    highest = max(map(of_tag, tags), key=cmp_to_key(compare), default="0")
    return f"{highest}^{git('rev-list', '--count', 'HEAD')}.g{git('rev-parse', '--short=7', 'HEAD')}"
