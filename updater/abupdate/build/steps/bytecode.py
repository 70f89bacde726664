"""Making Python's bytecode depend on its source's content, since the build changes every file's date."""

import _imp
import struct
from pathlib import Path

_HEADER = struct.Struct("<4sI8s")  # PEP 552: the version, flags, and what is known of the source
_HASHED, _CHECKED = 1, 2
_PYTHON_3_11 = 3495  # earlier versions have another hash


def untie_from_dates(tree: Path) -> None:
    """Bytecode that does not match its source is removed. Python would ignore it, or worse, run it."""
    for path in tree.rglob("__pycache__/*.pyc"):
        source = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
        if path.is_symlink() or source.is_symlink() or not (path.is_file() and source.is_file()):
            continue
        with path.open("r+b") as file:
            magic, flags, known = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
            if int.from_bytes(magic[:2], "little") < _PYTHON_3_11 or flags & _CHECKED:
                continue
            hashed = _imp.source_hash(int.from_bytes(magic, "little"), source.read_bytes())
            status = source.stat()
            dated = struct.pack("<II", int(status.st_mtime) % 2**32, status.st_size % 2**32)
            if known != (hashed if flags & _HASHED else dated):
                path.unlink()
            elif not flags & _HASHED:
                file.seek(0)
                file.write(_HEADER.pack(magic, _HASHED | _CHECKED, hashed))
