"""What holds the key to an encrypted data partition: a USB stick, or a TPM."""

import socket
import subprocess
from pathlib import Path

from abupdate.disk import layout, table
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.vm.qemu import escaped

# Debian's kernel has no driver for QEMU's TPM, so swtpm is on a serial port, which systemd has to be told of.
TPM_ARGUMENT = "SYSTEMD_TPM2_DEVICE=device:/dev/vport2p2"
_STICK_SIZE = 16 * 1024**2


def is_encrypted(tools: Tools, image: Path) -> bool:
    return table.read(image, tools.command("sfdisk"))["data"].type == layout.ENCRYPTED_TYPE


class KeyHolders:
    """Each starts blank, and keeps its contents while it is away."""

    def __init__(self, tools: Tools, work: Path) -> None:
        self._tools, self._stick, self._tpm_state = tools, work / "key-stick.img", work / "tpm"
        self.stick = self.tpm = False
        self._swtpm: subprocess.Popen[bytes] | None = None

    def start(self) -> tuple[list[str], list[socket.socket]]:
        """Gives QEMU's arguments, and the sockets that it inherits."""
        self.stop()
        arguments, sockets = [], []
        if self.stick:
            if not self._stick.exists():
                size = str(_STICK_SIZE // 1024)
                run(*self._tools.command("mkfs.fat", "-C", "-n", "ABUPDATEKEY", self._stick, size))
            arguments += ["-drive", f"id=key,if=none,format=raw,file={escaped(self._stick)}"]
            arguments += ["-device", "qemu-xhci,id=keys", "-device", "usb-storage,bus=keys.0,drive=key"]
        if self.tpm:
            sockets.append(self._start_swtpm())
            arguments += ["-chardev", f"socket,id=tpm,fd={sockets[0].fileno()}"]
            arguments += ["-device", "virtserialport,chardev=tpm,nr=2"]
        return arguments, sockets

    def _start_swtpm(self) -> socket.socket:
        self._tpm_state.mkdir(exist_ok=True)
        ours, theirs = socket.socketpair()
        command = ["swtpm", "chardev", "--tpm2", "--tpmstate", "dir=.", "--fd", str(theirs.fileno())]
        with theirs:
            self._swtpm = subprocess.Popen(
                self._tools.command(
                    "setpriv", "--pdeathsig", "KILL", *command, "--flags", "not-need-init,startup-clear"
                ),
                cwd=self._tpm_state,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return ours

    def stop(self) -> None:
        if self._swtpm:
            self._swtpm.kill()
            self._swtpm.wait()
            self._swtpm = None
