"""Turning a project's config.txt into a boot set's two files: the main one, and the slot's settings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from abupdate import parsing
from abupdate.build.project.findings import Finding
from abupdate.errors import Code, Error
from abupdate.pi import config, directives, firmware
from abupdate.pi.boards import BOARDS, PiBoard
from abupdate.pi.config import Line

FOLDER = "/boot/firmware"
SLOT = "slot-@"
SETTINGS = f"{SLOT}/settings.txt"
OWNERS_FILE = "usercfg.txt"
# The names that the firmware has in a slot, whichever variant it is.
START_FILES = {"bcm2835": ("start-@.elf", "fixup-@.dat"), "bcm2711": ("start4-@.elf", "fixup4-@.dat")}
_MAIN_LIMIT = 440  # it is rewritten in place as one sector, with a few lines of the updater's
_CHOOSE_FIRMWARE = ("start_file", "fixup_file", "start_x", "start_debug")

_BOOT_CHAIN = ("abupdate decides what the firmware starts", "Take the line out.")
_ARGUMENTS = ("the kernel's arguments come from the release", "Use KernelCommandLine= in mkosi.conf.")
_OWN_KERNEL = "Take the line out, or use Raspberry Pi's kernel, with the profile own-kernel."
_REFUSED = {
    **dict.fromkeys(("kernel", "kernel_address", "kernel_old", "arm_64bit", "upstream_kernel"), _BOOT_CHAIN),
    **dict.fromkeys(("os_prefix", "overlay_prefix", "boot_ramdisk", "boot_partition"), _BOOT_CHAIN),
    **dict.fromkeys(("initramfs", "auto_initramfs", "ramfsfile", "ramfsaddr"), _BOOT_CHAIN),
    "cmdline": _ARGUMENTS,
    "enable_uart": (
        "U-Boot is not known to start on a board whose UART has no clock",
        "To keep the serial port quiet, write dtoverlay=disable-serial-console.",
    ),
}
_CM3_PLUS = 0x10
_DETECTED = {"camera_auto_detect": "CSI cameras", "display_auto_detect": "DSI displays"}


@dataclass(frozen=True)
class Setting:
    line: Line  # where the maker wrote it
    filters: tuple[str, ...]  # the headings in force there

    def applies(self, board: PiBoard, *, wired: bool) -> bool:
        sections = config.Sections(board, wired=wired)
        for heading in self.filters:
            sections.enter(heading[1:-1].lower())
        return sections.active


@dataclass(frozen=True)
class Text:
    """A file, and for each of its lines the maker's line that it stands for."""

    lines: list[tuple[str, Line | None]]

    def encode(self) -> bytes:
        return "".join(f"{text}\n" for text, _ in self.lines).encode("ascii")


