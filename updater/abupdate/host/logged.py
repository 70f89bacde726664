"""Running a long, talkative program: its output goes to a log, and only its steps are shown."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from abupdate import progress
from abupdate.errors import Error
from abupdate.process import Argument


def run_logged(
    what: str,
    command: Sequence[Argument],
    log: Path,
    *,
    environment: Mapping[str, str],
    show: Sequence[str] = (),
) -> None:
    """`show` lists what the lines worth showing start with."""
    with (
        log.open("w", buffering=1) as file,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            encoding="utf-8",
            errors="replace",
            umask=0o022,
        ) as process,
    ):
        assert process.stdout
        try:
            for line in process.stdout:
                file.write(line)
                if line.startswith(tuple(show)):
                    progress.say(line.rstrip())
        except BaseException:
            process.terminate()
            file.write(process.stdout.read())
            raise
    if process.returncode:
        lines = log.read_text().splitlines()
        causes = [line for line in lines if line.startswith(("E: ", "abupdate: ")) or "No space left" in line]
        cause = (causes[:1] or lines[-1:] or ["no output"])[0].removeprefix("abupdate: ")
        raise Error(f"{what} failed: {cause}", hint=f"The whole log is in {log}.")
