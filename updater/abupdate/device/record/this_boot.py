"""What is known about the running boot, kept in the folder that the initrd sets up."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import log, progress
from abupdate.disk import initrd
from abupdate.disk.layout import MANIFEST
from abupdate.errors import Error, explain

RUNTIME = Path(initrd.RUNTIME)


class Condition(StrEnum):
    """What is amiss in this boot. Each is a file of that name, which the initrd's scripts can make too."""

    NO_DATA = initrd.NO_DATA  # memory stands in for the data partition
    NO_STATE = initrd.NO_STATE  # and for the state partition
    # The trial's declared folders are in memory, or read-only. After its commit, the device has to reboot.
    PROVISIONAL_DATA = initrd.PROVISIONAL_DATA
    HELD_BACK = "held-back"  # the application has not been started, since it waits for a restore
    NOT_LIVE = "not-live"  # a live trial could not save the data, so the next one would fare no better
    READ_ONLY = "read-only"  # Btrfs refuses writes; abupdate-watch-disk.service looks for this
    RETRY_DUE = "retry-due"  # this release stands in for a demoted one, whose new trial is armed
    STUCK_ONE_SHOT = "stuck-one-shot"  # a reboot would neither start nor end the trial
    TRIAL_AGAIN = "trial-again"  # this boot's set cannot be committed, and the release is armed without it
    UNHEALTHY = "unhealthy"


@dataclass
class Attempts:
    """How this boot's attempts to update have ended."""

    failures: int = 0  # in a row
    error: str = ""  # empty for one that may well pass
    is_open: bool = False  # one is under way, or was killed


@dataclass
class Delivery:
    """How this boot's last attempt to send a report has ended."""

    counter: int = 0
    due: float = 0  # when to send the same report again, on the monotonic clock
    time: int | None = None  # of the last success
    failures: int = 0  # since then
    error: str = ""
    skew: float = 0  # of the host's clock


@dataclass
class Offered:
    """The release that the server last had for this device."""

    version: str
    id: str
    notes: str | None
    running: int  # the deployment that asked


@dataclass
class Ending:
    """How the last check, download, installation or activation has ended."""

    operation: str
    result: str
    version: str | None = None
    code: str | None = None
    error: str | None = None
    is_open: bool = False  # it is under way, or was killed


