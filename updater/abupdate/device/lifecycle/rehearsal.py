"""Could this release take the next update? The build asks it of a tree, and a trial of the real device."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from abupdate import log
from abupdate.device.lifecycle import dropins, hooks
from abupdate.device.record import config
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error
from abupdate.process import BASE_ENVIRONMENT
from abupdate.progress import format_size
from abupdate.signing import keys

Faults = Iterator[tuple[str, Error]]  # each with the part that has it, which is alike in all releases

LEAST_DOWNLOAD = 16 * 1024  # bytes. Hardly any delta is smaller.
LEAST_RATE = 1024  # bytes a second
_HOOK_TIMEOUT = 20
_PROGRAMS = ("btrfs", "fsck.fat", "mcopy", "mkfs.btrfs", "mount", "mtype", "sfdisk", "systemctl")
_UNITS = {
    "abupdate-supervisor.service": "sysinit.target.wants",
    "abupdate-fallback.service": "emergency.target.wants",
    "abupdate-checks.service": "boot-complete.target.requires",
}
_ON_THE_DEVICE = ("var", "home", "root", "run")  # no tree shows what lies in these


def _fault(message: str, hint: str) -> Error:
    return Error(message, hint=hint, code=Code.NOT_UPDATABLE)


def _inside(tree: Path, name: str | PurePosixPath) -> Path:
    """Where a path of the release leads, with no link followed out of the tree."""
    path, rest = tree, list(PurePosixPath(name).parts)
    for _ in range(200):
        if not rest:
            break
        part = rest.pop(0)
        if part.startswith("/"):
            path = tree
        elif part == "..":
            path = path if path == tree else path.parent
        elif (path / part).is_symlink():
            rest[:0] = PurePosixPath(os.readlink(path / part)).parts
        else:
            path /= part
    return path


def _is_unseen(tree: Path, path: Path) -> bool:
    return any(path.is_relative_to(tree / folder) for folder in _ON_THE_DEVICE)


def _has_program(tree: Path, name: str) -> bool:
    folders = [""] if "/" in name else BASE_ENVIRONMENT["PATH"].split(":")
    paths = (_inside(tree, PurePosixPath(folder, name)) for folder in folders)
    return any(_is_unseen(tree, path) or (path.is_file() and os.access(path, os.X_OK)) for path in paths)


def script_fault(name: str, start: bytes, has_program: Callable[[str], bool]) -> Error | None:
    """Why the kernel could not start the executable file that begins with these bytes."""
    if start.startswith(b"\x7fELF"):
        return None
    line = start.partition(b"\n")[0]
    if not line.startswith(b"#!") or not (words := os.fsdecode(line[2:]).split()):
        hint = "Make #!/bin/sh its first line, and save it as UTF-8 without a byte order mark."
        return _fault(f"{name} does not start with #!", hint)
    if b"\r" in line:
        return _fault(f"{name} has CRLF line ends", "Save it with LF, and keep git from converting it.")
    named = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    for program in [words[0], *named[: words[0].endswith("/env")]]:
        if not has_program(program):
            return _fault(f"{name} needs {program}, which the release lacks", "Add its package to Packages=.")
    return None


def _hooks(tree: Path, upper: Path | None) -> dict[str, tuple[str, Path]]:
    """By its name, each hook's path on the device, and its file."""
    found = {}
    for top, folder in ((tree, "usr/lib"), (tree, "etc"), *([(upper, "")] if upper else [])):
        for path in (place := _inside(top, f"{folder}/abupdate/{hooks.FOLDER}")).glob("*"):
            file = (
                _inside(tree, str(place / os.readlink(path)).removeprefix(str(top)))
                if path.is_symlink()
                else path
            )
            is_masked = file == tree / "dev/null" or file.is_char_device()
            found[path.name] = (
                None if is_masked else (f"/{folder or 'etc'}/abupdate/{hooks.FOLDER}/{path.name}", file)
            )
    return {name: hook for name, hook in found.items() if hook and not dropins.is_left_over(name)}


def hook_faults(tree: Path, upper: Path | None = None) -> Faults:
    for name, (shown, file) in _hooks(tree, upper).items():
        if _is_unseen(tree, file):
            continue
        if not file.is_file() or not file.stat().st_mode & 0o111:
            yield name, _fault(f"the hook {shown} is not executable", "Run chmod +x on it, or remove it.")
            continue
        with file.open("rb") as stream:
            if fault := script_fault(f"the hook {shown}", stream.read(256), lambda p: _has_program(tree, p)):
                yield name, fault


def limit_faults(settings: config.Config) -> Faults:
    for name, value, least, example in (
        ("DownloadLimit", settings.download_limit, LEAST_DOWNLOAD, "500M"),
        ("RateLimit", settings.rate_limit, LEAST_RATE, "32K"),
    ):
        if 0 < value < least:
            hint = f"Give it a unit, as in {example}. It must be at least {least // 1024}K."
            yield f"/{name}", _fault(f"{name}= is {format_size(value)}, so no update could come", hint)


def key_faults(tree: Path) -> Faults:
    if not keys.trusted_by(tree):
        yield "/keys", _fault(f"the release trusts no key: there is none in /{keys.TRUSTED_FOLDER}", "")


def faults(tree: Path, upper: Path | None = None) -> Faults:
    """All that the files show. `upper` has a device's local changes to /etc."""
    yield from key_faults(tree)
    for program in _PROGRAMS:
        if not _has_program(tree, program):
            yield f"/{program}", _fault(f"the program {program} is missing", "")
    for unit, folder in _UNITS.items():
        link, masking = (_inside(tree, f"etc/systemd/system/{name}") for name in (f"{folder}/{unit}", unit))
        if not link.is_file() or masking == tree / "dev/null":
            yield f"/{unit}", _fault(f"{unit} is not enabled", "")
    yield from hook_faults(tree, upper)
    files = {name: tree / name for name in (config.RELEASE_FILE, config.LOCAL_FILE)}
    if upper and os.path.lexists(local := upper / config.LOCAL_FILE.removeprefix("etc/")):
        files[config.LOCAL_FILE] = local
    yield from limit_faults(config.load(files.items(), []))


def rehearse(device: Device, tick: Callable[[], None]) -> None:
    """Raises for what the release on trial has broken. What was broken before must not keep its fix out."""
    tree, upper = device.tree(device.running), device.data.etc_changes(device.running.number) / "upper"
    found, silent = dict(faults(tree, upper)), dict[str, Error]()
    for hook in hooks.find(device):
        tick()
        try:
            hooks.call(hook, "rehearsal", device.running.version, timeout=_HOOK_TIMEOUT)
        except dropins.CannotRun as error:
            silent[hook.name] = error
        except Error as error:  # a hook that is busy looks no different from one that always says no
            log.ignored("rehearsing a hook", error)
            found.pop(hook.name, None)
        else:
            found.pop(hook.name, None)
    device.strategy.free(sharing=True)
    if not found and not silent:
        return
    old = device.tree(device.default)
    broken_before = dict(faults(old, upper)).keys()
    was, now = _hooks(old, upper), _hooks(tree, upper)
    for name, fault in silent.items():
        # No file shows why it failed, so one that has not changed may always have.
        if name in now and not _is_same(now[name][1], was[name][1] if name in was else None):
            found.setdefault(name, fault)
    for part, fault in found.items():
        if part not in broken_before:
            raise fault


def _is_same(new: Path, old: Path | None) -> bool:
    with log.ignoring("comparing a hook", OSError):
        return old is not None and new.read_bytes() == old.read_bytes()
    return True
