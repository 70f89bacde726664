"""config.txt as the firmware reads it: its lines, filters and includes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from abupdate.boot.boot_set import CHOOSE_FIRMWARE, FIRST_STAGE
from abupdate.pi.boards import PiBoard

Read = Callable[[str], bytes | None]

LINE_LIMIT = 98
MAIN_FILE_ONLY = {*CHOOSE_FIRMWARE, *FIRST_STAGE}
_NUMBER = "(0x[0-9a-f]+|[0-9]+)"
_FILTERS = {
    "all": "all",
    "none": "none",
    "tryboot": "tryboot",
    "model": rf"pi(0|0w|02|1|2|3|3\+|4|400|5|500)|cm(0|1|3|3\+|4|4s|5)|board-type={_NUMBER}",
    "monitor": "edid=.+",
    "port": "hdmi:[01]",
    "serial": "0x[0-9a-f]{1,8}",
    "gpio": "gpio[0-9]+=[01]",
    "expression": rf"(boot_arg1|boot_count|boot_partition|partition|cust_otp[0-7])([=&<>]{_NUMBER})+",
}


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    @property
    def name(self) -> str:
        return re.split(r"[=\s]", self.text, maxsplit=1)[0]

    @property
    def value(self) -> str:
        return self.text[len(self.name) + 1 :].strip()

    @property
    def filter(self) -> str | None:
        """What the brackets hold, if the line starts a section."""
        return self.text[1:].partition("]")[0].lower() if self.text.startswith("[") else None


@dataclass(frozen=True)
class Problem:
    """A line that had no effect, or only a part of it."""

    line: Line
    reason: str

    def __str__(self) -> str:
        return f"{self.line.file}, line {self.line.number}: {self.line.text}: {self.reason}"


def filter_kind(name: str) -> str | None:
    return next((kind for kind, pattern in _FILTERS.items() if re.fullmatch(pattern, name)), None)


def integer(text: str) -> int | None:
    """As C reads one, where a leading 0 means octal."""
    if not re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[0-7]*|[1-9][0-9]*)", text):
        return None
    return int(text, 8 if re.match("-?0[0-7]", text) else 0)


class Sections:
    """Follows the filters. One replaces another of its kind, and those of different kinds must all hold."""

    def __init__(self, board: PiBoard, *, tryboot: bool = False, wired: bool = False) -> None:
        """`wired` is the answer to filters that ask about one device: its pins, monitor or serial number."""
        self._board, self._tryboot, self._wired = board, tryboot, wired
        self._held: dict[str | None, bool] = {}

    @property
    def active(self) -> bool:
        return all(self._held.values())

    def enter(self, name: str) -> None:
        kind = filter_kind(name)
        if kind == "all":
            self._held.clear()
        elif kind == "model":
            number = integer(name.removeprefix("board-type="))
            self._held[kind] = name in self._board.filters or number == self._board.type
        else:
            answers = {None: False, "none": False, "tryboot": self._tryboot, "port": True}
            self._held[kind] = answers.get(kind, self._wired)


def lines(read: Read, name: str, sections: Sections, problems: list[Problem]) -> Iterator[Line]:
    """The settings that apply, in order. What cannot be followed is added to `problems`."""

    def follow(file: str, above: tuple[str, ...]) -> Iterator[Line]:
        for number, text in enumerate((read(file) or b"").decode("latin-1").split("\n"), 1):
            line = Line(file, number, text[:LINE_LIMIT].strip())
            if not line.text or line.text.startswith("#"):
                continue
            if line.filter is not None:
                sections.enter(line.filter)
                if not filter_kind(line.filter):
                    problems.append(Problem(line, "the firmware has no such filter"))
                continue
            if not sections.active:
                continue
            if text[LINE_LIMIT:].strip():
                problems.append(Problem(line, f"the firmware reads only {LINE_LIMIT} characters of a line"))
            if line.name == "include":
                if (included := line.value.lstrip("/")) in (file, *above):
                    problems.append(Problem(line, "the file includes itself"))
                else:
                    yield from follow(included, (file, *above))
            elif above and line.name in MAIN_FILE_ONLY:
                problems.append(Problem(line, "this setting is not read from an included file"))
            else:
                yield line

    return follow(name, ())
