"""The listing: one entry for each path of a tree, and the rules that make a listing safe to write."""

import base64
import binascii
import hashlib
import json
import re
import stat
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from abupdate.errors import Code, Error
from abupdate.tree.number_map import NumberMap

CHUNK_SIZE = 256 * 1024
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 128
MAX_PATH = 2048
MAX_FILE_SIZE = 16 * 1024**3
MAX_TREE_SIZE = 64 * 1024**3

ROOT = b"."
SUBVOLUMES_FILE = "usr/lib/abupdate/subvolumes"
FORMATS = {
    "dir": stat.S_IFDIR,
    "file": stat.S_IFREG,
    "symlink": stat.S_IFLNK,
    "char": stat.S_IFCHR,
    "block": stat.S_IFBLK,
    "fifo": stat.S_IFIFO,
    "socket": stat.S_IFSOCK,
}

_JSON = json.JSONDecoder()
# Most lines: a small file, as `encode` writes it. Matching them is three times as quick as decoding the JSON.
_SMALL_FILE = re.compile(
    rb'{"path":"([ !#-\[\]-~]{1,4095})","type":"file",("mode":\d+,"uid":\d+,"gid":\d+,"mtime":\d+),'
    rb'"size":([1-9]\d{0,5}),"sha256":"([0-9a-f]{64})"}\n?'
)
_NO_NAMES = frozenset([b"", b".", b".."])

Xattrs = tuple[tuple[bytes, bytes], ...]


