"""The initrd's count of the boots in a row that a committed release has not finished.

After too many, the initrd demotes the release. It cannot tell a reset from a power cut, so the release
then gets a trial, which can.
"""

from abupdate import durable
from abupdate.boot.deployment import DeploymentState
from abupdate.device import attach
from abupdate.device.lifecycle import trial
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk import initrd

REASON = "several boots in a row ended in a reset, a power cut or emergency mode"


def strike_off(boot: ThisBoot) -> None:
    """This boot is finished. It takes no lock, since a scrub may hold that for long."""
    if not (folder := boot.state / initrd.UNFINISHED_BOOTS).is_dir():
        return
    with attach.running(boot, write=False) as device:
        # A trial proves nothing about the boots after it.
        if device.running.uncommitted:
            return
        others = {deployment.id for deployment in device.deployments} - {device.running.id}
    for path in folder.iterdir():
        if path.name not in others:
            path.unlink()
    durable.sync_folder(folder)


def reboot_leads_on(boot: ThisBoot) -> bool:
    """Whether rebooting brings the previous release nearer. Only a few boots in a row are so counted."""
    with attach.running(boot, write=False) as device:
        return (boot.folder / initrd.COUNTED_FILE).exists() and len(device.committed) > 1


def retry_demoted(device: Device) -> None:
    """Not before this boot's verdict: while the power keeps failing, that would use up the tries."""
    if device.pending or device.running != device.default:
        return
    for deployment in device.deployments:
        if deployment.state is DeploymentState.DEMOTED and not device.state.rejection(deployment.id):
            device.restore_boot_files(deployment)
            trial.reopen(device, deployment, REASON)
            return
