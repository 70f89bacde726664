"""A maker's own kernel: Debian's, packed again as Raspberry Pi packs its own, in a repository like theirs."""

import gzip
import hashlib
import json
import lzma
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from abupdate.build.boot import base_trees, boot_set, kernel
from abupdate.host import cache
from abupdate.pi.boards import BOARDS
from abupdate.pi.fdt import Tree
from abupdate.tree import scan
from abupdate.vm import Board, prepare_disk
from trees import put
from vm.boards import handover

CAMERA = '/dts-v1/; /plugin/; &{/} { camera { sensor = "imx219"; }; };'
# As Raspberry Pi's package of that name does, it fills the firmware partition's folder.
FIRMWARE_SCRIPT = "#!/bin/sh\nmkdir -p /boot/firmware\necho stale >/boot/firmware/kernel8.img\n"
PROJECT = """[Config]
Profiles=own-kernel

[Content]
Packages=linux-image-rpi-v8
"""


def repack(release, package):
    """Fills the folder `package`. Returns the kernel's new version, and its trees and overlays."""
    modules = kernel.folder(release)
    # The kernel holds its version, so the new one has to be as long. Modules are held only to its symbols.
    version = f"{modules.name.partition('+')[0]}+rpt-rpi-v8".ljust(len(modules.name), "0")
    assert len(version) == len(modules.name)
    program = (modules / "vmlinuz").read_bytes().replace(modules.name.encode(), version.encode())
    put(package, f"boot/vmlinuz-{version}", gzip.compress(program, 1))
    folder = package / "usr/lib/modules" / version
    shutil.copytree(modules, folder, ignore=shutil.ignore_patterns("vmlinuz", "initrd"))
    for module in folder.glob("kernel/drivers/mmc/**/*.ko"):
        put(module.parent, f"{module.name}.xz", lzma.compress(module.read_bytes(), check=lzma.CHECK_CRC32))
        module.unlink()
    put(package, "DEBIAN/postinst", f"#!/bin/sh\ndepmod {version}\n", 0o755)

    files = {"overlays/imx219.dtbo": subprocess.check_output(["dtc", "--quiet"], input=CAMERA.encode())}
    for board in (BOARDS[name] for name in ("pi3b", "pi4b", "cm5", "cm5l", "pi500")):
        source = kernel.device_trees(release) / f"broadcom/{board.upstream_tree or 'bcm2712-rpi-5-b'}.dtb"
        tree = Tree.decode(base_trees.adapt(source.read_bytes()))
        tree.root.set("packed-by", "the maker")
        tree["/chosen"].set("bootargs", "coherent_pool=1M cgroup_disable=memory")
        files[f"broadcom/{board.tree}.dtb"] = tree.encode()
    for name, data in files.items():
        put(package, f"usr/lib/linux-image-{version}/{name}", data)
    return version, {name.removeprefix("broadcom/"): data for name, data in files.items()}


def publish(archive, folder, name, depends):
    control = f"Package: {name}\nVersion: 1:9-1+rpt1\nArchitecture: arm64\nDepends: {depends}\n"
    control += "Maintainer: -\nDescription: -\n"
    put(folder, "DEBIAN/control", control)
    file = put(archive, f"pool/main/{name}.deb", b"")
    subprocess.run(["dpkg-deb", "-Znone", "--build", folder, file], check=True, capture_output=True)
    shutil.rmtree(folder)
    data = file.read_bytes()
    place = f"Filename: {file.relative_to(archive)}\nSize: {len(data)}\n"
    return f"{control}{place}SHA256: {hashlib.sha256(data).hexdigest()}\n"


@pytest.fixture
def repository(built, scratch):
    """Gives its line for apt, the kernel's version, and its trees and overlays."""
    archive = scratch / "archive"
    version, files = repack(built / "tree", scratch / "kernel")
    put(scratch, "firmware/DEBIAN/postinst", FIRMWARE_SCRIPT, 0o755)
    needs = "kmod, raspi-firmware, initramfs-tools | linux-initramfs-tool"
    stanzas = [
        publish(archive, scratch / "kernel", f"linux-image-{version}", needs),
        publish(archive, scratch / "meta", "linux-image-rpi-v8", f"linux-image-{version}"),
        publish(archive, scratch / "firmware", "raspi-firmware", "dosfstools"),
    ]
    put(archive, "dists/trixie/main/binary-arm64/Packages", "\n".join(stanzas))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"deb [trusted=yes] http://127.0.0.1:{server.server_port} trixie main\n", version, files
        server.shutdown()


@pytest.mark.full
@pytest.mark.minutes(8)
@pytest.mark.strategy("snapshot")
def test_a_kernel_from_another_repository_boots_with_its_own_trees(repository, scratch, cli, machines):
    line, version, files = repository
    project, tree = scratch / "project", scratch / "tree"
    put(project, "mkosi.conf", PROJECT)
    put(project, "mkosi.sandbox/etc/apt/sources.list.d/raspberrypi.list", line)
    put(project, "mkosi.extra/boot/firmware/config.txt", "camera_auto_detect=1\ndtoverlay=imx219\n")
    with cache.locked("tests-build"):
        made = json.loads(cli("build", "--json", cwd=project).stdout)
        Path(made["tree"]).rename(tree)

    kernels = {name for name in scan.packages(tree) if name.startswith("linux-image-")}
    assert kernels == {"linux-image-rpi-v8", f"linux-image-{version}"}
    slot = tree / boot_set.PATH / "firmware/slot-@"
    shipped = {str(path.relative_to(slot)): path.read_bytes() for path in slot.rglob("*.dtb*")}
    assert shipped.pop("overlays/disable-serial-console.dtbo")
    assert shipped == files
    for name in ("cm5", "cm5l", "pi500"):
        given = handover(tree, name)
        assert (given.problems, given.tree["/chosen"].string("os_prefix")) == ([], "slot-@/")
    assert "upstream_kernel" not in (slot / "settings.txt").read_text()
    [lock] = json.loads((project / "abupdate.lock").read_text())["devices"].values()
    assert lock["added"]["linux-image-rpi-v8"] == "1:9-1+rpt1"
    assert "kernel8.img" not in lock["firmware"]

    device = machines(prepare_disk(project / made["raw_image"], scratch / "card.img"), Board.RASPI3B)
    device.boot()
    device.expect_release("1")
    assert device.run("uname", "-r").output == f"{version}\n"
    given = device.run("cat", "/proc/device-tree/packed-by", "/proc/device-tree/camera/sensor")
    assert given.output == "the maker\0imx219\0"
    arguments = device.run("cat", "/proc/cmdline").output
    assert (" 8250.nr_uarts=1 coherent_pool=1M" in arguments, "cgroup_disable" in arguments) == (True, False)
