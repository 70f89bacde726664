"""state.json and its copy."""

import errno
import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from abupdate import durable
from abupdate.device.record import state
from abupdate.device.record.state import Failure, State, Store, Trial
from abupdate.errors import Error

OLD, NEW, NEWER = "aa", "bb", "cc"  # keys


class Partitions:
    def __init__(self, folder, monkeypatch):
        self.state, self.data, self.memory = folders = [folder / name for name in ("state", "data", "memory")]
        for made in folders:
            made.mkdir()
        self._monkeypatch = monkeypatch

    def store(self, without=None):
        folder = self.memory if without == "state" else self.state
        return Store(folder, None if without == "data" else self.data, persistent=without != "state")

    @contextmanager
    def changing(self, without=None):
        yield (loaded := (store := self.store(without)).load())
        store.save(loaded)

    @contextmanager
    def failing(self, owner, name, folder, number=errno.EIO, times=99):
        real, left = getattr(owner, name), [None] * times

        def call(path, *arguments, **options):
            if path.parent == folder and left:
                left.pop()
                raise OSError(number, "it failed")
            return real(path, *arguments, **options)

        with self._monkeypatch.context() as patch:
            patch.setattr(owner, name, call)
            yield

    def edit_as_an_older_updater(self, **fields):
        path = self.state / "state.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    def files(self):
        return {path: path.stat().st_ino for path in [*self.state.iterdir(), *self.data.iterdir()]}


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr(durable, "sync_filesystem", lambda path: None)  # it would flush the host's disk
    with (disk := Partitions(tmp_path, monkeypatch)).changing() as stored:
        stored.keys, stored.retired_keys, stored.rejected = [NEW], [OLD], [rejection("2")]
    return disk


def rejection(version):
    return Failure(version, f"id{version}", "why")


def rejected(stored):
    return sorted(failure.version for failure in stored.rejected)


def test_state_survives_with_the_fields_of_a_newer_updater(tmp_path):
    failure = Failure("2", "ab", "why", ["log"], final=False)
    saved = State(
        Trial(2, "ab", 1, failure=failure),
        [Failure("1", "cd", "old")],
        failure,
        ["ab"],
        ["cd"],
        tries_used={"ab": 2},
        channels={"stable": 7},
        action=state.Action(3, ["ef"], "ab", "2", started=True),
        events=[["after-commit", "1"]],
        last_deployment=9,
        history=[state.Transition("2026-01-01T00:00:00Z", "2", "ab", 2, "failed", "why")],
        unknown={"later": [1]},
    )
    Store(tmp_path).save(saved)
    assert Store(tmp_path).load() == saved
    assert json.loads((tmp_path / "state.json").read_text())["later"] == [1]


def test_a_later_format_is_refused(disk):
    disk.edit_as_an_older_updater(format=2)
    with pytest.raises(Error, match="format 2"):
        disk.store().load()


def test_a_save_that_changes_nothing_writes_nothing(disk):
    before = disk.files()
    for without in (None, "state", "data"):
        with disk.changing(without):
            pass
    assert disk.files() == before


def test_a_failed_read_is_tried_again(disk, capsys):
    with disk.failing(Path, "read_bytes", disk.state, times=2):
        assert disk.store("data").load().retired_keys == [OLD]
    assert not capsys.readouterr().err


def test_what_could_not_be_read_is_not_overwritten(disk):
    with disk.failing(Path, "read_bytes", disk.state):
        loaded = (store := disk.store("data")).load()
    loaded.rejected.append(rejection("3"))
    store.save(loaded)
    assert loaded == disk.store().load()
    assert (loaded.retired_keys, rejected(loaded)) == ([OLD], ["2", "3"])