class Entry(NamedTuple):
    """A path. A further name of an inode is a "hardlink", and has nothing but a target."""

    path: bytes
    type: str
    mode: int = 0
    uid: int = 0
    gid: int = 0
    mtime: int = 0  # nanoseconds
    xattrs: Xattrs = ()
    target: bytes = b""
    device: tuple[int, int] = (0, 0)
    size: int = 0
    sha256: bytes = b""
    hashes: bytes = b""  # of each chunk, joined

    def chunks(self, first: int = 0, count: int = MAX_FILE_SIZE) -> Iterator["Chunk"]:
        for index in range(max(0, first), min(first + count, len(self.hashes) // 32)):
            offset = index * CHUNK_SIZE
            yield self.hashes[index * 32 : index * 32 + 32], offset, min(CHUNK_SIZE, self.size - offset)


Chunk = tuple[bytes, int, int]  # hash, offset in the file, size


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def shown(path: bytes) -> str:
    return "/" if path == ROOT else f"/{text(path)}"


def sort_key(path: bytes) -> list[bytes]:
    """Each folder comes just before its contents."""
    return [] if path == ROOT else path.split(b"/")


def find(entries: Sequence[Entry], path: bytes) -> int:
    """Where in a listing that path is, or would be."""
    return bisect_left(entries, sort_key(path), key=lambda entry: sort_key(entry.path))


def at(entries: Sequence[Entry], path: bytes) -> Entry | None:
    number = find(entries, path)
    return next((entry for entry in entries[number : number + 1] if entry.path == path), None)


def beside(old: Iterable[Entry], new: Iterable[Entry]) -> Iterator[tuple[Entry | None, Entry]]:
    """Each entry of one listing, after what an older one has at its path."""
    was = next(rest := iter(old), None)
    for entry in new:
        while was and was.path != entry.path and sort_key(was.path) < sort_key(entry.path):
            was = next(rest, None)
        if was and was.path == entry.path:
            yield was, entry
            was = next(rest, None)
        else:
            yield None, entry


def encode(entry: Entry) -> bytes:
    fields: dict[str, object] = {"path": text(entry.path), "type": entry.type}
    if entry.type != "hardlink":
        fields |= {"mode": entry.mode, "uid": entry.uid, "gid": entry.gid, "mtime": entry.mtime}
    if entry.xattrs:
        fields["xattrs"] = {text(name): base64.b64encode(value).decode() for name, value in entry.xattrs}
    if entry.type in ("symlink", "hardlink"):
        fields["target"] = text(entry.target)
    elif entry.type in ("char", "block"):
        fields["device"] = entry.device
    elif entry.type == "file":
        fields |= {"size": entry.size, "sha256": entry.sha256.hex()}
        if entry.size > CHUNK_SIZE:
            fields["chunks"] = entry.hashes.hex()
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def number(value: object, high: int, low: int = 0) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{str(value)[:40]} is not a number from {low} to {high}")
    return value


def hashes(value: str, count: int = 1) -> bytes:
    result = bytes.fromhex(value)
    if len(result) != 32 * count:
        raise ValueError("a hash has the wrong length")
    return result


def _name(value: str, longest: int = 4095) -> bytes:
    name = value.encode(errors="surrogateescape")
    if not 0 < len(name) <= longest or b"\0" in name:
        raise ValueError(f"{value[:80]!r} is not a valid name")
    return name


def decode(line: bytes) -> Entry:
    if (found := _SMALL_FILE.fullmatch(line)) and (size := int(found[3])) <= CHUNK_SIZE:
        common, sha256 = _of_a_file(found[2]), binascii.unhexlify(found[4])
        return Entry._make((found[1], *common, (), b"", (0, 0), size, sha256, sha256))
    fields = _JSON.decode(line.decode())
    path, kind = _name(fields["path"]), fields["type"]
    if kind == "hardlink":
        return Entry(path, "hardlink", target=_name(fields["target"]))
    if kind not in FORMATS:
        raise ValueError(f"the type {str(kind)[:40]!r} is unknown")
    own: dict[str, Any] = {}
    if kind == "symlink":
        own["target"] = _name(fields["target"])
    elif kind in ("char", "block"):
        major, minor = fields["device"]
        own["device"] = number(major, 2**12 - 1), number(minor, 2**20 - 1)
    elif kind == "file":
        size = own["size"] = number(fields["size"], 2**63)
        own["sha256"] = hashes(fields["sha256"])
        if size > CHUNK_SIZE:
            own["hashes"] = hashes(fields["chunks"], -(-size // CHUNK_SIZE))
        elif size:
            own["hashes"] = own["sha256"]
    if "xattrs" in fields:
        pairs = fields["xattrs"].items()
        own["xattrs"] = tuple(sorted((_name(k, 255), base64.b64decode(v, validate=True)) for k, v in pairs))
    return Entry(path, *_common(kind, fields["mode"], fields["uid"], fields["gid"], fields["mtime"]), **own)


@lru_cache(maxsize=256, typed=True)
def _common(
    kind: str, mode: object, uid: object, gid: object, mtime: object
) -> tuple[str, int, int, int, int]:
    """Cached, so that the many entries that agree in these share their objects."""
    owner = number(uid, 2**32 - 2), number(gid, 2**32 - 2)
    return kind, number(mode, 0o7777), *owner, number(mtime, 2**63 - 1, -(2**63))


@lru_cache(maxsize=256)
def _of_a_file(fields: bytes) -> tuple[str, int, int, int, int]:
    return _common("file", *json.loads(b"{%s}" % fields).values())


def check_limits(path: bytes, size: int) -> None:
    problem = ""
    if len(path) > MAX_PATH:
        problem = f"is longer than {MAX_PATH} bytes"
    elif path.count(b"/") >= MAX_DEPTH:
        problem = f"is more than {MAX_DEPTH} levels deep"
    elif size > MAX_FILE_SIZE:
        problem = f"is larger than {MAX_FILE_SIZE >> 30} GiB"
    if problem:
        raise Error(
            f"{text(path[:120])!r} {problem}", hint="A release cannot hold it.", code=Code.BAD_RELEASE
        )


def validated(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Passes the entries on, and stops at the first that breaks a rule or a limit.

    Every entry lies directly in a folder that was listed before it, and no path comes twice.
    So no path can pass through a symlink, or leave the tree.
    """
    folders, files = NumberMap(), NumberMap()
    previous: list[bytes] = []
    count = total = 0
    for count, entry in enumerate(entries, 1):
        check_limits(entry.path, entry.size)
        parts = sort_key(entry.path)
        problem = ""
        if count == 1:
            if entry.path != ROOT or entry.type != "dir":
                problem = "comes first, where the root folder belongs"
        elif not _NO_NAMES.isdisjoint(parts) or (len(entry.path) > 255 and max(map(len, parts)) > 255):
            problem = "is not a plain relative path"
        elif parts <= previous:
            problem = "is out of order, or listed twice"
        elif (entry.path.rpartition(b"/")[0] or ROOT) not in folders:
            problem = "does not lie in a folder of the release"
        elif entry.type == "hardlink" and entry.target not in files:
            problem = "is a hard link to something other than an earlier file of the release"
        if problem:
            raise Error(
                f"the listing is refused: {text(entry.path[:120])!r} {problem}",
                hint=REMAKE,
                code=Code.BAD_RELEASE,
            )
        if entry.type != "hardlink":
            (folders if entry.type == "dir" else files).add(entry.path)
        previous, total = parts, total + entry.size
        if count > MAX_ENTRIES or total > MAX_TREE_SIZE:
            raise Error(
                f"a release may hold at most {MAX_ENTRIES:,} paths and {MAX_TREE_SIZE >> 30} GiB",
                code=Code.BAD_RELEASE,
            )
        yield entry
    if not count:
        raise Error("the listing is empty", hint=REMAKE, code=Code.BAD_RELEASE)


REMAKE = "Make the bundle again with 'abupdate bundle'."
