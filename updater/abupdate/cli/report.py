"""Results go to standard output, errors to standard error."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from abupdate import JSON_FORMAT, progress
from abupdate.errors import Code, Error, printable

as_lines = False  # --json-lines


def event(data: Mapping[str, object]) -> None:
    print(json.dumps({"format": JSON_FORMAT, **data}), flush=True)


def result(data: Mapping[str, object], lines: Iterable[str], *, as_json: bool) -> None:
    if as_lines:
        event({"event": "result", **data})
    elif as_json:
        print(json.dumps({"format": JSON_FORMAT, **data}, indent=2), flush=True)
    else:
        for line in lines:
            print(printable(line), flush=True)


def table(rows: Iterable[tuple[str, object]]) -> list[str]:
    """Labelled lines. A row whose value is None is left out."""
    return [f"{label + ':' if label else '':12} {value}" for label, value in rows if value is not None]


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def saved_folders(item: Mapping[str, Any]) -> str:
    when = "before" if item["kind"] == "rollback" else "from"
    return f"{', '.join(item['folders']) or 'no folder'} {when} release {item['version'] or 'unknown'}"


def can_ask() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def ask(question: str) -> bool:
    progress.say(f"{question} [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def confirm(what: str, question: str) -> None:
    if not can_ask():
        hint = "Run it on a terminal, or add --yes."
        raise Error(f"{what} has to be confirmed", hint=hint, code=Code.NOT_CONFIRMED)
    if not ask(question):
        raise Error("nothing was deleted", code=Code.NOT_CONFIRMED)


def failure(error: Error, *, as_json: bool) -> None:
    progress.say(f"abupdate: {printable(str(error))}")
    if error.hint:
        progress.say(printable(error.hint))
    result(error.as_json(), [], as_json=as_json)
