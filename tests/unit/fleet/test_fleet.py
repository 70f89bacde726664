"""`abupdate fleet`, on a folder of reports."""

import csv
import io
import json
import os
import shutil
import time
from dataclasses import replace

import pytest

import fleets
from abupdate.cli import fleet as verb
from abupdate.cli.parser import make_parser
from abupdate.errors import Code, Error
from abupdate.fleet import place, roll
from abupdate.fleet.overview import telling_line
from abupdate.fleet.survey import Inputs, survey
from abupdate.release import report
from abupdate.signing import ssh
from fleets import DAY, HOUR, Reporter, fallen_from, release


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "reports").mkdir()
    return path


class Fleet:
    """In this process, which saves most of the time."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys, self.options = folder, capsys, []

    def enrol(self, *names):
        reporters = [Reporter(self.folder, name) for name in names]
        self.options = ["--ledger", fleets.ledger(self.folder.parent / "ledger", reporters)]
        return reporters

    def text(self, *arguments):
        words = ["fleet", "--reports", self.folder, *self.options, *arguments]
        verb.fleet(make_parser().parse_args(list(map(str, words))))
        out, self.said = self._capsys.readouterr()
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def states(self, *arguments):
        return {device["device_id"]: device["state"] for device in self.json(*arguments)["devices"]}

    def of(self, *reporters):
        """The state of each, and whether it has a vote."""
        found = {device["key"]: (device["state"], device["vote"]) for device in self.json()["devices"]}
        return [found.get(reporter.fingerprint) for reporter in reporters]

    def refusal(self, *arguments):
        with pytest.raises(Error) as caught:
            self.text(*arguments)
        return caught.value


@pytest.fixture
def fleet(folder, capsys):
    return Fleet(folder, capsys)


def test_each_device_has_the_state_that_its_report_calls_for(fleet):
    two = release("2")
    cases = {
        "ok": (30 * HOUR, {}),
        "waiting": (0, {"staged": two, "waiting": "the window"}),
        "on-trial": (HOUR, {"trial": two}),
        "on-trial.uncommitted": (20 * HOUR, {"trial": two, "running": two}),
        "silent-in-trial": (3 * HOUR, {"trial": two}),
        "silent-in-trial.later": (2 * DAY, {"trial": two, "running": two}),
        "silent": (37 * HOUR, {}),
        "unhealthy": (0, {"health": "failed", "problems": ["the check app failed"]}),
        "fell-back": (0, fallen_from("2")),
        "disk-errors": (0, {"disk_errors": 2}),
        "update-failed": (0, {"error": "HTTP 404"}),
        "low-space": (0, {"free": {"system": 50, "data": 5}}),
        "ok.roomy": (0, {"free": {"data": 10}}),
        "warning": (0, {"problems": ["the clock is wrong"]}),
        "warning.renamed": (0, {"device_id": "other"}),
    }
    *reporters, _ = fleet.enrol(*cases, "never-seen")
    for reporter, (ago, facts) in zip(reporters, cases.values(), strict=True):
        reporter.send(ago, **facts)
    for _ in ("read", "remembered"):
        assert fleet.states() == {name: name.partition(".")[0] for name in [*cases, "never-seen"]}
    assert fleet.states("--silent-after", "2d")["silent"] == "ok"

    whole = fleet.json()
    assert (whole["total"], whole["attention"], whole["releases"]) == (16, 11, {"2": 2, "1": 13})
    devices = {device["device_id"]: device for device in whole["devices"]}
    assert devices["ok"]["running"] == "1"
    assert devices["ok"]["last_seen"] == pytest.approx(time.time() - 30 * HOUR, abs=300)
    assert (devices["never-seen"]["running"], devices["never-seen"]["last_seen"]) == (None, None)


def test_a_live_update_and_a_request_are_shown_from_memory_too(fleet):
    [device] = fleet.enrol("a")
    device.send(on="2", booted=release("1"), answers=[report.Answer("0123-1", "logs", "refused", "no")])
    for _ in ("read", "remembered"):
        [shown] = fleet.json()["devices"]
        assert (shown["booted"], shown["requests"][0]["state"]) == ("1", "refused")


def test_it_names_the_devices_whose_backup_is_overdue(fleet):
    now, (good, late, never) = int(time.time()), fleet.enrol("good", "late", "never")
    good.send(backed_up=now - DAY, backup_overdue=now + DAY, backup_error="once")
    late.send(backed_up=now - 3 * DAY, backup_overdue=now - DAY, backup_error="restic failed: 401")
    never.send(backup_overdue=now - DAY)
    assert fleet.states() == {"good": "ok", "late": "backup-overdue", "never": "backup-overdue"}
    assert "its last backup is 3 days old: restic failed: 401" in fleet.text()


def test_an_update_that_waits_too_long_is_stuck_though_the_reason_changes(fleet):
    [device] = fleet.enrol("a")
    for days, why, state in (9, "a hold", "silent"), (1, "the window", "waiting"), (0, "a hook", "stuck"):
        device.send(days * DAY + 10 * bool(days == 1), staged=release("2"), waiting=why)
        assert fleet.states() == {"a": state}
    assert "2 has waited for 9 days: a hook" in fleet.text()
    device.send(on="2", staged=release("3"))
    assert fleet.states() == {"a": "waiting"}


def test_the_index_shows_who_is_stuck_and_who_sees_another(fleet, key, tmp_path):
    idle, done, refused, stale, ahead = fleet.enrol("idle", "done", "refused", "stale", "ahead")
    idle.send()
    done.send(on="2")
    refused.send(rejected=[release("2").id])
    stale.send(on="2", serial=fleets.SERIAL - 1)
    ahead.send(on="2", serial=fleets.SERIAL + 1)
    Reporter(fleet.folder, "beta").send(channel="beta", serial=1)
    options = ["--to", fleets.publish(tmp_path / "site", key, {"1": 100, "2": 100, "3": None}, ago=9 * DAY)]
    expected = {
        "idle": "stuck",
        "done": "ok",
        "refused": "ok",
        "stale": "stale-index",
        "ahead": "stale-index",
    }
    assert fleet.states(*options) == expected | {"beta": "ok"}
    assert fleet.states(*options, "--channel", "stable") == expected
    chart = fleet.json(*options)["rollouts"][0]["releases"]
    assert [(r["version"], r["withdrawn"], r["running"], r["failed"]) for r in chart] == [
        ("3", True, 0, 0),
        ("2", False, 3, 1),
        ("1", False, 2, 0),
    ]
    assert fleet.refusal(*options, "--channel", "stabel").code is Code.NOT_FOUND

    fleets.publish(tmp_path / "site", key, {"1": 100, "2": 100}, ago=HOUR)
    assert fleet.of(idle, stale) == [("ok", True)] * 2
    assert [fleet.states(*options)[name] for name in ("idle", "stale")] == ["ok", "ok"]
    fleets.publish(tmp_path / "site", key, {"1": 100, "2": 0}, ago=9 * DAY)
    assert fleet.states(*options)["idle"] == "ok"


def test_without_the_index_only_devices_with_a_vote_make_another_stale(fleet):
    first, late = fleet.enrol("first", "late")
    late.send()
    Reporter(fleet.folder, "stranger").send(30 * HOUR, serial=9999)
    assert fleet.states()["late"] == "ok"
    first.send(30 * HOUR, serial=2000)
    assert fleet.states()["late"] == "stale-index"


def test_failures_are_grouped_with_the_line_that_says_why(fleet):
    *alike, other = fleet.enrol(*(f"pole-{number}" for number in range(7, 12)))
    for number, device in enumerate(alike):
        device.send(**fallen_from("2", pid=400 + number))
    other.send(**fallen_from("2", reason="it did not boot"))
    assert [len(failure["devices"]) for failure in fleet.json()["failures"]] == [4, 1]
    assert (
        "4 devices fell back from 2: the health check hello failed; failed units: hello.service\n"
        f"  | {fleets.WHY.format(400)}\n  pole-7, pole-8, pole-9 and 1 more\n"
    ) in fleet.text()


@pytest.mark.parametrize(
    ("log", "line"),
    [
        ([], ""),
        (["[ 1.0] systemd[1]: Failed to start a.", ""], "systemd[1]: Failed to start a."),
        (["[ 1.0] a[5]: no config", "[ 1.1] systemd[1]: Failed to start a."], "a[5]: no config"),
        (["a[5]: Traceback:", "a[5]: KeyError: 'port'", "a[5]: bye"], "a[5]: KeyError: 'port'"),
    ],
)
def test_the_telling_line(log, line):
    assert telling_line(log) == line


def test_many_of_one_state_hide_no_other(fleet):
    *silent, full = fleet.enrol(*(f"d{number}" for number in range(13)))
    for device in silent:
        device.send(2 * DAY)
    full.send(free={"data": 0})
    assert "d12" in (text := fleet.text())
    assert "d11" not in text
    assert "and 2 more" in text
    assert "d11" in fleet.text("--all")


def test_a_shop_is_found_by_its_name_and_no_secret_of_the_sheet_is_shown(fleet, tmp_path):
    (sheet := tmp_path / "shops.csv").write_text(
        "DeviceID;#shop;text:app/token:app\r\na;Bäckerei Müller;s3cret\r\nb;Corner shop;s3cret\r\n",
        "utf-8-sig",
    )
    a, b = (Reporter(fleet.folder, name) for name in "ab")
    fleets.ledger(tmp_path / "shops.csv.provisioned", [a.send(**fallen_from("2")), b])
    fleet.options = ["--sheet", sheet]
    assert fleet.states("MULLER", "back") == {"a": "fell-back"}
    assert fleet.states("corner") == {"b": "never-seen"}
    assert "shop:        Bäckerei Müller" in (details := fleet.text("müller"))
    assert fleets.WHY.format(452) in details
    assert fleet.text("s3cret") == "No device matches.\n"
    assert not [option for option in ("--html", "--csv") if "s3cret" in fleet.text(option, "-")]
    with pytest.raises(FileNotFoundError):
        fleet.text("--sheet", "mistyped.csv")

    before = sheet.read_bytes()
    assert fleet.refusal("--csv", sheet).code is Code.ALREADY_EXISTS
    assert sheet.read_bytes() == before
    assert "--sheet" in fleet.refusal("--ledger", sheet).hint


# Whose report is it?


def test_forgery_and_replay_leave_the_last_good_report(fleet):
    [device] = fleet.enrol("a")
    old = device.send().path.read_bytes()
    good = device.send(**fallen_from("2")).path.read_bytes()
    assert fleet.states() == {"a": "fell-back"}
    thief = Reporter(fleet.folder, "a", card=1)
    for data, state in (
        (good.replace(b'"passed"', b'"failed"'), "forged"),
        (report.encode(replace(device.report, counter=99, fallback=None), thief.key), "forged"),
        (b"", "forged"),
        (good + b" " * report.MAX_SIZE, "forged"),
        (old, "replayed"),
        (good.replace(b"report 1", b"report 2"), "fell-back"),
        (good, "fell-back"),
    ):
        device.write(data)
        for _ in ("read", "remembered"):
            [shown] = fleet.json()["devices"]
            assert (shown["state"], shown["fallback"]["version"]) == (state, "2")
    assert len(shown["attention"]) == 1
    device.path.unlink()
    assert fleet.states() == {"a": "silent"}


def test_without_a_memory_junk_is_still_no_report(fleet, tmp_path):
    [device] = fleet.enrol("a")
    device.write(b"junk")
    inputs = Inputs(reports=str(fleet.folder), ledgers=(tmp_path / "ledger",))
    [sighting] = survey(inputs, channel_place=None)
    assert (sighting.enrolled_as, sighting.report, sighting.doubt) == ("a", None, "junk")


def test_a_card_in_another_board_is_not_two_cards(fleet):
    [device] = fleet.enrol("a")
    for board, state in ("one", "ok"), ("two", "ok"), ("", "ok"), ("two", "ok"), ("one", "two-cards"):
        device.send(hardware=board)
        assert fleet.states() == {"a": state}


def test_two_cards_with_one_key_are_doubted_for_a_week_after_the_last_sign(fleet):
    [device] = fleet.enrol("a")
    copy = Reporter(fleet.folder, "a")
    data = device.send(9 * DAY, counter=5).path.read_bytes()
    assert fleet.states() == {"a": "silent"}
    copy.send(8 * DAY, hardware="another")
    assert fleet.states() == {"a": "two-cards"}
    for ago, state in (7 * DAY, "two-cards"), (0, "ok"):
        device.write(data, ago)
        assert fleet.states() == {"a": state}


def test_accepting_a_restored_card_ends_the_doubt(fleet):
    [device] = fleet.enrol("a")
    device.send(counter=9)
    fleet.text()
    device.send(counter=2)
    assert fleet.states() == {"a": "replayed"}
    assert fleet.states("--accept", "a") == {"a": "ok"}


def test_a_replaced_card_is_told_from_a_forgery(fleet):
    old, victim, dead = fleet.enrol("a", "b", "c")
    new, forger, spare = (Reporter(fleet.folder, name, card=1) for name in "abc")
    old.send(HOUR), victim.send(HOUR), dead.send(3 * DAY)
    new.send(), forger.send(hardware="guessed", on="666"), spare.send(hardware="spare")
    assert fleet.of(old, new) == [("old-card", True), ("new-card", False)]
    assert fleet.of(victim, forger) == [("ok", True), ("forged", False)]
    assert fleet.of(dead, spare) == [("silent", True), ("new-card", False)]
    assert "666" not in fleet.json()["releases"]

    fleet.text("--accept-all", "--yes")
    assert not roll.DEFAULT_FILE.exists()
    assert forger.fingerprint in fleet.refusal("--accept", "b").hint
    fleet.text("--accept", "a", "--accept", spare.fingerprint)
    assert fleet.of(old, new, dead, spare) == [("retired", False), ("ok", True)] * 2
    assert fleet.json()["total"] == 3


def test_a_card_that_was_provisioned_again_replaces_the_old_one(fleet, tmp_path):
    old, new = (Reporter(fleet.folder, "a", card=number) for number in (0, 1))
    old.send(HOUR), new.send()
    assert fleet.of(old, new) == [("replaced", False), ("ok", False)]
    fleet.options = ["--ledger", fleets.ledger(tmp_path / "ledger", [new])]
    assert fleet.of(old, new) == [("replaced", False), ("ok", True)]
    fleets.ledger(tmp_path / "ledger", [old, new])
    assert fleet.of(old, new) == [("old-card", True), ("ok", True)]
    old.send(hardware="elsewhere"), new.send()
    shutil.rmtree(tmp_path / "cache")
    assert fleet.of(old, new) == [("same-id", True)] * 2


def test_a_fleet_is_accepted_in_one_go_and_a_lost_device_retired(fleet):
    [listed] = fleet.enrol("listed")
    a, b, odd = (Reporter(fleet.folder, name).send() for name in ("a", "b", "x\naccept y"))
    assert fleet.refusal("--accept-all").code is Code.NOT_CONFIRMED
    assert fleet.of(a, b) == [("ok", False)] * 2
    fleet.text("--accept-all", "--yes")
    assert fleet.of(a, b, odd) == [("ok", True), ("ok", True), ("ok", False)]
    assert fleet.refusal("--accept", odd.fingerprint).code is Code.INVALID_ARGUMENT
    assert fleet.refusal("--accept", "a", "--retire", "a").code is Code.INVALID_ARGUMENT
    assert fleet.refusal("--retire", "nobody").code is Code.NOT_FOUND

    roll.DEFAULT_FILE.write_text(roll.DEFAULT_FILE.read_text() + "# mine\n")
    b.send(9 * DAY)
    fleet.text("--retire", "b", "--retire", "listed", "--retire", odd.fingerprint)
    assert fleet.of(a, b, listed) == [("ok", True), ("retired", False), None]
    assert (fleet.json()["total"], fleet.json()["attention"]) == (1, 0)
    assert "# mine\n" in roll.DEFAULT_FILE.read_text()
    b.send()
    fleet.text("--accept-all", "--yes")
    assert fleet.of(b) == [("retired", False)]
    fleet.text("--accept", "b")
    assert fleet.of(b) == [("ok", True)]
    fleet.text("--accept", "listed")
    assert fleet.of(listed) == [("never-seen", True)]


def test_the_keys_are_read_as_people_save_them(folder, tmp_path):
    a, b, c = (Reporter(folder, name) for name in "abc")
    printed = [{"format": 1, "result": "done", **a.record}, {"result": "error"}, c.record]
    (ledger := tmp_path / "printed.json").write_text(
        "".join(json.dumps(r, indent=2) for r in printed), "utf-16"
    )
    lines = [
        f"Retire\tc  {ssh.public_line(c.public)} # stolen",
        "",
        f'accept "b" {ssh.public_line(b.public)}',
    ]
    lines.append(f"accept c {ssh.public_line(c.public)}")
    (keys := tmp_path / "keys").write_text("\r\n".join(lines), "utf-8-sig")
    assert roll.read([ledger], keys) == roll.Roll({a.public: "a", b.public: "b"}, {c.public: "c"})

    for line in (f"retire c {ssh.public_line(c.public)[:-4]}", f"retired c {ssh.public_line(c.public)}", "c"):
        keys.write_text(f"\n{line}\n")
        with pytest.raises(Error, match="line 2"):
            roll.read([], keys)
    with pytest.raises(FileNotFoundError):
        roll.read([], tmp_path / "mistyped")


# The place, and the memory of it


def test_only_what_has_changed_is_read_again(fleet, monkeypatch, tmp_path):
    a, b = (device.send() for device in fleet.enrol("a", "b"))
    fleet.text()
    read, real = [], place._Folder.read
    monkeypatch.setattr(place._Folder, "read", lambda s, names, n: read.extend(names) or real(s, names, n))
    b.send(on="2")
    assert fleet.json()["releases"] == {"2": 1, "1": 1}
    assert read == [b.path.name]

    [memory] = (tmp_path / "cache").rglob("*.sqlite")
    assert memory.stat().st_mode & 0o077 == 0
    memory.write_bytes(b"damaged" * 1000)
    assert fleet.json()["releases"] == {"2": 1, "1": 1}
    assert "not remembered" in fleet.said
    monkeypatch.setenv("XDG_CACHE_HOME", str(a.path))
    assert fleet.json()["releases"] == {"2": 1, "1": 1}


def test_only_regular_files_are_read(fleet, tmp_path):
    device = Reporter(tmp_path, "a").send()
    (fleet.folder / device.path.name).symlink_to(device.path)
    os.mkfifo(fleet.folder / f"{'0' * 32}.report")
    (fleet.folder / ".upload").touch()
    assert fleet.text().startswith("No report lies in")
    (fleet.folder / os.fsdecode(b"odd\xff")).touch()
    assert fleet.states() == {None: "junk"}
    assert all("odd" in fleet.text(*options) for options in ([], ["--html", "-"]))
    assert "junk" in fleet.text("--csv", "-")


def test_nothing_about_devices_may_lie_in_the_channels_folder(fleet, key, tmp_path):
    site = fleets.publish(tmp_path / "site", key, {"1": 100})
    (site / "a/reports").mkdir(parents=True)
    (tmp_path / "link").symlink_to(site / "a")
    for inside in (site, site / "a/reports", "link/reports"):
        assert fleet.refusal("--reports", inside).code is Code.NOT_ALLOWED
    assert fleet.refusal("--html", site / "fleet.html").code is Code.NOT_ALLOWED
    assert fleet.refusal("--to", tmp_path).code is Code.NOT_ALLOWED
    for reports, to in (
        ("s3://b/box/reports", "s3://b/box/"),
        ("s3://b/reports", "S3://b"),
        ("ssh://me@Host:22/srv/x/../www/r", "sftp://you@host/srv/www"),
        ("rclone://mine/www/r", "rclone://mine/www"),
    ):
        with pytest.raises(Error, match="lies inside"):
            place.check_is_outside(reports, to)
    place.check_is_outside("s3://b/box-reports", "s3://b/box")
    assert "cannot read reports from" in str(fleet.refusal("--reports", "https://127.0.0.1/reports"))


# Text stays text


def test_no_report_reaches_the_terminal_or_a_spreadsheet_as_more_than_text(folder, cli, tmp_path):
    fleets.nasty(folder)
    text = cli("fleet", "--reports", folder, "--all", "--csv", "f.csv", "--html", "f.html").stdout
    assert "\\x1b[2J" in text
    assert text.replace("\n", "").isprintable()
    assert cli("fleet", "gnp", "--reports", folder).stdout.replace("\n", "").isprintable()

    sheet = (tmp_path / "f.csv").read_text("utf-8-sig")
    assert len(rows := list(csv.DictReader(io.StringIO(sheet)))) == len(fleets.NASTY)
    assert f"'{fleets.NASTY[1]}" in [row["device_id"] for row in rows]
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(sheet), delimiter=delimiter) for cell in row]
        assert [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))] == []
    assert (tmp_path / "f.html").read_text().count("</script") == 2
    assert [(tmp_path / name).stat().st_mode & 0o077 for name in ("f.csv", "f.html")] == [0, 0]


def test_each_output_replaces_its_own_file_and_needs_one_of_its_own(fleet):
    Reporter(fleet.folder, "a").send()
    options = [word for name in ("html", "csv", "prometheus", "alert-rules") for word in (f"--{name}", name)]
    assert fleet.text(*options) == fleet.text(*options)
    assert fleet.refusal("--html", "x", "--csv", "./x").code is Code.INVALID_ARGUMENT
    assert fleet.refusal("--csv", "-", "--json").code is Code.INVALID_ARGUMENT
