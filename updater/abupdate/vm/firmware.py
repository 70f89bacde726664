"""Playing the Pi's firmware, which QEMU does not run, by the model in abupdate.pi."""

import shutil
from functools import partial
from pathlib import Path

from abupdate.host.tools import Tools
from abupdate.pi import firmware
from abupdate.pi.boards import BOARDS
from abupdate.pi.fdt import Tree
from abupdate.process import run
from abupdate.vm.qemu import escaped
from abupdate.vm.storage import Storage

_SET_REBOOT_FLAGS = "tag:0x00038064"
# Of a Pi 4's devices. An access to one that QEMU lacks locks the kernel up.
_NOT_IN_QEMU = (
    *("/emmc2bus/mmc@7e340000", "/scb", "/gpu", "/soc/avs-monitor@7d5d2000", "/soc/rng@7e104000"),
    *("/soc/clock@7ef00000", "/soc/interrupt-controller@7ef00100", "/soc/hvs@7e400000", "/soc/txp@7e004000"),
    *("/soc/hdmi@7ef00700", "/soc/hdmi@7ef05700", "/soc/i2c@7ef04500", "/soc/i2c@7ef09500"),
    *("/soc/pixelvalve@7e206000", "/soc/pixelvalve@7e207000", "/soc/pixelvalve@7e20a000"),
    *("/soc/pixelvalve@7e216000", "/soc/pwm@7e20c800", "/soc/mmc@7e300000/wifi@1", "/wifi-pwrseq"),
)


class Firmware:
    """The attributes can be changed at any time, and count from the next boot."""

    def __init__(self, tools: Tools, storage: Storage, work: Path, *, pi4: bool) -> None:
        self._pi4, self._board = pi4, BOARDS["pi4b" if pi4 else "pi3b"]
        self._tools, self._storage, self._work = tools, storage, work
        self._trace = work / "mailbox.log"
        self.honours_tryboot = True
        self.card_is_second = False  # among the MMC devices, as on a Pi 4
        self.halts: list[str] = []  # why each tryboot that a board would not have survived has stopped

    def lose_power(self) -> None:
        self._trace.unlink(missing_ok=True)

    def arguments(self) -> list[str]:
        """Loads what the firmware would. A tryboot that stops is followed by a power cycle."""
        asked = self._trace.exists() and _SET_REBOOT_FLAGS in self._trace.read_text()
        self.lose_power()
        files = self._files()

        def read(name: str) -> bytes | None:
            return path.read_bytes() if (path := files.get(name.lower())) else None

        # Not strictly, since images of earlier releases run here too. The build has checked that.
        boot = partial(firmware.boot, read, self._board, strict=False)
        handover = None
        if asked and self.honours_tryboot:
            try:
                handover = boot(tryboot=True)
            except firmware.DoesNotBoot as halt:
                self.halts.append(str(halt))
        handover = handover or boot()
        self._fit_to_qemu(handover.tree)
        (kernel := self._work / "kernel.img").write_bytes(handover.kernel)
        (tree := self._work / "tree.dtb").write_bytes(handover.tree.encode())
        trace = f"enable=bcm2835_mbox_property,file={escaped(self._trace)}"
        return ["-kernel", str(kernel), "-dtb", str(tree), "-trace", trace]

    def _files(self) -> dict[str, Path]:
        """Those on the firmware partition as it is now. FAT knows no case."""
        shutil.rmtree(folder := self._work / "firmware", ignore_errors=True)
        folder.mkdir()
        partition = self._storage.copy_partition("firmware", self._work / "firmware.img")
        # What a power cut has left of some file need not matter to the boot.
        run(*self._tools.command("mcopy", "-s", "-i", partition, "::/*", folder), check=False)
        return {str(path.relative_to(folder)).lower(): path for path in folder.rglob("*") if path.is_file()}

    def _fit_to_qemu(self, tree: Tree) -> None:
        # QEMU's model of the watchdog resets as soon as it is started.
        tree["/soc/watchdog@7e100000"].set("status", "disabled")
        # The cores share one thread. With four, Linux starves, and a timeout breaks QEMU's SD controller.
        # Without Bluetooth, the first serial port is free for the agent.
        for path in ("/cpus/cpu@1", "/cpus/cpu@2", "/cpus/cpu@3", "/soc/serial@7e201000/bluetooth"):
            if tree.find(path):
                tree.delete(path)
        if self._pi4:
            for path in filter(tree.find, _NOT_IN_QEMU):
                tree[path].set("status", "disabled")
            # The console's own interrupt never ends there, and locks the kernel up. The card's serves.
            tree["/soc/serial@7e215040"].set("interrupts", tree["/soc/mmc@7e300000"].cells("interrupts"))
            # QEMU has the card on the controller of a board's Wi-Fi.
            for name in ("mmc-pwrseq", "non-removable"):
                tree["/soc/mmc@7e300000"].properties.pop(name, None)
        elif self.card_is_second:
            tree["/aliases"].set("mmc0", "/soc/mmc@7e300000")
            tree["/aliases"].set("mmc1", "/soc/mmc@7e202000")
