"""Devices that update themselves: from a channel, from a USB stick, and from hawkBit."""

import json
import subprocess

import pytest

import services
from abupdate.disk.fat import Fat
from abupdate.vm.machine import SERVER
from sites import Site
from stories import (
    BROKEN_SERVICE,
    check_unit,
    expect_another_try,
    expect_kept,
    expect_set_aside,
    notes,
    with_app,
)

pytestmark = pytest.mark.strategy("snapshot")

CHANNEL = f"http://{SERVER}/stable"
DEFAULTS = "usr/lib/abupdate/abupdate.conf"
NO_NETWORK = {
    "usr/lib/systemd/network/80-wired.network": lambda old: old.replace(b"DHCP=yes", b"DHCP=no"),
    DEFAULTS: lambda old: old + b"HealthDeadline=90s\n",
}


@pytest.fixture
def site(scratch, cli, image_key, built):
    site = Site(scratch / "site", cli, image_key)
    site.publish(built / "appliance_1.abu")
    return site


@pytest.fixture
def connected(machines, used_card):
    """A running device whose network leads to this port."""

    def connect(port):
        device = machines(used_card)
        device.port = port
        device.resume()
        return device

    return connect


def write(device, path, text, mode="644"):
    device.run("sh", "-c", 'printf %s "$1" | install -D -m "$3" /dev/stdin "$2"', "sh", text, path, mode)


def configure(device, **settings):
    write(device, "/etc/abupdate/abupdate.conf", "".join(f"{n}={v}\n" for n, v in settings.items()))


def ask_now(device):
    device.run("systemctl", "start", "abupdate-auto")
    return device.status()["last_check"]


def after_its_reboot(device):
    device.wait_for_event("RESET")
    device.settle()


def roll_back_and_stay(device, version):
    """The channel still offers the release that is left."""
    configure(device, Channel=CHANNEL)
    device.run("systemctl", "restart", "abupdate-auto")  # its next run is now hours away, and holds no lock
    assert device.abupdate("rollback", "--keep-data")["result"] == "reboot-needed"
    device.reboot()
    assert ask_now(device)["result"] == "nothing-to-do"
    assert (device.expect_release(version)["trial"], device.boots[-1].trial) == (None, False)


def expect_history(device, version, *events):
    history = [item for item in device.abupdate("history")["history"] if item["version"] == version]
    assert tuple(item["event"] for item in history) == events
    journal = device.run("journalctl", f"ABUPDATE_VERSION={version}", "--output=json").output
    assert tuple(json.loads(line)["ABUPDATE_EVENT"] for line in journal.splitlines()) == events


@pytest.mark.minutes(8)
def test_a_device_left_alone_updates_and_falls_back_and_is_then_rolled_back(connected, site, release):
    with site.serve():
        device = connected(site.port)
        configure(device, Channel=CHANNEL, CheckInterval="15s", RebootWindow="always", Tries=1)
        write(
            device,
            "/etc/abupdate/hooks.d/log",
            '#!/bin/sh\n[ $1 = after-check ] || echo "$@" >>/var/lib/heard\n',
            "755",
        )
        device.run("systemctl", "start", "--no-block", "abupdate-auto")

        # From here on, the device is only watched, until the rollback.
        site.publish(release("2", with_app(1)))
        after_its_reboot(device)
        device.expect_release("2")

        # Release 3 migrates the database before it fails.
        site.publish(release("3", {**with_app(2), **NO_NETWORK}), "--deltas", 1)
        after_its_reboot(device)
        [rejected] = device.expect_release("2")["rejected"]
        assert rejected["reason"] == "it could not reach its server within 90 s (try 1 of 1)"
        assert notes(device, 1) == ["boot-of-1", "boot-of-1"]
        expect_set_aside(device, "boot-of-1", "boot-of-2")

        releases = site.publish(release("4", with_app(1)), "--deltas", 2)["releases"]
        after_its_reboot(device)
        device.expect_release("4")
        device.wait_until("grep -q 'after-commit 4' /var/lib/heard")
        hits = site.hits()

        def delta(old, new):
            return next(
                d["file"] for d in releases[new - 1]["deltas"] if d["base"] == releases[old - 1]["id"]
            )

        assert {hit.name for hit in hits} == {"stable.index", delta(1, 2), delta(2, 3), delta(2, 4)}
        print(*hits, sep="\n")
        assert device.run("cat", "/var/lib/heard").output.splitlines() == [
            f"{event} {version}"
            for version, end in ((2, "commit"), (3, "fallback"), (4, "commit"))
            for event in ("before-stage", "after-stage", *["rehearsal"] * (end == "commit"), f"after-{end}")
        ]
        assert 'running="4"' in device.run("cat", "/run/abupdate/metrics/abupdate.prom").output

        roll_back_and_stay(device, "2")
    assert notes(device, 1) == ["boot-of-1"] * 4
    expect_kept(device)
    expect_history(device, "2", "staged", "armed", "trial", "healthy", "committed")
    expect_history(device, "3", "staged", "armed", "trial", "failed", "rejected")
    expect_history(device, "4", "staged", "armed", "trial", "healthy", "committed", "rolled-back")


