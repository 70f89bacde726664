"""A device, as the life cycle sees it."""

import posixpath
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from abupdate.boot.deployment import Deployment
from abupdate.boot.loader import BootLoader
from abupdate.device.record import config, state
from abupdate.device.record.config import Config
from abupdate.device.record.data import Data
from abupdate.device.record.state import State
from abupdate.device.record.strategy import Strategy
from abupdate.device.record.this_boot import RUNTIME, ThisBoot
from abupdate.disk.initrd import MACHINE_ID, TREE
from abupdate.disk.layout import DEVICE_ID, MANIFEST, REQUESTS
from abupdate.errors import Code, Error

if TYPE_CHECKING:
    from abupdate.release.manifest import Manifest


@dataclass(frozen=True)
class Device:
    loader: BootLoader
    strategy: Strategy
    data: Data
    state_folder: Path
    boot: ThisBoot | None  # None for a disk on a workstation

    def forget(self) -> None:
        """Has all that can change read anew."""
        vars(self).pop("state", None)
        self.loader.entries.forget()

    @property
    def root(self) -> Path | None:
        return self.boot.root if self.boot else None

    @property
    def state_is_persistent(self) -> bool:
        """Otherwise the state partition is unusable, and `state_folder` is memory that stands in for it."""
        return self.boot.state_is_persistent if self.boot else self.state_folder.is_mount()

    @cached_property
    def _store(self) -> state.Store:
        data = self.data.mount if self.data.persistent else None
        return state.Store(self.state_folder, data, persistent=self.state_is_persistent, boot=self.boot)

    @cached_property
    def state(self) -> State:
        return self._store.load()

    @property
    def remembers(self) -> bool:
        """Whether a save outlasts this boot, on at least one partition."""
        return self._store.remembers

    def save_state(self) -> None:
        if (new := self._store.save(self.state)) and self.boot:
            from abupdate.device.record import events

            for transition in new:
                events.publish(self.boot, {"event": "history", "entry": asdict(transition)})

    @cached_property
    def _settings(self) -> tuple[Config, list[str]]:
        ignored: list[str] = []
        files = ((name, self.path(f"/{name}")) for name in (config.RELEASE_FILE, config.LOCAL_FILE))
        return config.load(files, ignored), ignored

    @property
    def config(self) -> Config:
        return self._settings[0]

    @property
    def ignored_settings(self) -> list[str]:
        """A sentence for each mistake in the files."""
        return self._settings[1]

    @property
    def id(self) -> str:
        """Empty for a card that has never booted."""
        files = (self.state_folder / name for name in (DEVICE_ID, MACHINE_ID))
        return self.config.device_id or next(
            (file.read_text().strip() for file in files if file.exists()), ""
        )

    @property
    def takes_requests(self) -> bool:
        return bool(self.config.channel) and (self.tree(self.running) / REQUESTS).exists()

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
            changed = self.data.etc_changes(self.running.number) / "upper" / path.relative_to("etc")
        return changed if changed and changed.exists() else self.tree(self.running) / path

    def tree(self, deployment: Deployment) -> Path:
        return self.strategy.folder(deployment) / TREE

    def manifest(self, deployment: Deployment) -> "Manifest":
        from abupdate.release import manifest  # not for `status`

        return manifest.load(self.strategy.folder(deployment) / MANIFEST, deployment.id)

    def restore_boot_files(self, deployment: Deployment) -> None:
        self.loader.entries.restore_files(deployment, self.manifest(deployment), self.tree(deployment))

    @property
    def deployments(self) -> list[Deployment]:
        return self.loader.entries.deployments()

    def deployment(self, number: int) -> Deployment | None:
        return next((deployment for deployment in self.deployments if deployment.number == number), None)

    def next_number(self) -> int:
        """The data partition's records count too, since the first release noted no removed deployment."""
        numbers = {
            deployment.number for deployment in self.deployments
        } | self.loader.entries.not_understood()
        return max(self.state.last_deployment, self.data.records.highest_number(), *numbers) + 1

    @property
    def committed(self) -> list[Deployment]:
        """The default, then its fallback, then older ones."""
        return [deployment for deployment in self.deployments if deployment.committed]

    @property
    def default(self) -> Deployment:
        return self.loader.default()

    @property
    def running(self) -> Deployment:
        """On a workstation, the default stands for it."""
        if not self.boot:
            return self.default
        if not (deployment := self.deployment(self.boot.number)):
            raise Error(
                "the running release has lost its boot entry",
                hint="Run 'abupdate commit', which writes it anew, or reboot to start another release.",
                code=Code.REBOOT_FIRST,
            )
        return deployment

    @property
    def pending(self) -> Deployment | None:
        """The deployment that is staged or on trial."""
        return self.deployment(self.state.trial.install) if self.state.trial else None

    @property
    def staged(self) -> Deployment | None:
        """The deployment that waits for its trial."""
        pending = self.pending
        return pending if pending and not pending.committed and pending != self.running else None

    @property
    def armed(self) -> Deployment | None:
        return self.loader.one_shot()

    @property
    def restores_data(self) -> bool:
        """Whether the default has its data back at its next boot."""
        return self.data.records.request == self.default.number

    @property
    def recall_obstacle(self) -> str:
        """Why the default stays, though it is recalled."""
        entry = self.state.recalled_of(self.default.id)
        return entry.problem if entry else ""

    @property
    def rollback_target(self) -> Deployment | None:
        """Where a rollback from the default leads."""
        others = (other for other in self.committed[1:] if other.id != self.default.id)
        return next((other for other in others if not self.state.rejection(other.id)), None)
