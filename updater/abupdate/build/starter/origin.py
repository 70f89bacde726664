"""Where a project's CI gets abupdate from. The name alone would fetch a stranger's package."""

import base64
import hashlib
import io
import json
import tomllib
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from abupdate import __version__
from abupdate.build.mkosi import workspace

WHEEL = f".github/abupdate-{__version__}-py3-none-any.whl"


def public_url() -> str | None:
    """Where pip took abupdate from. None if that needs a login, or only this machine can reach it."""
    with suppress(metadata.PackageNotFoundError):
        if text := metadata.distribution("abupdate").read_text("direct_url.json"):
            record = json.loads(text)
            parts = urlsplit(str(record["url"]))
            if parts.scheme == "https" and "@" not in parts.netloc and not parts.query:
                vcs = record.get("vcs_info")
                return f"{vcs['vcs']}+{parts.geturl()}@{vcs['commit_id']}" if vcs else parts.geturl()
    return None


def _metadata(top: Path) -> dict[str, str]:
    """As it is installed, or as a checkout declares it."""
    if not (top / "pyproject.toml").exists():
        installed = metadata.distribution("abupdate")
        return {name: installed.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}
    project = tomllib.loads((top / "pyproject.toml").read_text())["project"]
    fields = ["Metadata-Version: 2.1", "Name: abupdate", f"Version: {__version__}"]
    fields += [f"Requires-Dist: {name}" for name in project["dependencies"]]
    points = [
        line
        for group, named in {"console_scripts": project["scripts"], **project["entry-points"]}.items()
        for line in (f"[{group}]", *map(" = ".join, named.items()))
    ]
    return {"METADATA": "\n".join([*fields, ""]), "entry_points.txt": "\n".join([*points, ""])}


def wheel() -> bytes:
    """Of the abupdate that is running. Its sources may be gone, so no build backend can make it."""
    package, *configuration = workspace.sources()
    places = {package: "abupdate"} | {path: f"abupdate/build/appliance/{path.name}" for path in configuration}
    files = {
        str(Path(place, path.relative_to(top))): path.read_bytes()
        for top, place in places.items()
        for path in (sorted(top.rglob("*")) if top.is_dir() else [top])
        if path.is_file() and "__pycache__" not in path.parts
    }
    info = f"abupdate-{__version__}.dist-info"
    texts = _metadata(configuration[0].parent)
    texts["WHEEL"] = "Wheel-Version: 1.0\nGenerator: abupdate\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files |= {f"{info}/{name}": text.encode() for name, text in texts.items()}
    hashes = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()) for name, data in files.items()}
    rows = (
        f"{name},sha256={hashes[name].decode().rstrip('=')},{len(data)}\n" for name, data in files.items()
    )
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if data.startswith(b"#!") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
