"""Backups with the real restic, and a card that replaces another."""

import itertools
import json
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import app
import hosts
import restic
from abupdate.device.backup import repository
from abupdate.errors import Error
from abupdate.factory import card as factory
from abupdate.fleet import roll
from abupdate.service import backup, operations, supervisor
from abupdate.signing import ssh
from cards import CHECKOUT, Card, Releases, in_memory, sh
from kills import killed_at
from trees import noise, picture, put

MUST_RESTORE = CHECKOUT / "mkosi.profiles/backup/mkosi.extra/usr/lib/abupdate/must-restore"
LOGINS = {"pole-7": "the-login-of-7", "pole-8": "the-login-of-8"}


class Box(Card):
    def start(self, **options):
        """With the last step of the initrd."""
        entry = super().start(**options)
        self.is_held_back = not sh("busybox", "sh", MUST_RESTORE, self.run, check=False).returncode
        return entry

    def settle(self):
        if not self.is_held_back:
            return super().settle()
        with suppress(Error):  # a trial has failed
            supervisor.run(self.access("supervisor"))
        return int(self.this_boot.version)

    def back_up(self):
        return backup.now(self.access()).result.value

    def restore(self):
        backup.run_restore(self.access("system"))
        assert self.systemd.rebooting


class Maker:
    def __init__(self, work, key, cli, stack, settings):
        files = {
            **app.DECLARED,
            factory.MARK: "yes",
            "etc/passwd": "root:x:0:0::/:\n",
            "usr/lib/abupdate/backup-data": "/var/recordings\r\n/var/missing\r\n",
            "usr/lib/abupdate/abupdate.conf": "".join(f"{n}={v}\n" for n, v in settings.items()),
        }
        self.work, self._cli, self._stack, self._numbers = work, cli, stack, itertools.count()
        self.releases, self.memory = (
            Releases(work / "releases", key, lambda n: files),
            stack.enter_context(in_memory(work / "cards")),
        )
        self.key = work / "backup-keys/pole-7.key"
        rows = "".join(f"{name},basic:{name}:{word},token-of-{name}\n" for name, word in LOGINS.items())
        self.sheet = put(work, "devices.csv", f"DeviceID,text:backup-login,text:app/token\n{rows}")

    def card(self, *options, status=0):
        card = Box(self.releases.image(self.memory / f"{next(self._numbers)}.img", "snapshot"), self.releases)
        self._stack.callback(card.power_off)
        result = self._cli("provision", "--json", "--disk", card.path, *options, cwd=self.work, status=status)
        card.record = json.loads(result.stdout)
        return card


@pytest.fixture
def makers(releases, tmp_path, key, cli):
    with ExitStack() as stack:
        stack.enter_context(restic.installed())
        yield lambda **settings: Maker(tmp_path, key, cli, stack, {"BackupRateLimit": 0, **settings})


@pytest.fixture
def maker(makers, tmp_path, site):
    with restic.server(tmp_path / "host", LOGINS) as port, site.serve():
        maker = makers(
            BackupTo=f"rest:http://127.0.0.1:{port}", Channel=f"{site.url}/stable", Automatic="check"
        )
        maker.url, maker.repository = f"rest:http://127.0.0.1:{port}", tmp_path / "host/pole-7"
        yield maker


@pytest.fixture
def first(maker):
    card = maker.card("--csv", maker.sheet)
    card.boot()
    app.start(card.root, 1, "old")
    return card


