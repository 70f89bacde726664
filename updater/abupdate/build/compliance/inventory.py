"""The software in a release's tree, and in each container image there."""

import email
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from abupdate import log
from abupdate.build.compliance import licences
from abupdate.build.containers.store import STORE
from abupdate.host.indexes import Fields, fields_of
from abupdate.tree import scan

# A stanza for each package of the boot set that dpkg has not installed: the Pi's firmware and U-Boot.
UNPACKED = "usr/lib/abupdate/unpacked"
# A folder for each source that the build has compiled kernel modules from, with a stanza and any notices.
COMPILED = "usr/lib/abupdate/compiled"

_NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice)", re.I)
_LINKS = 40  # as many as Linux follows


@dataclass(frozen=True, kw_only=True)
class Package:
    kind: str  # as in a package URL: deb, apk, pypi, npm or generic
    name: str
    version: str
    licences: list[str] = field(default_factory=list)
    notices: list[Path] = field(default_factory=list)  # its licence texts
    place: str = ""  # its folder, unless the system's package manager has it
    fields: Fields = field(default_factory=dict)  # dpkg's
    source: tuple[str, str] | None = None  # a name and a version


@dataclass(frozen=True)
class System:
    container: str  # empty for the release itself
    distribution: str
    version: str
    packages: list[Package]

    def purl(self, package: Package) -> str:
        """Grype looks up advisories by the source package, which `upstream` names."""
        version = quote(package.version, safe=":")
        if package.kind == "pypi":
            return f"pkg:pypi/{quote(re.sub(r'[-_.]+', '-', package.name).lower())}@{version}"
        if package.kind in ("npm", "generic"):
            return f"pkg:{package.kind}/{quote(package.name)}@{version}"
        name, source_version = package.source or (package.name, package.version)
        upstream = f"{name}@{source_version}" if source_version != package.version else name
        qualifiers = {
            "arch": package.fields.get("Architecture", ""),
            "distro": f"{self.distribution}-{self.version}".rstrip("-"),
            "upstream": "" if upstream == package.name else upstream,
        }
        query = "&".join(f"{key}={quote(value, safe=':')}" for key, value in qualifiers.items() if value)
        return f"pkg:{package.kind}/{quote(self.distribution)}/{quote(package.name)}@{version}?{query}"


def inside(root: Path, name: str) -> Path | None:
    """The file that a path leads to if `root` is /. No link leads out to this machine's files."""
    pending, reached, links = name.split("/")[::-1], list[str](), 0
    while pending and links <= _LINKS:
        if (part := pending.pop()) == "..":
            reached = reached[:-1]
        elif part not in ("", ".") and (path := root.joinpath(*reached, part)).is_symlink():
            target, links = os.readlink(path), links + 1
            reached = [] if target.startswith("/") else reached
            pending += target.split("/")[::-1]
        elif part not in ("", "."):
            reached.append(part)
    return path if not pending and (path := root.joinpath(*reached)).is_file() else None


def _text(root: Path, name: str) -> str:
    return path.read_text(errors="replace") if (path := inside(root, name)) else ""


def built_using(fields: Fields) -> list[tuple[str, str]]:
    """The further sources whose code is in a package."""
    named = f"{fields.get('Built-Using', '')} {fields.get('Static-Built-Using', '')}"
    return re.findall(r"([a-z0-9][a-z0-9+.-]+) \(= ?([^)\s]+)\)", named)


def source_of(fields: Fields) -> tuple[str, str]:
    name, version, *_ = [*re.findall(r"[^\s()]+", fields.get("Source", fields["Package"])), fields["Version"]]
    return name, version


def _debian(root: Path, fields: Fields, place: str = "") -> Package:
    source = source_of(fields)
    # A signed kernel's own source is only the signatures. Advisories name the one that it was built from.
    source = next(
        (other for other in built_using(fields) if source[0].startswith(f"{other[0]}-signed")), source
    )
    notice = inside(root, f"usr/share/doc/{fields['Package']}/copyright")
    return Package(
        kind="deb",
        name=fields["Package"],
        version=fields["Version"],
        licences=licences.named_in(notice.read_text(errors="replace")) if notice else [],
        notices=[notice] if notice else [],
        place=place,
        fields=fields,
        source=source,
    )


def _from_package_manager(root: Path) -> Iterator[Package]:
    yield from (_debian(root, fields) for fields in scan.installed(root))
    # Images without dpkg, such as the distroless ones, keep a stanza for each package.
    for folder, place in (("var/lib/dpkg/status.d", ""), (UNPACKED, "/usr/lib/abupdate/boot-set")):
        for path in sorted(root.glob(f"{folder}/*")):
            fields = fields_of(_text(root, f"{folder}/{path.name}"))
            if {"Package", "Version"} <= fields.keys():
                yield _debian(root, fields, place)
    for stanza in _text(root, "lib/apk/db/installed").split("\n\n"):
        if {"P", "V"} <= (apk := dict(re.findall(r"^(\w):(.*)$", stanza, re.M))).keys():
            yield Package(
                kind="apk",
                name=apk["P"],
                version=apk["V"],
                licences=[apk["L"]] if apk.get("L") else [],
                fields={"Architecture": apk.get("A", "")},
                source=(apk.get("o", apk["P"]), apk["V"]),
            )


