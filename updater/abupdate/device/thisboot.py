"""What is known about the running boot, kept in the folder that the initrd sets up."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from abupdate.disk.layout import RELEASES

RUNTIME = Path("/run/abupdate")


class ThisBoot(NamedTuple):
    folder: Path

    @property
    def install(self) -> int:
        return int((self.folder / "install").read_text())

    @property
    def partition(self) -> str:
        return (self.folder / "partition").read_text().strip()

    @property
    def release(self) -> Path:
        """The running release's folder on its partition."""
        return self.folder / "system" / RELEASES / str(self.install)

    def warnings(self) -> dict[str, str]:
        return {path.name: path.read_text().strip() for path in sorted(self.folder.glob("warnings/*"))}

    def warn(self, topic: str, text: str | None) -> None:
        """Has `status` show `text` until the next boot. None takes it back."""
        path = self.folder / "warnings" / topic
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

    def note_check(self, result: str, message: str) -> None:
        """What came of asking the server."""
        values = {"time": int(time.time()), "result": result, "message": message}
        (self.folder / "last-check").write_text(json.dumps(values))

    @property
    def last_check(self) -> Any:
        with suppress(OSError, ValueError):
            return json.loads((self.folder / "last-check").read_bytes())
        return None

    def mark_healthy(self) -> None:
        (self.folder / "healthy").touch()

    @property
    def resets_on_failure(self) -> bool:
        """The initrd makes this file in a trial, and abupdate-fallback.service runs only if it exists."""
        return (self.folder / "trial").exists()

    def stay_up(self) -> None:
        (self.folder / "trial").unlink(missing_ok=True)
