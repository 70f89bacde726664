"""The initrd's count of the boots in a row that a committed release has not finished.

After too many, the initrd demotes the release. It cannot tell a reset from a power cut, so the release
then gets a trial, which can.
"""

from abupdate import durable
from abupdate.boot.deployment import DeploymentState
from abupdate.device.lifecycle import trial
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import Condition
from abupdate.disk import initrd

REASON = "several boots in a row ended in a reset, a power cut or emergency mode"


def reset(device: Device) -> None:
    """This boot is finished. It needs no lock. A trial proves nothing about the boots after it."""
    if not (folder := device.state_folder / initrd.UNFINISHED_BOOTS).is_dir() or device.running.uncommitted:
        return
    others = {deployment.id for deployment in device.deployments} - {device.running.id}
    for path in folder.iterdir():
        if path.name not in others:
            path.unlink()
    durable.sync_folder(folder)


def reboot_leads_on(device: Device) -> bool:
    """Whether rebooting brings the previous release nearer. Only a few boots in a row are so counted."""
    assert device.boot
    return (device.boot.folder / initrd.COUNTED_FILE).exists() and len(device.committed) > 1


def retry_demoted(device: Device) -> None:
    """Not before this boot's verdict: while the power keeps failing, that would use up the tries."""
    if device.pending or device.running != device.default or device.restores_data:
        return
    for deployment in device.deployments:
        if deployment.state is DeploymentState.DEMOTED and not device.state.rejection(deployment.id):
            device.restore_boot_files(deployment)
            trial.reopen(device, deployment, REASON)
            if device.boot:
                device.boot.enter(Condition.RETRY_DUE)
            return
