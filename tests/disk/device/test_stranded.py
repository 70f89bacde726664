"""Neither an application's files nor the updater's own leftovers stand before an update or a fallback."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import app
import mischief
from abupdate.device.record import history, records
from abupdate.device.userdata import conversion, copying, restore
from abupdate.errors import Error
from abupdate.service import supervisor
from cards import Releases, enter_private_mounts, sh
from trees import noise, put

pytestmark = pytest.mark.strategy("snapshot")


@pytest.fixture(scope="module")
def releases(tmp_path_factory, key):
    def more(number):
        return {**app.DECLARED, "usr/payload": noise(number, 6 << 20 if number in (7, 8) else 1)}

    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key, more)


@pytest.fixture
def url(server, releases):
    return lambda number: f"http://127.0.0.1:{server.server_port}{server.offer(releases.bundle(number))}"


def expect_sound(card, number):
    assert (card.boot(), card.status()["warnings"]) == (number, [])


def test_a_first_boot_has_its_reserves_before_the_applications_start(cards):
    (card := cards()).start()
    supervisor.start(card.access("supervisor"))
    assert (card.run / "data/reserve").stat().st_size >= 4 << 20
    assert (card.run / "state/reserve").stat().st_size == 8 << 20


def test_odd_files_in_and_beside_a_declared_folder_survive_a_fallback_and_a_commit(card):
    app.start(card.root, 1, "old")
    folders = [card.root / "var/lib/app", card.root / "var/lib"]
    for folder in folders:
        for oddity in mischief.ODDITIES:
            oddity(folder)
    sh("chattr", "+i", card.root / "var/lib", card.root / "root")
    for number, end in ((2, card.fail), (3, card.commit), (4, card.commit)):
        card.apply(number)
        expect_sound(card, number)
        app.start(card.root, number, str(number))
        end()
        expect_sound(card, number if number > 2 else 1)
        for folder in folders:
            mischief.expect_oddities(folder)
    assert app.start(card.root, 4) == ["old", "3", "4"]
    assert [path.name for path in card.run.glob("data/kept/*")] == ["3-4"]
    assert b"i" in sh("lsattr", "-d", card.root / "var/lib").stdout.split()[0]


def test_a_folder_with_too_many_files_to_clone_is_copied_as_exactly(card, monkeypatch):
    monkeypatch.setattr(copying, "_MOST_CLONES", 2)
    data = card.run / "data"
    (data / "var/lib/app").mkdir(parents=True)
    for oddity in mischief.ODDITIES:
        oddity(data / "var/lib/app")
        oddity(data / "var")
    copying.copy(data / "var/lib/app", data / "copy")
    assert sorted(os.listdir(data / "copy")) == sorted(os.listdir(data / "var/lib/app"))
    mischief.expect_oddities(data / "copy")
    mischief.expect_oddities(data / "var")


def test_saving_a_folder_leaves_the_rest_of_var_alone(card):
    app.start(card.root, 1, "old")
    card.apply(2)
    expect_sound(card, 2)
    listed = sh("btrfs", "subvolume", "list", "-q", "-u", card.run / "data").stdout.decode().splitlines()
    [var] = (line.split()[-3] for line in listed if line.endswith(" path var"))
    assert not [line for line in listed if f"parent_uuid {var}" in line]
    assert [line for line in listed if line.endswith("trials/2/before/var/lib/app")]


@pytest.mark.parametrize("where", ["var/spool", pytest.param("var/lib/app", marks=pytest.mark.full)])
def test_a_trial_that_fills_the_metadata_falls_back_and_the_next_release_arrives(card, url, where):
    app.start(card.root, 1, "old")
    card.apply(2)
    card.boot()
    app.start(card.root, 2, "trial")
    assert mischief.fill_with_tiny_files(card.root / where) > 1000
    card.fail()
    expect_sound(card, 1)
    assert os.listdir(card.root / "var/lib/app") == ["app.db"]
    mischief.fill_with_tiny_files(card.root / "var/more")

    card.apply(url(7))
    expect_sound(card, 7)
    mischief.fill_with_tiny_files(card.root / "var/more")
    card.commit()
    expect_sound(card, 7)
    assert app.notes(card.root) == (1, ["old"])


@pytest.mark.full
def test_a_folder_that_a_failed_trial_made_and_filled_is_set_aside(card):
    card.apply(2)
    card.boot()
    for number in range(10_000):  # more than the reserve has room for
        put(card.root, f"var/lib/app/early-{number}", bytes(1500))
    mischief.fill_with_tiny_files(card.root / "var/lib/app")
    count = len(os.listdir(card.root / "var/lib/app"))
    card.fail()
    expect_sound(card, 1)
    assert not (card.root / "var/lib/app").exists()
    assert len(os.listdir(card.run / "data/set-aside/data-1/after/var/lib/app")) == count


@pytest.mark.full
def test_an_ordinary_boot_finds_room_though_the_metadata_is_full(card):
    assert mischief.fill_with_tiny_files(card.root / "var/spool") > 1000
    expect_sound(card, 1)
    assert not os.statvfs(card.root / "etc").f_flag & os.ST_RDONLY


def crowd(card):
    """Leaves more files in a declared folder than the reserve has room to list again. Returns their names."""
    app.start(card.root, 1, "old")
    for number in range(10_000):
        put(card.root, f"var/lib/app/early-{number}", bytes(1500))
    mischief.fill_with_tiny_files(card.root / "var/lib/app")
    return sorted(os.listdir(card.root / "var/lib/app"))


@pytest.mark.full
def test_a_folder_that_fills_the_partition_is_saved_all_the_same(card):
    names = crowd(card)
    card.apply(2)
    expect_sound(card, 2)
    (card.root / "var/lib/app/app.db").unlink()
    card.fail()
    expect_sound(card, 1)
    assert (sorted(os.listdir(card.root / "var/lib/app")), app.notes(card.root)) == (names, (1, ["old"]))


def test_the_move_of_a_folder_into_a_subvolume_is_exact_and_is_finished_after_a_power_cut(card, monkeypatch):
    def cut(folder):
        (folder / "app.db").rename(folder.parent / "app.db")
        raise KeyboardInterrupt

    app.start(card.root, 1, "old")
    folder, store = card.root / "var/lib/app", records.Records(card.run / "data")
    for oddity in mischief.ODDITIES:
        oddity(folder)
    put(folder, "lib/app/namesake", "stays")
    os.chown(folder, 990, 991)
    folder.chmod(0o2750)
    store.trials.mkdir(exist_ok=True)
    monkeypatch.setattr(copying, "empty_into_parent", cut)
    with pytest.raises(KeyboardInterrupt):
        conversion.convert(store, Path("var/lib/app"))
    with pytest.raises(Error, match="has format 2"):  # which keeps earlier releases off the partition
        records.read_about(store.trials / "0")

    expect_sound(card, 1)
    mischief.expect_oddities(folder)
    status = folder.stat()
    assert (status.st_ino, status.st_uid, status.st_gid, status.st_mode & 0o7777) == (256, 990, 991, 0o2750)
    assert (app.notes(card.root), (folder / "lib/app/namesake").read_text()) == ((1, ["old"]), "stays")
    assert os.listdir(store.trials) == []


def test_a_folder_that_cannot_be_saved_at_all_is_read_only_in_the_trial(card):
    app.start(card.root, 1, "old")
    # The initrd's step, on a disk that has no room for any copy of this one folder.
    real = copying.copy

    def copy(source, target):
        if source.match("var/lib/app"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target)

    card.this_boot.reset_on_failure()
    with mock.patch.object(copying, "copy", copy):
        restore.restore_and_save(card.this_boot)
    assert (card.run / "read-only-folders").read_text() == "var/lib/app\n"
    assert "no room to save /var/lib/app" in card.this_boot.warnings()["trial-data"]
    assert Path("var/lib/app") not in records.read_about(card.run / "data/trials/1").folders


def fail_with(card, number, size):
    card.apply(number)
    card.boot()
    with put(card.root, "var/lib/app/huge", "").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, size)
    card.fail()
    card.boot()


def set_aside(card):
    return [item["version"] for item in card.status()["set_aside"]]


def test_failed_trials_give_their_room_to_a_trial_oldest_first_and_nothing_else_does(card):
    card.configure(DownloadReserve=0)
    app.start(card.root, 1, "old")
    card.update(2)
    card.rollback(with_data=True)
    card.boot()
    for number, size in ((3, 1 << 20), (4, 40 << 20), (5, 1 << 20)):
        fail_with(card, number, size)
    (card.run / "data/set-aside/data-2/failed-trial").unlink()  # as earlier releases have left theirs
    assert set_aside(card) == ["2", "3", "4", "5"]
    card.apply(6)
    mischief.fill_with_one_file(card.root / "var/full")
    expect_sound(card, 6)
    assert set_aside(card) == ["2", "3", "5"]
    put(card.root, "var/lib/app/migrated", noise("new", 20 << 20))
    card.commit()
    mischief.fill_with_one_file(card.root / "var/full")
    card.update(9)
    assert set_aside(card) == ["2", "3"]


def test_a_failed_trial_gives_its_room_to_a_download(card, url):
    card.configure(DownloadReserve=0)
    fail_with(card, 2, 40 << 20)
    mischief.fill_with_one_file(card.root / "var/full")
    assert card.apply(url(7), download_only=True) == "update-available"
    assert set_aside(card) == []


def test_the_reserve_returns_though_var_stays_full(card, url, capsys):
    size = (card.run / "data/reserve").stat().st_size
    for number in (7, 8):
        mischief.fill_with_one_file(card.root / "var/full")
        assert card.apply(url(number), download_only=True) == "update-available"
        card.apply(url(number))
        mischief.fill_with_one_file(card.root / "var/full")
        expect_sound(card, number)
        mischief.fill_with_one_file(card.root / "var/full")
        card.commit()
        assert (card.run / "data/reserve").stat().st_size > size - (9 << 20)
    assert "fetched as it is written" not in capsys.readouterr().err


def test_without_any_room_a_release_is_fetched_as_it_is_written(card, url):
    card.configure(DownloadReserve=0)
    card.boot()
    mischief.fill_with_one_file(card.root / "var/full")
    with pytest.raises(Error, match="too little space on the data partition"):
        card.apply(url(7), download_only=True)
    assert card.apply(url(7)) == "reboot-needed"
    card.expect_whole()
    mischief.fill_with_one_file(card.root / "var/full")
    expect_sound(card, 7)


def test_an_application_that_fills_the_state_partition_stops_no_update(card):
    for step in (lambda: card.apply(2), card.boot, card.commit):
        mischief.fill_with_tiny_files(card.run / "state/app")
        step()
    assert card.states() == {"2": "committed", "1": "committed"}


@pytest.mark.strategy("seed")
def test_no_number_is_given_out_twice(card):
    app.start(card.root, 1)
    card.update(2)
    card.rollback(keep_data=True)
    card.boot()
    card.apply(3)
    card.unstage()
    card.update(4)
    assert [release["install"] for release in card.status()["releases"]] == [4, 1]


def test_leftovers_warn_at_most(card):
    app.start(card.root, 1, "old")
    for name in ("trials/2.bak/x", "trials/9", "restore/x", "trash", "downloads/x", "set-aside/a-b"):
        put(card.run / "data", name, "")
    card.apply(2)
    put(card.run, "data/kept/1-2/about.json", "{")
    expect_sound(card, 2)
    card.commit()
    assert (card.run / "data/kept/1-2/before/var/lib/app/app.db").exists()
    expect_sound(card, 2)


def commit_unwritably(card):
    app.start(card.root, 1, "old")
    card.apply(2)
    card.boot()
    app.start(card.root, 2, "new")
    put(card.root, "etc/mine", "new")
    sh("mount", "-o", "remount,bind,ro", card.run / "data")
    assert card.commit() == "done"
    assert any("Read-only" in warning for warning in card.status()["warnings"])


def test_a_commit_that_cannot_file_its_record_stands_whatever_the_history_says(card):
    commit_unwritably(card)
    with card.device() as device:
        history.record(device.state, history.Event.BOOT_SET, device.running)
        device.save_state()
    card.apply(3)
    expect_sound(card, 3)
    assert (app.start(card.root, 3), (card.root / "etc/mine").read_text()) == (["old", "new"], "new")
    assert (set_aside(card), [path.name for path in card.run.glob("data/kept/*")]) == ([], ["1-2"])


def test_nor_does_a_rollback_take_such_a_commit_for_a_failed_trial(card):
    commit_unwritably(card)
    card.rollback(keep_data=True)
    expect_sound(card, 1)
    assert (app.notes(card.root), (card.root / "etc/mine").read_text()) == ((2, ["old", "new"]), "new")
    assert (set_aside(card), list(card.run.glob("data/set-aside/*/failed-trial"))) == (["2"], [])


def test_older_releases_are_removed_down_to_the_default_and_its_fallback(card):
    card.configure(Keep=5)
    for number in (3, 6):
        card.update(number)
    with card.device() as device:
        free = device.loader.entries.space(device.manifest(device.running))[1]
    card.put_on_esp("filler", bytes(free - 400_000))
    assert card.apply(9, dry_run=True) == "update-available"
    card.apply(9)
    assert card.states() == {"6": "committed", "3": "committed", "9": "staged"}

    card.unstage()
    card.put_on_esp("more", bytes(500_000))
    with pytest.raises(Error, match="too little space on the boot partition"):
        card.apply(9)
    assert card.states() == {"6": "committed", "3": "committed"}


def test_what_is_set_aside_can_be_bounded(card):
    card.configure(KeepSetAside=1)
    for number in (2, 3, 4):
        card.apply(number)
        card.boot()
        app.start(card.root, number)
        shutil.copy(card.root / "etc/shipped.conf", card.root / "etc/mine")
        card.fail()
        card.boot()
    listed = [(item["name"], item["version"]) for item in card.status()["set_aside"]]
    assert listed == [("data-3", "4"), ("etc-3", "4")]


def test_a_second_trial_of_a_deployment_keeps_the_data_from_before_its_first(card):
    store = records.Records(card.run / "data")
    for note in ("before the migration", "after it"):
        records.write_about(put(store.trials, "2/note", note).parent, records.About("2", []))
        store.commit(1, 2)
    assert [(kept.path / "note").read_text() for kept in store.kept()] == ["before the migration"]
    assert not store.open_trials()
