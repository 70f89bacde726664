"""Giving a copy of an image the agent that tests talk to. The releases on it stay as they were built."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from abupdate.disk import mounts, table
from abupdate.host import tools
from abupdate.process import run

_UNIT = """\
[Unit]
Description=Test agent
DefaultDependencies=no
IgnoreOnIsolate=yes
Conflicts=shutdown.target

[Service]
ExecStart=sh /run/credentials/@system/test-agent
"""


def prepare_disk(image: Path, copy: Path) -> Path:
    """The agent goes in as systemd credentials on the state partition, as a maker's own would."""
    run("cp", "--sparse=always", "--reflink=auto", "--", image, copy)
    command = tools.ensure().command("sfdisk")
    # In a process of its own, which takes its mount namespace with it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_add_agent, copy, table.read(copy, command)).result()
    return copy


def _add_agent(disk: Path, partitions: dict[str, table.Partition]) -> None:
    mounts.make_private()
    with (
        tempfile.TemporaryDirectory() as work,
        mounts.claim(disk, writable=True) as backing,
        mounts.loop(backing, partitions) as devices,
        mounts.mounted(devices["state"], Path(work), "noatime") as mount,
    ):
        folder = mount / "credentials"
        folder.mkdir(0o700, exist_ok=True)
        (folder / "test-agent").write_text(Path(__file__).with_name("agent.sh").read_text())
        (folder / "systemd.extra-unit.test-agent.service").write_text(_UNIT)
        (folder / "systemd.unit-dropin.sysinit.target~test-agent").write_text(
            "[Unit]\nWants=test-agent.service\n"
        )