@pytest.mark.parametrize("partition", ["state", "data"])
@pytest.mark.parametrize("damage", ['{"format": 1, "tri', "[]", '{"format": 1, "keys": ["no hex"]}'])
def test_a_damaged_file_is_set_aside_and_rebuilt(disk, partition, damage, capsys):
    good, folder = disk.store().load(), getattr(disk, partition)
    (folder / "state.json").write_text(damage)
    with disk.changing() as loaded:
        assert (folder / "state.json").read_text() == damage
    assert loaded == good == Store(folder).load()
    assert (folder / "state.json.damaged-1").read_text() == damage
    assert f"on the {partition} partition is damaged; the other" in capsys.readouterr().err


def test_with_both_damaged_it_goes_on_and_says_what_it_forgot(disk, capsys):
    for folder in (disk.state, disk.data):
        (folder / "state.json").write_text("damaged")
    with disk.changing() as loaded:
        assert loaded == State()
        loaded.trial = Trial(3, "id3", 1)
    assert "rejections, retired keys and the history are forgotten" in capsys.readouterr().err
    assert disk.store().load() == disk.store("state").load() == loaded
    assert [path.read_text() for path in disk.state.parent.glob("*/*.damaged-1")] == ["damaged"] * 2


def test_a_full_data_partition_blocks_no_save_and_the_next_one_catches_up(disk):
    with disk.failing(durable, "write", disk.data, errno.ENOSPC), disk.changing() as loaded:
        loaded.rejected = []
    assert disk.store().load() == loaded  # as after a power cut between the two writes
    with disk.changing():
        pass
    assert disk.store("state").load() == loaded


def test_the_copy_takes_what_the_state_partition_refuses(disk):
    for tries in (1, 2):
        with disk.failing(durable, "write", disk.state, errno.EROFS), disk.changing() as loaded:
            loaded.trial = Trial(3, "id3", tries)
        assert disk.store().load() == loaded


def test_only_a_change_that_neither_partition_takes_is_an_error(disk):
    (disk.data / "state.json").unlink()
    with disk.failing(durable, "write", disk.state), disk.failing(durable, "write", disk.data):
        with disk.changing():
            pass
        with pytest.raises(OSError, match="it failed"), disk.changing() as loaded:
            loaded.rejected = []


def test_an_older_updaters_changes_count(disk):
    disk.edit_as_an_older_updater(rejected=[], keys=[NEWER])
    assert disk.store().load() == State(keys=[NEWER], retired_keys=[OLD])


def test_what_an_older_updater_forgot_comes_back(disk):
    anew = {"format": 1, "trial": None, "rejected": [vars(rejection("3"))], "fallback": None, "keys": [OLD]}
    (disk.state / "state.json").write_text(json.dumps(anew))
    loaded = disk.store().load()
    assert (loaded.keys, loaded.retired_keys, rejected(loaded)) == ([NEW], [OLD], ["2", "3"])


@pytest.mark.parametrize("order", [("state", "data"), ("data", "state")])
def test_changes_without_one_partition_and_then_without_the_other_all_hold(disk, order):
    with disk.changing(order[0]) as loaded:
        loaded.keys, loaded.retired_keys, loaded.newest_version = [NEWER], [OLD, NEW], "10"
        loaded.rejected, loaded.channels, loaded.last_deployment = [rejection("3")], {"stable": 9}, 5
    with disk.changing(order[1]) as loaded:
        loaded.rejected.append(rejection("4"))
        loaded.trial, loaded.newest_version = Trial(6, "id6", 2), "9"
        loaded.channels, loaded.last_deployment = {"stable": 8, "beta": 1}, 4
    with disk.changing() as loaded:
        pass
    assert loaded == disk.store("state").load() == disk.store("data").load()
    assert (loaded.keys, loaded.retired_keys, rejected(loaded)) == ([NEWER], [OLD, NEW], ["3", "4"])
    assert (loaded.newest_version, loaded.last_deployment, loaded.trial.tries) == ("10", 5, 2)
    assert loaded.channels == {"stable": 9, "beta": 1}


def test_a_copy_is_merged_only_once(disk):
    with disk.changing("state") as loaded:
        loaded.trial = Trial(3, "id3", 1)
    with disk.failing(durable, "write", disk.data), disk.changing() as loaded:
        loaded.trial = None
    assert disk.store().load().trial is None
