"""The lines that someone has added to a card's config.txt, and where each goes when that file is replaced."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from abupdate.boot.boot_set import CHOOSE_FIRMWARE, FIRST_STAGE, OWNERS_FILE

# What the first release put into every config.txt, beside lines that _GENERATED matches.
_FIRST_RELEASE = (b"device_tree=bcm2837-rpi-zero-2-w.dtb", b"device_tree=bcm2711-rpi-cm4-io.dtb")
# Only a boot set may say these. An owner's would lead out of the slot, or leave U-Boot without its UART.
_BOOT_CHAIN = {
    *CHOOSE_FIRMWARE,
    *("os_prefix", "overlay_prefix", "kernel", "arm_64bit", "upstream_kernel", "enable_uart"),
}
_GENERATED = re.compile(
    rb"(arm_64bit|upstream_kernel|enable_uart)=1|kernel=u-boot\.bin|os_prefix=slot-[ab]/"
    rb"|(start|fixup)_file=(start|fixup)4?-[ab]\.\w+|include\s+/?(slot-[ab]/settings|usercfg)\.txt",
    re.IGNORECASE,
)
_LEAST_GPU_MEMORY = 32  # in MiB. Less needs the cut-down firmware, which only a release can choose.


class Line(NamedTuple):
    filters: tuple[bytes, ...]  # the headings that it stands under
    text: bytes

    @property
    def name(self) -> str:
        return re.split(rb"[=\s]", self.text)[0].decode("latin-1").lower()

    @property
    def value(self) -> str:
        return self.text[len(self.name) + 1 :].decode("latin-1").strip()


def _lines(data: bytes) -> Iterator[Line]:
    filters: tuple[bytes, ...] = ()
    for line in map(bytes.strip, data.removeprefix(b"\xef\xbb\xbf").splitlines()):
        if line.lower().startswith(b"[all]"):
            filters = ()
        elif line.startswith(b"["):
            # A filter for a model takes the place of the one before it.
            models = (b"[pi", b"[cm") if line.lower().startswith((b"[pi", b"[cm")) else ()
            filters = (*(other for other in filters if not other.lower().startswith(models)), line)
        elif line and not line.startswith(b"#"):
            yield Line(filters, line)


def _without(lines: Iterable[Line], files: Iterable[bytes]) -> list[Line]:
    known = {line for data in files for line in _lines(data)}
    return [line for line in lines if line not in known]


def _text(lines: Iterable[Line]) -> list[bytes]:
    """It can follow any file, and leaves no filter in force."""
    text: list[bytes] = []
    current: tuple[bytes, ...] | None = None
    for line in lines:
        if line.filters != current:
            text += [b"[all]", *(current := line.filters)]
        text.append(line.text)
    return [*text, b"[all]"] if text else []


def added(config: bytes, generated: bytes | None) -> list[Line]:
    """`generated` is what abupdate wrote for the slot. It is empty without slots, and None if it is lost."""
    lines = [line for line in _lines(config) if not _GENERATED.fullmatch(line.text)]
    if generated is None:  # a line for the first stage may then be the old release's
        return [line for line in lines if line.name not in FIRST_STAGE]
    # These may stand under other filters than they did, if the owner has inserted a heading.
    own = [line.text for line in _without(_lines(generated), [config])] if generated else _FIRST_RELEASE
    return [line for line in _without(lines, [generated]) if line.text not in own]


def for_main_file(lines: Iterable[Line], release: Iterable[bytes]) -> bytes:
    """To append to a new config.txt: what works nowhere else, unless the `release`'s files say it too."""
    kept = (_bootable(line) for line in _without(lines, release) if line.name in FIRST_STAGE)
    return b"".join(text + b"\n" for text in _text(kept))


def _bootable(line: Line) -> Line:
    if match := re.match(rb"(gpu_mem\w*)\s*=\s*(?:0x([0-9a-f]+)|(0[0-7]*)|([0-9]+))", line.text.lower()):
        size = int(match[2], 16) if match[2] else int(match[3], 8) if match[3] else int(match[4])
        if size < _LEAST_GPU_MEMORY:
            return line._replace(text=b"%s=%d" % (match[1], _LEAST_GPU_MEMORY))
    return line


def for_owners_file(lines: Iterable[Line], release: Iterable[bytes], present: bytes) -> bytes:
    """To append to usercfg.txt, which holds `present`: the other lines."""
    moved = [
        line._replace(text=b"# The release decides this: " + line.text) if line.name in _BOOT_CHAIN else line
        for line in _without(lines, [*release, present])
        if line.name not in FIRST_STAGE
    ]
    text = _text(line for line in moved if not (line.text.startswith(b"#") and line.text in present))
    return b"\n".join([b"", b"# Moved here from config.txt.", *text, b""]) if text else b""


def files_named(read: Callable[[str], bytes | None]) -> set[str]:
    """The overlays and the like that usercfg.txt and its includes load, by their paths in a slot."""
    names, files = set(), [OWNERS_FILE]
    for file in files:
        for line in _lines(read(file) or b""):
            word = re.split(r"[\s,:]", line.value)[0]
            if line.name == "include" and (included := word.lstrip("/").lower()) not in ("", *files):
                files.append(included)
            elif not re.fullmatch(r"\w[\w.+-]*", word, re.ASCII):
                continue
            elif line.name in ("dtoverlay", "device_tree_overlay"):
                names.add(f"overlays/{word}.dtbo")
            elif line.name in ("device_tree", "armstub"):
                names.add(word)
    return names
