"""Could devices take this release, and then the next? `build`, `bundle`, `sign` and `publish` ask here."""

import math
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from abupdate import parsing
from abupdate.boot import boot_set, entries
from abupdate.boot.deployment import Deployment
from abupdate.build.traits import SETTINGS, Opened, Traits, in_bundle
from abupdate.device.lifecycle import rehearsal
from abupdate.device.setup import form, report_login
from abupdate.device.userdata import declared
from abupdate.errors import Code, Error, printable
from abupdate.release.bundle import open_bundle
from abupdate.release.channel import Index, Release
from abupdate.signing import keys
from abupdate.tree import listing

_ABANDON = "If no device runs {0} any more, add --abandon {0}."
_LOGIN_FILES = re.compile(rb"(?i)(?:^|/)(?:(%s)|setup(?:\.txt)+)$" % report_login.FILE.encode())


class Problem(NamedTuple):
    message: str
    hint: str
    code: Code

    def as_error(self) -> Error:
        return Error(self.message, hint=self.hint, code=self.code)


def refuse(problems: Iterator[Problem]) -> None:
    if first := next(problems, None):
        raise first.as_error()


def check_release(release: Opened) -> Traits:
    """Raises for whatever a device would refuse in it. A tree with no kernel and no key is for no device."""
    manifest, traits = release.manifest, release.traits()
    if traits.keys or manifest.has_kernel:
        entries.make(Deployment.of(manifest, "", number=1, partition="system"), manifest, release.start_of)
        if own := boot_set.BootSet.of(release.tree):
            own.config(boot_set.SLOTS[0])
        declared.read(release.tree)
        for _, fault in chain(
            rehearsal.key_faults(release.tree),
            rehearsal.hook_faults(release.tree, None, release.has_program),
            rehearsal.limit_faults(release.settings(None)),
        ):
            raise fault
        refuse(_limits_without_unit(release.tree))
        refuse(_report_leaks(release))
    return traits


def _limits_without_unit(tree: Path) -> Iterator[Problem]:
    """A device takes them for bytes. Below a million, kilobytes or megabytes may well have been meant."""
    for name in (name for name in SETTINGS if (tree / name).exists()):
        for number, line in parsing.lines((tree / name).read_bytes(), name):
            key, _, value = (part.strip() for part in line.partition("="))
            bare = re.fullmatch(r"0*([1-9][0-9]{0,5})(/s)?", parsing.unquoted(value))
            if bare and key.lower() in ("downloadlimit", "ratelimit"):
                hint = f"Write {bare[1]}B for bytes, {bare[1]}K or {bare[1]}M."
                yield Problem(f"/{name}, line {number}: {key}={value} has no unit", hint, Code.BAD_SETTING)


def _place(url: str) -> tuple[str | None, int | None, PurePosixPath]:
    """The same for each way of writing it, with http or https."""
    parts, port = urlsplit(url), None
    with suppress(ValueError):
        port = None if parts.port in (80, 443) else parts.port
    return parts.hostname, port, PurePosixPath(posixpath.normpath(f"/{unquote(parts.path).lstrip('/')}"))


def _report_leaks(release: Opened) -> Iterator[Problem]:
    """Anyone may have a release, and may read the channel's folder."""
    hint = "Take it out, and give it to each card with 'abupdate provision --report-login' or setup.txt."
    for name in (name for name in SETTINGS if (release.tree / name).exists()):
        # Each line, since one that a later line overrides is shipped too.
        for number, line in parsing.lines((release.tree / name).read_bytes(), name):
            if re.match(r"(?i)ReportTo\s*=.*?://(?:[^/]*@|.*\?)", line):
                message = f"/{name}, line {number}: ReportTo= has a login or a query, which anyone could read"
                yield Problem(message, hint, Code.BAD_SETTING)
    for entry in release.manifest.entries:
        if entry.type == "file" and (match := _LOGIN_FILES.search(entry.path)):
            lines = parsing.all_lines_on_device(release.start_of(entry))
            if match[1] or any(name == "ReportLogin" and value for _, name, value in form.entries(lines)):
                place = printable(listing.text(entry.path))
                yield Problem(
                    f"/{place} holds a report login, which anyone could read", hint, Code.NOT_ALLOWED
                )
    settings = release.settings(None)
    if settings.report_to and settings.channel:
        reports, channel = _place(settings.report_to), _place(settings.channel)
        if reports[:2] == channel[:2] and reports[2].is_relative_to(channel[2].parent):
            yield Problem(
                "ReportTo= lies inside the channel's folder, which every device may read and none may write",
                "Give the reports a private bucket or folder of their own.",
                Code.BAD_SETTING,
            )


