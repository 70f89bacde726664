"""A device, as the life cycle sees it."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from abupdate.boot.entries import BootEntry
from abupdate.boot.esp import Esp
from abupdate.boot.oneshot import OneShot
from abupdate.device import config, state
from abupdate.device.config import Config
from abupdate.device.data import Data
from abupdate.device.state import State
from abupdate.device.storage.strategy import Strategy
from abupdate.device.thisboot import RUNTIME, ThisBoot
from abupdate.disk.layout import TREE
from abupdate.errors import Code, Error


@dataclass
class Device:
    esp: Esp
    one_shot: OneShot
    strategy: Strategy
    data: Data
    state_folder: Path
    # Both are None for a disk on a workstation.
    boot: ThisBoot | None
    root: Path | None
    # Asked before a trial, which then has to reach the server too.
    reaches_server: Callable[[], bool] | None = None

    @cached_property
    def state(self) -> State:
        return state.load(self.state_folder)

    def save_state(self) -> None:
        state.save(self.state_folder, self.state)

    @cached_property
    def config(self) -> Config:
        return config.load((name, self.path(f"/{name}")) for name in (config.RELEASE_FILE, config.LOCAL_FILE))

    def path(self, name: str) -> Path:
        """Where a file of the device's can be reached, also from a workstation."""
        path = Path(posixpath.normpath(name).lstrip("/"))
        if path.is_relative_to(runtime := RUNTIME.relative_to("/")) and self.boot:
            return self.boot.folder / path.relative_to(runtime)
        if self.root:
            return self.root / path
        if path.is_relative_to(runtime / "state"):
            return self.state_folder / path.relative_to(runtime / "state")
        changed = self.data.mount / path if path.parts[:1] in (("var",), ("home",), ("root",)) else None
        if path.is_relative_to("etc"):
            changed = self.data.etc_changes(self.running.install) / "upper" / path.relative_to("etc")
        return changed if changed and changed.exists() else self.tree(self.running) / path

    @property
    def board(self) -> bytes | None:
        """The machine's most exact name in its device tree. None for a disk on a workstation."""
        if not self.root:
            return None
        names = self.root / "sys/firmware/devicetree/base/compatible"
        return names.read_bytes().partition(b"\0")[0] if names.exists() else b""

    def tree(self, entry: BootEntry) -> Path:
        return self.strategy.folder(entry) / TREE

    def entry(self, install: int) -> BootEntry | None:
        return next((entry for entry in self.esp.entries() if entry.install == install), None)

    @property
    def committed(self) -> list[BootEntry]:
        """The default, then its fallback, then older ones."""
        return [entry for entry in self.esp.entries() if entry.committed]

    @property
    def default(self) -> BootEntry:
        return self.esp.default()

    @property
    def running(self) -> BootEntry:
        """On a workstation, the default stands for it."""
        if not self.boot:
            return self.default
        if not (entry := self.entry(self.boot.install)):
            raise Error(
                "the running release has lost its boot entry",
                hint="Reboot, to start one that has it.",
                code=Code.REBOOT_FIRST,
            )
        return entry

    @property
    def pending(self) -> BootEntry | None:
        """The release that is staged or on trial."""
        return self.entry(self.state.trial.install) if self.state.trial else None

    @property
    def staged(self) -> BootEntry | None:
        """The release that waits for its trial."""
        entry = self.pending
        return entry if entry and not entry.committed and entry != self.running else None

    @property
    def armed(self) -> BootEntry | None:
        name = self.one_shot.get()
        return next((entry for entry in self.esp.entries() if entry.name == name), None)

    @property
    def restores_data(self) -> bool:
        """Whether the default has its data back at its next boot."""
        return self.data.records.request == self.default.install

    @property
    def rollback_target(self) -> BootEntry | None:
        """Where a rollback from the default leads."""
        others = (entry for entry in self.committed[1:] if entry.id != self.default.id)
        return next((entry for entry in others if not self.state.rejection(entry.id)), None)
