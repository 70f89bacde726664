"""The parameters that a tree or an overlay declares in /__overrides__. Each ValueError says what is wrong."""

import re

from abupdate.pi.config import integer
from abupdate.pi.fdt import Node, Tree

_TRUE, _FALSE = ("y", "yes", "on", "true"), ("n", "no", "off", "false")
_WORDS = {**dict.fromkeys(_TRUE, 1), **dict.fromkeys(_FALSE, 0), "down": 1, "up": 2}
_WIDTHS = {".": 1, ";": 2, ":": 4, "#": 8}
_DECLARATION = re.compile(r"([^.;:#?!\[{=]*)([.;:#?!\[]?)([0-9]*)([={]?)")


def names(tree: Tree) -> list[str]:
    return sorted(node.properties) if (node := tree.find("/__overrides__")) else []


def assign(tree: Tree, name: str, value: str) -> None:
    data = _Cursor(tree["/__overrides__"].properties[name])
    while data.rest:
        if not (phandle := data.cell()):
            _switch_fragments(tree, data.until("\0"), value)
            data.skip("\0")
            continue
        target, kind, offset, source = data.take(_DECLARATION).groups()
        if source == "{":
            given = _look_up(data, name, value)
        else:
            literal = data.until("\0")
            data.skip("\0")
            if source and not literal and kind != "[":  # it follows the terminator
                literal = str(data.cell()) if kind else data.until("\0")
                if not kind:
                    data.skip("\0")
            given = literal if source else value
        if not (node := tree.by_phandle(phandle)):
            raise ValueError(f"the parameter {name} has no target")
        _write(node, target, kind, int(offset or 0), given)


class _Cursor:
    """A declaration mixes text with cells."""

    def __init__(self, data: bytes) -> None:
        self.rest = data.decode("latin-1")

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self.rest.partition("\0")[0])
        assert match  # each part of a pattern may be empty
        self.rest = self.rest[match.end() :]
        return match

    def until(self, ends: str) -> str:
        return self.take(re.compile(f"[^{re.escape(ends)}]*"))[0]

    def skip(self, mark: str) -> bool:
        found, self.rest = self.rest.startswith(mark), self.rest.removeprefix(mark)
        return found

    def cell(self) -> int:
        head, self.rest = self.rest[:4], self.rest[4:]
        return int.from_bytes(head.encode("latin-1"))


def _look_up(data: _Cursor, name: str, value: str) -> str:
    table: dict[str, str] = {}
    while data.rest and not data.skip("}") and not data.rest.startswith("\0"):
        key = data.until("=,}")
        if not data.skip("="):
            result = key or value
        elif data.skip("\0"):
            table.setdefault(key, str(data.cell()))
            continue
        elif data.skip("'"):
            result = data.until("'")
            data.skip("'")
        else:
            result = data.until(",}")
        table.setdefault(key, result)
        data.skip(",")
    data.skip("\0")
    if value not in table and "" not in table:
        raise ValueError(f"{name} takes {', '.join(table)}")
    return table[value if value in table else ""]


def _number(value: str) -> int:
    number = _WORDS.get(value, integer(value or "0"))
    if number is None:
        raise ValueError(f"{value!r} is neither a number, nor on or off")
    return number


def _switch_fragments(tree: Tree, operations: str, value: str) -> None:
    true = _WORDS.get(value, integer(value or "0")) != 0
    for sign, number in re.findall(r"([-+=!])([0-9]+)", operations):
        if not (fragment := tree.find(f"/fragment@{number}") or tree.find(f"/fragment-{number}")):
            raise ValueError(f"the overlay has no fragment {number}")
        if body := fragment.child("__overlay__") or fragment.child("__dormant__"):
            awake = {"+": True, "-": False, "=": true, "!": not true}[sign]
            body.name = "__overlay__" if awake else "__dormant__"


def _write(node: Node, name: str, kind: str, offset: int, value: str) -> None:
    if kind in _WIDTHS:
        _write_number(node, name, offset, _WIDTHS[kind], _number(value))
    elif kind == "[":
        node.set(name, bytes.fromhex(value.replace(":", "")))
    elif kind:
        node.properties.pop(name, None)
        if bool(_number(value)) == (kind == "?"):
            node.set(name, b"")
    elif name == "status":
        if value not in (*_TRUE, *_FALSE, "0", "1", "enable", "ok", "okay", "disable", "disabled"):
            raise ValueError(f"{value!r} is neither on nor off")
        node.set(name, "okay" if value in (*_TRUE, "1", "enable", "ok", "okay") else "disabled")
    elif name == "name":
        node.name = value
    elif name == "bootargs":
        node.set(name, f"{node.string(name)} {value}".lstrip())
    else:
        node.set(name, value)


def _write_number(node: Node, name: str, offset: int, width: int, number: int) -> None:
    old = node.properties.get(name, b"")
    if name != "reg" or len(old) >= offset + width:
        cell = (number % 256**width).to_bytes(width)
        node.properties[name] = old[:offset].ljust(offset, b"\0") + cell + old[offset + width :]
    if name == "reg" and not offset and "@" in node.name:
        node.name = f"{node.name.partition('@')[0]}@{number:x}"