def signing(version: str, traits: Traits, signers: Collection[str]) -> Iterator[Problem]:
    """A signature lets the release onto each device that trusts its key."""
    for key in signers:
        if traits.development_key not in ("", key):
            yield Problem(
                f"release {version} is a development build, so the key {key} may not vouch for it",
                "Build it with --key or --unsigned.",
                Code.NOT_ALLOWED,
            )
        elif traits.keys and key not in traits.keys and f"key:{key}" not in traits.gives_up:
            yield Problem(
                f"release {version} does not trust the key {key}, so devices would retire that key for good",
                f"Build it with --trust KEY.pub, or else with --retire {key}.",
                Code.NOT_ALLOWED,
            )


def check_delta_signers(full: Path, signers: Iterable[keys.Signer]) -> None:
    """A signed delta lets a development build onto devices just as its signed bundle would."""
    with open_bundle(str(full.absolute()), None) as bundle:
        if bundle.header.base:  # no delta can be made to that
            return
    with in_bundle(full) as release:
        if release.manifest.development:
            fingerprints = [keys.fingerprint(keys.public_of(signer)) for signer in signers]
            refuse(signing(release.manifest.version, release.traits(), fingerprints))


def _described(kept: str) -> tuple[str, str]:
    """Its name, and the option that gives it up."""
    kind, _, name = kept.partition(":")
    if kind == "channel":
        return f"the Channel= or HawkBit= address {name}", f"--drop-channel {name}"
    return f"the {kind} {name}", f"--retire {name}" if kind == "key" else f"--drop-profile {name}"


def losses(running: str, old: Traits, version: str, new: Traits) -> Iterator[Problem]:
    """What the devices would lose, though nobody has asked for it. `running` names what they run."""
    for kept in sorted(old.to_keep - new.to_keep - set(new.gives_up)):
        if not (new.development_key and kept.startswith("key:")):  # that retires none
            name, option = _described(kept)
            yield Problem(
                f"release {version} lacks {name}, which {running} has",
                f"Build it with that, or give it up with 'abupdate build {option}'.",
                Code.NOT_UPDATABLE,
            )


def _traits(release: Release) -> Traits:
    return Traits.decode(release.traits or {})


def offers(index: Index, running: Release) -> list[Release]:
    """What a device on that release may take next, the newest first. It takes the first that reaches it."""
    found: list[Release] = []
    for release in index.releases[index.releases.index(running) + 1 :]:
        if not release.withdrawn:
            found = [release, *found] if release.rollout else found
            if release.required:
                break
    return found[: next((at + 1 for at, release in enumerate(found) if release.rollout >= 100), None)]


def urgent_share(index: Index, running: Release) -> float:
    """The per cent of the devices on that release that an urgent one reaches. Each draws its own lots."""
    later = index.releases[index.releases.index(running) + 1 :]
    missed = math.prod(1 - r.rollout / 100 for r in later if r.urgent and not r.withdrawn)
    return round(100.0 * (1 - missed), 6)


def in_channel(index: Index, signers: Collection[str]) -> Iterator[Problem]:
    """Any release that is listed may be running somewhere, even a withdrawn one."""
    for running in reversed(index.releases):
        if not (old := _traits(running)).keys:
            continue
        trusted, abandon = " or ".join(old.keys), _ABANDON.format(running.version)
        if set(old.keys).isdisjoint(signers):
            yield Problem(
                f"devices on release {running.version} would refuse this channel: they trust only {trusted}",
                f"Add that key with a further --key. {abandon}",
                Code.UNTRUSTED,
            )
        for offer in offers(index, running):
            if offer.traits is None:
                continue
            if set(old.keys).isdisjoint((new := _traits(offer)).signers):
                yield Problem(
                    f"devices on release {running.version} would refuse {offer.version}: "
                    f"it is not signed by {trusted}",
                    f"Add that signature with 'abupdate sign', and publish the bundle. {abandon}",
                    Code.UNTRUSTED,
                )
            yield from losses(f"release {running.version}", old, offer.version, new)


def effects(running: Release, offer: Release) -> list[str]:
    """What changes on a device, beside its files."""
    if running.traits is None or offer.traits is None:
        return []
    old, new = _traits(running), _traits(offer)
    found = [f"loses {_described(kept)[0]}" for kept in sorted(old.to_keep - new.to_keep)]
    return found + [f"gains {_described(kept)[0]}" for kept in sorted(new.to_keep - old.to_keep)]
