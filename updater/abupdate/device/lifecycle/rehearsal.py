"""Could this release take the next update? The build asks it of a tree, and a trial of the real device."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from abupdate import log
from abupdate.device.lifecycle import dropins, hooks
from abupdate.device.record import config
from abupdate.device.record.device import Device
from abupdate.errors import Code, Error, printable
from abupdate.process import BASE_ENVIRONMENT, run
from abupdate.progress import format_size
from abupdate.signing import keys

Faults = Iterator[tuple[str, Error]]  # each with the part that has it, which is alike in all releases

LEAST_DOWNLOAD = 16 * 1024  # bytes. Hardly any delta is smaller.
LEAST_RATE = 1024  # bytes a second
_HOOK_TIMEOUT = 20
_LOGIN = "/login"
_PROGRAMS = ("btrfs", "fsck.fat", "mcopy", "mkfs.btrfs", "mount", "mtype", "sfdisk", "systemctl")
_UNITS = {
    "abupdate-supervisor.service": "sysinit.target.wants",
    "abupdate-fallback.service": "emergency.target.wants",
    "abupdate-checks.service": "boot-complete.target.requires",
}
_ON_THE_DEVICE = ("var", "home", "root", "run")  # no tree shows what lies in these
_ELF = b"\x7fELF"
_ARM = (b"\xb7\0", b"\x28\0")  # ELF's machines: arm64 also runs programs for 32 bits
_PYTHON = re.compile(r"python[0-9.]*")
# What makes each read a script without running it. A script may turn extglob on, which -n would miss.
_SHELLS = {"sh": ["-n"], "dash": ["-n"], "bash": ["-O", "extglob", "-n"]}
_COMPILE = ["-ISc", "import sys; compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')"]
_USE_LF = "Save it with LF, and keep git from converting it."


def _fault(message: str, hint: str) -> Error:
    return Error(message, hint=hint, code=Code.NOT_UPDATABLE)


def _target(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None


def inside(tree: Path, name: str | PurePath, target_of: Callable[[Path], str | None] = _target) -> Path:
    """Where a path of the release leads, with no link followed out of the tree."""
    path, rest = tree, list(PurePath(name).parts)
    for _ in range(200):
        if not rest:
            break
        part = rest.pop(0)
        if part.startswith("/"):
            path = tree
        elif part == "..":
            path = path if path == tree else path.parent
        elif target := target_of(path / part):
            rest[:0] = PurePath(target).parts
        else:
            path /= part
    return path


def is_unseen(tree: Path, path: Path) -> bool:
    return any(path.is_relative_to(tree / folder) for folder in _ON_THE_DEVICE)


def places_of(program: str) -> list[PurePath]:
    folders = [""] if "/" in program else BASE_ENVIRONMENT["PATH"].split(":")
    return [PurePath(folder, program) for folder in folders]


def _has_program(tree: Path, name: str) -> bool:
    paths = (inside(tree, place) for place in places_of(name))
    return any(is_unseen(tree, path) or (path.is_file() and os.access(path, os.X_OK)) for path in paths)


def _first_words(start: bytes) -> list[str]:
    return os.fsdecode(start[2:].partition(b"\n")[0]).split() if start.startswith(b"#!") else []


def _interpreters(words: list[str]) -> list[str]:
    """The last of them reads the script."""
    named = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return [words[0], *named[: words[0].endswith("/env")]]


def script_fault(name: str, start: bytes, has_program: Callable[[str], bool]) -> Error | None:
    """Why the kernel could not start the executable file that begins with these bytes."""
    if start.startswith(_ELF):
        return None
    if not (words := _first_words(start)):
        hint = "Make #!/bin/sh its first line, and save it as UTF-8 without a byte order mark."
        return _fault(f"{name} does not start with #!", hint)
    if b"\r" in start.partition(b"\n")[0]:
        return _fault(f"{name} has CRLF line ends", _USE_LF)
    first = os.path.basename(words[0])
    is_fussy = first in ("env", *_SHELLS) or _PYTHON.fullmatch(first)
    if is_fussy and words[2:] and not (first == "env" and re.match(r"-\w*S|--split", words[1])):
        hint = "Linux passes them as one. Start the line with #!/usr/bin/env -S."
        return _fault(f"{name} has more than one argument in its #! line", hint)
    for program in _interpreters(words):
        if not has_program(program):
            return _fault(f"{name} needs {program}, which the release lacks", "Add its package to Packages=.")
    return None


def _content_fault(name: str, file: Path) -> Error | None:
    """It takes the release's own programs to tell. A syntax error would pass for a veto."""
    with file.open("rb") as stream, open(sys.executable, "rb") as native:
        text, machine = stream.read(1024**2), native.read(20)[18:]
    if text.startswith(_ELF) and text[18:20] not in (_ARM if machine in _ARM else [machine]):
        return _fault(f"{name} is a program for another kind of processor", "Compile it for arm64.")
    # A shell stops reading before an appended archive, or where it hands the file to another language.
    if not (words := _first_words(text)) or b"\0" in text or re.search(rb"(?m)^['\"]+exec['\"]", text):
        return None
    kind = os.path.basename(program := _interpreters(words)[-1])
    if kind in _SHELLS and b"\r\n" in text:
        return _fault(f"{name} has CRLF line ends", _USE_LF)
    if options := _COMPILE if _PYTHON.fullmatch(kind) else _SHELLS.get(kind):
        result = run(program, *options, file, check=False, timeout=_HOOK_TIMEOUT)
        if result.returncode > 0:
            said = result.stderr.decode(errors="replace").replace(f"{file}: ", "").strip().splitlines()
            number = re.findall(r", (line \d+)", "\n".join(said))[-1:] if options is _COMPILE else []
            cause = ": ".join([*number, *(said[-1:] if options is _COMPILE else said[:1])])
            return _fault(f"{name} has a syntax error: {printable(cause)}", "")
    return None


