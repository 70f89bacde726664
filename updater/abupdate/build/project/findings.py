"""What a project asks for, and would not get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from abupdate import parsing, progress
from abupdate.errors import Code, Error, printable
from abupdate.pi.config import Line

# `abupdate init` sets this. The first release's did not, and its projects must still build.
STRICT = "ABUPDATE_STRICT"


@dataclass(frozen=True)
class Finding:
    message: str
    way_out: str

    @classmethod
    def of(cls, line: Line, reason: str, way_out: str) -> "Finding":
        place = f"{line.file}, line {line.number}"
        return cls(printable(f"{place}: '{line.text[:120]}' has no effect: {reason}"), way_out)


def is_strict(environment: Mapping[str, str]) -> bool:
    try:
        return parsing.boolean(environment.get(STRICT, "no"))
    except ValueError as error:
        raise Error(f"{STRICT} must be {error}", code=Code.BAD_PROJECT) from None


def report(findings: Sequence[Finding], *, strict: bool) -> None:
    """Fails on the first if `strict`, after naming the others."""
    for finding in findings[1:] if strict else findings:
        progress.warn(f"{finding.message}. {finding.way_out}")
    if findings and strict:
        raise Error(findings[0].message, hint=findings[0].way_out, code=Code.BAD_PROJECT)
    if findings:
        progress.warn(
            f"THE RELEASE DOES NOT DO ALL THAT THE PROJECT ASKS: see the {len(findings)} warning(s) above. "
            f"To have that fail the build, add Environment={STRICT}=yes under [Build] in mkosi.conf"
        )