class ThisBoot(NamedTuple):
    folder: Path = RUNTIME
    root: Path = Path("/")

    @property
    def number(self) -> int:
        """Of the running deployment: the one that was booted, or that a live update has put in its place."""
        return int((self.folder / initrd.DEPLOYMENT_FILE).read_text())

    def switch_to(self, number: int) -> None:
        self.replace(initrd.DEPLOYMENT_FILE, f"{number}\n", 0o644)

    def replace(self, name: str, text: str, mode: int = 0o600) -> None:
        """Readers take no lock, so they must not see half of it."""
        (draft := self.folder / f"{name}.part").touch(0o600)
        draft.write_text(text)
        draft.chmod(mode)
        draft.rename(self.folder / name)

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

    def has(self, condition: Condition) -> bool:
        return (self.folder / initrd.CONDITIONS / condition).exists()

    def enter(self, condition: Condition, warning: str | None = None) -> None:
        """It lasts until the next boot."""
        (self.folder / initrd.CONDITIONS / condition).touch()
        self.warn(condition, warning)

    @property
    def data_is_persistent(self) -> bool:
        return not self.has(Condition.NO_DATA)

    @property
    def state_is_persistent(self) -> bool:
        return not self.has(Condition.NO_STATE)

    def warnings(self) -> dict[str, str]:
        """For people. No code branches on one."""
        paths = sorted(self.folder.glob(f"{initrd.WARNINGS}/*"))
        return {path.name: path.read_text().strip() for path in paths}

    def warn(self, topic: str, text: str | None) -> None:
        """Has `status` show `text` until the next boot. None takes it back."""
        path = self.folder / initrd.WARNINGS / topic
        path.write_text(text + "\n") if text else path.unlink(missing_ok=True)

    @property
    def health(self) -> str:
        if self.has(Condition.UNHEALTHY):
            return "failed"
        return "passed" if (self.folder / "healthy").exists() else "pending"

    @property
    def check_note(self) -> Path:
        """Names the health check that is running, or has failed."""
        return self.folder / "check"

    @property
    def pushed(self) -> Path:
        """It exists once `abupdate push` has laid files over the release."""
        return self.folder / "pushed"

    def frozen_note(self, unit: str) -> Path:
        """Names the control groups that abupdate-`unit`.service has frozen for a snapshot."""
        return self.folder / f"frozen-by-{unit}"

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

    def note_waiting(self, reason: str | None) -> None:
        """Why an update goes no further for now."""
        with log.ignoring("noting why the update waits", OSError):
            (path := self.folder / "waiting").touch(0o600)
            path.write_text(reason or "")

    @property
    def waiting(self) -> str | None:
        with suppress(OSError):
            return (self.folder / "waiting").read_text() or None
        return None

    def _note(self, name: str, record: Attempts | Delivery | Offered | Ending | None) -> None:
        with log.ignoring(f"noting the {name}", OSError):
            self.replace(name, json.dumps(record and asdict(record)))

    def note_attempts(self, attempts: Attempts) -> None:
        self._note("attempts", attempts)

    @property
    def attempts(self) -> Attempts | None:
        with suppress(OSError, ValueError):
            return Attempts(**json.loads((self.folder / "attempts").read_bytes()))
        return None

    def note_delivery(self, delivery: Delivery) -> None:
        self._note("delivery", delivery)

    @property
    def delivery(self) -> Delivery | None:
        with suppress(OSError, ValueError):
            return Delivery(**json.loads((self.folder / "delivery").read_bytes()))
        return None

    def note_offer(self, offer: Offered | None) -> None:
        self._note("offer", offer)

    @property
    def offer(self) -> Offered | None:
        with suppress(OSError, ValueError, TypeError):
            return Offered(**json.loads((self.folder / "offer").read_bytes()))
        return None

    def note_ending(self, operation: str, answer: Mapping[str, Any], *, is_open: bool = False) -> None:
        """`answer` is an outcome or an error, as JSON."""
        facts = {name: answer.get(name) for name in ("version", "code", "error")}
        self._note("ending", Ending(operation, answer["result"], **facts, is_open=is_open))

    def forget_ending(self) -> None:
        self._note("ending", None)

    @property
    def ending(self) -> Ending | None:
        with suppress(OSError, ValueError, TypeError):
            return Ending(**json.loads((self.folder / "ending").read_bytes()))
        return None

    def _flag(self, name: str, is_set: bool) -> None:
        (self.folder / name).touch() if is_set else (self.folder / name).unlink(missing_ok=True)

    def ask_for_report(self, is_asked: bool) -> None:
        self._flag("report-asked", is_asked)

    @property
    def is_report_asked_for(self) -> bool:
        return (self.folder / "report-asked").exists()

    def head_for_trial(self, is_heading: bool) -> None:
        self._flag("trial-is-next", is_heading)

    @property
    def heads_for_trial(self) -> bool:
        """Whether the reboot into the armed release is about to begin."""
        return (self.folder / "trial-is-next").exists()

    def note_cancellation(self, moment: float) -> None:
        """No update starts that was asked for before this moment, on the monotonic clock."""
        (self.folder / "cancelled").write_text(str(moment))

    @property
    def cancelled_at(self) -> float:
        with suppress(OSError, ValueError):
            return float((self.folder / "cancelled").read_text())
        return 0

    def note_reboot(self, is_coming: bool = True) -> None:
        """Whoever waits for the device to settle, as `push` does, then waits for the next boot."""
        with log.ignoring("noting the reboot", OSError):
            self._flag("rebooting", is_coming)

    @property
    def is_rebooting(self) -> bool:
        return (self.folder / "rebooting").exists()

    def mark_healthy(self) -> None:
        self._flag("healthy", True)

    def mark_recovered(self) -> None:
        (self.folder / initrd.CONDITIONS / Condition.UNHEALTHY).unlink(missing_ok=True)
        self.warn(Condition.UNHEALTHY, None)
        self.mark_healthy()

    def forget_health(self) -> None:
        self._flag("healthy", False)

    @property
    def resets_on_failure(self) -> bool:
        """The initrd makes this file in a trial, and abupdate-fallback.service runs only if it exists."""
        return (self.folder / initrd.TRIAL_FILE).exists()

    def reset_on_failure(self) -> None:
        (self.folder / initrd.TRIAL_FILE).touch()

    def stay_up(self) -> None:
        (self.folder / initrd.TRIAL_FILE).unlink(missing_ok=True)

    def _set_countdown(self, name: str, seconds: int) -> None:
        self.replace(name, f"{time.monotonic() + seconds}\n")

    def _countdown(self, name: str) -> int:
        with suppress(OSError, ValueError):
            return max(0, math.ceil(float((self.folder / name).read_text()) - time.monotonic()))
        return 0

    def hold_reboot(self, seconds: int) -> None:
        self._set_countdown("hold", seconds)

    @property
    def reboot_hold(self) -> int:
        """For how many more seconds an application has asked that the device does not reboot by itself."""
        return self._countdown("hold")

    def expect_requests(self, seconds: int) -> None:
        self._set_countdown("expects-requests", seconds)

    @property
    def expects_requests(self) -> bool:
        """Whoever has just asked something is likely to ask more."""
        return bool(self._countdown("expects-requests"))

    def invocation(self, unit: str) -> str:
        """Empty unless the unit runs, for as long as which systemd keeps this link."""
        with suppress(FileNotFoundError):
            return os.readlink(self.root / "run/systemd/units" / f"invocation:{unit}")
        return ""


@contextmanager
def housekeeping(what: str, boot: ThisBoot | None = None) -> Iterator[None]:
    """Turns any failure into a warning, also one that is a bug: only an update can fix that.

    With `boot`, `status` shows the warning until the same work succeeds.
    """
    text = None
    try:
        yield
    except Exception as error:
        cause = explain(error) if isinstance(error, Error | OSError) else type(error).__name__
        progress.warn(text := f"{what} failed: {cause}")
        log.causes(error)
    if boot:
        with log.ignoring("noting a warning"):
            boot.warn("-".join(what.replace("/", "").split()), text)
