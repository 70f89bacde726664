"""systemd-boot entries: how each deployment is started, and in which order they are preferred."""

import re
import struct
from collections.abc import Callable
from functools import cmp_to_key
from typing import TYPE_CHECKING, NamedTuple

from abupdate import parsing, progress
from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.disk.layout import SYSTEM_PARTITIONS
from abupdate.errors import Code, Error
from abupdate.release.version import compare

if TYPE_CHECKING:
    from abupdate.release.manifest import Manifest
    from abupdate.tree.listing import Entry

FORMAT = 1
FOLDER = "loader/entries"
BOOT_FILES = "abupdate"
KINDS = ("linux", "initrd", "dtb")  # of boot files
# No default: the order of the entries decides. No menu: noise on the serial line would stop there.
LOADER_CONF = b"timeout menu-disabled\neditor no\nauto-entries no\nauto-firmware no\n"
# Where a release lists its own kernel arguments.
ARGUMENTS_FILE = b"usr/lib/kernel/cmdline"
MAX_ARGUMENTS = 1500  # the kernel takes 2048 bytes in all

# systemd-boot takes the lowest sort key, and among those the highest rank.
SORT_KEYS = {DeploymentState.COMMITTED: "a", DeploymentState.DEMOTED: "y", DeploymentState.UNCOMMITTED: "z"}
_STATES = {key: state for state, key in SORT_KEYS.items()}


def name_of(deployment: Deployment) -> str:
    return f"abupdate-{deployment.number}.conf"


class BootEntry(NamedTuple):
    deployment: Deployment
    rank: int
    kernel: str
    initrd: str
    arguments: str
    devicetree: str = ""  # without one, the firmware's serves
    added: tuple[tuple[str, str], ...] = ()  # further keys with their values, which someone wrote by hand

    @property
    def name(self) -> str:
        return name_of(self.deployment)

    @property
    def files(self) -> set[str]:
        added = (_path(word) for _, value in self.added for word in value.split())
        return {self.kernel, self.initrd, self.devicetree, *added} - {""}

    def committed(self, rank: int) -> "BootEntry":
        return self._replace(deployment=self.deployment._replace(state=DeploymentState.COMMITTED), rank=rank)

    def encode(self) -> bytes:
        deployment = self.deployment
        devicetree = self.devicetree and f"devicetree /{self.devicetree}\n"
        added = "".join(f"{key} {value}\n" for key, value in self.added)
        # All that ever changes is in the first three lines, whose length is fixed: one sector rewrites them.
        return (
            f"sort-key {SORT_KEYS[deployment.state]}\n"
            f"version {self.rank:010}\n"
            f"options abupdate.trial={int(deployment.uncommitted)}\n"
            f"title {deployment.compatible} {deployment.version}\n"
            f"linux /{self.kernel}\n"
            f"initrd /{self.initrd}\n{devicetree}"
            f"options abupdate.format={FORMAT} abupdate.install={deployment.number} "
            f"abupdate.id={deployment.id} abupdate.partition={deployment.partition} "
            f"abupdate.local={int(deployment.local)}\n"
            f"options {self.arguments}\n{added}"
        ).encode()


_OWN_ARGUMENT = re.compile(r"(?:^|[ \t]+)abupdate\.(format|install|id|partition|local|trial)=(\S*)")
_OWN_KEYS = ("sort-key", "version", "options", "title", "linux", "devicetree")


def number_of(name: str) -> int | None:
    """None for an entry that is not abupdate's."""
    match = re.fullmatch(r"abupdate-([1-9][0-9]{0,17})\.conf", name)
    return int(match[1]) if match else None


def _lines(data: bytes) -> list[tuple[str, str]]:
    """Keys and values by systemd-boot's rules, which know no byte order mark and no comment after a value."""
    found = []
    for line in re.split(r"[\r\n]", data.partition(b"\0")[0].decode(errors="replace")):
        if match := re.fullmatch(r"([^# \t][^ \t]*)[ \t]+(.+)", line.strip(" \t")):
            key, value = match.groups()
            found.append((key, value[1:-1] if value[0] == value[-1] == '"' else value))
    return found


def _path(value: str) -> str:
    return value.replace("\\", "/").lstrip("/")


def rank_of(data: bytes) -> int:
    match = re.match(r"[0-9]{1,18}", dict(_lines(data)).get("version", ""))
    return int(match[0]) if match else 0


