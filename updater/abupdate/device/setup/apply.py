"""Carrying out setup.txt and Raspberry Pi Imager's files, and then clearing them from the card."""

import re
from pathlib import Path

from abupdate import durable, progress
from abupdate.device.record.this_boot import ThisBoot
from abupdate.device.setup import form as forms
from abupdate.device.setup import identity, imager, ownership
from abupdate.device.setup.form import Form
from abupdate.disk.fat import Fat
from abupdate.disk.initrd import HOSTNAME
from abupdate.errors import Code, Error

_FILE = re.compile(r"setup(\.txt)*", re.IGNORECASE)
_NOT_TEXT = re.compile(r"setup(\.txt)*\.(rtf|docx?|odt|pages)", re.IGNORECASE)
_ERRORS = "setup-errors.txt"
_IMAGER_NOTES = "imager-notes.txt"
_IMAGER_HEADING = "These settings for Raspberry Pi OS have no effect here. All others have been set."
_ZONES = "usr/share/zoneinfo"
_LARGEST = 64 * 1024
_HEADING = (
    "Correct these mistakes, and start the device again. All else has been set.\n"
    "Lines that could not be used are still in the file, passwords included.\n"
)


def report_ignored(boot: ThisBoot) -> None:
    names = Fat(boot.partitions / "firmware", "firmware").names("")
    if left := [name for name in names if _FILE.fullmatch(name) or imager.is_known(name)]:
        text = f"SetupFile=no, so the firmware partition still has {', '.join(left)}, with any password in it"
        boot.warn("setup", text)
        progress.warn(text)


def set_up(boot: ThisBoot, root: Path) -> None:
    """The file is cleared last, so after a power cut the next boot does it all again."""
    if not (boot.data_is_persistent and boot.state_is_persistent):
        lost = "state" if boot.data_is_persistent else "data"
        raise Error(
            f"the set-up waits, since the {lost} partition could not keep it", code=Code.DATA_UNAVAILABLE
        )
    fat = Fat(boot.partitions / "firmware", "firmware")
    names = fat.names("")
    country = imager.country(fat.read_optional("cmdline.txt") or b"")
    if written := sorted(filter(imager.is_known, names)):
        _from_imager(fat, written, boot, root, country=country)
    mistakes = [
        f"{name}: Save it as plain text, named setup.txt." for name in filter(_NOT_TEXT.fullmatch, names)
    ]
    rests: dict[str, bytes] = {}
    for name in sorted(filter(_FILE.fullmatch, names)):
        if len(data := fat.read(name, secret=True)) > _LARGEST:
            mistakes.append(f"{name}: It is too large to be a set-up file.")
            continue
        # Zeros are what a power cut leaves of a file that was being shredded.
        form = forms.read(b"" if data.startswith(bytes(4)) else data, root / _ZONES)
        mistakes += [f"{name}: {mistake}" for mistake in form.mistakes]
        if _carry_out(form, boot, root, country=country) or not form.mistakes:
            rests[name] = _for_notepad(form.rest) if form.mistakes else b""

    report = _for_notepad([*_HEADING.split("\n"), *mistakes, ""]) if mistakes else b""
    if report != (fat.read(_ERRORS) if _ERRORS in names else b""):
        rests = {_ERRORS: report, **rests}
    if rests:
        fat.check()
    for name, rest in rests.items():
        if name in names:
            fat.shred(name)
        if rest:
            fat.create(name, rest)
    if mistakes:
        boot.warn("setup", text := f"the set-up file has mistakes; see {_ERRORS} on the firmware partition")
        progress.warn(text)


def _for_notepad(lines: list[str]) -> bytes:
    return "\r\n".join(lines).encode("utf-8-sig")


def _from_imager(fat: Fat, names: list[str], boot: ThisBoot, root: Path, *, country: str) -> None:
    """Its files go whatever they hold, since they have passwords, and nobody would correct them by hand."""
    contents = {name: fat.read(name, secret=True) for name in names}
    # Zeros are what a power cut leaves of a file that was being shredded.
    found = imager.read({name: data for name, data in contents.items() if not data.startswith(bytes(4))})
    form = found.form(root / _ZONES)
    _carry_out(form, boot, root, country=country)
    notes = [*form.mistakes, *(f"Not applied: {what}." for what in found.unused)]
    fat.check()
    if notes:
        fat.create(_IMAGER_NOTES, _for_notepad([_IMAGER_HEADING, "", *notes, ""]))
        boot.warn(
            "imager",
            text := f"not all settings on the card apply; see {_IMAGER_NOTES} on the firmware partition",
        )
        progress.warn(text)
    for name in names:
        fat.shred(name)


def _carry_out(form: Form, boot: ThisBoot, root: Path, *, country: str) -> bool:
    """Returns whether it held anything to do. `country` is for Wi-Fi that names none."""
    if not any(network.country for network in form.networks):
        form.networks = [network._replace(country=country) for network in form.networks]
    if form.has_settings:
        ownership.begin(boot.state)
    if form.hostname:
        durable.write(root / "etc/hostname", f"{form.hostname}\n".encode())
        if (provisioned := boot.state / HOSTNAME).exists():  # it would come back at the next boot
            durable.write(provisioned, f"{form.hostname}\n".encode(), private=True)
    if form.timezone:
        (link := root / "etc/.localtime").unlink(missing_ok=True)
        link.symlink_to(f"../{_ZONES}/{form.timezone}")
        durable.rename(link, root / "etc/localtime")
    if form.address:  # for this boot, in which systemd has read its credentials already
        (folder := boot.folder.with_name("systemd") / "network").mkdir(parents=True, exist_ok=True)
        identity.set_address(form.address, folder / f"10-{form.address.interface}-static.network")
    identity.keep(form, boot.state)
    return form.has_settings
