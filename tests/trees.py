"""Making trees, and comparing them by means that share no code with the product."""

import hashlib
import os
import random
import stat
import struct
from collections import Counter
from contextlib import contextmanager
from functools import cache

from abupdate.encode import pack
from abupdate.encode.writer import write_delta
from abupdate.release.bundle import open_bundle
from abupdate.release.opening import reader_of

# Version 2 of the capability record, with cap_net_raw; and an ACL that lets user 1234 read.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry) for entry in [(1, 7, -1), (2, 4, 1234), (4, 5, -1), (16, 5, -1), (32, 0, -1)]
)


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def put(tree, name, content, mode=0o644):
    path = tree / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)
    return path


def picture(tree):
    """Every attribute of every path."""
    root = os.fsencode(tree)
    paths = [root]
    for folder, folders, files in os.walk(root):
        paths += [os.path.join(folder, name) for name in folders + files]
    result, first_names = {}, {}
    for path in sorted(paths):
        status = os.lstat(path)
        name = os.path.relpath(path, root)
        content = None
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        result[name] = {
            "mode": stat.filemode(status.st_mode),
            "owner": (status.st_uid, status.st_gid),
            "mtime": status.st_mtime_ns,
            "device": status.st_rdev,
            "content": content,
            "xattrs": {
                key: os.getxattr(path, key, follow_symlinks=False)
                for key in os.listxattr(path, follow_symlinks=False)
            },
            "inode": first_names.setdefault((status.st_dev, status.st_ino), name),
            "links": None if stat.S_ISDIR(status.st_mode) else status.st_nlink,
        }
    return result


@cache
def built_picture(tree):
    """Of a tree that never changes. Links from other trees to its files do not count."""
    result = picture(tree)
    names = Counter(path["inode"] for path in result.values())
    return {name: {**path, "links": path["links"] and names[path["inode"]]} for name, path in result.items()}


def bundle_of(tree, path, key, *, version="1", compatible="box"):
    pack.write_bundle(tree, pack.describe(tree, version=version, compatible=compatible), path, [key])
    return path


def delta_of(old, new, path, key):
    """Leaves old.abu and new.abu beside it."""
    first = bundle_of(old, path.with_name("old.abu"), key)
    write_delta(first, bundle_of(new, path.with_name("new.abu"), key, version="2"), path, [key])
    return path


@contextmanager
def opened(path):
    with open_bundle(str(path), None) as bundle:
        yield reader_of(bundle)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
