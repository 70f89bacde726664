"""What is known about the running boot, kept in the folder that the initrd sets up."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import log
from abupdate.disk import initrd
from abupdate.disk.layout import MANIFEST

RUNTIME = Path(initrd.RUNTIME)


class ThisBoot(NamedTuple):
    folder: Path = RUNTIME
    root: Path = Path("/")

    @property
    def number(self) -> int:
        """Of the running deployment."""
        return int((self.folder / initrd.DEPLOYMENT_FILE).read_text())

    @property
    def partition(self) -> str:
        return (self.folder / initrd.PARTITION_FILE).read_text().strip()

    @property
    def release(self) -> Path:
        """The running release's folder on its partition."""
        return self.system / initrd.RELEASES / str(self.number)

    @property
    def version(self) -> str:
        with (self.release / MANIFEST).open("rb") as manifest:
            return str(json.loads(manifest.readline())["version"])

    @property
    def partitions(self) -> Path:
        return self.folder / initrd.PARTITIONS

    @property
    def system(self) -> Path:
        return self.folder / initrd.SYSTEM_MOUNT

    @property
    def state(self) -> Path:
        return self.folder / initrd.STATE_MOUNT

    @property
    def data(self) -> Path:
        return self.folder / initrd.DATA_MOUNT

    def warnings(self) -> dict[str, str]:
        paths = sorted(self.folder.glob(f"{initrd.WARNINGS}/*"))
        return {path.name: path.read_text().strip() for path in paths}

    def warn(self, topic: str, text: str | None) -> None:
        """Has `status` show `text` until the next boot. None takes it back."""
        path = self.folder / initrd.WARNINGS / topic
        path.write_text(text + "\n") if text else path.unlink(missing_ok=True)

    @property
    def health(self) -> str:
        if "health" in self.warnings():
            return "failed"
        return "passed" if (self.folder / "healthy").exists() else "pending"

    @property
    def check_note(self) -> Path:
        """Names the health check that is running, or has failed."""
        return self.folder / "check"

    def note_check(self, result: str, message: str, version: str | None = None) -> None:
        """What came of asking the server."""
        values = {"time": int(time.time()), "result": result, "message": message, "version": version}
        (path := self.folder / "last-check").touch(0o600)
        path.write_text(json.dumps(values))

    @property
    def last_check(self) -> Any:
        if (path := self.folder / "last-check").exists():
            with log.ignoring("reading the last check", OSError, ValueError):
                return json.loads(path.read_bytes())
        return None

    def mark_healthy(self) -> None:
        (self.folder / "healthy").touch()

    @property
    def resets_on_failure(self) -> bool:
        """The initrd makes this file in a trial, and abupdate-fallback.service runs only if it exists."""
        return (self.folder / initrd.TRIAL_FILE).exists()

    def reset_on_failure(self) -> None:
        (self.folder / initrd.TRIAL_FILE).touch()

    def stay_up(self) -> None:
        (self.folder / initrd.TRIAL_FILE).unlink(missing_ok=True)
