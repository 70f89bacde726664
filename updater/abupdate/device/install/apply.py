"""Taking a bundle that is authenticated: from the decision to install it, to its armed trial."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from abupdate import log, progress
from abupdate.boot.deployment import Deployment
from abupdate.device.etc.changes import Etc
from abupdate.device.install import download, staging
from abupdate.device.install import plan as planning
from abupdate.device.lifecycle import cleanup, hooks, trial
from abupdate.device.lifecycle.change import changing
from abupdate.device.record import trust
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import housekeeping
from abupdate.progress import format_size
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.reader import Base, BundleReader

# Whether the device reaches its server. Only if it does before a trial, the trial has to as well.
ServerProbe = Callable[[], bool]


class Options(NamedTuple):
    retry: bool = False
    allow_downgrade: bool = False
    dry_run: bool = False
    download_only: bool = False


def apply_bundle(device: Device, bundle: Bundle, options: Options, reaches_server: ServerProbe) -> Outcome:
    version = bundle.header.version
    if bundle.header.id == device.running.id:
        return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is running already.")
    if options.dry_run:
        return _preview(device, bundle, options)

    with changing(device):
        planning.admit(device, bundle.header, retry=options.retry, allow_downgrade=options.allow_downgrade)
        deployment = _already_staged(device, bundle)
        if not deployment or deployment != device.armed:
            hooks.run_before(device, version)
        with metered(device, bundle):
            if options.download_only:
                if not deployment:
                    opening.or_full(bundle, partial(download.only, device, base=planning.base_of(device)))
                message = f"Release {version} is downloaded, and not staged."
                return Outcome(Result.UPDATE_AVAILABLE, version, message)
            if deployment:
                device.restore_boot_files(deployment)
            else:
                deployment = opening.or_full(bundle, partial(_install, device, base=planning.base_of(device)))
        outcome = arm(device, deployment, reaches_server)
    drop_downloads(device)
    return outcome


def _install(device: Device, bundle: Bundle, base: Base | None) -> Deployment:
    reader = download.open_reader(device, bundle, base)
    return install(device, reader, planning.make(device, reader, base))


def install(device: Device, reader: BundleReader, plan: planning.Plan) -> Deployment:
    """Gets and verifies all that the release needs, once it is clear that it fits, and stages it."""
    pieces = download.lacking(reader, plan)
    reader.bundle.check_quota(pieces)
    staging.make_room(device, plan)
    download.fetch(device, reader.bundle, pieces)
    if reader.bundle.overflow:
        progress.warn(f"{reader.bundle.overflow}; the release is fetched as it is written")
    return staging.stage(device, reader, plan, reader.decoding_ahead())


def arm(device: Device, deployment: Deployment, reaches_server: ServerProbe, *, name: str = "") -> Outcome:
    trust.note(device)
    with log.ignoring("looking for unchanged copies in /etc"):
        Etc(device).release_copies()
    is_new, earlier = device.armed != deployment, trial.trial_of(device, deployment)
    trial.arm(device, deployment, needs_server=earlier.needs_server if earlier else reaches_server())
    if is_new:
        hooks.run_after(device, "after-stage", deployment.version)
    return waiting(deployment, name)


def waiting(deployment: Deployment, name: str = "") -> Outcome:
    message = f"{name or f'Release {deployment.version}'} is staged. Reboot to start its trial."
    return Outcome(Result.REBOOT_NEEDED, deployment.version, message)


def metered(device: Device, bundle: Bundle, *, add: bool = True) -> AbstractContextManager[None]:
    """Counts what is downloaded against the release's limit, across runs."""
    spent = device.data.spool(bundle.header.id) / "spent"
    return bundle.link.account(spent, add=add and bundle.source.remote)


def drop_downloads(device: Device) -> None:
    with housekeeping("deleting old downloads", device.boot):
        device.data.drop_downloads()
    cleanup.keep_reserves(device)


def _already_staged(device: Device, bundle: Bundle) -> Deployment | None:
    for deployment in device.deployments:
        if deployment.id == bundle.header.id and deployment.uncommitted:
            with log.ignoring("reading the staged release"):
                device.manifest(deployment)
                if device.tree(deployment).is_dir():
                    return deployment
    return None


def _preview(device: Device, bundle: Bundle, options: Options) -> Outcome:
    planning.admit(device, bundle.header, retry=options.retry, allow_downgrade=options.allow_downgrade)
    version, fetch, space = bundle.header.version, 0, 0
    if not _already_staged(device, bundle):
        estimate = partial(download.estimate, device, base=planning.base_of(device))
        with metered(device, bundle, add=False):
            fetch, space = opening.or_full(bundle, estimate)
    message = (
        f"Release {version} can be installed: {format_size(fetch)} to fetch, "
        f"at most {format_size(space)} of space."
    )
    return Outcome(
        Result.UPDATE_AVAILABLE, version, message, {"bytes_to_fetch": fetch, "space_needed": space}
    )
