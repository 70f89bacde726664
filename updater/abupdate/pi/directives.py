"""What the dtoverlay= and dtparam= lines of config.txt do to the board's device tree."""

from contextlib import suppress

from abupdate.pi import overlay, parameters
from abupdate.pi.boards import PiBoard
from abupdate.pi.config import Line, Problem, Read
from abupdate.pi.fdt import Node, Tree

OVERLAY = ("dtoverlay", "device_tree_overlay")
PARAMETER = ("dtparam", "dtparams", "device_tree_param", "device_tree_params")
_SYNONYMS = {
    "i2c": "i2c1",
    "i2c_arm": "i2c1",
    "i2c_vc": "i2c0",
    "i2c_baudrate": "i2c1_baudrate",
    "i2c_arm_baudrate": "i2c1_baudrate",
    "i2c_vc_baudrate": "i2c0_baudrate",
}


def overlay_name(line: Line) -> str:
    return line.value.replace(":", ",", 1).partition(",")[0]


def _enabled(tree: Tree) -> dict[str, None]:
    return {node.path: None for node in tree.root.walk() if node.enabled}


class Merger:
    """An overlay stays open for the parameters on later lines, until the next one or `close`."""

    def __init__(self, tree: Tree, board: PiBoard, read_overlay: Read, problems: list[Problem]) -> None:
        self.tree = tree
        self.switched_on: dict[str, Line] = {}  # the path of each node that a line has added or enabled
        self._enabled = _enabled(tree)
        self._board, self._read, self._problems = board, read_overlay, problems
        self._open: tuple[Line, Tree] | None = None
        self._map = Tree()
        with suppress(ValueError):
            self._map = Tree.decode(read_overlay("overlay_map.dtb") or b"")
        if not tree.find("i2c"):
            for node in filter(None, map(tree.find, ("/aliases", "/__symbols__", "/__overrides__"))):
                known = node.properties
                known |= {name: known[other] for name, other in _SYNONYMS.items() if other in known}

    def follow(self, line: Line) -> None:
        if line.name in PARAMETER:
            self._assign(line, line.value)
            self._note(line)
        elif line.name in OVERLAY:
            self.close()
            if name := overlay_name(line):
                try:
                    self._load(line, name)
                except ValueError as error:
                    self._problems.append(Problem(line, str(error)))

    def close(self) -> None:
        if not self._open:
            return
        (line, opened), self._open = self._open, None
        merged = Tree.decode(self.tree.encode())  # an overlay that fails leaves nothing behind
        try:
            if not overlay.merge(merged, opened):
                raise ValueError(f"the overlay needs a parameter: {', '.join(parameters.names(opened))}")
            self.tree = merged
        except ValueError as error:
            self._problems.append(Problem(line, str(error)))
        self._note(line)

    def _note(self, line: Line) -> None:
        before, self._enabled = self._enabled, _enabled(self.tree)
        known = self.switched_on
        self.switched_on = {
            path: known.get(path, line) for path in self._enabled if path in known or path not in before
        }
        # A chip stays listed if it loses its bus, so that its line can be named.
        bus = self.tree.labelled("i2c_arm")
        lost = bus.children if bus and not bus.enabled else []
        self.switched_on |= {chip.path: known[chip.path] for chip in lost if chip.path in known}

    def _load(self, line: Line, asked: str) -> None:
        name, _, implied = self._mapped(asked).partition(",")
        if (data := self._read(f"{name}.dtbo")) is None:
            raise ValueError(f"there is no overlay {name}")
        opened = Tree.decode(data)
        overlay.resolve(self.tree, opened)
        self._open = line, opened
        self._assign(line, f"{implied},{line.value[len(asked) + 1 :]}")

    def _mapped(self, name: str) -> str:
        entry: Node | None = self._map.root.child(name)
        if not entry:
            return name
        for key in (self._board.chip, "renamed"):
            if key in entry.properties:
                return entry.string(key) or name
        raise ValueError(entry.string("deprecated") or f"the overlay {name} is not for this board")

    def _assign(self, line: Line, assignments: str) -> None:
        trees = [self._open[1], self.tree] if self._open else [self.tree]
        for assignment in filter(None, assignments.split(",")):
            name, equals, value = assignment.partition("=")
            try:
                if not (owners := [tree for tree in trees if name in parameters.names(tree)]):
                    known = parameters.names(trees[0] if line.name in OVERLAY else self.tree)
                    raise ValueError(f"there is no parameter {name}; there is: {', '.join(known) or 'none'}")
                parameters.assign(owners[0], name, value if equals else "on")
            except ValueError as error:
                self._problems.append(Problem(line, str(error)))
