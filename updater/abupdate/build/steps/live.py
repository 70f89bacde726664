"""Completing and checking a release's live paths, with what only the build knows."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from abupdate import parsing
from abupdate.build.containers import quadlets
from abupdate.build.project.findings import Finding
from abupdate.build.steps.packaged import Packaged
from abupdate.release import live
from abupdate.tree import scan

_UNIT_FOLDERS = ("etc/systemd/system", "usr/local/lib/systemd/system", "usr/lib/systemd/system")


def _lines(tree: Path) -> list[tuple[int, str]]:
    return list(parsing.lines(scan.read_inside(tree, live.FILE) or b"", f"/{live.FILE}"))


def add_containers(tree: Path, paths: Iterable[tuple[Path, set[str]]]) -> None:
    """In place of their line. The others keep their numbers, for messages."""
    if not (numbers := [number for number, line in _lines(tree) if line.lower() == live.CONTAINERS]):
        return
    lines = parsing.all_lines((file := tree / live.FILE).read_bytes(), f"/{live.FILE}")
    lines = ["" if number in numbers else line for number, line in enumerate(lines, 1)]
    lines += [" ".join([f'"/{path.relative_to(tree)}"', *sorted(units)]) for path, units in paths]
    file.write_text("\n".join([*lines, ""]))


def _has_unit(tree: Path, unit: str) -> bool:
    template = "{}@.{}".format(unit.partition("@")[0], unit.rpartition(".")[2])
    files = (tree / folder / name for folder in _UNIT_FOLDERS for name in (unit, template))
    generated = {quadlet.service for quadlet in quadlets.read(tree)}
    return any(file.exists() or file.is_symlink() for file in files) or bool(generated & {unit, template})


def without_effect(tree: Path, packaged: Packaged) -> Iterator[Finding]:
    declared = live.parse(_lines(tree))
    for unit in sorted({unit for units in declared.values() for unit in units} - {live.REBOOT}):
        if not _has_unit(tree, unit):
            yield Finding(f"/{live.FILE} names {unit}, which the release does not have", "Check the name.")
    for top in live.outermost(declared):
        if name := next((name for name in packaged.of_system() if live.is_within(name, top)), None):
            yield Finding(
                f"/{live.FILE}: /{top} cannot be live, since /{name} is a file of Debian's",
                "Name only your application's own files. A changed package needs a reboot in any case.",
            )
