"""Taking one authenticated bundle, as far as it is asked: to an estimate, a download or an armed trial.

The device is locked while it changes, and not while it waits for a server or a hook.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from abupdate import log, progress
from abupdate.boot.deployment import Deployment
from abupdate.device.backup import record as backups
from abupdate.device.etc.changes import Etc
from abupdate.device.install import download, repair, staging
from abupdate.device.install import plan as planning
from abupdate.device.lifecycle import cleanup, hooks, trial
from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import housekeeping
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.reader import Base, BundleReader
from abupdate.service import boot_files, policy
from abupdate.service.access import Attached
from abupdate.service.policy import Request
from abupdate.sources.source import Goal


def facts(device: Device) -> policy.Facts:
    staged, state = None if trial.is_recall(device) else device.staged, device.state
    return policy.Facts(
        device.config,
        device.running,
        device.default,
        staged,
        staged_manually=bool(staged and state.staged_by_hand == staged.number),
        rejections={failure.id: failure.reason for failure in state.rejected},
        restores_data=device.restores_data,
        least_version=backups.least_version(device),
    )


def waiting(deployment: Deployment, name: str = "") -> Outcome:
    message = f"{name or f'Release {deployment.version}'} is staged. Reboot to start its trial."
    return Outcome(Result.REBOOT_NEEDED, deployment.version, message)


@dataclass
class Installer:
    device: Attached
    request: Request = Request()  # noqa: RUF009 - it is immutable
    manual: bool = False  # the release does not come from the device's server
    urgent: bool = False

    def take(self, bundle: Bundle) -> Outcome:
        device, goal, version = self.device, self.request.goal, bundle.header.version
        if bundle.header.id == device.running.id:
            return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is running already.")
        if goal is Goal.CHECK:
            return self._estimate(bundle)
        with device.changing():
            self._admit(bundle)
            present = staging.present(device, bundle.header.id)
        if not present or present != device.armed:
            hooks.run_before(device, version, can_veto=not self.urgent)
        if goal is Goal.DOWNLOAD:
            if not present:
                with self._metered(bundle):
                    opening.or_full(bundle, partial(download.only, device, base=planning.base_of(device)))
            return Outcome(
                Result.UPDATE_AVAILABLE, version, f"Release {version} is downloaded, and not staged."
            )
        if present:
            outcome = self.arm(present)
        else:
            with self._metered(bundle):
                outcome = opening.or_full(bundle, partial(self._install, planning.base_of(device)))
        self._drop_downloads()
        return outcome

    def _admit(self, bundle: Bundle) -> None:
        policy.require_default(now := facts(self.device))
        if refusal := policy.refusal(now, bundle.header.id, bundle.header.version, self.request):
            raise refusal

    def _estimate(self, bundle: Bundle) -> Outcome:
        self._admit(bundle)
        device, version, fetch, space = self.device, bundle.header.version, 0, 0
        if not staging.present(device, bundle.header.id):
            with self._metered(bundle, add=False):
                estimate = partial(download.estimate, device, base=planning.base_of(device))
                fetch, space = opening.or_full(bundle, estimate)
        message = (
            f"Release {version} can be installed: {format_size(fetch)} to fetch, "
            f"at most {format_size(space)} of space."
        )
        figures = {"bytes_to_fetch": fetch, "space_needed": space}
        return Outcome(Result.UPDATE_AVAILABLE, version, message, figures)

    def _install(self, base: Base | None, bundle: Bundle) -> Outcome:
        reader = download.open_reader(self.device, bundle, base)
        return waiting(self._fetch_and_stage(reader, planning.make(self.device, reader, base)))

    def _fetch_and_stage(self, reader: BundleReader, plan: planning.Plan) -> Deployment:
        """Nothing is fetched before it is clear that the release fits."""
        device, bundle, pieces = self.device, reader.bundle, download.lacking(reader, plan)
        bundle.check_quota(pieces)
        with device.changing():
            staging.make_room(device, plan)
        download.fetch(device, bundle, pieces)
        if bundle.overflow:
            progress.warn(f"{bundle.overflow}; the release is fetched as it is written")
        with self._arming() as staged:
            unread = boot_files.checked_at_shutdown(device)
            staged.append(staging.stage(device, reader, plan, reader.decoding_ahead(), unread=unread))
        return staged[0]

    @contextmanager
    def _arming(self) -> Iterator[list[Deployment]]:
        """The block runs under the lock. The deployment that it adds to the list gets its trial."""
        from abupdate.service.server import connection_error

        device, staged = self.device, list[Deployment]()
        # A trial has to reach the server only if the old release does, so a stick works without a network.
        reaches_server = not self.manual or bool(
            device.boot and device.config.server and not connection_error(device)
        )
        with device.changing():
            policy.require_default(facts(device))  # there may have been a rollback meanwhile
            if trial.is_recall(device):
                trial.disarm(device, "another release takes its place")
            yield staged
            if not staged:
                return
            [deployment], earlier = staged, trial.trial_of(device, staged[0])
            is_new = device.armed != deployment
            trust.note(device)
            with log.ignoring("looking for unchanged copies in /etc"):
                Etc(device).release_copies()
            if self.manual and device.config.channel:
                device.state.staged_by_hand = deployment.number  # so that the channel leaves it staged
            trial.arm(device, deployment, needs_server=earlier.needs_server if earlier else reaches_server)
        if is_new:
            hooks.run_after(device, "after-stage", deployment.version)

    def arm(self, deployment: Deployment, name: str = "") -> Outcome:
        """For a release that is on the disk already."""
        with self._arming() as staged:
            request = self.request._replace(allow_downgrade=True)  # that was decided as it was staged
            if refusal := policy.refusal(facts(self.device), deployment.id, deployment.version, request):
                raise refusal
            device, unread = self.device, boot_files.checked_at_shutdown(self.device)
            release, tree = device.manifest(deployment), device.tree(deployment)
            device.loader.entries.restore_files(deployment, release, tree, unread)
            staged.append(deployment)
        return waiting(deployment, name)

    def repair(self, bundle: Bundle) -> Outcome:
        """Repairs the running release from its own bundle."""
        running = self.device.running
        if bundle.header.id != running.id:
            changed = ", locally changed" if running.local else ""
            raise Error(
                f"the bundle's release {bundle.header.version} is not the running {running.version}{changed}",
                hint="Name the bundle that it came from, or install this one with 'abupdate apply'.",
                code=Code.INVALID_ARGUMENT,
            )
        with self.device.changing():
            policy.require_default(facts(self.device))
        with self._metered(bundle):
            outcome = opening.or_full(bundle, self._repair)
        self._drop_downloads()
        return outcome

    def _repair(self, bundle: Bundle) -> Outcome:
        device, version = self.device, self.device.running.version
        name = f"Release {version}, repaired,"
        if copy := repair.staged_copy(device):
            return self.arm(copy, name)
        reader, release, plan = repair.examine(device, bundle)
        if plan:
            hooks.run_before(device, version)
            return waiting(self._fetch_and_stage(reader, plan), name)
        with device.changing():
            if repair.repair_boot_files(device, device.running, release):
                return Outcome(Result.DONE, version, f"The boot files of release {version} are repaired.")
        return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is intact.")

    def run(self, command: Sequence[str], *, stdout: int | None) -> Outcome:
        """Stages what a command makes of a copy of the running release."""
        from abupdate.device.install import run

        device, version = self.device, self.device.running.version
        if not device.config.allow_run:
            hint = "Its maker can set AllowRun=yes in the release's /usr/lib/abupdate/abupdate.conf."
            raise Error("this release does not allow 'abupdate run'", hint=hint, code=Code.NOT_ALLOWED)
        with device.changing():
            policy.require_default(facts(device))
        hooks.run_before(device, version)
        with self._arming() as staged:
            staged += filter(None, [run.stage_result(device, command, stdout)])
        if not staged:
            return Outcome(Result.NOTHING_TO_DO, version, "The command changed nothing.")
        return waiting(staged[0], f"Release {version}, locally changed,")

    def _metered(self, bundle: Bundle, *, add: bool = True) -> AbstractContextManager[None]:
        """Counts what is downloaded against the release's limit, across runs."""
        spent = self.device.data.spool(bundle.header.id) / "spent"
        return bundle.link.account(spent, add=add and bundle.source.remote)

    def _drop_downloads(self) -> None:
        with housekeeping("deleting old downloads", self.device.boot):
            self.device.data.drop_downloads()
        cleanup.keep_reserves(self.device)
