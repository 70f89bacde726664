"""Running a long, talkative program: its output goes to a log, and only its steps are shown."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.process import Argument


def run_logged(
    what: str,
    command: Sequence[Argument],
    log_file: Path,
    *,
    environment: Mapping[str, str],
    watch: Callable[[str], None] = lambda line: None,
) -> None:
    log.program(command)
    with (
        log_file.open("w", buffering=1) as file,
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
                log.debug(f"  {line}")
                watch(line.rstrip())
        except BaseException:
            process.terminate()
            file.write(process.stdout.read())
            raise
    if process.returncode:
        lines = log_file.read_text().strip().splitlines()
        causes = [line for line in lines if line.startswith(("E: ", "abupdate: ")) or "No space left" in line]
        cause = causes[0].removeprefix("abupdate: ") if causes else "; ".join(lines[-3:]) or "no output"
        raise Error(
            f"{what} failed: {cause}", hint=f"The whole log is in {log_file}.", code=Code.BUILD_FAILED
        )
