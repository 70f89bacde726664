"""A card in a Pi, whose releases carry boot sets.

Only the choice of the slot is played here, from what the firmware documents. The vm tier has the rest.
"""

import re
from contextlib import contextmanager

import pytest

from abupdate.boot import variables
from abupdate.errors import Code, Error
from abupdate.service import supervisor
from cards import Card, Releases, sh
from trees import noise, put

SET = "usr/lib/abupdate/boot-set"
MAIN = "start_file=start-@.elf\nos_prefix=slot-@/\ninclude slot-@/settings.txt\n[all]\ninclude usercfg.txt\n"
BROKEN = 7  # its set does not start
# As the first release wrote it, with a maker's line, and then the owner's. It is longer than a sector.
FLASHED = (
    "arm_64bit=1\nenable_uart=1\nkernel=u-boot.bin\nupstream_kernel=1\n"
    "[pi02]\ndevice_tree=bcm2837-rpi-zero-2-w.dtb\n[cm4]\ndevice_tree=bcm2711-rpi-cm4-io.dtb\n[all]\n"
    f"dtparam=spi=on\r\n# {'padding ' * 60}\r\n[pi4]\r\narm_freq=1800\r\n"
)


def set_of(number):
    """Releases 4 and 5 have the same set."""
    name = min(number, 4) if number <= 5 else number
    return {
        "config.txt": MAIN,
        "firmware/start-@.elf": noise(f"start {name}", 3000),
        "firmware/slot-@/settings.txt": f"dtparam=spi=on\n# {name}\n",
        "firmware/slot-@/u-boot.bin": b"broken" if number == BROKEN else noise("u-boot", 2000),
        f"firmware/slot-@/overlays/a-long-name-{name}.dtbo": noise(name, 600),
        "esp/EFI/abupdate/slot-@/systemd-boot.efi": noise(f"loader {name}", 5000),
        "esp/EFI/abupdate/slot-@/tryboot.efi": noise("tryboot", 500),
    }


class PiReleases(Releases):
    """With `slots` false, release 1 has no set, and its card is as the first release flashed it."""

    def __init__(self, folder, key, *, slots=True):
        def more(number):
            files = set_of(number) if slots or number > 1 else {}
            return {"sys/.keep": "", **{f"{SET}/{name}": content for name, content in files.items()}}

        super().__init__(folder, key, more)
        self.config_txt = "" if slots else FLASHED
        self.card = PiCard


class PiCard(Card):
    honours_tryboot = True
    capabilities = eeprom_built = None

    def firmware(self, tool, *arguments, check=True, **options):
        disk = f"{self.loop}p1" if self.loop else f"{self.path}@@4M"
        return sh(tool, "-i", disk, *arguments, check=check, **options).stdout

    def read(self, name):
        return self.firmware("mtype", f"::/{name}", check=False)

    def write(self, name, data):
        self.firmware("mcopy", "-D", "o", "-", f"::/{name}", input=data)

    @contextmanager
    def firmware_failing(self):
        """No write to the firmware partition succeeds."""
        sh("blockdev", "--setro", f"{self.loop}p1")
        try:
            yield
        finally:
            sh("blockdev", "--setrw", f"{self.loop}p1")

    def set_in(self, config):
        """The slot that this file starts, and the first release with that set, which has to be whole."""
        text = self.read(config).decode()
        if not (match := re.search(r"(?m)^os_prefix=slot-([ab])/$", text)):
            assert text == FLASHED
            return "", 0
        slot = match[1]
        assert MAIN.replace("@", slot) in text
        number = int(self.read(f"slot-{slot}/settings.txt").split()[-1])
        for name, content in set_of(number).items():
            partition, _, path = name.replace("@", slot).partition("/")
            if path:
                found = self.read(path) if partition == "firmware" else self.fat("mtype", f"::/{path}")
                assert found == (content if isinstance(content, bytes) else content.encode()), name
        return slot, number

    def start(self, **options):
        self.power_off()
        self.plug_in()
        stored = self.fat("mtype", "::/ubootefi.var", check=False)
        program = variables.boot_next(stored)
        if program:
            assert self.fat("mtype", f"::{program}") == noise("tryboot", 500)
            self.put_on_esp("ubootefi.var", variables.with_one_shot(stored, variables.one_shot(stored)))
        self.tryboot = bool(program) and self.honours_tryboot
        slot, self.set = self.set_in("tryboot.txt" if self.tryboot else "config.txt")
        if self.set == BROKEN:
            assert self.tryboot, "the device is bricked"
            self.tryboot = False  # after a power cycle
            slot, self.set = self.set_in("config.txt")
        entry = super().start(**options)
        sh("mount", "-t", "tmpfs", "tmpfs", self.root / "sys")
        tree = self.root / "sys/firmware/devicetree/base"
        put(tree, "compatible", b"raspberrypi,3-model-b\0brcm,bcm2837\0")
        put(tree, "chosen/os_prefix", f"slot-{slot}/\0" if slot else "\0")
        put(tree, "chosen/bootloader/tryboot", self.tryboot.to_bytes(4))
        if self.capabilities is not None:
            put(tree, "chosen/bootloader/capabilities", self.capabilities.to_bytes(4))
        if self.eeprom_built is not None:
            put(tree, "chosen/bootloader/build-timestamp", self.eeprom_built.to_bytes(4))
        return entry

    def settle(self):
        """Goes on through the resets that the supervisor asks for before any health check."""
        running = super().settle()
        if self.verdict and self.verdict is not supervisor.PROBE:
            self.turn_unhealthy(self.verdict)
        return self.boot() if self.verdict else running

    def turn_unhealthy(self, verdict):
        with pytest.raises(Error) as reset:
            supervisor.conclude(self.access("supervisor"), verdict)
        assert reset.value.code is Code.UNHEALTHY

    def pair(self):
        """Boots, and returns the release and the set that run."""
        return self.boot(), self.set
