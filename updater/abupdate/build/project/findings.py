"""What a project asks for, and would not get."""

from collections.abc import Sequence
from dataclasses import dataclass

from abupdate import progress
from abupdate.errors import Code, Error, printable
from abupdate.pi.config import Line

_SHOWN = 30


@dataclass(frozen=True)
class Finding:
    message: str
    hint: str

    @classmethod
    def of(cls, line: Line, reason: str, hint: str) -> "Finding":
        place = f"{line.file}, line {line.number}"
        return cls(printable(f"{place}: '{line.text[:120]}' has no effect: {reason}"), hint)


def report(findings: Sequence[Finding]) -> None:
    """Fails on the first, after naming the others."""
    for finding in findings[1:_SHOWN]:
        progress.warn(f"{finding.message}. {finding.hint}")
    if findings[_SHOWN:]:
        progress.warn(f"there are {len(findings) - _SHOWN} more such problems")
    if findings:
        raise Error(findings[0].message, hint=findings[0].hint, code=Code.BAD_PROJECT)
