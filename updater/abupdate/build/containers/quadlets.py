"""Podman's quadlets in a tree, as its generator reads them, and the images that they name."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from abupdate import parsing
from abupdate.errors import Code, Error, printable

FOLDERS = ("etc/containers/systemd", "usr/share/containers/systemd")  # the first takes precedence
KINDS = (".container", ".volume", ".network", ".pod", ".image", ".build", ".kube")
_UNSUPPORTED = {
    ".build": "Build the image beforehand, and name it as oci-archive:PATH or in a registry.",
    ".kube": "Write a .pod file, and a .container file for each container.",
}


@dataclass(frozen=True)
class Value:
    text: str
    place: str  # the file and the line
    quoted: str = ""  # the text, with any quotes at its ends

    def refusal(self, reason: str, hint: str) -> Error:
        return Error(printable(f"{self.place}: {reason}"), hint=hint, code=Code.BAD_PROJECT)


@dataclass(frozen=True)
class Quadlet:
    path: Path
    files: list[Path]  # with its drop-ins
    values: dict[str, list[Value]]  # by "Section.Key"

    def last(self, key: str) -> Value | None:
        found = self.values.get(key)
        return found[-1] if found and found[-1].text else None

    def all(self, key: str) -> list[Value]:
        """The values of a key in the quadlet's own section. An empty one clears those before it."""
        found: list[Value] = []
        for value in self.values.get(f"{self.section}.{key}", []):
            found = [*found, value] if value.text else []
        return found

    def words(self, key: str) -> list[Value]:
        return [Value(word, value.place) for value in self.all(key) for word in _split(value.quoted)]

    def options(self, *names: str, key: str = "PodmanArgs") -> list[Value]:
        """The values that the quadlet passes to Podman for any of these options."""
        words, found = self.words(key), []
        for word, following in zip(words, [*words[1:], Value("", "")], strict=False):
            name, equals, text = word.text.partition("=")
            if name in names:
                found.append(Value(text if equals else following.text, word.place))
            elif word.text[:2] in names:  # as in -vdata:/data
                found.append(Value(word.text[2:], word.place))
        return found

    def setting(self, key: str, *options: str) -> list[Value]:
        """The values of a key, and of the options that mean the same."""
        return [*self.all(key), *self.options(*options)]

    @property
    def name(self) -> str:
        """Podman's name for the container, volume or network."""
        named = self.last(f"{self.section}.{self.section}Name")
        return named.text if named else f"systemd-{self.path.stem}"

    @property
    def section(self) -> str:
        return self.path.suffix[1:].title()

    @property
    def service(self) -> str:
        named = self.last(f"{self.section}.ServiceName")
        kind = "" if self.section == "Container" else f"-{self.section.lower()}"
        return f"{named.text if named else self.path.stem + kind}.service"


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # Podman puts up with an open quote
        return text.split()


def literal(text: str) -> str:
    """Keeps systemd from expanding anything in a word of a command."""
    return text.replace("%", "%%").replace("$", "$$")


def _folders(tree: Path) -> list[Path]:
    found = [path for top in FOLDERS for path in (tree / top, *sorted((tree / top).rglob("*")))]
    return [path for path in found if path.is_dir() and path.suffix != ".d"]


def _drop_in_folders(name: Path) -> list[str]:
    """The most particular first: a-b@c.container.d, a-b@.container.d, a-.container.d, container.d."""
    template = name.stem.partition("@")[0]
    prefixes = [template[: dash.end()] for dash in re.finditer("-", template)]
    stems = [name.stem, *([f"{template}@"] if "@" in name.stem else []), *reversed(prefixes)]
    return [*(f"{stem}{name.suffix}.d" for stem in stems), f"{name.suffix[1:]}.d"]


def _inside(tree: Path, path: Path) -> Path:
    """An instance is a link to its template, and the link may be absolute."""
    return tree / path.readlink().relative_to("/") if path.is_symlink() and path.readlink().root else path


