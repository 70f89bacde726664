"""How this machine may use its network, and what it has used."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import log
from abupdate.errors import Code, Error
from abupdate.progress import format_size

_LEDGER_STEP = 1024**2


@dataclass(frozen=True)
class S3Login:
    key_id: str
    secret: str = field(repr=False)
    region: str


@dataclass
class HttpSettings:
    home: str = field(default="", repr=False)  # a URL, whose server alone gets the credentials
    authorization: str = field(default="", repr=False)
    s3: S3Login | None = None
    ca_file: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None
    timeout: float = 60
    patient: bool = True  # otherwise nothing is tried twice
    redirects: bool = True
    rate: int = 0  # bytes a second
    limit: int = 0
    spent: int = 0  # the bytes of every answer, with its HTTP headers
    watcher: Callable[[int, int], None] | None = None  # hears the bytes done, and the total, of a download
    move_clock: Callable[[int, int], bool] | None = None  # to where a trusted certificate is valid
    _ledger: Path | None = None
    _recorded: int = 0  # in the ledger
    _free_at: float = 0

    def check_quota(self, size: int) -> None:
        if self.limit and self.spent + size > self.limit:
            lacking = f"{format_size(size)} more are needed" if size > 1 else "more is needed"
            raise Error(
                f"the download limit of {format_size(self.limit)} is too low: "
                f"{format_size(self.spent)} are spent, and {lacking}",
                hint="Raise DownloadLimit=, or publish a delta from this device's release.",
                code=Code.DOWNLOAD_LIMIT,
            )

    def count(self, size: int) -> None:
        """Books bytes that have come, and waits as long as the rate asks."""
        if self.limit and size > (left := max(0, self.limit - self.spent)):
            self.spent += left
            self.check_quota(1)  # the rest is dropped, like what still lies in the socket
        self.spent += size
        if self.spent - self._recorded >= _LEDGER_STEP:
            self._record()
        if self.rate:
            # A pause earns at most a second's burst.
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 1) + size / self.rate if self._free_at else now
            time.sleep(max(0, self._free_at - now))

    @contextmanager
    def account(self, ledger: Path, *, add: bool = True) -> Iterator[None]:
        """Counts in what earlier attempts have spent, so that the limit holds for all of them together."""
        with log.ignoring(f"reading {ledger}", OSError, ValueError):
            self.spent += int(ledger.read_text()) if ledger.exists() else 0
        self._ledger = ledger if add and self.limit else None
        try:
            yield
        finally:
            self._record()
            self._ledger = None

    def _record(self) -> None:
        self._recorded = self.spent
        if self._ledger:
            with log.ignoring(f"writing {self._ledger}"):
                self._ledger.parent.mkdir(parents=True, exist_ok=True)
                self._ledger.write_text(str(self.spent))
