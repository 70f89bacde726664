"""What the line `containers` stands for among the live paths: each container's files, with its unit."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from abupdate.build.containers import quadlets, store
from abupdate.build.containers.quadlets import Quadlet
from abupdate.release.live import REBOOT


def _mentions(quadlet: Quadlet, name: str) -> bool:
    return any(name in value.text for values in quadlet.values.values() for value in values)


def _units(changed: list[Quadlet], everything: list[Quadlet]) -> set[str]:
    """With those that share a pod or a namespace. A network or a volume is not made anew under its users."""
    found = list(changed)
    for quadlet in found:
        found += [other for other in everything if other not in found and _mentions(other, quadlet.path.name)]
    return {q.service if q.section in ("Container", "Pod") else REBOOT for q in found} or {REBOOT}


def paths(tree: Path, images: Mapping[Path, list[Path]]) -> Iterator[tuple[Path, set[str]]]:
    """`images` has the folders in the store that hold each quadlet's image."""
    found = quadlets.read(tree)
    # Requires= and After= name others too, but leave them running.
    found = [Quadlet(q.path, q.files, {k: v for k, v in q.values.items() if k[:5] != "Unit."}) for q in found]
    folders = [tree / folder for folder in quadlets.FOLDERS if (tree / folder).is_dir()]
    yield from ((folder, set()) for folder in (tree / store.STORE, *folders))
    for quadlet in found:
        yield from ((folder, _units([quadlet], found)) for folder in images.get(quadlet.path, ()))
    for file in (path for folder in folders for path in sorted(folder.rglob("*")) if not path.is_dir()):
        own = [quadlet for quadlet in found if file in (quadlet.path, *quadlet.files)]
        yield file, _units(own or [quadlet for quadlet in found if _mentions(quadlet, file.name)], found)
