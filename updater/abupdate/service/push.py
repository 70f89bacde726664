"""The device's end of `abupdate push`: it lays files over the running release, in memory."""

import base64
import json
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from abupdate.device.record import in_use
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.process import run

_UNIT_FOLDERS = ("/systemd/system/", "/systemd/system.conf")
_LIST = "paths.json"
# These are not the release's, or not only. The initrd copies what a release has there to the data partition.
UNPUSHABLE = ("boot", "dev", "home", "proc", "root", "run", "sys", "tmp", "var")


def paths(boot: ThisBoot) -> list[str]:
    with suppress(OSError, ValueError):
        return [str(path) for path in json.loads((boot.pushed / _LIST).read_bytes())]
    return []


def _place(boot: ThisBoot, tree: Path, name: str) -> Path:
    """Where the path lies, with the links in its folders followed, and an overlay above it."""
    path = (boot.root / name.lstrip("/")).parent.resolve() / Path(name).name
    parts = path.relative_to(boot.root).parts if path.is_relative_to(boot.root) else ()
    if not parts[1:] or parts[0] in UNPUSHABLE or not (top := boot.root / parts[0]).is_dir():
        raise Error(f"{name} cannot be pushed", hint="It needs a real build.", code=Code.INVALID_ARGUMENT)
    layer = boot.pushed / top.name
    if not (layer / "mounted").exists():
        for folder in ("upper", "work"):
            (layer / folder).mkdir(parents=True, exist_ok=True)
        shutil.copymode(top, layer / "upper")
        # An overlay does not show what live updates have mounted inside its lower folder.
        lower = top if top.name == "etc" else tree / top.name
        options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work"
        run("mount", "--no-mtab", "-t", "overlay", "-o", options, "pushed", top)
        for live in in_use.load(boot).mounts if lower == top else ():
            if Path(live).is_relative_to(top.name):
                run("rm", "-r", "--", boot.root / live)
                run("cp", "-aT", "--", tree / live, boot.root / live)
        (layer / "mounted").touch()
    return path


def _make_folders(folder: Path) -> None:
    if not folder.exists():
        _make_folders(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)


def _write(path: Path, file: Mapping[str, Any]) -> None:
    """The file keeps its owner and its mode, which the build may have been told to set."""
    _make_folders(path.parent)
    draft = path.with_name(".pushed.part")
    draft.unlink(missing_ok=True)
    if "link" in file:
        draft.symlink_to(file["link"])
    else:
        old = path.stat() if path.is_file() else None
        mode = old.st_mode & 0o7666 if old else file["mode"] & 0o666
        draft.touch(0o600)
        draft.write_bytes(base64.b64decode(file["content"]))
        if old:
            os.chown(draft, old.st_uid, old.st_gid)
            os.utime(draft, (max(time.time(), old.st_mtime + 1),) * 2)  # the clock may be behind
        draft.chmod(mode | (mode & 0o444) >> 2 if file["mode"] & 0o100 else mode)
    draft.rename(path)


def _original(tree: Path, path: Path) -> dict[str, Any] | None:
    if (own := tree / path).is_symlink():
        return {"link": os.readlink(own)}
    return (
        {"content": base64.b64encode(own.read_bytes()), "mode": own.stat().st_mode} if own.is_file() else None
    )


def lay_over(boot: ThisBoot, tree: Path, files: Mapping[str, Mapping[str, Any] | None]) -> list[str]:
    """`files` are all that differ from `tree`, the running release; None stands for a deleted one.

    Returns the paths that it has touched.
    """
    boot.pushed.mkdir(0o700, exist_ok=True)
    touched = sorted({*paths(boot), *files})

    def note(names: list[str]) -> None:
        (boot.pushed / _LIST).write_text(json.dumps(names))

    note(touched)  # should this be cut short, the next push still knows of all
    for name in touched:
        path = _place(boot, tree, name)
        file = files[name] if name in files else _original(tree, path.relative_to(boot.root))
        _write(path, file) if file else path.unlink(missing_ok=True)
    note(sorted(files))
    if (boot.pushed / "etc").exists():
        boot.warn("push", "since a push, all changes to /etc last only until the next boot")
    return touched


def receive(device: Device, requests: TextIO, answers: TextIO) -> None:
    """Each side sends one line of JSON in turn, over SSH."""
    assert device.boot
    running, tree = device.running, device.tree(device.running)
    if not device.config.allow_push:
        hint = "Build it with the development key, or with AllowPush=yes. Or use 'push --release'."
        raise Error(f"release {running.version} does not allow pushes", hint=hint, code=Code.NOT_ALLOWED)
    if not running.committed:  # its checks would judge other files than its own
        raise Error(
            f"release {running.version} is on trial",
            hint="Wait for its verdict.",
            code=Code.TRIAL_RUNNING,
        )
    print(json.dumps({"version": running.version, "id": running.id}), file=answers, flush=True)
    if not (line := requests.readline()).endswith("\n"):
        return
    request = json.loads(line)
    touched = lay_over(device.boot, tree, request["files"])
    if any(folder in path for path in touched for folder in _UNIT_FOLDERS):
        run("systemctl", "daemon-reload")
    for verb, units in (("restart", request["restart"]), ("reload-or-restart", request["reload"])):
        if units:
            run("systemctl", verb, "--", *units)
    print(json.dumps({"touched": touched}), file=answers, flush=True)
