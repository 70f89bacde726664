"""What the vm tests put into releases, do to cards, and expect of devices."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import app
from abupdate.build.boot import base_trees, kernel
from abupdate.disk import table
from abupdate.process import run
from trees import noise, put

KEPT = {"etc/mine.conf": "a local setting\n", "var/lib/mine": "local data\n", "root/mine": "a file at home\n"}
UNITS = "usr/lib/systemd/system"

# Padding is legal in an initrd, and makes a new boot file.
NEW_INITRD = {"usr/lib/modules/*/initrd": lambda old: old + bytes(512)}
BROKEN_SERVICE = {f"{UNITS}/hello.service": lambda old: old.replace(b"share/hello", b"share/helo")}
BAD_MOUNT = {"etc/fstab": "none /mnt nosuchfs defaults 0 0\n"}  # it leads to emergency mode
MIB = 1 << 20


def payload(seed="payload"):
    """Enough for each step of an update to take a while."""
    return {"usr/share/payload": noise(seed, 24 * MIB)}


class DeviceTree(NamedTuple):
    """The Pi 3's with some overlays, as earlier versions of abupdate have built it into releases."""

    overlays: list[str]

    def made_from(self, tree):
        board = kernel.device_trees(tree) / "broadcom/bcm2837-rpi-3-b.dtb"
        with tempfile.TemporaryDirectory() as folder:
            merged = put(Path(folder), "merged", base_trees.adapt(board.read_bytes()))
            for source in self.overlays:
                overlay = put(Path(folder), "overlay", run("dtc", "--symbols", stdin=source.encode()).stdout)
                run("fdtoverlay", "--input", merged, "--output", merged, overlay)
            return kernel.folder(tree).relative_to(tree) / "devicetree", merged.read_bytes()


def hat(revision):
    """A HAT's overlay on the Pi 3's device tree. The second overlay is for QEMU's sake."""
    overlay = f'/dts-v1/; /plugin/; &i2c1 {{ hat {{ revision = "{revision}"; }}; }};'
    for_qemu = Path(__file__).with_name("vm").joinpath("raspi3b.dtso").read_text()
    return {"devicetree": DeviceTree([overlay, for_qemu])}


def check_unit(command):
    """A health check that is only ordered before the target, and not required by it."""
    return {
        f"{UNITS}/probe.service": "[Unit]\nDefaultDependencies=no\nBefore=boot-complete.target\n"
        f"[Service]\nType=oneshot\nExecStart={command}\n",
        f"{UNITS}/boot-complete.target.wants/probe.service": Path("../probe.service"),
    }


def with_app(number, healthy=True):
    """The service starts as early as one can that writes to /var."""
    unit = "[Unit]\nDefaultDependencies=no\nBefore=sysinit.target\n[Service]\nType=oneshot\n"
    unit += "RemainAfterExit=yes\n"  # or each later job that needs sysinit.target would run it again
    return {
        **app.DECLARED,
        "opt/app.py": Path(app.__file__).read_text(),
        f"{UNITS}/app.service": f"{unit}ExecStart=python3 /opt/app.py {number} boot-of-{number}\n",
        f"{UNITS}/sysinit.target.wants/app.service": Path("../app.service"),
        "usr/lib/abupdate/health.d/app": f"#!/bin/sh\nexit {int(not healthy)}\n",
    }


def notes(device, number, *note):
    return device.run("python3", "-c", Path(app.__file__).read_text(), str(number), *note).output.split()


def expect_set_aside(device, *last_notes):
    """The database that a failed trial had migrated can still be read."""
    [name] = (item["name"] for item in device.status()["set_aside"] if item["name"].startswith("data-"))
    database = device.abupdate("data", "--path", name)["path"] + "/var/lib/app/app.db"
    query = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute('SELECT text FROM notes2'))"
    assert (
        " ".join(str((note,)) for note in last_notes) in device.run("python3", "-c", query, database).output
    )


def copy_of(image, path):
    subprocess.run(["cp", "--sparse=auto", image, path], check=True)
    return path


def wipe(card, partition):
    with card.open("r+b") as disk:
        os.pwrite(disk.fileno(), bytes(MIB), table.read(card)[partition].offset)
    return card


def keep_files(device):
    for name, text in KEPT.items():
        device.run("sh", "-c", 'printf %s "$1" >"$2"', "sh", text, f"/{name}")


def expect_kept(device):
    assert device.run("cat", *(f"/{name}" for name in KEPT)).output == "".join(KEPT.values())


def expect_untouched(device):
    """Release 1 runs, and nothing else has got as far as a boot entry."""
    status = device.expect_release("1")
    assert ([release["version"] for release in status["releases"]], status["warnings"]) == (["1"], [])
    expect_kept(device)


def expect_another_try(device, reason, *, number=2):
    status = device.expect_release("1")
    assert reason in status["fallback"]["reason"]
    assert status["trial"] == {"version": "2", "try": number, "tries": 3, "armed": True}
    return "\n".join(status["fallback"]["log"])


def expect_rejection(device, reason):
    status = device.expect_release("1")
    assert (status["trial"], status["next_boot"]) == (None, "1")
    [rejected] = status["rejected"]
    assert rejected["version"] == "2"
    assert reason in rejected["reason"]
    return "\n".join(status["fallback"]["log"])


def expect_clear_error(reply, cause=""):
    assert (reply.status, "Traceback" in reply.errors) == (1, False), reply
    error = reply.errors[reply.errors.index("abupdate: ") :]
    assert cause in error
    assert len(error.splitlines()) <= 2