class Reader:
    """Reads the project's lines as people save them. `files` has its boot/firmware, by lower-case names."""

    def __init__(self, files: dict[str, bytes], findings: list[Finding], *, has_overlays: bool) -> None:
        """`has_overlays` says that the kernel brings its own, as Raspberry Pi's does."""
        self._files, self._findings, self._has_overlays = files, findings, has_overlays
        self._filters: dict[str | None, str] = {}
        self.used = {"config.txt"}

    def settings(self, own: Sequence[str]) -> list[Setting]:
        """Leaves out those that repeat abupdate's `own` lines, or contradict them."""
        kept = []
        for setting in self._follow("config.txt", ()):
            line = setting.line
            if line.name in _REFUSED and (line.text in own or line.text == "auto_initramfs=0"):
                continue
            if refusal := self._refusal(line) or _refusal_in_trial(setting):
                self._findings.append(Finding.of(line, *refusal))
            else:
                kept.append(setting)
        return kept

    def _refusal(self, line: Line) -> tuple[str, str] | None:
        if not (line.text.isascii() and line.text.isprintable()):
            return "the firmware reads only plain ASCII", "Type the line again."
        if line.name in _REFUSED:
            return _REFUSED[line.name]
        if "=" not in line.text and line.name != "include":
            return "it is no setting", "Write NAME=VALUE, or put a # before a comment."
        if line.name in _DETECTED and line.value != "0" and not self._has_overlays:
            return f"this kernel has no overlays for {_DETECTED[line.name]}", _OWN_KERNEL
        if line.name.startswith("gpu_mem_") and firmware.cuts_down(line.value):
            return "a boot set cannot choose its firmware by the size of memory", "Write gpu_mem=16."
        if line.name in _CHOOSE_FIRMWARE and firmware.is_cut_down(line.value):
            return "the cut-down firmware does not start when it is chosen by name", "Write gpu_mem=16."
        return None

    def _follow(self, name: str, above: tuple[str, ...]) -> Iterator[Setting]:
        for number, text in parsing.lines(self._files.get(name, b""), f"{FOLDER}/{name}"):
            line = Line(f"{FOLDER}/{name}", number, _normalized(text))
            if line.filter is not None:
                self._enter(line, line.filter)
            elif self._filters.keys() & {None, "none"}:
                continue
            elif line.name != "include":
                yield Setting(line, tuple(self._filters.values()))
            elif (included := parsing.unquoted(line.value).lstrip("/").lower()) in (name, *above):
                self._findings.append(Finding.of(line, "the file includes itself", "Take the line out."))
            elif included in self._files.keys() - {OWNERS_FILE}:
                self.used.add(included)
                yield from self._follow(included, (name, *above))
            elif included != OWNERS_FILE:  # which the main file includes
                hint = f"Add it, or have owners write their lines into {OWNERS_FILE}."
                self._findings.append(Finding.of(line, f"{FOLDER} has no such file", hint))
                yield Setting(line, tuple(self._filters.values()))  # someone may put it on the card

    def _enter(self, line: Line, name: str) -> None:
        kind = config.filter_kind(name) if line.text.endswith("]") and line.text.isascii() else None
        if kind == "all":
            self._filters.clear()
            return
        self._filters[kind] = line.text if kind in ("monitor", "port") else line.text.lower()
        if kind is None:
            hint = "Write a filter such as [pi4] or [all], on a line of its own."
            self._findings.append(Finding.of(line, "the firmware has no such filter", hint))


def _refusal_in_trial(setting: Setting) -> tuple[str, str] | None:
    """A trial proves nothing about a set that boots differently afterwards."""
    if "[tryboot]" in setting.filters and setting.line.name != "kernel_watchdog_timeout":
        return "abupdate uses tryboot for its trials", "Only kernel_watchdog_timeout may be under [tryboot]."
    return None


def _normalized(text: str) -> str:
    """The firmware takes neither spaces around its signs, nor quotes."""
    if text.startswith("["):
        return re.sub(r"\s+", "", text)
    name, equals, value = text.partition("=")
    if not equals:
        word, *rest = text.split(maxsplit=1)
        return " ".join([word.lower(), *rest])
    name, value = name.strip(), parsing.unquoted(value.strip())
    if name.lower() in (*directives.OVERLAY, *directives.PARAMETER):
        value = re.sub(r"\s*([,=])\s*", r"\1", value)
    return f"{name if name.startswith('decode_') else name.lower()}={value}"


def own_lines(*, upstream: bool) -> list[str]:
    """`upstream` says that the device trees have Linux's names."""
    lines = ["arm_64bit=1", "enable_uart=1", "kernel=u-boot.bin"]
    if upstream:
        # The firmware may test os_prefix before it heeds upstream_kernel, and then drop the slot.
        trees = {b.type: b.upstream_tree for b in BOARDS.values() if b.upstream_tree not in ("", b.tree)}
        trees[_CM3_PLUS] = BOARDS["cm3"].upstream_tree
        lines += ["upstream_kernel=1"]
        for number, tree in trees.items():
            lines += [f"[board-type={number:#04x}]", f"device_tree={tree}.dtb"]
        lines += ["[all]"]
    return lines