@pytest.mark.full
def test_the_reboot_waits_for_the_window_and_the_application(connected, site, release):
    (posts := site.work / "posts").mkdir()
    receiver = f"""
        location /event/ {{ return 204; }}
        location = /status {{
            client_body_in_file_only on; client_body_temp_path {posts};
            proxy_pass {site.url}/event/$http_event;
        }}"""
    site.publish(release("2"))
    with site.serve(receiver):
        device = connected(site.port)
        assert (ask_now(device), site.hits()) == (None, [])

        example = device.run("cat", "/usr/share/abupdate/examples/post-status").output
        hook = example.replace("https://example.com", f"http://{SERVER}")
        write(device, "/etc/abupdate/hooks.d/post", hook, "755")
        hour = (int(device.run("date", "+%H").output) + 3) % 24
        configure(device, Channel=CHANNEL, RebootWindow=f"{hour}:00-{hour}:10")
        assert "its window is closed" in ask_now(device)["message"]
        timer = device.run("systemctl", "list-timers", "--output=json", "abupdate-auto.timer").output
        seconds = json.loads(timer)[0]["next"] / 1e6 - int(device.run("date", "+%s").output)
        assert 1.9 * 3600 < seconds < 3.2 * 3600

        configure(device, Channel=CHANNEL, RebootWindow="always")
        inhibit = ["systemd-inhibit", "--what=shutdown", "--who=The till", "sleep", "infinity"]
        device.run("systemd-run", "--unit=till", *inhibit)
        device.wait_until("systemd-inhibit --list | grep -q till")
        assert "inhibited by The till" in ask_now(device)["message"]
        assert "RESET" not in device.events

        device.run("systemctl", "stop", "till")
        device.run("systemctl", "start", "--no-block", "abupdate-auto")
        after_its_reboot(device)
        device.expect_release("2")
        device.wait_until('[ -z "$(systemctl list-jobs --no-legend abupdate-hooks.service)" ]')
        events = [hit.name.removeprefix("event/") for hit in site.hits() if hit.name.startswith("event/")]
    bodies = [json.loads(path.read_text()) for path in sorted(posts.iterdir())]
    told = [(event, body["default"], body["next_boot"]) for event, body in zip(events, bodies, strict=False)]
    # Release 2 makes its first check at a random time, which may have come by now.
    assert [post for post in told if post != ("after-check", "2", "2")] == [
        ("after-stage", "1", "2"),
        *[("after-check", "1", "2")] * 3,
        ("after-commit", "2", "2"),
    ]


@pytest.mark.full
def test_any_check_can_ask_for_another_try(machines, card_with, release):
    device = machines(card_with(release("2", check_unit("sh -c 'exit 75'"))))
    device.boot()
    expect_another_try(device, "probe.service asked for another try")


def stick_of(path, *mkfs):
    with path.open("wb") as file:
        file.truncate(300 << 20)
    subprocess.run([*mkfs, path], check=True)
    return path


