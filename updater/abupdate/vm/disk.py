"""Giving a copy of an image the agent that tests talk to. The releases on it stay as they were built."""

import multiprocessing
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from abupdate.boot import entries
from abupdate.device.record import state
from abupdate.disk import mounts, table
from abupdate.errors import Code, Error
from abupdate.host import tools
from abupdate.process import output, run

_UNIT = """\
[Unit]
Description=Test agent
DefaultDependencies=no
IgnoreOnIsolate=yes
Conflicts=shutdown.target

[Service]
ExecStart=sh /run/credentials/@system/test-agent
"""


def prepare_disk(
    image: Path, copy: Path, *, credentials: Mapping[str, str] | None = None, trust: bytes | None = None
) -> Path:
    """The agent goes in as systemd credentials on the state partition, as a maker's own would.

    With `trust`, the copy trusts that public key in place of its own, until its first commit.
    """
    if not image.is_file():
        raise Error(
            f"there is no image {image}",
            hint="Name a .img or .img.zst that 'abupdate build' made.",
            code=Code.NOT_FOUND,
        )
    tree = tools.ensure()
    if image.suffix == ".zst":
        run(*tree.command("zstd", "-dqf", "--sparse", "-o", copy.absolute(), "--", image))
    else:
        run("cp", "--sparse=always", "--reflink=auto", "--no-preserve=mode", "--", image, copy)
    try:
        partitions = table.read(copy, tree.command("sfdisk"))
    except Error as error:
        copy.unlink()
        raise Error(str(error).replace(str(copy), str(image)), hint=error.hint, code=error.code) from None
    _leave_out_devicetrees(tree, f"{copy}@@{partitions['esp'].offset}")
    files = {
        "test-agent": Path(__file__).with_name("agent.sh").read_text(),
        "systemd.extra-unit.test-agent.service": _UNIT,
        "systemd.unit-dropin.sysinit.target~test-agent": "[Unit]\nWants=test-agent.service\n",
        **(credentials or {}),
    }
    # In a process of its own, which takes its mount namespace with it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_add_to_state, copy, partitions, files, trust).result()
    return copy


def _leave_out_devicetrees(tree: tools.Tools, esp: str) -> None:
    """That of a real board would hang any of QEMU's."""
    for name in output(*tree.command("mdir", "-b", "-i", esp, f"::/{entries.FOLDER}")).splitlines():
        entry = entries.decode(Path(name).name, run(*tree.command("mtype", "-i", esp, name)).stdout)
        if entry and entry.devicetree:
            run(
                *tree.command("mcopy", "-o", "-i", esp, "-", name),
                stdin=entry._replace(devicetree="").encode(),
            )


def _add_to_state(
    disk: Path, partitions: dict[str, table.Partition], files: dict[str, str], trust: bytes | None
) -> None:
    mounts.make_private()
    with (
        tempfile.TemporaryDirectory() as work,
        mounts.claim(disk, writable=True) as backing,
        mounts.loop(backing, partitions) as devices,
        mounts.mounted(devices["state"], Path(work), "noatime") as mount,
    ):
        folder = mount / "credentials"
        folder.mkdir(0o700, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        if trust:
            stored = (store := state.Store(mount)).load()
            stored.keys = [trust.hex()]
            store.save(stored)