def choose_firmware(
    settings: list[Setting], boards: Sequence[PiBoard], findings: list[Finding]
) -> tuple[dict[str, str], list[Setting]]:
    """Returns the file that each of the slot's start files is, and the settings that are left to write."""
    choosing = [s for s in settings if s.line.name in _CHOOSE_FIRMWARE or _is_cut_down(s.line)]
    sources: dict[str, str] = {}
    refused: list[Setting] = []
    for chip, names in START_FILES.items():
        cases = [(board, wired) for board in boards if board.chip == chip for wired in (False, True)]
        choices = {
            firmware.start_files(
                board, {s.line.name: s.line.value for s in settings if s.applies(board, wired=wired)}
            )
            for board, wired in cases
        }
        if len(choices) > 1:
            refused += [s for s in choosing if any(s.applies(board, wired=wired) for board, wired in cases)]
            choices = {firmware.start_files(cases[0][0], {})}
        elif not any(firmware.is_cut_down(start) for start, _ in choices):
            for setting in choosing:
                if _is_cut_down(setting.line) and any(setting.applies(b, wired=w) for b, w in cases):
                    reason = "another line chooses firmware that does not start in so little memory"
                    findings.append(Finding.of(setting.line, reason, "Write gpu_mem=64 or more."))
                    return choose_firmware([s for s in settings if s != setting], boards, findings)
        for choice in choices:
            sources |= dict(zip(names, choice, strict=True))
    if not refused:
        return sources, [setting for setting in settings if setting.line.name not in _CHOOSE_FIRMWARE]
    for setting in dict.fromkeys(refused):
        reason = "it chooses other firmware for only some of the boards that share one"
        findings.append(Finding.of(setting.line, reason, "Write it under [all] or [pi4]."))
    return choose_firmware([setting for setting in settings if setting not in refused], boards, findings)


def _is_cut_down(line: Line) -> bool:
    return line.name == "gpu_mem" and firmware.cuts_down(line.value)


def main_file(settings: list[Setting]) -> Text:
    def start(chip: str) -> list[str]:
        return [f"start_file={START_FILES[chip][0]}", f"fixup_file={START_FILES[chip][1]}"]

    early = [setting for setting in settings if setting.line.name in config.MAIN_FILE_ONLY]
    before = ["arm_64bit=1", *start("bcm2835"), "[pi4]", *start("bcm2711"), "[all]"]
    after = [f"os_prefix={SLOT}/", f"include {SETTINGS}", "[all]", f"include {OWNERS_FILE}"]
    after += ["[all]", "enable_uart=1"]  # whatever the owner's file says, which no fallback undoes
    text = Text([*_plain(before), *_filtered(early), *_plain(after)])
    if len(text.encode()) > _MAIN_LIMIT:
        raise Error(
            f"{FOLDER}/config.txt has more settings for the first stage than fit into one sector",
            hint=f"Write fewer of these: {', '.join(sorted({setting.line.name for setting in early}))}.",
            code=Code.BAD_PROJECT,
        )
    return text


def settings_file(own: list[str], settings: list[Setting]) -> Text:
    rest = [setting for setting in settings if setting.line.name not in config.MAIN_FILE_ONLY]
    # An open overlay would take the owner's parameters. It is closed only where there is one, since an
    # empty dtoverlay= that comes first keeps a HAT's overlay from loading.
    opened = {setting.filters: setting for setting in rest if setting.line.name in directives.OVERLAY}
    closing = [replace(s, line=replace(s.line, text="dtoverlay=")) for s in opened.values()]
    return Text([*_plain(own), *_filtered([*rest, *closing])])


def _plain(lines: list[str]) -> list[tuple[str, Line | None]]:
    return [(text, None) for text in lines]


def _filtered(settings: list[Setting]) -> list[tuple[str, Line | None]]:
    """Starts and ends with no filter in force."""
    lines: list[tuple[str, Line | None]] = []
    current: tuple[str, ...] = ()
    for setting in settings:
        if setting.filters != current:
            lines += _plain([*(["[all]"] if current else []), *setting.filters])
            current = setting.filters
        lines.append((setting.line.text, setting.line))
    return lines + _plain(["[all]"] if current else [])