def _values(tree: Path, file: Path) -> Iterator[tuple[str, Value]]:
    section, pending = "", ""
    for number, raw in enumerate(parsing.all_lines(file.read_bytes(), f"/{file.relative_to(tree)}"), 1):
        if raw.strip().startswith(("#", ";")):
            continue
        line, pending = pending + raw.strip(), ""
        if line.endswith("\\"):
            pending = f"{line[:-1]} "
        elif line.startswith("["):
            section = line.strip("[]")
        elif "=" in line:
            key, _, text = map(str.strip, line.partition("="))
            yield (
                f"{section}.{key}",
                Value(text.strip('"'), f"/{file.relative_to(tree)}, line {number}", text),
            )


def read(tree: Path) -> list[Quadlet]:
    folders, units = _folders(tree), dict[str, Path]()
    for path in (path for folder in folders for path in sorted(folder.iterdir())):
        if path.suffix in KINDS and _inside(tree, path).is_file():
            units.setdefault(path.name, path)
    quadlets = []
    for _, path in sorted(units.items()):
        drop_ins: dict[str, Path] = {}
        for folder in (folder / name for folder in folders for name in _drop_in_folders(path)):
            drop_ins = {file.name: file for file in folder.glob("*.conf") if file.is_file()} | drop_ins
        files = [_inside(tree, path), *(drop_ins[name] for name in sorted(drop_ins))]
        values: dict[str, list[Value]] = {}
        for key, value in (pair for file in files for pair in _values(tree, file)):
            values.setdefault(key, []).append(value)
        quadlets.append(Quadlet(path, files, values))
    return quadlets


def _check(tree: Path, quadlet: Quadlet) -> None:
    """Refuses what would need a registry, or a second store, on the device."""
    whole = Value("", f"/{quadlet.path.relative_to(tree)}")
    if hint := _UNSUPPORTED.get(quadlet.path.suffix):
        raise whole.refusal(f"a release cannot hold the images of a {quadlet.path.suffix} file", hint)
    if quadlet.path.is_relative_to(tree / FOLDERS[0] / "users"):
        raise whole.refusal(
            "a rootless container cannot use the release's images", "Move it up, and set User=."
        )
    with_release = "Take it out: images are updated with the release."
    for key, option, pulls, hint in (
        ("AutoUpdate", "", ".+", with_release),
        ("Pull", "--pull", "always|(if)?newer", with_release),
        (
            "Mount",
            "--mount",
            r".*\btype=image\b.*",
            "To mount an image, use a .volume file with Driver=image.",
        ),
        ("", "--infra-image", ".+", "Take it out: Podman makes a pod's own image on the device."),
    ):
        for name, values in ((key, quadlet.all(key)), (option, quadlet.options(option) if option else [])):
            for value in values:
                if quadlet.section != "Image" and re.fullmatch(pulls, value.text, re.I):
                    raise value.refusal(f"{name}={value.text} would pull an image on the device", hint)
    for option in ("--root", "--storage-driver", "--storage-opt"):
        for value in quadlet.options(option, key="GlobalArgs") if quadlet.last("Container.Image") else ():
            raise value.refusal(f"{option} hides the release's images from Podman", "Take it out.")


def images(tree: Path, quadlets: list[Quadlet]) -> Iterator[tuple[Quadlet, Value]]:
    """Each container or volume that has an image, with the line that names that."""
    by_name = {quadlet.path.name: quadlet for quadlet in quadlets}
    for quadlet in quadlets:
        _check(tree, quadlet)
        if quadlet.section != "Image" and (image := quadlet.last(f"{quadlet.section}.Image")):
            if image.text.endswith(".image"):
                named = by_name[image.text].last("Image.Image") if image.text in by_name else None
                if not named:
                    raise image.refusal(f"there is no {image.text} with an Image=", "Check the name.")
                image = named
            yield quadlet, image
