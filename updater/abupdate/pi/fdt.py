"""Flattened device trees, read and written without libfdt, which not every host has.

tree = Tree.decode(data)
tree["/soc/watchdog@7e100000"].set("status", "disabled")
tree.create("/chosen/bootloader").set("tryboot", 1)
tree.delete("/cpus/cpu@1")
data = tree.encode()
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

MAGIC = b"\xd0\x0d\xfe\xed"
_HEADER = struct.Struct(">4s9I")
_BEGIN, _END_NODE, _PROPERTY, _NOP, _END = 1, 2, 3, 4, 9

Value = bytes | str | int | Sequence[bytes | str | int]


def pack(value: Value) -> bytes:
    """A number becomes a cell, a string gets its terminator, and a list's items follow each other."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogateescape") + b"\0"
    if isinstance(value, int):
        return value.to_bytes(4)
    return b"".join(map(pack, value))


@dataclass(eq=False)
class Node:
    name: str
    parent: "Node | None" = field(default=None, repr=False)
    properties: dict[str, bytes] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list, repr=False)

    @property
    def path(self) -> str:
        return f"{self.parent.path.rstrip('/')}/{self.name}" if self.parent else "/"

    @property
    def enabled(self) -> bool:
        """Whether neither this node nor one above it is switched off."""
        own = self.string("status") in ("", "ok", "okay")
        return own and (self.parent is None or self.parent.enabled)

    def set(self, name: str, value: Value) -> None:
        self.properties[name] = pack(value)

    def strings(self, name: str) -> list[str]:
        """Empty if the property is missing, as with `string` and `cells`."""
        return self.properties.get(name, b"").decode(errors="surrogateescape").split("\0")[:-1]

    def string(self, name: str) -> str:
        return next(iter(self.strings(name)), "")

    def cells(self, name: str) -> list[int]:
        data = self.properties.get(name, b"")
        return [int.from_bytes(data[at : at + 4]) for at in range(0, len(data), 4)]

    def child(self, name: str) -> "Node | None":
        """As in libfdt, a name without an address matches one with any."""
        return next((node for node in self.children if name in (node.name, node.name.split("@")[0])), None)

    def add(self, name: str) -> "Node":
        """Returns the child of that name, which is made if it is missing."""
        if not (node := self.child(name)):
            self.children.append(node := Node(name, self))
        return node

    def walk(self) -> Iterator["Node"]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)


@dataclass
class Tree:
    root: Node = field(default_factory=lambda: Node(""))
    reserved: list[tuple[int, int]] = field(default_factory=list)  # the address and size of memory

    def find(self, path: str) -> Node | None:
        """The path may start with an alias."""
        first, *names = path.split("/")
        node: Node | None = self.root
        if first:
            target = aliases.string(first) if (aliases := self.root.child("aliases")) else ""
            node = self.find(target) if target.startswith("/") else None
        for name in filter(None, names):
            node = node.child(name) if node else None
        return node

    def __getitem__(self, path: str) -> Node:
        if not (node := self.find(path)):
            raise KeyError(path)
        return node

    def create(self, path: str) -> Node:
        """Like mkdir -p."""
        node = self.root
        for name in filter(None, path.split("/")):
            node = node.add(name)
        return node

    def delete(self, path: str) -> None:
        if parent := (node := self[path]).parent:
            parent.children.remove(node)

    def labelled(self, label: str) -> Node | None:
        path = symbols.string(label) if (symbols := self.find("/__symbols__")) else ""
        return self.find(path) if path else None

    def by_phandle(self, phandle: int) -> Node | None:
        wanted = pack(phandle)
        return next((node for node in self.root.walk() if node.properties.get("phandle") == wanted), None)

    def last_phandle(self) -> int:
        return max((cell for node in self.root.walk() for cell in node.cells("phandle")), default=0)

    def phandle(self, node: Node) -> int:
        """Gives the node one, if it has none."""
        if "phandle" not in node.properties:
            node.set("phandle", self.last_phandle() + 1)
        return node.cells("phandle")[0]

    @classmethod
    def decode(cls, data: bytes) -> "Tree":
        """Raises ValueError for anything but a whole tree."""
        try:
            magic, size, structure, names, reservations, *_ = _HEADER.unpack_from(data)
            if magic != MAGIC or size > len(data):
                raise ValueError
            tree = cls(_decode_nodes(data, structure, names))
            while (span := struct.unpack_from(">QQ", data, reservations + 16 * len(tree.reserved))) != (0, 0):
                tree.reserved.append(span)
        except (ValueError, IndexError, struct.error):
            raise ValueError("not a whole device tree") from None
        return tree

    def encode(self) -> bytes:
        names = bytearray()
        structure = b"".join(_encode_node(self.root, names)) + pack(_END)
        reservations = b"".join(struct.pack(">QQ", *span) for span in [*self.reserved, (0, 0)])
        start = _HEADER.size + len(reservations)
        end = start + len(structure)
        sizes = (end + len(names), start, end, _HEADER.size, 17, 16, 0, len(names), len(structure))
        return _HEADER.pack(MAGIC, *sizes) + reservations + structure + names


def _text_at(data: bytes, at: int) -> str:
    return data[at : data.index(0, at)].decode("ascii")


def _decode_nodes(data: bytes, at: int, names: int) -> Node:
    opened: list[Node] = []
    while True:
        [token] = struct.unpack_from(">I", data, at)
        at += 4
        if token == _BEGIN:
            node = Node(_text_at(data, at), opened[-1] if opened else None)
            if node.parent:
                node.parent.children.append(node)
            opened.append(node)
            at += len(node.name) + 1
        elif token == _PROPERTY:
            size, name = struct.unpack_from(">II", data, at)
            opened[-1].properties[_text_at(data, names + name)] = data[at + 8 : at + 8 + size]
            at += 8 + size
        elif token == _END_NODE:
            node = opened.pop()
            if not opened:
                return node
        elif token != _NOP:
            raise ValueError
        at += -at % 4


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _encode_node(node: Node, names: bytearray) -> Iterator[bytes]:
    yield pack(_BEGIN) + _padded(pack(node.name))
    for name, value in node.properties.items():
        if pack(name) not in names:
            names += pack(name)
        yield pack([_PROPERTY, len(value), names.index(pack(name))]) + _padded(value)
    for child in node.children:
        yield from _encode_node(child, names)
    yield pack(_END_NODE)
