"""Unpacking images into a read-only store of Podman's, inside the release.

Each image becomes one layer, at a path that does not depend on its content. A delta then sees ordinary files
that have changed, however the image's own layers were cut and compressed.
"""

import base64
import hashlib
import json
import os
import re
import stat
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abupdate import parsing, progress
from abupdate.build.containers import checks, fetch, quadlets, volumes
from abupdate.build.containers.quadlets import Quadlet, Value
from abupdate.errors import Code, Error, printable
from abupdate.process import Argument, run

STORE = "usr/lib/containers/storage"
_DOCKER = "application/vnd.docker"  # Podman reads an image's HEALTHCHECK only in this format
_CREATED = "1970-01-01T00:00:00Z"
_DROP_IN = "zz-abupdate.conf"
# The devices that every container may use, by their numbers.
_DEVICES = {
    (1, 3): "null",
    (1, 5): "zero",
    (1, 7): "full",
    (1, 8): "random",
    (1, 9): "urandom",
    (5, 0): "tty",
}


@dataclass(frozen=True)
class _Stored:
    name: str
    layer: dict[str, Any]  # Podman's record of it
    image: dict[str, Any]
    volumes: list[str]
    devices: list[str]  # each as DEVICE:PATH


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _run(image: Value, *command: Argument) -> None:
    if (result := run(*command, check=False)).returncode:
        hint = "Make the image again, for linux/arm64."
        raise image.refusal(f"cannot unpack {image.text}: {fetch.cause(result.stderr)}", hint)


def _unpack(image: Value, source: str, root: Path) -> dict[str, Any]:
    """Returns the image's configuration."""
    copy = ["skopeo", "--insecure-policy", *fetch.ARM64, "copy", "--quiet"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as work:
        # umoci knows neither zstd nor Docker's format, and the conversion drops parts of the configuration.
        _run(image, *copy, "--dest-decompress", source, f"dir:{work}/plain")
        manifest = json.loads(Path(work, "plain/manifest.json").read_bytes())
        config: dict[str, Any] = json.loads(
            Path(work, "plain", manifest["config"]["digest"][7:]).read_bytes()
        )
        if (platform := f"{config.get('os')}/{config.get('architecture')}") != "linux/arm64":
            raise image.refusal(f"{image.text} is for {platform}", "Build it with --platform linux/arm64.")
        _run(
            image,
            *copy,
            "--dest-oci-accept-uncompressed-layers",
            f"dir:{work}/plain",
            f"oci:{work}/oci:image",
        )
        _run(image, "umoci", "raw", "unpack", "--image", f"{work}/oci:image", root)
    root.chmod(0o555)
    return config


def _remove_nodes(image: Value, root: Path) -> list[str]:
    """A disk image cannot hold device nodes. Returns those that Podman has to add, beside its own /dev."""
    devices = []
    for path in sorted(Path(folder, name) for folder, _, names in os.walk(root) for name in names):
        status, inside = path.lstat(), f"/{path.relative_to(root)}"
        if stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK):
            path.unlink()
            if inside.startswith("/dev/"):
                continue
            known = _DEVICES.get((os.major(status.st_rdev), os.minor(status.st_rdev)))
            if known and stat.S_ISCHR(status.st_mode) and re.fullmatch(r"[\w/.+@-]+", inside):
                devices.append(f"/dev/{known}:{inside}")
            else:
                progress.warn(
                    printable(f"{image.text}: the device {inside} is left out. AddDevice= can add it")
                )
    return devices


def _add(store: Path, name: str, image: Value, source: str) -> _Stored:
    layer_digest = _digest(name.encode())
    layer = store / "overlay" / layer_digest[7:]
    layer.mkdir()
    original = _unpack(image, source, layer / "diff")
    devices = _remove_nodes(image, layer / "diff")
    link = base64.b32encode(bytes.fromhex(layer.name))[:26].decode()
    (layer / "link").write_text(link)
    (store / "overlay/l" / link).symlink_to(f"../{layer.name}/diff")

    # Without its date and history, which would change in each build and cost bytes in each delta.
    kept = {key: original[key] for key in ("architecture", "os", "variant", "config") if key in original}
    rootfs = {"type": "layers", "diff_ids": [layer_digest]}
    config = _json({**kept, "created": _CREATED, "history": [{}], "rootfs": rootfs})
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_DOCKER}.distribution.manifest.v2+json",
        "config": {
            "mediaType": f"{_DOCKER}.container.image.v1+json",
            "size": len(config),
            "digest": _digest(config),
        },
        "layers": [{"mediaType": f"{_DOCKER}.image.rootfs.diff.tar", "size": 0, "digest": layer_digest}],
    }
    (folder := store / "overlay-images" / _digest(config)[7:]).mkdir()
    (folder / "manifest").write_bytes(_json(manifest))
    (folder / f"={base64.b64encode(_digest(config).encode()).decode()}").write_bytes(config)
    data = {_digest(config): config, "manifest": _json(manifest)}
    record = {
        "id": folder.name,
        "names": [name],
        "layer": layer.name,
        "created": _CREATED,
        "metadata": "{}",
        "big-data-names": list(data),
        "big-data-sizes": {key: len(value) for key, value in data.items()},
        "big-data-digests": {key: _digest(value) for key, value in data.items()},
    }
    wanted = list((original.get("config") or {}).get("Volumes") or ())
    return _Stored(name, {"id": layer.name, "diff-digest": layer_digest}, record, wanted, devices)