def test_a_card_from_the_shelf_updates_and_then_has_the_data(maker, first, site):
    first.update(2)  # which makes a subvolume of each declared folder
    first.this_boot.mark_healthy()
    app.start(first.root, 2, "new")
    for name in ("var/lib/app/nested", "var/recordings", "var/recordings/day"):
        sh("btrfs", "subvolume", "create", first.root / name) if "/" in name[4:] else (
            first.root / name
        ).mkdir()
        os.chown(put(first.root, f"{name}/file", noise(name, 9000), 0o640), 7, 8)
    put(first.root, "var/cache/other", "in no backup")
    put(first.root, "etc/mine", "a setting")
    (first.root / "etc/shipped.conf").unlink()
    first.systemd.units = ["app.service"]
    assert first.back_up() == "done"
    assert first.systemd.calls == [("freeze", "app.service")]
    assert abs(first.status()["backup"]["time"] - time.time()) < 60
    assert operations.preview_report(first.access())["backed_up"] == first.status()["backup"]["time"]
    assert "abupdate_backup_success 1" in (first.run / "metrics/abupdate.prom").read_text()
    before = {name: picture(first.root / name) for name in ("var/recordings", "var/lib/app/nested")}
    first.power_off()

    restic.alone(maker.repository, maker.key, "restore", "latest", "--target", maker.work / "alone")
    assert app.start(maker.work / "alone", 2) == ["old", "new"]
    assert not (maker.work / "alone/var/cache").exists()

    card = maker.card("--csv", maker.sheet, "--replace", "pole-7")
    keys = roll.read([maker.sheet.with_suffix(".csv.provisioned")], None)
    lines = [[ssh.public_line(key) for key in found] for found in (keys.retired, keys.enrolled)]
    assert lines == [[first.record["ssh_host_key"]], [card.record["ssh_host_key"]]]
    assert (card.boot(), card.is_held_back, card.status()["health"]) == (1, True, "failed")
    assert "abupdate-restore.service" in card.systemd.started
    assert (card.status()["device_id"], (card.run / "state/app/token").read_text()) == (
        "pole-7",
        "token-of-pole-7",
    )
    with pytest.raises(Error, match="has yet to be restored"):
        card.back_up()
    site.publish(maker.releases.bundle(1))
    with pytest.raises(Error, match="from release 2, and nothing newer than 1"):
        card.restore()
    site.publish(maker.releases.bundle(2))
    card.restore()

    assert (card.boot(), card.is_held_back, app.start(card.root, 2)) == (2, False, ["old", "new"])
    card.fail()
    assert (card.boot(), card.is_held_back) == (1, True)
    card.apply(3)
    assert (card.boot(), card.is_held_back, card.commit()) == (3, False, "done")
    assert app.start(card.root, 3) == ["old", "new"]
    assert {name: picture(card.root / name) for name in before} == before
    assert ((card.root / "etc/mine").read_text(), (card.root / "etc/shipped.conf").exists()) == (
        "a setting",
        False,
    )
    card.boot()
    card.back_up()
    assert [found["version"] for found in backup.listed(card.access())] == ["2", "3"]
    card.rollback(keep_data=True)
    assert (card.boot(), card.is_held_back) == (1, True)


def test_a_trial_before_the_restore_does_not_start_the_application(maker, first, site):
    first.update(2)
    first.update(3)
    first.this_boot.mark_healthy()
    app.start(first.root, 3, "new")
    first.back_up()
    first.power_off()
    site.publish(maker.releases.bundle(2), "--required")
    site.publish(maker.releases.bundle(3))

    card = maker.card("--csv", maker.sheet, "--replace", "pole-7")
    card.boot()
    card.configure(AutoCommit="no")
    put(card.root, "etc/abupdate/health.d/app", "#!/bin/sh\nexit 1\n", 0o755)
    card.restore()
    (index := site.folder / "stable.index").rename(away := site.folder / "away")
    assert (card.boot(), card.is_held_back, card.this_boot.resets_on_failure) == (2, True, True)
    assert "could not reach its server" in str(card.status()["warnings"])
    away.rename(index)
    assert (card.boot(), card.is_held_back) == (1, True)

    assert (card.boot(), card.is_held_back, card.systemd.goal) == (2, True, "abupdate-checks.service")
    report = operations.preview_report(card.access())
    assert (report["default"]["version"], report["health"], report["held_back"]) == ("2", "failed", True)
    card.restore()
    assert (card.boot(), card.is_held_back, app.start(card.root, 3)) == (3, False, ["old", "new"])


def test_no_card_can_spoil_the_good_backup(maker, first):
    first.back_up()
    own = {"RESTIC_REST_USERNAME": "pole-7", "RESTIC_REST_PASSWORD": LOGINS["pole-7"]}
    restic.alone(f"{maker.url}/pole-7/", maker.key, "forget", "latest", check=False, **own)
    assert "401" in restic.alone(f"{maker.url}/pole-8/", maker.key, "init", check=False, **own).stderr

    login = put(maker.work, "login", f"basic:pole-7:{LOGINS['pole-7']}\r\n")
    assert "need a login" in maker.card("--id", "pole-7", status=1).record["error"]
    assert (
        "without which"
        in maker.card("--replace", "pole-9", f"--file=backup-login={login}", status=1).record["error"]
    )
    blank = maker.card("--id", "pole-7", f"--file=backup-login={login}")
    blank.boot()
    with pytest.raises(Error, match="backups of another card"):
        blank.back_up()
    assert "another card" in blank.status()["backup"]["error"]
    backup.cancel_restore(blank.access())
    blank.back_up()
    restic.alone(maker.repository, maker.key, "forget", "--keep-last=1", "--group-by=host")
    assert len(backup.listed(blank.access())) == 2