def _hooks(tree: Path, upper: Path | None) -> dict[str, tuple[str, Path]]:
    """By its name, each hook's path on the device, and its file."""
    found = {}
    for top, folder in ((tree, "usr/lib"), (tree, "etc"), *([(upper, "")] if upper else [])):
        for path in (place := inside(top, f"{folder}/abupdate/{hooks.FOLDER}")).glob("*"):
            file = (
                inside(tree, str(place / os.readlink(path)).removeprefix(str(top)))
                if path.is_symlink()
                else path
            )
            is_masked = file == tree / "dev/null" or file.is_char_device()
            found[path.name] = (
                None if is_masked else (f"/{folder or 'etc'}/abupdate/{hooks.FOLDER}/{path.name}", file)
            )
    return {name: hook for name, hook in found.items() if hook and not dropins.is_left_over(name)}


def hook_faults(tree: Path, upper: Path | None, has_program: Callable[[str], bool]) -> Faults:
    for name, (shown, file) in _hooks(tree, upper).items():
        if is_unseen(tree, file):
            continue
        if not file.is_file() or not file.stat().st_mode & 0o111:
            yield name, _fault(f"the hook {shown} is not executable", "Run chmod +x on it, or remove it.")
            continue
        with file.open("rb") as stream:
            if fault := script_fault(f"the hook {shown}", stream.read(256), has_program):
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
    """All that the files show, from inside the release. `upper` has a device's local changes to /etc."""
    yield from key_faults(tree)
    for program in _PROGRAMS:
        if not _has_program(tree, program):
            yield f"/{program}", _fault(f"the program {program} is missing", "")
    for unit, folder in _UNITS.items():
        link, masking = (inside(tree, f"etc/systemd/system/{name}") for name in (f"{folder}/{unit}", unit))
        if not link.is_file() or masking == tree / "dev/null":
            yield f"/{unit}", _fault(f"{unit} is not enabled", "")
    yield from (cannot_start := dict(hook_faults(tree, upper, lambda name: _has_program(tree, name)))).items()
    for name, (shown, file) in _hooks(tree, upper).items():
        with log.ignoring("checking a hook's syntax"):
            if name not in cannot_start and (fault := _content_fault(f"the hook {shown}", file)):
                yield f"{name}/content", fault
    yield from limit_faults(_settings(tree, upper))


def _settings(tree: Path, upper: Path | None) -> config.Config:
    files = {name: tree / name for name in (config.RELEASE_FILE, config.LOCAL_FILE)}
    if upper and os.path.lexists(local := upper / config.LOCAL_FILE.removeprefix("etc/")):
        files[config.LOCAL_FILE] = local
    return config.load(files.items(), [])


def _login_faults(device: Device, tree: Path, upper: Path) -> Faults:
    """These show even while the server is down, as it may be when a stick brings the release."""
    settings = _settings(tree, upper)
    names = settings.token_file, settings.ca_file, settings.client_certificate, settings.client_key
    for name in filter(None, names) if settings.server and settings.network_check else ():
        shipped, local = inside(tree, name), upper / name.removeprefix("/etc/").lstrip("/")
        if not (device.path(name) if is_unseen(tree, shipped) else shipped).exists() and not local.exists():
            yield _LOGIN, _fault(f"its settings name {name}, which is missing", "")


def rehearse(device: Device, tick: Callable[[], None]) -> None:
    """Raises for what the release on trial has broken. What was broken before must not keep its fix out."""
    tree, upper = device.tree(device.running), device.data.etc_changes(device.running.number) / "upper"
    found, silent = dict(faults(tree, upper)), dict[str, Error]()
    found.update(_login_faults(device, tree, upper))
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
    broken_before = {part for part, _ in (*faults(old, upper), *_login_faults(device, old, upper))}
    if not _settings(old, upper).server:
        broken_before.add(_LOGIN)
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
