"""The real systemd, as a user manager without capabilities, running the health checks of a card's release.

It is no init, so it cannot mount, reboot or reach the host's units. The vm tier shows what follows a verdict.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cards import CHECKOUT, sh
from trees import put

UNITS = "usr/lib/systemd/system"

# In namespaces of its own. The end of its input ends the manager, so a killed test leaves nothing.
KEEPER = """
mount -t tmpfs tmpfs /run
mkdir -p /run/systemd/system
mount -t overlay -o "lowerdir=/usr/lib:$1/usr/lib" lib /usr/lib
mount -t cgroup2 cgroup2 /sys/fs/cgroup
group=$(mktemp -d /sys/fs/cgroup/abupdate-test-XXXXXX)
(
    echo 0 >"$group/cgroup.procs"
    exec setpriv --no-new-privs --bounding-set=-all --inh-caps=-all \
        /usr/lib/systemd/systemd --user --unit=multi-user.target --log-target=console
) </dev/null &
cat
echo 1 >"$group/cgroup.kill"
until grep -qx 'populated 0' "$group/cgroup.events"; do sleep 0.05; done
find "$group" -depth -type d -delete
"""


class UserManager:
    def __init__(self, card):
        self.folder = Path(tempfile.mkdtemp(prefix="manager-"))  # short, since it holds a socket
        self.bin = self.folder / "bin"
        self.reboots = self.folder / "reboots"  # a request to reboot makes this file, and goes no further
        guard = f'case " $* " in *" reboot "*) exec touch {self.reboots} ;; esac'
        for tool in ("systemctl", "systemd-run"):
            wrapper = f'#!/bin/sh\n{guard}\nXDG_RUNTIME_DIR={self.folder} exec /usr/bin/{tool} --user "$@"\n'
            put(self.bin, tool, wrapper, 0o755)
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.environ["PYTHONPATH"],
            "PYTHONDONTWRITEBYTECODE": "1",
            "HOME": str(self.folder),
            "XDG_RUNTIME_DIR": str(self.folder),
            "SYSTEMD_UNIT_PATH": f"{self._write_units(card)}:{card.root / UNITS}",
            "SYSTEMD_GENERATOR_PATH": str(self.folder / "none"),
            "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": str(self.folder / "none"),
        }
        self._keeper = subprocess.Popen(
            ["unshare", "--mount", "--cgroup", "sh", "-ec", KEEPER, "sh", card.root],
            stdin=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        end = time.monotonic() + 60
        while self.systemctl("show", "--property=Version", check=False).returncode:
            assert self._keeper.poll() is None and time.monotonic() < end, "systemd did not start"
            time.sleep(0.05)

    def _write_units(self, card):
        units = self.folder / "units"
        for name in ("basic", "sysinit", "multi-user", "emergency", "rescue", "shutdown"):
            put(units, f"{name}.target", "[Unit]\n")
        shutil.copy(f"/{UNITS}/boot-complete.target", units)
        checks = "abupdate-checks.service"
        shutil.copy(CHECKOUT / "mkosi.extra" / UNITS / checks, units)
        command = f"{sys.executable} -m abupdate boot run-checks {card.run}"
        put(units, f"{checks}.d/here.conf", f"[Service]\nEnvironmentFile=\nExecStart=\nExecStart={command}\n")
        put(units, "boot-complete.target.d/checks.conf", f"[Unit]\nRequires={checks}\n")
        put(units, "abupdate-auto.service", "[Service]\nType=oneshot\nExecStart=true\n")
        wanted = " ".join(path.name for path in (card.root / UNITS).glob("*.service"))
        put(units, "multi-user.target.d/release.conf", f"[Unit]\nWants={wanted}\n")
        return units

    def systemctl(self, *arguments, check=True):
        return sh(self.bin / "systemctl", *arguments, check=check)

    def close(self):
        self._keeper.communicate()
        shutil.rmtree(self.folder)