def test_it_waits_for_its_time_for_a_trial_and_for_an_update(first, monkeypatch):
    def count():
        backup.run(first.access("timer"))
        return len(backup.listed(first.access()))

    first.apply(2)
    first.boot()
    assert count() == 0
    first.commit()
    first.boot()
    assert (count(), count()) == (1, 1)

    asked = []
    with (
        first.device(write=False) as device,
        repository.opened(device, lambda: asked.append(1) or len(asked) < 4) as place,
    ):
        place.restic("backup", "--stdin-from-command", "--", "sh", "-c", "sleep 1; echo done")
    assert len(asked) > 4, "it has ended while it had to stand still"


def test_a_backup_that_lacks_a_file_is_not_the_one_to_restore(first):
    first.back_up()
    put(first.root, "var/recordings/rotten", content := noise("rotten", 70_000))
    first.rot(content, "data")
    first.boot()
    app.start(first.root, 1, "later")
    with pytest.raises(Error, match="restic failed"):
        first.back_up()
    assert [found["whole"] for found in backup.listed(first.access())] == [True, False]

    put(first.root, "etc/mine", "later")
    assert backup.restore_now(first.access()).result.value == "reboot-needed"
    assert (first.boot(), first.is_held_back, app.start(first.root, 1)) == (1, False, ["old"])
    aside = {
        item["name"]: Path(item["path"]).relative_to("/run/abupdate") for item in first.status()["set_aside"]
    }
    assert app.start(first.run / aside["data-1"], 1) == ["old", "later"]
    assert (first.run / aside["etc-1"] / "mine").exists() and not (first.root / "etc/mine").exists()


@pytest.mark.full
def test_a_restore_that_is_cut_off_at_any_step_is_only_delayed(maker, first):
    put(first.root, "etc/mine", "a setting")
    first.back_up()
    first.power_off()
    for step in itertools.count():
        card = maker.card("--csv", maker.sheet, "--replace", "pole-7")
        card.boot()
        was_killed = killed_at(step, card.restore)
        card.boot()
        if card.is_held_back:
            card.restore()
            card.boot()
        assert (card.is_held_back, app.start(card.root, 1)) == (False, ["old"])
        assert (card.root / "etc/mine").read_text() == "a setting"
        card.power_off()
        card.path.unlink()
        if not was_killed:
            break
    assert step > 10


def round_trip(maker, *options, prepare=lambda card: None):
    for replaces in (False, True):
        card = maker.card("--replace" if replaces else "--id", "pole-7", *options)
        card.boot()
        prepare(card)
        if replaces:
            card.restore()
            card.boot()
            assert app.start(card.root, 1) == ["old"]
        else:
            app.start(card.root, 1, "old")
            card.back_up()
        card.power_off()


def test_s3(makers, tmp_path):
    with hosts.s3(tmp_path / "s3") as (bucket, client):
        maker = makers(BackupTo=f"s3:{client['AWS_ENDPOINT_URL']}/{bucket.name}/backups/")
        round_trip(maker, f"--file=backup-login={put(tmp_path, 'login', f's3:maker:{hosts.SECRET}')}")
    assert (bucket / "backups/pole-7/config").exists()


def test_sftp(makers, tmp_path):
    with hosts.sshd(tmp_path / "ssh") as (url, _):
        Path("/usr/local/sbin/ssh").symlink_to(tmp_path / "ssh/bin/ssh")  # it knows the host's key
        maker = makers(BackupTo=f"sftp{url[3:]}/{tmp_path}/backups")
        round_trip(maker, prepare=lambda card: put(tmp_path, "ssh/user.pub", card.record["ssh_host_key"]))
    assert (tmp_path / "backups/pole-7/config").exists()


def test_a_usb_disk(makers, tmp_path):
    label, disk = f"b{os.urandom(4).hex()}", put(tmp_path, "disk.img", "")
    os.truncate(disk, 64 << 20)
    sh("mkfs.ext4", "-q", "-L", label, disk)
    loop = sh("losetup", "--find", "--show", disk).stdout.decode().strip()
    try:
        round_trip(makers(BackupTo=f"usb:{label}"))
    finally:
        sh("losetup", "--detach", loop)
