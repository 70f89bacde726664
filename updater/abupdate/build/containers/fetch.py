"""Fetching the images that a project's quadlets name, before mkosi runs. Its scripts have no network."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from abupdate import progress
from abupdate.build.containers import logins, quadlets
from abupdate.build.containers.quadlets import Value
from abupdate.host import cache, tools
from abupdate.process import Argument, run

ARM64 = ("--override-os=linux", "--override-arch=arm64")
_ARCHIVE = re.compile(r"(oci-archive|docker-archive|oci):([^:]+)(:.*)?")
_REFERENCE = re.compile(
    r"(?:docker://)?"
    r"(?P<name>(?P<host>localhost(?::\d+)?|[\w-]+(?:(?:\.[\w-]+)+(?::\d+)?|:\d+))/[a-z0-9._/-]+)"
    r"(?::\w[\w.-]*)?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")
_TO_ARCHIVE = "save it with 'podman save --format oci-archive', and write Image=oci-archive:PATH"


class Registries:
    """Reached with the logins and settings of whoever runs the build, also under sudo."""

    def __init__(self, tree: tools.Tools, home: Path) -> None:
        self._tools = tree
        self._logins: dict[str, bytes] = {}
        self._environment = {**tools.environment(), "HOME": str(home)}
        # The tool tree hides the host's /etc.
        for name in ("certs.d", "registries.conf", "registries.d", "policy.json"):
            for folder in (Path("/etc/containers"), logins.home() / ".config/containers"):
                if (folder / name).exists():
                    (copy := home / ".config/containers" / name).parent.mkdir(parents=True, exist_ok=True)
                    run("cp", "-RLT", "--", folder / name, copy)

    def _skopeo(self, image: Value, server: str, *arguments: Argument) -> bytes:
        if server not in self._logins:
            self._logins[server] = logins.for_server(server)
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            Path(file.name).write_bytes(self._logins[server])
            environment = {**self._environment, "REGISTRY_AUTH_FILE": file.name}
            result = run(
                *self._tools.command("skopeo", *ARM64, *arguments), environment=environment, check=False
            )
        if result.returncode:
            login = "If it needs a login, run 'podman login' or 'docker login', or set REGISTRY_AUTH_FILE."
            raise image.refusal(
                f"cannot fetch {image.text}: {cause(result.stderr)}",
                f"Check the name. {login} If the locked digest is gone, use --refresh.",
            )
        return result.stdout

    def fetch(self, image: Value, reference: re.Match[str], pinned: str | None) -> str:
        """Returns the digest, under which the cache now has the image."""
        # As in Docker, a registry on this machine need not have TLS.
        plain = ["tls-verify=false"] if _LOOPBACK.fullmatch(reference["host"]) else []
        if not (digest := reference["digest"] or pinned):
            source = f"docker://{image.text.removeprefix('docker://')}"
            manifest = self._skopeo(
                image, reference["host"], "inspect", "--raw", *(f"--{option}" for option in plain), source
            )
            digest = f"sha256:{hashlib.sha256(manifest).hexdigest()}"
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            raise image.refusal(f"the lock file has {digest!r} for it, which is no digest", "Use --refresh.")
        if not (folder := cached(digest)).exists():
            progress.say(f"Fetching {image.text}")
            shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
            options = [
                "--quiet",
                "--retry-times=3",
                "--remove-signatures",
                *(f"--src-{name}" for name in plain),
            ]
            self._skopeo(
                image,
                reference["host"],
                "copy",
                *options,
                f"docker://{reference['name']}@{digest}",
                f"dir:{draft}",
            )
            draft.rename(folder)
        os.utime(folder)
        return digest


def cause(printed: bytes) -> str:
    """skopeo ends with a line such as: time="..." level=fatal msg="the cause"."""
    line = printed.decode(errors="replace").strip().rpartition("\n")[2]
    return line.partition(" msg=")[2][1:-1].replace('\\"', '"') or line


def cached(digest: str) -> Path:
    return cache.folder("containers") / digest.removeprefix("sha256:")


def _in_project(image: Value) -> bool:
    """Whether it is an archive that scripts can see. One of them may be about to make it."""
    archive = _ARCHIVE.fullmatch(image.text)
    return bool(archive and not os.path.normpath(archive[2]).startswith(("/", "../")))


def _merged(trees: Iterable[tuple[Path, str]], into: Path) -> Path:
    """The quadlets of these trees and their targets, as the release will have them."""
    for source, target in trees:
        start = Path(target.lstrip("/"))
        for folder in map(Path, quadlets.FOLDERS):
            inner = max(folder, start, key=lambda path: len(path.parts))
            overlap = inner.is_relative_to(folder) and inner.is_relative_to(start)
            if overlap and (found := source / inner.relative_to(start)).exists():
                (into / inner).parent.mkdir(parents=True, exist_ok=True)
                run("cp", "-RPT", "--remove-destination", "--", found, into / inner)
    return into


def fetch_all(
    tree: tools.Tools, project: Path, trees: Iterable[tuple[Path, str]], pins: Mapping[str, str], into: Path
) -> dict[str, str]:
    """Puts each image where `source_of` finds it. Returns the digests to lock."""
    into.mkdir()
    merged, digests = _merged(trees, into / "quadlets"), {}
    registries = Registries(tree, into / "home")
    named = {image.text: image for _, image in quadlets.images(merged, quadlets.read(merged))}
    for text, image in named.items():
        place = into / cache.key(text)
        if _in_project(image):
            continue
        if archive := _ARCHIVE.fullmatch(text):
            if not (path := project.resolve() / archive[2]).exists():
                raise image.refusal(f"there is no {archive[2]}", "Give its path from the project's folder.")
            run("cp", "-RLT", "--reflink=auto", "--", path, place)
        elif (reference := _REFERENCE.fullmatch(text)) and reference["host"] != "localhost":
            with cache.locked("containers"):
                digest = registries.fetch(image, reference, pins.get(text))
            run("cp", "-RlT", "--", cached(digest), place)
            if not reference["digest"]:
                digests[text] = digest
        else:
            raise image.refusal(
                f"{text!r} names no registry and no archive",
                f"Write the whole name, as REGISTRY/NAME:TAG. If you built it yourself, {_TO_ARCHIVE}.",
            )
    shutil.rmtree(into / "home", ignore_errors=True)
    return digests


def digests_named(fetched: Path) -> list[str]:
    """Those that quadlets name themselves, and that the lock file therefore lacks."""
    merged = fetched / "quadlets"
    references = (
        _REFERENCE.fullmatch(image.text) for _, image in quadlets.images(merged, quadlets.read(merged))
    )
    return [reference["digest"] for reference in references if reference and reference["digest"]]


def source_of(image: Value, project: Path, fetched: Path) -> str:
    """skopeo's name for an image."""
    archive = _ARCHIVE.fullmatch(image.text)
    if archive and _in_project(image):
        if not (project / archive[2]).exists():
            raise image.refusal(f"there is no {archive[2]}", "Give its path from the project's folder.")
        return f"{archive[1]}:{project / archive[2]}{archive[3] or ''}"
    if not (place := fetched / cache.key(image.text)).exists():
        hint = "Put the quadlet under mkosi.extra/, where the build looks before any script runs."
        raise image.refusal(f"{image.text} has not been fetched", hint)
    return f"{archive[1]}:{place}{archive[3] or ''}" if archive else f"dir:{place}"
