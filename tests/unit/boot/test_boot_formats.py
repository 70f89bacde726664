"""Entries, U-Boot's variables and environment, the state file, and the order of versions."""

import itertools
import struct
import uuid
import zlib

import pytest

from abupdate.boot import entries, variables
from abupdate.boot.deployment import Deployment
from abupdate.boot.entries import BootEntry
from abupdate.errors import Error
from abupdate.release.version import compare

ENTRY = BootEntry(Deployment(7, "box", "1.0+a", "ab" * 32, "system"), 0, "k", "i", "x " * 700 + "y")


def test_a_commit_changes_only_the_first_sector_and_not_the_length():
    before, after = ENTRY.encode(), ENTRY.committed(rank=12345).encode()
    assert before[:512] != after[:512]
    assert before[512:] == after[512:]
    assert len(before) == len(after)


def test_only_a_whole_entry_under_its_own_name_counts():
    data = ENTRY.encode()
    assert entries.decode("abupdate-7.conf", data) == ENTRY
    assert entries.decode("abupdate-8.conf", data) is None
    assert not any(entries.decode("abupdate-7.conf", data[:length]) for length in range(len(data)))


@pytest.mark.parametrize("entry", [ENTRY, ENTRY.committed(rank=3)])
@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"# caf\xe9\n\n" + data.replace(b"\n", b" \t\n  "),
        lambda data: data.replace(b"linux /k", b'linux\t"\\k"').replace(b"initrd /", b"initrd "),
        lambda data: b"".join(reversed(data.splitlines(keepends=True))),
        lambda data: data.replace(b"\noptions x", b" x"),
        lambda data: b"\xef\xbb\xbf" + data,
    ],
)
def test_an_entry_is_read_as_systemd_boot_reads_it(entry, edit):
    assert entries.decode(entry.name, edit(entry.encode())) == entry


def test_what_was_added_to_an_entry_is_kept():
    edited = entries.decode(ENTRY.name, ENTRY.encode() + b'initrd /more\noptions a="b  c"')
    assert edited == ENTRY._replace(arguments=f'{ENTRY.arguments} a="b  c"', added=(("initrd", "/more"),))
    assert entries.decode(ENTRY.name, edited.encode()) == edited
    assert edited.files == {"k", "i", "more"}


def test_an_entry_of_a_later_format_is_not_taken_for_garbage():
    with pytest.raises(Error, match="format 2"):
        entries.decode(ENTRY.name, ENTRY.encode().replace(b"format=1", b"format=2"))


def test_kernel_arguments_stay_on_their_line():
    assert entries.kernel_arguments(b"# why\nquiet\r\nlinux /evil\n") == "gpt panic=5 quiet linux /evil"


@pytest.mark.parametrize(
    "text", [b"abupdate.trial=0", b'"abupdate.install=1"', b"a\0b", b"\xff", b"x" * 1501]
)
def test_unsafe_kernel_arguments_are_refused(text):
    with pytest.raises(Error, match="cmdline"):
        entries.kernel_arguments(text)


def variable_file(*triples):
    body = b""
    for vendor, name, data in triples:
        body += struct.pack("<IIQ", len(data), 7, 0) + uuid.UUID(vendor).bytes_le
        body += name.encode("utf-16-le") + b"\0\0" + data
        body = body.ljust((len(body) + 7) // 8 * 8, b"\0")
    return bytes(8) + b"UbEfiVa\1" + struct.pack("<II", 24 + len(body), zlib.crc32(body)) + body


def test_arming_and_disarming_keep_the_variables_of_uboot():
    own = ("8be4df61-93ca-11d2-aa0d-00e098032b8c", "PlatformLang", b"en-US\0")
    one_shot = ("4a67b082-0a4c-41cf-b6c7-440b29bb8c4f", "LoaderEntryOneShot", "e.conf\0".encode("utf-16-le"))
    armed = variables.with_one_shot(variable_file(own), "e.conf")
    assert armed == variable_file(own, one_shot)
    assert variables.one_shot(variable_file(one_shot, own)) == "e.conf"
    assert variables.with_one_shot(armed, None) == variable_file(own)


def test_a_damaged_variable_file_arms_nothing():
    armed = variables.with_one_shot(b"", "e.conf")
    for at in range(len(armed)):
        assert variables.one_shot(armed[:at] + bytes([armed[at] ^ 1]) + armed[at + 1 :]) is None
        assert variables.one_shot(armed[:at]) is None


def test_the_order_of_versions():
    rising = ["1~rc1", "1", "1-1", "1^post", "1.a", "1.0", "1.2", "1.10", "1a", "2", "10"]
    for older, newer in itertools.combinations(rising, 2):
        assert compare(older, newer) < 0 < compare(newer, older)
    assert compare("1.02", "1.2") == 0
