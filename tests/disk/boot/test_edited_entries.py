"""Boot entries that someone has edited with a card reader."""

import pytest

from cards import script
from trees import noise, put

snapshot_only = pytest.mark.strategy("snapshot")


def read(card, number):
    return card.fat("mtype", f"::/loader/entries/abupdate-{number}.conf")


def write(card, number, data):
    card.put_on_esp(f"loader/entries/abupdate-{number}.conf", data)


@snapshot_only
def test_edits_survive_a_commit_in_the_form_that_older_updaters_read(card):
    card.apply(2)
    one, two = read(card, 1), read(card, 2)
    write(card, 1, one.replace(b"title box 1", b"title My box"))
    write(card, 2, (b"# why\n" * 100 + two + b"options debug").replace(b"\n", b"\r\n"))
    assert card.states()["2"] == "staged"
    assert card.boot() == 2
    assert card.commit() == "done"
    assert read(card, 1) == one
    assert read(card, 2).splitlines()[3:] == (two[:-1] + b" debug").splitlines()[3:]
    assert (card.boot(), card.states()) == (2, {"2": "committed", "1": "committed"})
    card.expect_whole()
    card.expect_tidy()


@snapshot_only
def test_the_default_is_the_one_that_systemd_boot_starts(card):
    card.update(2)
    write(card, 2, b"\xef\xbb\xbf" + read(card, 2))  # which hides the sort key
    assert card.status()["default"] == "1"
    assert (card.boot(), card.boot()) == (1, 1)
    assert read(card, 2).startswith(b"sort-key a\n")
    card.update(3)


def test_an_entry_that_cannot_be_understood_is_written_anew(card):
    card.update(2)
    one, two = read(card, 1), read(card, 2)
    write(card, 1, one.decode().encode("utf-16"))
    write(card, 2, noise(1, 400))
    card.commit()
    assert card.states() == {"2": "committed", "1": "committed"}
    assert [read(card, n).splitlines()[2:] for n in (1, 2)] == [data.splitlines()[2:] for data in (one, two)]
    card.expect_whole()

    card.fat("mdel", "::/loader/entries/abupdate-2.conf")
    card.update(3)
    assert card.status()["rollback_to"] == "2"


@snapshot_only
def test_an_entry_of_a_later_format_keeps_its_release_and_blocks_nothing(card):
    card.update(2)
    later = read(card, 1).replace(b"format=1", b"format=2")
    write(card, 1, later)
    card.update(3)
    assert read(card, 1) == later
    card.expect_whole()


def test_the_initrd_demotes_an_edited_entry(tmp_path):
    edited = '# café\r\n#sort-key a\r\nsort-key z\r\n \tsort-key\t"%s" \r\nlinux /a\r\n'
    entry = put(tmp_path, "abupdate-2.conf", (edited % "a").encode())
    put(tmp_path, "abupdate-3.conf", b"sort-key a\r\nsort-key z\r\n")
    assert script("demote", tmp_path, 2, check=False).returncode == 1
    put(tmp_path, "abupdate-1.conf", b"sort-key a\r\n")
    script("demote", tmp_path, 2)
    assert entry.read_bytes() == (edited % "y").encode()
