"""Patches are exact for any input, and small for what compilers do."""

import hashlib
import lzma
import marshal
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abupdate.delta.patch import Copies, Patch, Region, Table
from abupdate.delta.references import Kind
from abupdate.delta.streams import MALFORMED, MAX_DECODED, Reader, Stream, Writer
from abupdate.encode import matching
from abupdate.encode.patching import Patcher
from abupdate.encode.tables import learn
from abupdate.tree.listing import CHUNK_SIZE
from programs import module, program
from trees import noise

NO_TABLES = [learn([]), learn([])]


def stored(old, new):
    writer = Writer()
    writer.patch(Patcher(old, new, *matching.match(old, new, 2), 2).patch(NO_TABLES))
    return writer.encode()


def applied(patch, old):
    chunks = range(-(-patch.size // CHUNK_SIZE))
    return b"".join(patch.chunk(lambda at, size: old[at : at + size], NO_TABLES, n) for n in chunks)


def size_of_patch(old, new):
    block = stored(old, new)
    assert applied(Reader(block).patch(), old) == new
    return len(block)


SAMPLES = [b"", b"x", bytes(5000), noise(1, 3000), b"a line\n" * 999, module(1, 0), module(1, 1)]


@settings(max_examples=400)
@given(st.sampled_from(SAMPLES), st.sampled_from(SAMPLES), st.data())
def test_any_edit_is_patched_exactly(old, new, data):
    """Edits near the ends also garble the headers of the ELF files."""
    for _ in range(data.draw(st.integers(0, 4))):
        at = data.draw(st.integers(0, len(new)) | st.integers(0, 64) | st.integers(-320, -1))
        more = data.draw(st.binary(max_size=9))
        new = new[:at] + more + new[at:][data.draw(st.sampled_from([len(more), len(more), 0, 100])) :]
    old, new = (new, old) if data.draw(st.booleans()) else (old, new)
    assert size_of_patch(old, new or b"?") < len(new) * 1.1 + 200


@pytest.mark.parametrize(
    "wrap", [lambda elf: elf, lambda elf: bytes(110) + elf * 1 + b"trailer", lambda elf: elf[64:]]
)
def test_moved_code_costs_little_more_than_the_edit(wrap):
    """By itself, in an archive, and without headers, as in a kernel's image."""
    old, new = wrap(program()), wrap(program(grown=range(50, 2000, 100)))
    assert np.count_nonzero(np.frombuffer(old[:300_000], "u4") != np.frombuffer(new[:300_000], "u4")) > 20_000
    assert size_of_patch(old, new) < (2_000 if old.startswith(b"\x7fELF") else 50_000)


def test_renumbered_types_cost_little():
    assert size_of_patch(module(1, 0), module(1, 1)) < 500


def test_bytecode_whose_lines_and_names_have_moved_costs_little():
    functions = [f"def f{n}(a):\n    return a.x{n} + a.x{n // 2} + g{n // 3}\n" for n in range(200)]

    def compiled(*lines):
        return b"\xf3\r\r\n\3\0\0\0" + bytes(8) + marshal.dumps(compile("".join(lines), "app.py", "exec"))

    old, new = compiled(*functions), compiled(functions[0], "    new.names = more\n", *functions[1:])
    assert size_of_patch(old, new) < 300


def test_reordered_text_is_found():
    lines = [noise(n, 40).hex().encode() + b"\n" for n in range(5000)]
    assert size_of_patch(b"".join(lines), b"".join(lines[3000:] + lines[100:3000] + [b"new"])) < 150


@given(st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_numbers_survive(numbers):
    writer = Writer()
    writer.numbers(Stream.KEYS, numbers)
    assert Reader(writer.encode()).take(Stream.KEYS, len(numbers)).tolist() == numbers


def test_a_block_cannot_fill_the_memory():
    bomb = lzma.compress(
        bytes(MAX_DECODED + 1), lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 0}]
    )
    with pytest.raises(ValueError, match="more than 12 MiB"):
        Reader(struct.pack("<10I", *[0] * 9, len(bomb)) + bomb)


@settings(max_examples=300)
@given(st.sampled_from(list(Stream)[:8]), st.integers(0, 30), st.binary(min_size=1, max_size=10))
def test_a_nonsensical_patch_fails_in_a_known_way(stream, at, garbage):
    old, new = module(1, 0), module(1, 1) + b"more"
    writer = Writer()
    writer.patch(Patcher(old, new, *matching.match(old, new, 2), 2).patch(NO_TABLES))
    writer.streams[stream][at : at + len(garbage)] = garbage
    try:
        chunk = Reader(writer.encode()).patch().chunk(lambda at, size: old[at : at + size], NO_TABLES, 0)
    except MALFORMED:
        return
    assert len(chunk) <= CHUNK_SIZE


RULES = {
    "ARM64": "4a34303cd3f70d16",
    "BASED": "bf0a2a32a7d4ddcd",
    "HANDLERS": "5be024f7d5e99120",
    "LINES": "1f693b15a1319200",
    "OBJECTS": "eba66000fbf597fe",
    "BTF": "3243362cb3221ae1",
    "FRAMES": "f72ae41e313e0a0f",
    "PLACE": "a1fe5716589a2589",
    "QUALIFIED": "58d9c073b0746e96",
    "RELATIVE": "015c81afed61f2f8",
    "VALUE": "e2d0957763f3690b",
}


@pytest.mark.parametrize("kind", Kind)
def test_the_rules_of_the_format_stay_as_they_are(kind):
    """Published deltas depend on every bit of them. A new rule takes a new kind, and a new codec name."""
    old = program()[:200_000] + module(1, 0) + noise(1, 100_000) + program()[-80_000:]
    if kind.codec > 1:
        old += b"\0\0\0\4\1\2\3\0r\x55\0\0\0\x99\1\0\0s\2\0\0\0\x80\0" * 99
    stride = 1 if kind in (Kind.OBJECTS, Kind.LINES) else 4
    keys = np.array([2**bits + 5 for bits in range(3, 64)], np.uint64)
    table = Table(keys, np.arange(62, dtype=np.uint32) * 4100)
    copies = Copies(np.array([0, 100_000, len(old) - 8]), np.array([0, 8]), b"")
    patch = Patch(
        copies, [Region(kind, 0, len(old), stride, 2, 16, 32)], [table], *np.zeros((2, 0), np.uint32)
    )
    assert applied(patch, old) != copies.guess(lambda at, size: old[at : at + size], 0, patch.size)
    assert hashlib.sha256(applied(patch, old)).hexdigest()[:16] == RULES[kind.name]
