"""Removing what is no longer needed."""

from collections.abc import Callable

from abupdate import log
from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import trial
from abupdate.device.record import in_use, state
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import housekeeping
from abupdate.device.userdata import saved


def _recall_target(device: Device) -> list[Deployment]:
    """It is still the fallback, though its entry is uncommitted."""
    recall = device.state.recall
    return [deployment for deployment in device.deployments if recall and deployment.number == recall.target]


def collect_garbage(
    device: Device, *, keep_uncommitted: bool = True, give_up: Callable[[Deployment], bool] | None = None
) -> None:
    """Removes the deployments beyond those to keep. Entries go first, so that none lacks its root."""
    # A release that a repaired copy has replaced comes last.
    first = {deployment.id: deployment for deployment in reversed(device.committed)}
    committed = sorted(device.committed, key=lambda deployment: first[deployment.id] != deployment)
    kept = [device.running, device.default, *committed[: device.config.keep]]
    kept += _recall_target(device)
    if keep_uncommitted:
        # A staged release waits for its trial, and a rejected one may be retried without a download.
        kept += [deployment for deployment in device.deployments if deployment.uncommitted]
    numbers = {deployment.number for deployment in kept if not (give_up and give_up(deployment))}
    if (highest := max(deployment.number for deployment in device.deployments)) not in numbers:
        device.state.last_deployment = max(highest, device.state.last_deployment)
        device.save_state()
    device.loader.retain(numbers)
    with housekeeping("deleting old releases", device.boot):
        # These keep only their trees. As targets of a rollback, they would hold all the data since.
        used = {deployment.number for deployment in in_use.deployments(device.boot)}
        device.strategy.retain(numbers | used | device.loader.entries.not_understood())
    trial.finish_commit(device)


def clean_or_warn(device: Device) -> None:
    """For when the real work is done, and its success must not be reported as a failure."""
    with housekeeping("the clean-up", device.boot):
        collect_garbage(device)
    with housekeeping("deleting old data", device.boot):
        device.data.drop_scratch()
        saved.limit_set_aside(device.data.records, device.config.keep_set_aside)
        device.data.records.retain([kept.number for kept in (*device.committed, *_recall_target(device))])
    keep_reserves(device)


def keep_reserves(device: Device) -> None:
    with log.ignoring("reserving space on the data partition"):
        device.data.keep_reserve(device.config.download_reserve)
    if device.state_is_persistent:
        with log.ignoring("reserving space on the state partition"):
            state.keep_reserve(device.state_folder)
