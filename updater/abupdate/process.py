"""Running other programs."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from abupdate import log
from abupdate.errors import Code, Error

Argument = str | os.PathLike[str]

BASE_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LC_ALL": "C.UTF-8",
}
_PACKAGES = {
    "btrfs": "btrfs-progs",
    "mkfs.btrfs": "btrfs-progs",
    "fsck.fat": "dosfstools",
    "mkfs.fat": "dosfstools",
    "sfdisk": "fdisk",
    "bmaptool": "bmaptool",
    **dict.fromkeys(["mcopy", "mdel", "mdir", "mmd", "mshowfat", "mtype"], "mtools"),
}


def run(
    *command: Argument,
    stdin: bytes = b"",
    check: bool = True,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
    secret: bool = False,
) -> subprocess.CompletedProcess[bytes]:
    """Runs a program in a fixed environment and captures what it prints.

    With `secret`, `--debug` does not show its standard output.
    """
    log.program(command)
    name = os.fspath(command[0])
    try:
        result = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            env={**BASE_ENVIRONMENT, **(environment or {})},
            timeout=timeout,
        )
    except FileNotFoundError:
        hint = f"Install the package {_PACKAGES[name]}." if name in _PACKAGES else "Install it."
        raise Error(f"the program {name} is missing", hint=hint, code=Code.MISSING_DEPENDENCY) from None
    except subprocess.TimeoutExpired:
        raise Error(f"{name} did not finish within {timeout:g} s", code=Code.TIMEOUT) from None
    log.program_output(result.returncode, None if secret else result.stdout, result.stderr)
    if check and result.returncode:
        said = (result.stderr or result.stdout).decode(errors="replace").strip().splitlines()
        raise Error(
            f"{name} failed: {'; '.join(map(str.strip, said[-3:])) or f'exit {result.returncode}'}",
            code=Code.PROGRAM_FAILED,
        )
    return result


@contextmanager
def background(*command: Argument) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program beside the block, and no longer. `communicate` gives all that it has printed."""
    log.program(command)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=BASE_ENVIRONMENT
    ) as program:
        try:
            yield program
        finally:
            program.kill()
            log.program_output(program.wait(), program.communicate()[0] if log.debugging else None)


def lower_priority() -> None:
    """Has this process and its children use only the CPU and disk time that others leave."""
    os.setpriority(os.PRIO_PROCESS, 0, 19)
    run("ionice", "--class=idle", f"--pid={os.getpid()}", check=False)


def output(*command: Argument) -> str:
    return run(*command).stdout.decode(errors="replace").strip()
