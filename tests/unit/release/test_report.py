"""The format of a device's report."""

import json
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from abupdate.release import report
from abupdate.release.report import Fallback, Release, Report
from abupdate.signing import keys, ssh

KEY, OTHER = (Ed25519PrivateKey.from_private_bytes(bytes([number]) * 32) for number in (1, 2))
PUBLIC = keys.public_of(KEY)
NAME = report.name_for(PUBLIC)
ONE = Release("1", "a" * 16)
PLAIN = Report(counter=3, device_id="shop-117", compatible="kiosk", running=ONE, default=ONE)
FULL = replace(
    PLAIN,
    trial=Release("2", "b" * 16),
    fallback=Fallback("2", "b" * 16, "health.d/app exited 1", ["Stra\u00dfe\n\x1b[2J"]),
    free={"data": 40},
    fields={"till": "3"},
)


def signed(values, namespace=b"abupdate-report"):
    body = b"abupdate-report 1\n" + json.dumps(values).encode() + b"\n"
    return body + ssh.sign(body, KEY, namespace)


def values_with(**changes):
    return json.loads(report.encode(PLAIN, KEY).splitlines()[1]) | changes


@pytest.mark.parametrize("sent", [PLAIN, FULL])
def test_it_is_read_as_it_was_written_and_always_has_the_same_bytes(sent):
    assert report.decode(NAME, data := report.encode(sent, KEY)) == (PUBLIC, sent)
    assert report.encode(sent, KEY) == data


def test_a_later_field_is_ignored():
    assert report.decode(NAME, signed(values_with(later=[1])))[1] == PLAIN


def test_no_changed_byte_passes():
    data = report.encode(PLAIN, KEY)
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError):
                report.decode(NAME, damaged)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (report.encode(PLAIN, OTHER), "another key"),
        (signed(values_with(), b"file"), "no signature of the right kind"),
        (b"abupdate-report 2\n", "newer abupdate"),
        (b"<html>", "no report"),
        (signed(values_with(later="x" * report.MAX_SIZE)), "too large"),
        (signed([]), "not valid"),
        (signed(values_with(hostname="x" * 301)), "not valid"),
        (signed(values_with(hostname="\ud800")), "not valid"),
        (signed(values_with(counter=-1)), "not valid"),
        (signed(values_with(counter=1.5)), "not valid"),
        (signed(values_with(running=None)), "not valid"),
        (signed(values_with(problems="text")), "not valid"),
        (signed(values_with(fields=dict.fromkeys(map(str, range(17)), ""))), "not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        report.decode(NAME, data)
