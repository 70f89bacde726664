"""Running other programs."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO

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
    "rclone": "rclone",
    "ssh": "openssh-client",
    **dict.fromkeys(["mcopy", "mdel", "mdeltree", "mdir", "mmd", "mshowfat", "mtype"], "mtools"),
}
# How long a killed program may take to go. One that is stuck in the kernel never does.
_GRACE = 30
# How long a program may take to end by itself.
_FAREWELL = 2
_time_limit: ContextVar[float | None] = ContextVar("time_limit", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Sets the timeout of each program that the block runs without one of its own."""
    token = _time_limit.set(seconds)
    try:
        yield
    finally:
        _time_limit.reset(token)


def _end(program: subprocess.Popen[bytes]) -> None:
    program.kill()
    with suppress(subprocess.TimeoutExpired):
        program.wait(_GRACE)
    for pipe in filter(None, (program.stdin, program.stdout, program.stderr)):
        with suppress(BrokenPipeError):
            pipe.close()


def _missing(name: str) -> Error:
    hint = f"Install the package {_PACKAGES[name]}." if name in _PACKAGES else "Install it."
    return Error(f"the program {name} is missing", hint=hint, code=Code.MISSING_DEPENDENCY)


def failure(name: str, status: int, printed: bytes) -> Error:
    said = printed.decode(errors="replace").strip().splitlines()
    return Error(
        f"{name} failed: {'; '.join(map(str.strip, said[-3:])) or f'exit {status}'}", code=Code.PROGRAM_FAILED
    )


def run(
    *command: Argument,
    stdin: bytes = b"",
    check: bool = True,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
    secret: bool = False,
    gently: bool = False,
) -> subprocess.CompletedProcess[bytes]:
    """Runs a program in a fixed environment and captures what it prints.

    With `secret`, `--debug` does not show its standard output. With `gently`, a program that has to be
    stopped first gets SIGINT.
    """
    log.program(command)
    name = os.fspath(command[0])
    timeout = _time_limit.get() if timeout is None else timeout
    try:
        # Not subprocess.run, which waits without end for a program that it has killed.
        program = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**BASE_ENVIRONMENT, **(environment or {})},
        )
    except FileNotFoundError:
        raise _missing(name) from None
    try:
        printed = program.communicate(stdin, timeout)
    except subprocess.TimeoutExpired:
        raise Error(f"{name} did not finish within {timeout:g} s", code=Code.TIMEOUT) from None
    finally:
        if gently and program.poll() is None:
            program.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                program.wait(_GRACE)
        _end(program)
    result = subprocess.CompletedProcess(command, program.returncode, *printed)
    log.program_output(result.returncode, None if secret else result.stdout, result.stderr)
    if check and result.returncode:
        raise failure(name, result.returncode, result.stderr or result.stdout)
    return result


@contextmanager
def background(*command: Argument) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program beside the block, and no longer. `communicate` gives all that it has printed."""
    log.program(command)
    program = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=BASE_ENVIRONMENT
    )
    try:
        yield program
    finally:
        program.kill()
        if log.debugging:
            with suppress(subprocess.TimeoutExpired):
                printed, _ = program.communicate(timeout=_GRACE)
                log.program_output(program.returncode, printed)
        _end(program)


@contextmanager
def connected(*command: Argument, link: int, errors: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program in the user's environment, with the socket `link` as its input and output."""
    log.program(command)
    try:
        program = subprocess.Popen(command, stdin=link, stdout=link, stderr=errors)
    except FileNotFoundError:
        raise _missing(os.fspath(command[0])) from None
    try:
        yield program
    finally:
        with suppress(subprocess.TimeoutExpired):
            program.wait(_FAREWELL)
        _end(program)


def lower_priority() -> None:
    """Has this process and its children use only the CPU and disk time that others leave."""
    os.setpriority(os.PRIO_PROCESS, 0, 19)
    run("ionice", "--class=idle", f"--pid={os.getpid()}", check=False)


def output(*command: Argument) -> str:
    return run(*command).stdout.decode(errors="replace").strip()