def _compiled(root: Path) -> Iterator[Package]:
    for folder in sorted(root.glob(f"{COMPILED}/*")):
        fields = fields_of(_text(root, f"{COMPILED}/{folder.name}/control"))
        if not {"Package", "Version", "Path"} <= fields.keys():
            continue
        if "Source" in fields:  # Debian's
            yield _debian(root, fields, fields["Path"])
            continue
        yield Package(
            kind="generic",
            name=fields["Package"],
            version=fields["Version"],
            licences=list(filter(None, fields.get("License", "").split(", "))),
            notices=notices_among(folder.iterdir()),
            place=fields["Path"],
            fields={"Description": fields.get("Description", "")},
        )


def _folders(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """With the names of their files. The containers are systems of their own."""
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if Path(parent, name) != root / STORE)
        yield Path(parent), files


def notices_among(paths: Iterator[Path]) -> list[Path]:
    named = (path for path in paths if _NOTICE.match(path.name) or path.parent.name == "licenses")
    return sorted(path for path in named if path.is_file() and not path.is_symlink())


def _python(root: Path, folder: Path, name: str) -> Package | None:
    place = folder.relative_to(root)
    metadata = email.message_from_string(_text(root, f"{place}/{name}"))
    if not (metadata["Name"] and metadata["Version"]):
        return None
    classifiers = [
        line.rpartition(":: ")[2] for line in metadata.get_all("Classifier", []) if line[:7] == "License"
    ]
    # Some put the whole text into this field.
    short = [text for text in metadata.get_all("License", []) if 0 < len(text) < 80 and text != "UNKNOWN"]
    return Package(
        kind="pypi",
        name=metadata["Name"],
        version=metadata["Version"],
        licences=metadata.get_all("License-Expression") or short or classifiers,
        notices=notices_among(folder.rglob("*")),
        place=f"/{place}",
    )


def _npm(root: Path, folder: Path) -> Package | None:
    place = folder.relative_to(root)
    with log.ignoring(f"reading /{place}/package.json", ValueError, KeyError, TypeError, AttributeError):
        about = json.loads((inside(root, f"{place}/package.json") or Path(os.devnull)).read_bytes())
        named = about.get("license") or about.get("licenses") or []
        return Package(
            kind="npm",
            name=str(about["name"]),
            version=str(about["version"]),
            licences=[
                str(item["type"] if isinstance(item, dict) else item)
                for item in (named if isinstance(named, list) else [named])
            ],
            notices=notices_among(folder.iterdir()),
            place=f"/{place}",
        )
    return None


def _from_languages(root: Path) -> Iterator[Package]:
    """Debian's own are left to dpkg, since its fixes do not raise their upstream version."""
    lists = [*root.glob("usr/lib/sysimage/dpkg/info/*.list"), *root.glob("var/lib/dpkg/info/*.list")]
    texts = (_text(root, str(path.relative_to(root))) for path in lists)
    owned = {line for text in texts for line in text.splitlines()}
    for folder, files in _folders(root):
        if f"/{folder.relative_to(root)}" in owned:
            continue
        found = None
        if name := {".dist-info": "METADATA", ".egg-info": "PKG-INFO"}.get(folder.suffix):
            found = _python(root, folder, name)
        elif "package.json" in files:
            # Deeper inside a package, such a file only configures its folder.
            holder = folder.parents[1] if folder.parent.name.startswith("@") else folder.parent
            is_package = holder.name == "node_modules" or "node_modules" not in folder.relative_to(root).parts
            found = _npm(root, folder) if is_package else None
        if found:
            yield found


def installed_by_pip(root: Path) -> Iterator[Path]:
    """The .dist-info folder of each package that came by its name, rather than from a path."""
    for folder, files in _folders(root):
        from_index = folder.suffix == ".dist-info" and "direct_url.json" not in files
        is_whole = {"INSTALLER", "WHEEL", "RECORD"} <= set(files)
        is_a_package_s = folder.is_relative_to(root / "usr/lib/python3") or "_vendor" in folder.parts
        if (
            from_index
            and is_whole
            and not is_a_package_s
            and (folder / "INSTALLER").read_text().strip() == "pip"
        ):
            yield folder


def _system(root: Path, container: str) -> System:
    text = _text(root, "etc/os-release") or _text(root, "usr/lib/os-release")
    about = dict(re.findall(r"""^(\w+)=["']?([^"'\n]*)""", text, re.M))
    about = about or ({} if container else {"ID": "debian", "VERSION_ID": "13"})
    return System(
        container,
        about.get("ID", "unknown"),
        about.get("VERSION_ID", ""),
        [*_from_package_manager(root), *_compiled(root), *_from_languages(root)],
    )


def take(tree: Path) -> list[System]:
    """The release comes first."""
    images = json.loads(_text(tree, f"{STORE}/overlay-images/images.json") or "[]")
    roots = {
        image["names"][0]: tree / STORE / "overlay" / Path(image["layer"]).name / "diff" for image in images
    }
    return [_system(tree, ""), *(_system(root, name) for name, root in sorted(roots.items()))]