@pytest.mark.full
@pytest.mark.minutes(8)
def test_usb_sticks(machines, used_card, built, release, scratch, cli, image_key):
    device = machines(used_card)

    def expect_rest_on(version):
        device.wait_until("journalctl -b -u 'abupdate-usb@*' | grep -q 'The stick has nothing'")
        assert device.expect_release(version)["trial"] is None

    # No tool fills an exFAT image, and this machine's kernel may not either.
    delta = scratch / "delta.abu"
    cli("delta", built / "appliance_1.abu", release("2"), "-o", delta, "--key", image_key)
    device.power_on(usb_disk=stick_of(scratch / "exfat.img", "mkfs.exfat"))
    device.settle()
    device.wait_until("[ -b /dev/sda ]")
    device.run("mount", "/dev/sda", "/mnt")
    device.run("busybox", "wget", "-O", "/mnt/Mise \u00e0 jour.abu", device.url(delta))
    device.run("umount", "/mnt")
    device.run("systemctl", "start", "--wait", "abupdate-usb@sda")
    assert device.expect_release("1")["trial"] is None

    configure(device, USB="yes")
    device.reboot(settle=False)
    after_its_reboot(device)
    expect_rest_on("2")

    fat = stick_of(scratch / "fat.img", "mkfs.fat", "-F", "32")
    for name, data in [
        ("3.ABU", release("3").read_bytes()),
        ("._3.abu", b"Mac"),
        ("2.abu", delta.read_bytes()),
    ]:
        Fat(fat).create(name, data)
    device.insert_usb_disk(fat)
    after_its_reboot(device)
    expect_rest_on("3")

    (files := scratch / "files").mkdir()
    cli("delta", scratch / "3.abu", release("4"), "-o", files / "4.abu", "--key", image_key)
    ext4 = stick_of(scratch / "ext4.img", "sh", "-c", 'echo start=2048 | sfdisk "$0"')
    subprocess.run(["mkfs.ext4", "-F", "-d", files, "-E", f"offset={1 << 20}", ext4, "200M"], check=True)
    device.insert_usb_disk(ext4)
    after_its_reboot(device)
    expect_rest_on("4")


@pytest.mark.full
@pytest.mark.minutes(8)
def test_the_error_threshold_stops_a_hawkbit_rollout(
    connected, built, used_card, release, scratch, cli, image_key
):
    """The first group is the device in QEMU. The others are cards at a workstation."""

    def deltas(old, new):
        cli("delta", old, new, "-o", delta := new.with_suffix(".delta.abu"), "--key", image_key)
        return new, delta

    def roll_out(name, bundles):
        groups = [
            {"name": "first", "targetFilterQuery": "id==qemu", "targetPercentage": 100},
            {"name": "rest", "targetFilterQuery": "id==card*", "targetPercentage": 100},
        ]
        plan = {
            "name": name,
            "distributionSetId": hawkbit.upload(*bundles),
            "targetFilterQuery": "id==*",
            "groups": groups,
            "successCondition": {"condition": "THRESHOLD", "expression": "100"},
            "errorCondition": {"condition": "THRESHOLD", "expression": "10"},
            "errorAction": {"action": "PAUSE", "expression": ""},
        }
        rollout = f"rollouts/{hawkbit.call('POST', 'rollouts', plan)['id']}"
        hawkbit.wait_for(rollout, "ready")
        hawkbit.call("POST", f"{rollout}/start")
        return rollout

    def cards_poll():
        return {json.loads(cli("apply", "--disk", card, "--json").stdout)["result"] for card in cards}

    with services.hawkbit(scratch) as hawkbit:
        hawkbit.configure("pollingTime", "00:00:15")
        login = {"TokenFile": "/etc/token", "TokenKind": "gateway"}
        cards = []
        for name in ("card1", "card2", "qemu"):
            device = connected(hawkbit.port)
            write(device, "/etc/token", services.GATEWAY_TOKEN)
            if name != "qemu":
                configure(device, HawkBit=hawkbit.url, DeviceID=name, **login)
                device.run("sync")
                cards.append(device.export(scratch / f"{name}.img"))
        configure(device, HawkBit=f"http://{SERVER}/DEFAULT", DeviceID="qemu", RebootWindow="always", **login)
        assert (ask_now(device)["result"], cards_poll()) == ("nothing-to-do", {"nothing-to-do"})

        good = roll_out("good", deltas(built / "appliance_1.abu", release("2")))
        after_its_reboot(device)
        device.expect_release("2")
        hawkbit.wait_for(f"{good}/deploygroups/2", "running")
        assert cards_poll() == {"reboot-needed"}
        for card in cards:
            cli("commit", "--force", "--disk", card)
        assert cards_poll() == {"done"}
        hawkbit.wait_for(good, "finished")

        bad = roll_out("bad", deltas(scratch / "2.abu", release("3", BROKEN_SERVICE)))
        after_its_reboot(device)
        device.expect_release("2")
        hawkbit.wait_for(bad, "paused")
        assert cards_poll() == {"nothing-to-do"}
        [action] = hawkbit.get("targets/qemu/actions?sort=id:DESC&limit=1")["content"]
        kind, text = hawkbit.history(f"targets/qemu/actions/{action['id']}")[-1]
        assert (kind, "Release 3 was rejected: the health check" in text) == ("error", True), text
