"""Laying an overlay over a device tree, by the firmware's rules. Each ValueError says what is wrong."""

from abupdate.pi.fdt import Node, Tree, pack


def resolve(base: Tree, overlay: Tree) -> None:
    """Makes the overlay's phandles follow those of the base, and fills in the base's labels."""
    shift = base.last_phandle()
    for node in overlay.root.walk():
        for name in node.properties.keys() & {"phandle", "linux,phandle"}:
            node.set(name, node.cells(name)[0] + shift)
    for marks in local.walk() if (local := overlay.find("/__local_fixups__")) else ():
        node = _node(overlay, marks.path.removeprefix("/__local_fixups__") or "/")
        for name in marks.properties:
            for at in marks.cells(name):
                _write_cell(
                    node, name, at, int.from_bytes(node.properties.get(name, b"")[at : at + 4]) + shift
                )
    fixups = overlay.find("/__fixups__") or Node("")
    for label in fixups.properties:
        if not (target := base.find(label) if label.startswith("/") else base.labelled(label)):
            raise ValueError(f"the device tree has no label {label}")
        if "phandle" not in target.properties:
            target.set("phandle", max(base.last_phandle(), overlay.last_phandle()) + 1)
        for place in fixups.strings(label):
            path, name, offset = place.split(":")
            _write_cell(_node(overlay, path), name, int(offset), base.phandle(target))


def merge(base: Tree, overlay: Tree) -> int:
    """Takes a resolved overlay. Returns how many of its fragments were awake."""
    fragments = [node for node in overlay.root.children if node.name.startswith(("fragment@", "fragment-"))]
    awake = [(fragment, body) for fragment in fragments if (body := fragment.child("__overlay__"))]
    outward = []
    # Fragments that change other fragments go first.
    for fragment, body in awake:
        if "target" in fragment.properties and (inner := overlay.by_phandle(fragment.cells("target")[0])):
            _copy(body, inner)
        else:
            outward.append((fragment, body))
    places: dict[str, str] = {}
    for fragment, body in outward:
        target = _target(base, fragment)
        _copy(body, target)
        places[body.path] = target.path
    _export(base, overlay, places)
    return len(awake)


def _node(tree: Tree, path: str) -> Node:
    if not (node := tree.find(path)):
        raise ValueError(f"the device tree has no node {path}")
    return node


def _write_cell(node: Node, name: str, at: int, value: int) -> None:
    old = node.properties.get(name, b"")
    node.properties[name] = old[:at] + pack(value) + old[at + 4 :]


def _target(base: Tree, fragment: Node) -> Node:
    if path := fragment.string("target-path"):
        return _node(base, path)
    if not (node := base.by_phandle(next(iter(fragment.cells("target")), 0))):
        raise ValueError(f"{fragment.name} has no target")
    return node


def _copy(source: Node, target: Node, *, top: bool = True) -> None:
    for name, value in source.properties.items():
        if name == "bootargs" and target.string(name):
            target.properties[name] = target.properties[name][:-1] + b" " + value
        elif name != "name" and not (top and name in ("phandle", "linux,phandle")):
            target.properties[name] = value
    for child in source.children:
        _copy(child, target.add(child.name), top=False)


def _export(base: Tree, overlay: Tree, places: dict[str, str]) -> None:
    """Aliases, and the labels that the overlay exports, must name nodes where they now are."""

    def moved(path: str) -> str:
        body = "/".join(path.split("/")[:3])
        return (places[body].rstrip("/") + path.removeprefix(body) or "/") if body in places else path

    aliases = base.find("/aliases") or Node("")
    for name in aliases.properties:
        if aliases.string(name).startswith("/fragment"):
            aliases.set(name, moved(aliases.string(name)))
    for label in exports.properties if (exports := overlay.find("/__exports__")) else ():
        if node := overlay.labelled(label):
            base.create("/__symbols__").set(label, moved(node.path))
