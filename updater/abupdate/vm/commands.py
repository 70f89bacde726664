"""What a test can do with any device, be it in QEMU or a real one."""

import json
import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from abupdate.release.bundle import open_bundle
from abupdate.vm.guest_agent import TIMEOUT, Reply

STATE = "/run/abupdate/state/state.json"
NO_STATE = '{"format": 1, "trial": null, "rejected": [], "fallback": null}'

_Job = TypeVar("_Job")


def signers_of(bundle: Path) -> list[str]:
    with open_bundle(str(bundle.absolute()), None) as opened:
        return [signer.hex() for signer in opened.signers]


class Commands(ABC, Generic[_Job]):
    """They run as root."""

    emulated: bool

    @abstractmethod
    def shell(self, script: str, *, check: bool = True, timeout: float = TIMEOUT) -> Reply: ...

    @abstractmethod
    def start(self, *command: str) -> _Job: ...

    @abstractmethod
    def url(self, file: Path) -> str: ...

    def run(self, *command: str, check: bool = True) -> Reply:
        return self.shell(shlex.join(command), check=check)

    def abupdate(self, *arguments: str) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(self.run("abupdate", *arguments, "--json").output)
        return answer

    def apply(self, bundle: Path, *options: str) -> dict[str, Any]:
        return self.abupdate("apply", self.url(bundle), *options)

    def start_apply(self, bundle: Path, *options: str) -> _Job:
        return self.start("abupdate", "apply", self.url(bundle), *options)

    def status(self) -> dict[str, Any]:
        return self.abupdate("status")

    def expect_release(self, version: str) -> dict[str, Any]:
        """Checks that this release is running, healthy and the default. Returns the status."""
        status = self.status()
        if (status["running"], status["default"], status["health"]) != (version, version, "passed"):
            raise AssertionError(f"expected release {version}, found {json.dumps(status, indent=2)}")
        return status
