"""What would build, and then not start or have no effect on the device."""

import re
from collections.abc import Iterator
from pathlib import Path

from abupdate.build.containers import quadlets
from abupdate.build.containers.quadlets import Quadlet, Value
from abupdate.build.project.findings import Finding
from abupdate.errors import printable

# Files that people put among the quadlets, and where they belong.
_MISPLACED = {
    r"(.*[.-])?compose([.-].*)?\.ya?ml": "Move it to the project's top folder, as compose.yaml.",
    r"(docker|container)file": "Move it out of mkosi.extra/, and name its folder in a Compose file's build:.",
    r".*\.(service|socket|timer|path|mount|target)": "Move it to mkosi.extra/usr/lib/systemd/system/.",
    r".*\.(container|volume|network|pod|image)(s|\.txt)?": "End its name in .container, .volume, .network, "
    ".pod or .image, in lower case.",
}


def misplaced(tree: Path) -> Iterator[Finding]:
    """A file that a quadlet names, alone or by its folder, may be meant for a container."""
    found = quadlets.read(tree)
    texts = [value.text for quadlet in found for values in quadlet.values.values() for value in values]
    named = {word for text in texts for word in re.split(r"[/:,=\s]", text)}
    for top in (tree / folder for folder in quadlets.FOLDERS):
        for path in sorted(top.rglob("*")):
            if path.is_dir() or path.suffix in quadlets.KINDS or named & set(path.relative_to(top).parts):
                continue
            is_yaml = path.suffix in (".yml", ".yaml") and not path.is_symlink()
            name = (
                "compose.yaml" if is_yaml and re.search(rb"(?m)^services:", path.read_bytes()) else path.name
            )
            if hints := [hint for pattern, hint in _MISPLACED.items() if re.fullmatch(pattern, name, re.I)]:
                yield Finding(
                    printable(f"/{path.relative_to(tree)} has no effect: it is no quadlet"), hints[0]
                )


def _ranges(quadlet: Quadlet) -> Iterator[tuple[Value, str, str]]:
    """Each setting that takes IDs from a file in /etc, with that file and the name that it looks up."""
    for value in (*quadlet.setting("UserNS", "--userns")[-1:], *quadlet.all("RemapUsers")[-1:]):
        if value.text == "nomap":
            raise value.refusal(
                "the user namespace 'nomap' is only for rootless containers", "Set User= instead."
            )
        if value.text.partition(":")[0] == "auto":
            yield from ((value, file, "containers") for file in ("subuid", "subgid"))
    yield from ((value, "subuid", value.text) for value in quadlet.setting("SubUIDMap", "--subuidname")[-1:])
    yield from ((value, "subgid", value.text) for value in quadlet.setting("SubGIDMap", "--subgidname")[-1:])


def check_user_namespaces(tree: Path, found: list[Quadlet]) -> None:
    for value, name, user in (needed for quadlet in found for needed in _ranges(quadlet)):
        lines = file.read_bytes().split() if (file := tree / "etc" / name).is_file() else []
        if not any(line.startswith(f"{user}:".encode()) for line in lines):
            raise value.refusal(
                f"the container cannot start, since /etc/{name} has no IDs for {user!r}",
                "Set User= instead, or give it fixed IDs, as in UIDMap=0:100000:65536.",
            )