def decode(name: str, data: bytes) -> BootEntry | None:
    """None for what a power cut left of an entry, and for one that no longer says what it starts."""
    lines = _lines(data)
    values, options = dict(lines), [value for key, value in lines if key == "options"]
    own = dict(pair for line in options for pair in _OWN_ARGUMENT.findall(line))
    if own.get("format", "").isdecimal() and own["format"] != str(FORMAT):
        raise Error(
            f"the boot entry {name} has format {own['format']}, and this abupdate reads {FORMAT}",
            hint="It needs a newer abupdate.",
            code=Code.UNSUPPORTED_FORMAT,
        )
    initrd = next((line for line in lines if line[0] == "initrd"), None)
    if not (
        (number := number_of(name))
        and initrd
        and "linux" in values
        and own.get("install") == str(number)
        and re.fullmatch(r"[0-9a-f]{64}", own.get("id", ""))
        and any(own.get("partition") in names for names in SYSTEM_PARTITIONS.values())
        and own.get("local") in ("0", "1")
    ):
        return None
    title = values.get("title", "").split()
    compatible, version = title if len(title) == 2 else ("unknown", "unknown")
    by_flag = DeploymentState.UNCOMMITTED if own.get("trial") == "1" else DeploymentState.COMMITTED
    state = _STATES.get(values.get("sort-key", ""), by_flag)
    entry = BootEntry(
        Deployment(number, compatible, version, own["id"], own["partition"], own["local"] == "1", state),
        rank=rank_of(data),
        kernel=_path(values["linux"]),
        initrd=_path(initrd[1]),
        arguments=" ".join(filter(None, (_OWN_ARGUMENT.sub("", line).strip() for line in options))),
        devicetree=_path(values.get("devicetree", "")),
        # A byte order mark has hidden its line from systemd-boot.
        added=tuple(line for line in lines if line != initrd and line[0].lstrip("\ufeff") not in _OWN_KEYS),
    )
    return None if entry.deployment.uncommitted and _is_torn(entry, data) else entry


def _is_torn(entry: BootEntry, data: bytes) -> bool:
    """An entry is created uncommitted, and every later write is atomic. So no other can be torn."""
    whole = entry.encode()
    is_cut = data != whole and whole.startswith(data.rstrip(b" "))
    return is_cut or not entry.arguments or bool(re.search(rb"[\0-\x08\x0e-\x1f]", data))


def boot_order(name: str, data: bytes) -> tuple[object, ...]:
    """A key that sorts entries as systemd-boot does."""
    values = dict(_lines(data))
    newest_first: Callable[[str], object] = cmp_to_key(lambda a, b: -compare(str(a), str(b)))
    if not (key := values.get("sort-key")):
        return (True, newest_first(name))
    version = newest_first(values.get("version", ""))
    return (False, key, values.get("machine-id", ""), version, newest_first(name))


def boot_file(kind: str, sha256: bytes) -> str:
    return f"{BOOT_FILES}/{sha256.hex()[:32]}.{kind}"


def boot_files(release: "Manifest") -> dict[str, "Entry"]:
    """By their names on the boot partition."""
    files = zip(KINDS, (*release.boot_files(), release.devicetree()), strict=True)
    return {boot_file(kind, file.sha256): file for kind, file in files if file}


def _devicetree(release: "Manifest", read: Callable[["Entry"], bytes], board: bytes | None) -> str:
    """On another board, a device tree would hang the kernel before any watchdog runs."""
    if not (file := release.devicetree()):
        return ""
    data = read(file) if file.size else b""
    if data[:8] != struct.pack(">II", 0xD00DFEED, file.size % 2**32):
        raise Error(
            f"the device tree of release {release.version} is damaged",
            hint="Build the release again.",
            code=Code.BAD_RELEASE,
        )
    if board is not None and not (board and board + b"\0" in data):
        progress.warn(f"the device tree of release {release.version} is for another board, and is left out")
        return ""
    return boot_file("dtb", file.sha256)


def kernel_arguments(own: bytes) -> str:
    """A release's own arguments as one line, after those that fallback depends on."""
    lines = parsing.without_comments(parsing.all_lines_on_device(own))
    words = [word for _, line in lines for word in line.split()]
    text = " ".join(words)
    reserved = any(word.lstrip('"').startswith("abupdate.") for word in words)
    if reserved or len(text) > MAX_ARGUMENTS or not (text.isascii() and text.isprintable()):
        raise Error(
            f"the release's /{ARGUMENTS_FILE.decode()} is not valid",
            hint=f"It may hold {MAX_ARGUMENTS} characters of plain ASCII, and no argument named abupdate.*.",
            code=Code.BAD_RELEASE,
        )
    return f"gpt panic=5 {text}".strip()


def _declared_size(program: bytes) -> int:
    """How far the sections of an EFI program reach, given its start. 0 for anything else."""
    try:
        magic, header = struct.unpack_from("<2s58xI", program)
        signature, count, optional = struct.unpack_from("<4s2xH12xH", program, header)
        if (magic, signature) != (b"MZ", b"PE\0\0"):
            return 0
        sections = (header + 24 + optional + 40 * number for number in range(count))
        return max((sum(struct.unpack_from("<16xII", program, at)) for at in sections), default=0)
    except struct.error:
        return 0


def make(
    deployment: Deployment,
    release: "Manifest",
    read: Callable[["Entry"], bytes],
    *,
    board: bytes | None = None,
) -> BootEntry:
    """`read` gives the start of one of the release's files.

    `board` is the machine's name in its device tree: empty if it has none, None if it is not known.
    """
    kernel, initrd = release.boot_files()
    # U-Boot refuses what is no EFI program, but starts a cut one, which hangs before any watchdog runs.
    if (declared := _declared_size(read(kernel))) > kernel.size:
        raise Error(
            f"the kernel of release {release.version} is cut short: it has {kernel.size} of {declared} bytes",
            hint="Build the release again.",
            code=Code.BAD_RELEASE,
        )
    file = release.file(ARGUMENTS_FILE)
    return BootEntry(
        deployment=deployment,
        rank=0,
        kernel=boot_file("linux", kernel.sha256),
        initrd=boot_file("initrd", initrd.sha256),
        arguments=kernel_arguments(read(file) if file and file.size else b""),
        devicetree=_devicetree(release, read, board),
    )
