"""Running a program that must not be interrupted, whatever happens to abupdate."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress

from abupdate import log, process
from abupdate.errors import Code, Error
from abupdate.process import Argument

# systemd signals every process of a unit, so the program needs a unit of its own, which no shutdown stops.
# A scope, unlike a service, keeps our mounts and descriptors.
_SCOPE = (
    "systemd-run",
    "--scope",
    "--quiet",
    "--collect",
    "--expand-environment=no",
    "--property=DefaultDependencies=no",
    "--property=SurviveFinalKillSignal=yes",
)


def _scope() -> tuple[str, ...]:
    """Empty on a workstation whose systemd is missing, out of reach or too old."""
    if os.path.isdir("/run/systemd/system"):
        with log.ignoring("making a scope"):
            process.run(*_SCOPE, "true", timeout=120)
            return _SCOPE
    return ()


def run(*command: Argument, timeout: float, holding: Collection[int] = ()) -> None:
    """The program is never killed, not even at the timeout. It keeps the descriptors in `holding` open."""
    name = os.fspath(command[0])
    command = (*_scope(), "env", "--ignore-signal", *command)
    log.program(command)
    with open(os.memfd_create("output"), "w+b") as output:  # a pipe would break when we die
        program = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=process.BASE_ENVIRONMENT,
            pass_fds=holding,
            start_new_session=True,  # away from the terminal and our process group
        )
        try:
            status = program.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Error(
                f"{name} did not finish within {timeout:g} s",
                hint="Reboot, and try again.",
                code=Code.TIMEOUT,
            ) from None
        except BaseException:
            # We were told to stop, and must not clean up under the program.
            with suppress(subprocess.TimeoutExpired):
                program.wait(timeout)
            raise
        output.seek(0)
        log.program_output(status, printed := output.read())
    if status:
        raise process.failure(name, status, printed)
