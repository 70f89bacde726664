"""U-Boot's file of EFI variables, in the format that the EBBR specification gives."""

import struct
import zlib
from typing import NamedTuple

FILE = "ubootefi.var"

_HEADER = struct.Struct("<8x8sII")  # magic and revision, length, CRC-32 of the variables
_MAGIC = b"UbEfiVa\1"
_VARIABLE = struct.Struct("<IIQ16s")  # size of the data, attributes, time, vendor
_PERSISTENT = 7  # non-volatile, and visible before and after the kernel starts
_SYSTEMD = bytes.fromhex("82b0674a4c0acf41b6c7440b29bb8c4f")
_ONE_SHOT = "LoaderEntryOneShot\0".encode("utf-16-le")
_GLOBAL = bytes.fromhex("61dfe48bca93d211aa0d00e098032b8c")
_BOOT_NEXT = "BootNext\0".encode("utf-16-le")
_OPTION, _OPTION_NUMBER = "BootAB00\0".encode("utf-16-le"), struct.pack("<H", 0xAB00)
_LABEL = "tryboot\0".encode("utf-16-le")


class _Variable(NamedTuple):
    vendor: bytes
    name: bytes
    data: bytes
    attributes: int = _PERSISTENT
    time: int = 0


def _decode(file: bytes) -> list[_Variable]:
    """Like U-Boot, this finds no variables in a damaged file."""
    body = file[_HEADER.size :]
    if file[: _HEADER.size] != _HEADER.pack(_MAGIC, len(file), zlib.crc32(body)):
        return []
    variables = []
    at = 0
    while at + _VARIABLE.size < len(body):
        size, attributes, time, vendor = _VARIABLE.unpack_from(body, at)
        start = end = at + _VARIABLE.size
        while body[end : end + 2].strip(b"\0"):
            end += 2
        end += 2
        variables.append(_Variable(vendor, body[start:end], body[end : end + size], attributes, time))
        at = (end + size + 7) & ~7
    return variables


def one_shot(file: bytes) -> str | None:
    for variable in _decode(file):
        if variable[:2] == (_SYSTEMD, _ONE_SHOT):
            return variable.data.decode("utf-16-le", errors="replace").rstrip("\0")
    return None


def boot_next(file: bytes) -> str | None:
    """The path of the program that U-Boot is to start once, if abupdate has named one."""
    values = {variable.name: variable.data for variable in _decode(file) if variable.vendor == _GLOBAL}
    if values.get(_BOOT_NEXT) != _OPTION_NUMBER or _OPTION not in values:
        return None
    return values[_OPTION][6 + len(_LABEL) + 4 : -6].decode("utf-16-le", errors="replace").replace("\\", "/")


def _load_option(program: str) -> bytes:
    """An active option whose device path is only a file's, which U-Boot looks for on each filesystem."""
    name = f"{program}\0".replace("/", "\\").encode("utf-16-le")
    path = struct.pack("<BBH", 4, 4, 4 + len(name)) + name + b"\x7f\xff\x04\x00"
    return struct.pack("<IH", 1, len(path)) + _LABEL + path


def with_one_shot(file: bytes, entry: str | None, program: str | None = None) -> bytes:
    """The file with the one-shot entry and BootNext set or cleared, and U-Boot's own variables kept."""
    ours = ((_SYSTEMD, _ONE_SHOT), (_GLOBAL, _BOOT_NEXT), (_GLOBAL, _OPTION))
    variables = [variable for variable in _decode(file) if variable[:2] not in ours]
    if entry:
        variables.append(_Variable(_SYSTEMD, _ONE_SHOT, f"{entry}\0".encode("utf-16-le")))
    if program:
        variables.append(_Variable(_GLOBAL, _OPTION, _load_option(program)))
        variables.append(_Variable(_GLOBAL, _BOOT_NEXT, _OPTION_NUMBER))
    body = b""
    for vendor, name, data, attributes, time in variables:
        body += _VARIABLE.pack(len(data), attributes, time, vendor) + name + data
        body += bytes(-len(body) % 8)
    return _HEADER.pack(_MAGIC, _HEADER.size + len(body), zlib.crc32(body)) + body
