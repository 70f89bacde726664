"""`abupdate push`: laying a project's changed files over a running release."""

import base64
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import progress
from abupdate.build.containers import quadlets
from abupdate.build.project import builds, checkout, discarded, findings, public_files, trees
from abupdate.build.project.ignored import Ignored
from abupdate.build.steps import private_keys
from abupdate.errors import Code, Error, printable
from abupdate.progress import format_size
from abupdate.remote.ssh import Ssh
from abupdate.service.push import UNPUSHABLE

_MOST = 32 * 1024**2  # it all lies in the device's memory
# Only the build, or a boot, acts on these.
_FOR_A_BUILD = (
    *UNPUSHABLE,
    *quadlets.FOLDERS,
    *("usr/lib/modules", "usr/lib/kernel", "usr/lib/sysusers.d", "etc/sysusers.d"),
    *("usr/lib/tmpfiles.d", "etc/tmpfiles.d", "usr/lib/systemd/system-preset"),
    *("usr/lib/abupdate/keys", "usr/lib/abupdate/subvolumes", "usr/lib/abupdate/trial-data"),
    *(
        "usr/lib/abupdate/keep-modules",
        "usr/lib/abupdate/live",
        "usr/lib/abupdate/modules",
        discarded.DEVICE_TREE,
    ),
)


class Pushed(NamedTuple):
    version: str
    files: list[str]  # all that now differ from the release
    touched: list[str]  # with those that are back as they were built
    units: list[str]
    needs_build: list[str]


def _encoded(path: Path, ordinary: int) -> dict[str, Any]:
    if path.is_symlink():
        return {"link": os.readlink(path)}
    mode = checkout.plain_mode(path.stat().st_mode, checkout.umask_of([ordinary]))
    return {"content": base64.b64encode(path.read_bytes()).decode(), "mode": mode}


def changes(project: Path, build: builds.Build) -> tuple[dict[str, Path | None], list[str]]:
    """The source of each path that can be pushed, or None if it is gone; and the changes that cannot."""
    sources, top = builds.in_trees(project, build.trees), project.resolve()
    others = builds.others(project, build.trees, has_scripts=build.has_scripts)
    needs_build = {name for name, _ in others.items() ^ build.others.items()}
    given = [((project / source).resolve(), target) for source, target in build.trees]
    selection = trees.Selection(given, build.removed, Ignored(project))
    left_out, removed = set[Path]().union(*selection.left_out.values()), public_files.Patterns(build.removed)
    for path in selection.refused:
        progress.warn(printable(f"{os.path.relpath(path, top)} is not pushed, since git ignores it"))
    files = {}
    for name in sorted(sources.keys() | build.files.keys()):
        source = sources.get(name)
        if removed.cover(name) or (source and not left_out.isdisjoint([source, *source.parents])):
            continue
        if source and builds.hash_of(source) == build.files.get(name):
            continue
        shown = os.path.relpath(source, top) if source else name
        is_special = any(Path(name).is_relative_to(f"/{folder}") for folder in _FOR_A_BUILD)
        if is_special or shown in build.prepared or Path(name).parent == Path("/"):
            needs_build.add(shown)
        else:
            files[name] = source
    if (size := sum(path.lstat().st_size for path in files.values() if path)) > _MOST:
        raise Error(
            f"the changed files have {format_size(size)}, which is too much for the device's memory",
            hint="Build, and use 'push --release'.",
            code=Code.NO_MEMORY,
        )
    findings.report(
        [
            private_keys.unnamed(os.path.relpath(source, top))
            for name, source in files.items()
            if source and source.is_file() and not source.is_symlink() and not selection.named.match(name)
            if "node_modules" not in Path(name).parts and private_keys.keys_in(source)
        ]
    )
    return files, sorted(needs_build)


def push(project: Path, device: Ssh, *, restart: Sequence[str] = (), reload: Sequence[str] = ()) -> Pushed:
    """In one connection, since each takes an emulated device seconds."""
    with device.start("abupdate boot receive-push --json", stdin=subprocess.PIPE) as session:
        assert session.stdout
        pipe = session.stdout.fileno()

        def finish(first: bytes, request: object = None) -> Any:
            output, errors = session.communicate(json.dumps(request).encode() + b"\n" if request else b"")
            device.check(session.returncode, errors)
            if b"invalid choice" in errors:
                hint = "Bring it a newer one with 'push --release'."
                raise Error("the device's release cannot take a push", hint=hint, code=Code.NOT_ALLOWED)
            if session.returncode:
                raise device.failure(first + output, errors)
            return output

        # Byte by byte, since communicate() does not see what a buffer holds.
        first = b"".join(iter(lambda: os.read(pipe, 1).strip(b"\n"), b""))
        if not first.endswith(b"}"):
            finish(first)
        running = json.loads(first)
        if not (build := builds.load(project, running["id"])):
            raise Error(
                f"the device runs a release {running['version']} that was not built in this folder",
                hint="Build here, and run 'abupdate push --release' first.",
                code=Code.NOT_FOUND,
            )
        files, needs_build = changes(project, build)
        if not restart and not reload:
            restart, reload = build.restart, build.reload
        ordinary = (project / "mkosi.conf").stat().st_mode
        encoded = {name: source and _encoded(source, ordinary) for name, source in files.items()}
        answer = json.loads(finish(b"", {"files": encoded, "restart": restart, "reload": reload}))
    return Pushed(running["version"], sorted(files), answer["touched"], [*restart, *reload], needs_build)
