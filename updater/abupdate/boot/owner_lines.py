"""The lines that someone has added to a card's config.txt. They move to usercfg.txt before it is replaced."""

from collections.abc import Iterable, Iterator

# What the first release put into every config.txt.
FIRST_RELEASE = b"""
arm_64bit=1
enable_uart=1
kernel=u-boot.bin
upstream_kernel=1
[pi02]
device_tree=bcm2837-rpi-zero-2-w.dtb
[cm4]
device_tree=bcm2711-rpi-cm4-io.dtb
"""

_Line = tuple[tuple[bytes, ...], bytes]  # the filters that it stands under, and its text


def _lines(data: bytes) -> Iterator[_Line]:
    filters: tuple[bytes, ...] = ()
    for line in map(bytes.strip, data.removeprefix(b"\xef\xbb\xbf").splitlines()):
        if line.lower() == b"[all]":
            filters = ()
        elif line.startswith(b"["):
            # A filter for a model takes the place of the one before it.
            models = (b"[pi", b"[cm") if line.startswith((b"[pi", b"[cm")) else ()
            filters = (*(other for other in filters if not other.startswith(models)), line)
        elif line and not line.startswith(b"#"):
            yield filters, line


def added(config: bytes, known: Iterable[bytes]) -> bytes:
    """What `config` says and none of the `known` files does, as text to append to another such file."""
    seen = {line for data in known for line in _lines(data)}
    text: list[bytes] = []
    current: tuple[bytes, ...] | None = None
    for filters, line in _lines(config):
        if (filters, line) not in seen:
            if filters != current:
                text += [b"[all]", *(current := filters)]
            text.append(line)
    return b"\n".join([b"", b"# Moved here from config.txt.", *text, b"[all]", b""]) if text else b""
