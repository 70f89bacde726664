"""systemd-boot entries: how each deployment is started, and in which order they are preferred."""

import re
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from abupdate import parsing, progress
from abupdate.boot.deployment import Deployment, DeploymentState
from abupdate.errors import Code, Error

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

    @property
    def name(self) -> str:
        return name_of(self.deployment)

    @property
    def files(self) -> set[str]:
        return {self.kernel, self.initrd, self.devicetree} - {""}

    def committed(self, rank: int) -> "BootEntry":
        return self._replace(deployment=self.deployment._replace(state=DeploymentState.COMMITTED), rank=rank)

    def encode(self) -> bytes:
        deployment = self.deployment
        devicetree = self.devicetree and f"devicetree /{self.devicetree}\n"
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
            f"options {self.arguments}\n"
        ).encode()


_ENTRY = re.compile(
    r"sort-key ([ayz])\nversion (\d{10})\noptions abupdate\.trial=[01]\ntitle (\S+) (\S+)\n"
    r"linux /(\S+)\ninitrd /(\S+)\n(?:devicetree /(\S+)\n)?"
    r"options abupdate\.format=1 abupdate\.install=(\d+) abupdate\.id=([0-9a-f]{64}) "
    r"abupdate\.partition=(\S+) abupdate\.local=([01])\noptions (.*)\n"
)


def is_ours(name: str) -> bool:
    return bool(re.fullmatch(r"abupdate-\d+\.conf", name))


def decode(name: str, data: bytes) -> BootEntry | None:
    """None for what a power cut left of an entry."""
    text = data.decode(errors="replace")
    if not (match := _ENTRY.fullmatch(text)):
        if (found := re.search(r"^options abupdate\.format=(\d+) ", text, re.M)) and found[1] != str(FORMAT):
            hint = "It needs a newer abupdate."
            raise Error(
                f"the boot entry {name} has format {found[1]}, and this abupdate reads {FORMAT}",
                hint=hint,
                code=Code.UNSUPPORTED_FORMAT,
            )
        return None
    key, rank, compatible, version, kernel, initrd, devicetree, *options = match.groups("")
    number, release, partition, local, arguments = options
    deployment = Deployment(int(number), compatible, version, release, partition, local == "1", _STATES[key])
    entry = BootEntry(deployment, int(rank), kernel, initrd, arguments, devicetree)
    return entry if entry.name == name else None


def boot_order(entry: BootEntry) -> tuple[str, int]:
    return SORT_KEYS[entry.deployment.state], -entry.rank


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
    words = [word for _, line in parsing.lines(own) for word in line.split()]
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
