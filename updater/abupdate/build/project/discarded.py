"""The places in a release where a project's file would be deleted, replaced or hidden."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from abupdate.build.project import public_files
from abupdate.build.project.findings import Finding
from abupdate.build.project.public_files import Patterns
from abupdate.errors import printable

DEVICE_TREE = "usr/lib/abupdate/devicetree"
# Packages make these as they install. Each device makes its own instead.
PACKAGE_KEYS = (
    "etc/dropbear/dropbear_*_host_key",
    "etc/ssl/private/ssl-cert-snakeoil.key",
)
SNAKEOIL_CERTIFICATE = "etc/ssl/certs/ssl-cert-snakeoil.pem"

_KERNEL = "the kernel and the initrd come from the build", "For another kernel, use the profile own-kernel."
# Patterns, then the reason and the way out. The first that matches counts.
_PLACES = {
    ("boot/cmdline.txt",): (
        "the kernel's arguments come from the release",
        "Use KernelCommandLine= in mkosi.conf.",
    ),
    ("boot/ssh", "boot/ssh.txt", "boot/userconf*", "boot/wpa_supplicant.conf"): (
        "only Raspberry Pi OS reads it",
        "Put the settings into setup.txt on the card.",
    ),
    ("boot/kernel*.img", "boot/vmlinuz*", "boot/initr*", "init", "initrd.img*", "vmlinuz*"): _KERNEL,
    ("boot", "efi", "usr/lib/raspi-firmware"): (
        "the firmware's files are taken from /boot/firmware",
        "Move it to mkosi.extra/boot/firmware/{name}.",
    ),
    ("usr/lib/u-boot", "usr/lib/abupdate/boot-set"): ("abupdate brings its own boot loader", "Remove it."),
    (DEVICE_TREE,): (
        "the firmware makes the device tree",
        "Remove it, move each overlay to mkosi.extra/boot/firmware/overlays/, and name it with dtoverlay= "
        "in mkosi.extra/boot/firmware/config.txt.",
    ),
    ("etc/ssh/ssh_host_*", "etc/machine-id"): ("each device makes its own", "Remove it."),
    ("dev", "proc", "run", "sys", "tmp", "var/lock", "var/run"): (
        "a device mounts another filesystem there",
        "Put it under /usr, and copy it at boot with a 'C' line in tmpfiles.d.",
    ),
    ("work",): ("mkosi deletes /work", "Put it under /opt or /srv."),
}
# mkosi writes each of these from its setting, after it has copied the project's files.
_SETTINGS = {"etc/hostname": "Hostname", "etc/localtime": "Timezone", "etc/locale.conf": "Locale"}
_PATTERNS = [(Patterns(patterns), texts) for patterns, texts in _PLACES.items()]
_READ = Patterns(["boot/firmware", "**/.gitkeep", "**/.gitignore", "**/.keep"])
_KEYS = Patterns(PACKAGE_KEYS)


def _finding(shown: str, reason: str, hint: str) -> Iterator[Finding]:
    yield Finding(printable(f"{shown} has no effect: {reason}"), printable(hint))


def by_place(place: PurePath, shown: str) -> Iterator[Finding]:
    """`place` is a file's path in the release, and `shown` its name for the maker."""
    for patterns, (reason, hint) in _PATTERNS:
        if patterns.cover(place) and not _READ.cover(place):
            name = PurePath(*place.parts[2:]) if place.parts[1] == "boot" else place.name
            yield from _finding(shown, reason, hint.format(name=name))
            return


def in_tree(place: PurePath, shown: str, settings: Mapping[str, Any], named: Patterns) -> Iterator[Finding]:
    """The same for a file that is known to be the project's, and not a package's."""
    yield from by_place(place, shown)
    if (setting := _SETTINGS.get(str(place)[1:])) and settings[setting]:
        yield from _finding(shown, f"{setting}= replaces it", f"Remove it, and set {setting}= in mkosi.conf.")
    if _KEYS.match(place) and not named.match(place):
        hint = f"Remove it. If all devices are to share it, name it in /{public_files.FILE}."
        yield from _finding(shown, "each device makes its own", hint)