def _name_for(quadlet: Quadlet, taken: set[str]) -> str:
    """After the first unit that uses it, which stays the same when the tag or the archive's name changes."""
    stem = "-".join(re.findall(r"[a-z0-9]+", quadlet.path.stem.lower())) or "image"
    names = (f"localhost/{stem}{f'-{n}' if n else ''}:release" for n in range(len(taken) + 1))
    return next(name for name in names if name not in taken)


def _redirect(tree: Path, quadlet: Quadlet, image: _Stored | None, more: list[str]) -> None:
    lines = ["[Unit]", "After=abupdate-volumes.service", *more]
    if not quadlet.last("Quadlet.DefaultDependencies"):
        lines += ["[Quadlet]", "DefaultDependencies=false"]  # it would wait for a network, in order to pull
    if image:
        lines += [f"[{quadlet.section}]", f"Image={image.name}"]
        if quadlet.section == "Container":
            lines += ["Pull=never", *(f"AddDevice={device}" for device in image.devices)]
    (folder := tree / quadlets.FOLDERS[1] / f"{quadlet.path.name}.d").mkdir(parents=True, exist_ok=True)
    (folder / _DROP_IN).write_text("".join(f"{line}\n" for line in lines))
    for file in quadlet.files:  # the generator takes only plain UTF-8
        if (clean := "\n".join(parsing.all_lines(file.read_bytes(), file)).encode()) != file.read_bytes():
            file.write_bytes(clean)


def _check_settings(tree: Path) -> None:
    if (path := tree / "etc/containers/storage.conf").exists():
        try:
            stores = tomllib.loads(path.read_text())["storage"]["options"]["additionalimagestores"]
        except (ValueError, KeyError, TypeError):
            stores = []
        if f"/{STORE}" not in stores:
            raise Error(
                "/etc/containers/storage.conf hides the release's images from Podman",
                hint=f'Add additionalimagestores = ["/{STORE}"] under [storage.options].',
                code=Code.BAD_PROJECT,
            )


def install(tree: Path, project: Path, fetched: Path) -> dict[Path, list[Path]]:
    """Stores the image of each quadlet in the tree, and points the quadlet at it. Returns its folders."""
    _check_settings(tree)
    found = quadlets.read(tree)
    uses = {quadlet.path: image for quadlet, image in quadlets.images(tree, found)}
    checks.check_user_namespaces(tree, found)
    store = tree / STORE
    for folder in ("overlay/l", "overlay-layers", "overlay-images"):
        (store / folder).mkdir(parents=True)
    store.chmod(0o700)  # images hold set-UID programs, and files that belong to the device's users by number
    stored: dict[str, _Stored] = {}
    for quadlet in found:
        if (image := uses.get(quadlet.path)) and image.text not in stored:
            progress.say(f"‣  Unpacking {image.text}")
            name = _name_for(quadlet, {other.name for other in stored.values()})
            stored[image.text] = _add(store, name, image, fetch.source_of(image, project, fetched))
    own = {path: stored[image.text] for path, image in uses.items()}
    more = volumes.arrange(tree, found, {path: one.volumes for path, one in own.items()})
    for quadlet in found:
        if quadlet.section == "Image":
            os.unlink(quadlet.path)  # its service would pull
        else:
            _redirect(tree, quadlet, own.get(quadlet.path), more[quadlet.path])
    records = {
        "layers": [one.layer for one in stored.values()],
        "images": [one.image for one in stored.values()],
    }
    for kind, listed in records.items():
        (store / f"overlay-{kind}/{kind}.json").write_bytes(_json(listed))
        (store / f"overlay-{kind}/{kind}.lock").touch()
    return {
        path: [store / "overlay" / one.layer["id"], store / "overlay-images" / one.image["id"]]
        for path, one in own.items()
    }
