"""Kernel modules that Debian leaves out, and a vendor's: compiled by the build, and loaded by its kernel."""

import json
import time
from pathlib import Path

import pytest

from abupdate.build.boot import kernel
from abupdate.build.steps import modules
from abupdate.host import cache
from abupdate.vm import Board, boards, prepare_disk
from trees import put

pytestmark = [pytest.mark.full, pytest.mark.strategy("snapshot")]

CONFIG = "mkosi.extra/boot/firmware/config.txt"
# In Linux 6.12, the driver of the first has no alias by which udev would load it.
HAT = """/dts-v1/;
/plugin/;
&i2c_arm {
    status = "okay";
    #address-cells = <1>;
    #size-cells = <0>;
    climate@38 { compatible = "aosong,aht10"; reg = <0x38>; };
};
&{/} { widget { compatible = "acme,widget"; }; };
"""
WIDGET = """#include <linux/module.h>
#include <linux/mod_devicetable.h>
#include <linux/platform_device.h>

static const struct of_device_id ids[] = { { .compatible = "acme,widget" }, { } };
MODULE_DEVICE_TABLE(of, ids);
static struct platform_driver widget = { .driver = { .name = "widget", .of_match_table = ids } };
module_platform_driver(widget);
MODULE_DESCRIPTION("A widget");
MODULE_LICENSE("GPL");
MODULE_VERSION("2.1");
"""
MAKEFILE = "obj-m += widget.o\nall:\n\tmake -C /lib/modules/$(shell uname -r)/build M=$(PWD) modules\n"


@pytest.fixture
def project(scratch, profiles):
    folder = scratch / "project"
    put(folder, "mkosi.conf", f"[Config]\nProfiles={','.join(profiles)}\n")
    put(folder, CONFIG, "dtoverlay=i2c-rtc,rv3028\ndtoverlay=hat\n")
    put(folder, "mkosi.extra/boot/firmware/overlays/hat.dtso", HAT)
    put(folder, f"mkosi.extra/{kernel.KEEP_FILE}", "htu21\n")
    for name, text in {"widget.c": WIDGET, "Makefile": MAKEFILE, "LICENSE": "Terms.\n"}.items():
        put(folder, f"mkosi.extra/{modules.SOURCES}/acme/{name}", text)
    return folder


def lock_of(project):
    [lock] = json.loads((project / "abupdate.lock").read_text())["devices"].values()
    return lock


@pytest.mark.minutes(10)
@pytest.mark.parametrize("profiles", [[], ["pi5"]], ids=["stable", "backports"])
def test_compiled_drivers_bind_their_chips(project, scratch, cli, machines, monkeypatch):
    with cache.locked("tests-build"):
        made = json.loads(cli("build", "--json", cwd=project).stdout)
        tree = Path(made["tree"])
        release = kernel.folder(tree).name
        assert not (tree / modules.SOURCES).exists()

    source, headers = sorted(lock_of(project)["kernel_source"], reverse=True)
    assert headers.startswith(f"linux-headers-{release}=")
    listed = {part["name"]: part for part in json.loads((project / made["sbom"]).read_text())["components"]}
    assert listed["acme"]["purl"] == "pkg:generic/acme@2.1"
    name, version = source.split("=")
    assert listed[name]["version"] == version
    assert "rtc-rv3028" in listed[name]["description"]

    # QEMU has no RV3028. Its DS1338 keeps the time in the same registers, and has memory behind the others.
    clock = ["-device", "ds1338,bus=i2c-bus.1,address=0x52"]
    monkeypatch.setattr(boards, "fittings", lambda *_, **__: clock)
    device = machines(prepare_disk(project / made["raw_image"], scratch / "card.img"), Board.RASPI3B)
    device.boot()
    device.expect_release("1")
    device.run("udevadm", "settle")
    loaded = {line.split()[0] for line in device.run("cat", "/proc/modules").output.splitlines()}
    assert {"rtc_rv3028", "aht10", "widget"} <= loaded
    assert "htu21" not in loaded
    device.run("modprobe", "htu21")
    assert device.run("readlink", "/sys/bus/platform/devices/widget/driver").output.endswith("/widget\n")
    read = "cd /sys/bus/i2c/devices/*-0052/rtc/* && cat name since_epoch || dmesg | tail -40"
    said = device.run("sh", "-c", read).output
    assert said.startswith("rtc-rv3028 "), said
    assert abs(int(said.split()[-1]) - time.time()) < 600


@pytest.mark.minutes(8)
def test_what_cannot_be_had_is_refused_and_the_rest_is_locked(project, cli):
    def build(*options, status=0):
        with cache.locked("tests-build"):
            result = cli("build", "--json", "--no-image", *options, cwd=project, status=status)
            if status:
                return result.stderr
            folder = kernel.folder(Path(json.loads(result.stdout)["tree"]))
            return {
                file.name: file.read_bytes() for file in folder.glob("*/*/*.ko") if "kernel" not in file.parts
            }

    first = build()
    assert first.keys() == {"aht10.ko", "htu21.ko", "rtc-rv3028.ko", "widget.ko"}
    # These changes have each compiled again, and some in other company.
    put(project, f"mkosi.extra/{kernel.KEEP_FILE}", "htu21\nrtc-rv3028\n")
    put(project, f"mkosi.extra/{modules.SOURCES}/acme/widget.o", "left by a build for another kernel")
    assert build("--locked") == first

    whole = json.loads((project / "abupdate.lock").read_text())
    del whole["devices"]["appliance"]["kernel_source"]
    (project / "abupdate.lock").write_text(json.dumps(whole))
    assert "out of date, in: kernel_source" in build("--locked", status=1)

    nodes = 'a { compatible = "gpio-poweroff"; }; b { compatible = "acme,unheard-of"; };'
    put(project, "mkosi.extra/boot/firmware/overlays/hat.dtso", f"/dts-v1/; /plugin/; &{{/}} {{ {nodes} }};")
    said = build(status=1)
    assert "CONFIG_POWER_RESET_GPIO can only be built into the kernel" in said
    assert "own-kernel" in said
    assert "line 2: the kernel has no driver for acme,unheard-of, nor has its source" in said
