"""Signals to the updater while it adds a sprout. Only in a guest, since one may crash the kernel."""

import pytest

from stories import expect_kept

# Holds `btrfs device add` back until the test has seen it, and notes how it ended.
SLOW_BTRFS = """
mkdir -p /run/slow
cat >/run/slow/btrfs <<'END'
#!/bin/sh
[ "$1 $2" = "device add" ] || exec /usr/bin/btrfs "$@"
cut -d: -f3 /proc/self/cgroup >/run/slow/cgroup
touch /run/slow/waiting
until [ -e /run/slow/go ]; do sleep 0.1; done
/usr/bin/btrfs "$@"
echo $? >>/run/slow/status
END
chmod +x /run/slow/btrfs
mount --bind /run/slow /usr/local/sbin
"""


@pytest.mark.full
@pytest.mark.strategy("seed")
@pytest.mark.minutes(6)
def test_no_signal_to_the_updater_reaches_the_adding_of_a_sprout(running, release):
    device = running
    shipped = "/root/.bashrc"
    assert device.run("stat", "-c", "%U", "/var/lib/systemd/network").output == "systemd-network\n"
    device.run("rm", shipped)
    two = release("2", {"usr/share/factory/var/lib/app/shipped": "from 2"})
    device.shell(SLOW_BTRFS)
    device.run("systemd-run", "--unit=update", "abupdate", "apply", device.url(two))
    device.wait_until("[ -e /run/slow/waiting ] || ! systemctl is-active update")

    scope = device.run("cat", "/run/slow/cgroup").output.strip().rpartition("/")[2]
    shown = device.run("systemctl", "show", "-p", "Conflicts,SurviveFinalKillSignal", scope).output
    assert sorted(shown.split()) == ["Conflicts=", "SurviveFinalKillSignal=yes"]  # no shutdown stops it
    for name in ("TERM", "KILL"):
        device.run("systemctl", "kill", f"--signal={name}", "update")
    device.wait_until("! systemctl is-active update")
    device.run("touch", "/run/slow/go")

    device.apply(two)
    assert device.run("cat", "/run/slow/status").output == "0\n"
    assert "kernel BUG" not in device.run("dmesg").output
    device.reboot()
    assert device.expect_release("2")["warnings"] == []
    expect_kept(device)
    assert device.run("cat", "/var/lib/app/shipped").output == "from 2"
    assert device.run("test", "-e", shipped, check=False).status == 1
