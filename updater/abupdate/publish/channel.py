"""Putting releases into a channel: a folder whose files never change, but for each channel's index."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cmp_to_key
from pathlib import Path

from abupdate import durable, progress
from abupdate.build import gate, traits
from abupdate.build.traits import Traits
from abupdate.errors import Code, Error
from abupdate.publish import serials
from abupdate.publish.folder import Folder, name_for, portable
from abupdate.release import channel, opening, version
from abupdate.release.bundle import open_bundle
from abupdate.release.channel import Index, Release
from abupdate.signing import keys

# Every device fetches the index after each change, so it lists no more than these, and those still needed.
_LISTED = 10


class Channel:
    """Nothing in the folder changes before `store`, and nothing that devices see before `save`."""

    def __init__(
        self, folder: Folder, name: str, signers: Sequence[keys.Signer], trust: Collection[bytes] | None
    ) -> None:
        """With `trust` None, any index is read: that is for a dry run without a key."""
        self._folder, self._signers = folder, signers
        self._own = {keys.public_of(signer) for signer in signers}
        self._trusted = None if trust is None else self._own | set(trust)
        self.has_new_signer = False  # whom an index that was read does not have
        self.path = self._path(name)
        self.index = self._read(name) if self.path.exists() else Index(name, "")
        self._signed_by = channel.signers_of(self.path.read_bytes()) if self.path.exists() else set()
        self.saved = deepcopy(self.index)
        self._incoming: tuple[Path, Release] | None = None
        if not self.path.exists() and portable(name) != name:
            progress.warn(
                f"some hosts would rename {self.path.name}; a name such as {portable(name)} is safe"
            )

    def _path(self, name: str) -> Path:
        return self._folder.path / (version.check_name("channel", name) + channel.SUFFIX)

    def _read(self, name: str) -> Index:
        """The folder may have come back from a server, so nothing in it is signed again unchecked."""
        if not (path := self._path(name)).exists():
            raise Error(
                f"{self._folder.name} has no channel {name}",
                hint="Check the folder and the name.",
                code=Code.NOT_FOUND,
            )
        try:
            index = channel.decode(f"{self._folder.name}/{path.name}", path.read_bytes(), self._trusted, name)
        except keys.Untrusted as refusal:
            raise Error(
                str(refusal), hint="If that key was yours, name it with --trust KEY.pub.", code=Code.UNTRUSTED
            ) from None
        self.has_new_signer |= not self._own <= channel.signers_of(path.read_bytes())
        return index

    def named(self, wanted: str, index: Index | None = None) -> Release:
        index = index or self.index
        for release in index.releases:
            if release.version == wanted:
                return release
        listed = ", ".join(release.version for release in index.releases) or "nothing"
        raise Error(
            f"the channel {index.channel} has no release {wanted!r}",
            hint=f"It has {listed}.",
            code=Code.NOT_FOUND,
        )

    def add(self, bundle: Path) -> Release:
        with open_bundle(str(bundle.absolute()), None) as opened:
            header = opened.header
            if header.base:
                raise Error(
                    f"{bundle} is a delta",
                    hint="Publish the full bundle; its deltas are made here.",
                    code=Code.INVALID_ARGUMENT,
                )
            known = self._admit(header.compatible, header.version, header.id)
            opened.fetch((reader := opening.reader_of(opened)).all_pieces())
            is_live = bool(reader.manifest.live)
        with traits.in_bundle(bundle) as content:
            found = gate.check_release(content)
        if not opened.signers:
            hint = "Sign it with 'abupdate sign'."
            raise Error(f"{bundle} is not signed, so no device takes it", hint=hint, code=Code.UNTRUSTED)
        gate.refuse(gate.signing(header.version, found, found.signers))
        name = name_for(bundle, portable(f"{header.compatible}_{header.version}"))
        release = Release(header.version, header.id, name, opened.size, traits=found.encode())
        release.flashed, release.live = header.imaged or None, is_live or None
        self._incoming = bundle, release
        # With a further signature it is another file, to which the old deltas do not lead.
        return self._list(known, release, keep_deltas=bool(known and known.file == name))

    def promote(self, wanted: str, origin: str, *, warn_of_urgent: bool) -> list[Release]:
        """Returns it, after the releases that devices may not skip on their way to it."""
        other = self._read(origin)
        release = self.named(wanted, other)
        if release.withdrawn:
            raise Error(
                f"release {wanted} is withdrawn from {origin}",
                hint="Publish its bundle instead.",
                code=Code.INVALID_ARGUMENT,
            )
        _settle_flashed(other)
        older = other.releases[: other.releases.index(release)]
        listed = {own.version: own for own in self.index.releases}
        for flashed in (r for r in older if r.flashed and not r.required and r.version not in listed):
            if not any(version.compare(own, flashed.version) > 0 for own in listed):
                # Not on offer. Cards that have it will ask here, so it counts, and gets its deltas.
                self._bring(other, replace(flashed, rollout=0.0))
        required = [r for r in older if r.required and not r.withdrawn]
        required = [r for r in required if not (r.version in listed and listed[r.version].withdrawn)]
        brought = [self._bring(other, replace(r, rollout=0.0)) for r in required]
        for step in brought:
            step.required = True
        promoted = self._bring(other, replace(release, rollout=100.0))
        if warn_of_urgent and release.urgent and not promoted.urgent:
            progress.warn(f"release {wanted} is urgent only in {origin}; to make it so here, add --urgent")
        return [*brought, promoted]

    def _bring(self, origin: Index, release: Release) -> Release:
        if not self._folder.holds(release.file, release.size):
            hint = "Fetch it from the server, or publish the bundle."
            raise Error(
                f"{self._folder.name}/{release.file} is missing or damaged", hint=hint, code=Code.NOT_FOUND
            )
        known = self._admit(origin.compatible, release.version, release.id)
        # To overrule one channel's owners is no reason to overrule another's.
        return self._list(known, replace(release, urgent=False, first=None), keep_deltas=False)

    def abandon(self, versions: Sequence[str]) -> None:
        releases, named = self.index.releases, list(map(self.named, versions))
        for release in [release for release in releases if release in named]:
            if releases == [release]:
                hint = f"Delete {self._folder.name}/{self.path.name} instead."
                raise Error(f"{release.version} is the only release", hint=hint, code=Code.INVALID_ARGUMENT)
            if release.required and not release.withdrawn and release is not releases[0]:
                hint = "Abandon the older releases too, or use --no-required."
                raise Error(
                    f"devices may not skip release {release.version}", hint=hint, code=Code.NOT_ALLOWED
                )
            releases.remove(release)

    def widen_up_to(self, release: Release, first: Sequence[str] = ()) -> None:
        """A device reaches a release only through the required ones before it."""
        _widen_up_to(self.index, release, first)

    def at_share(self, version: str, share: float) -> Index:
        """A copy of the index, as a later step of a rollout has it."""
        release = self.named(version, index := deepcopy(self.index))
        release.rollout = share
        _widen_up_to(index, release, ())
        return index

    def check_share(self, version: str, share: float) -> None:
        """After `check`: a release that is offered to nobody yet has cut nobody off."""
        signers = list(map(keys.fingerprint, self._own or self._signed_by))
        known = set(gate.in_channel(self.index, signers))
        gate.refuse(p for p in gate.in_channel(self.at_share(version, share), signers) if p not in known)

    def check(self, named: Sequence[Release], *, only_warn: bool) -> None:
        """Settles what the index lists, and raises if that cuts off a device which is not cut off already.

        `named` are the releases that the command is about.
        """
        index = self.index
        if not index.compatible:
            raise Error(
                f"{self._folder.name} has no channel {index.channel}",
                hint="Publish a bundle first.",
                code=Code.NOT_FOUND,
            )
        _settle_flashed(index)
        for_all = [r for r in index.releases if r.rollout >= 100 and not r.withdrawn]
        # A device that has been away still needs its way past a hook or a limit. A later one may replace it.
        urgent = [r for r in index.releases if r.urgent and r.rollout and not r.withdrawn]
        replaced = max((at for at, r in enumerate(urgent) if r in for_all), default=0)
        kept = [*index.releases[-_LISTED:], *for_all[-1:], *urgent[replaced:], *named]
        index.releases = [
            r
            for r in index.releases
            if r in kept or r.flashed or r.recall or (r.required and not r.withdrawn)
        ]
        if not only_warn or self.has_new_signer:  # a withdrawal must not wait for downloads
            self._learn_traits()
        before, signers = (list(map(keys.fingerprint, s)) for s in (self._signed_by, self._own))
        for release in named:
            if (found := Traits.decode(release.traits or {})).development_key:
                gate.refuse(gate.signing(release.version, found, signers))
        signers = signers or before or list(Traits.decode(index.releases[-1].traits or {}).signers)
        old = set(gate.in_channel(self.saved, before))
        # Those that the change itself causes, whoever signs.
        tolerated = set(gate.in_channel(index, before)) if only_warn else set()
        problems = list(gate.in_channel(index, signers))
        gate.refuse(problem for problem in problems if problem not in old | tolerated)
        for problem in problems:
            progress.warn(f"{problem.message}. {problem.hint}")

    def _learn_traits(self) -> None:
        """From the bundles, where an older abupdate has written the index."""
        for release in (release for release in self.index.releases if release.traits is None):
            if not self._folder.fetch(release.file):
                progress.warn(
                    f"release {release.version} is not checked: {release.file} is missing or damaged"
                )
                continue
            with traits.in_bundle(self._folder.path / release.file) as content:
                release.traits = content.traits().encode()
            for earlier in (earlier for earlier in self.saved.releases if earlier.file == release.file):
                earlier.traits = release.traits

    def store(self) -> list[str]:
        """Copies the added bundle into the folder. Returns its name, if it is new there."""
        if not self._incoming:
            return []
        bundle, release = self._incoming
        is_there = self._folder.holds(release.file, release.size)
        if not is_there or self._folder.is_remote:  # this copy then serves for the deltas
            with bundle.open("rb") as source, durable.replacing(self._folder.path / release.file) as file:
                shutil.copyfileobj(source, file)
        return [] if is_there else [release.file]

    def _admit(self, compatible: str, new: str, release_id: str) -> Release | None:
        if self.index.compatible not in ("", compatible):
            raise Error(
                f"the channel is for {self.index.compatible!r}, and the release for {compatible!r}",
                hint="Give each kind of device a folder of its own.",
                code=Code.INCOMPATIBLE,
            )
        self.index.compatible = compatible
        known = next((r for r in self.index.releases if not version.compare(r.version, new)), None)
        if known and known.id != release_id:
            raise Error(
                f"the channel has another release {known.version}",
                hint="Give this one a new version.",
                code=Code.ALREADY_EXISTS,
            )
        return known

    def _list(self, known: Release | None, release: Release, *, keep_deltas: bool) -> Release:
        releases = self.index.releases
        if known:
            release.rollout, release.required = known.rollout, known.required
            release.withdrawn, release.urgent = known.withdrawn, known.urgent
            release.first, release.recall = known.first, known.recall
            release.notes = known.notes or release.notes
            release.flashed = release.flashed if known.flashed is None else known.flashed
            release.deltas = known.deltas if keep_deltas else release.deltas
            releases.remove(known)
        releases.append(release)
        releases.sort(key=lambda listed: cmp_to_key(version.compare)(listed.version))
        return release

    def save(self, serial: int | None = None, *, above: int = 0, anew: bool = False) -> bool:
        """Returns whether the index has changed. Its serial is then at least `serial`, and over `above`."""
        index = self.index
        with suppress(FileNotFoundError):
            is_same = index == self.saved and index.serial >= (serial or 0) and not anew
            if is_same and self.path.read_bytes() == self.signed(index):
                return False
        bundle_date = self._incoming[0].stat().st_mtime if self._incoming else None
        index.serial = serials.following(max(index.serial, above), serial, bundle_date=bundle_date)
        for recall in filter(None, (release.recall for release in index.releases)):
            recall.serial = recall.serial or index.serial
        self._folder.write_index(self.path.name, self.signed(index), index.serial)
        return True

    def signed(self, index: Index) -> bytes:
        return channel.encode(index, self._signers)


def _widen_up_to(index: Index, release: Release, first: Sequence[str]) -> None:
    earlier = index.releases[: index.releases.index(release)]
    for step in [*(r for r in earlier if r.required and not r.withdrawn and not release.withdrawn), release]:
        step.rollout = max(step.rollout, release.rollout)
        named = sorted({*(step.first or ()), *map(step.ticket, first)})
        step.first = named if named and step.rollout < 100 else None


def _settle_flashed(index: Index) -> None:
    """Devices have started from some release. If nobody has said which, that is the oldest."""
    if index.releases and all(release.flashed is None for release in index.releases):
        index.releases[0].flashed = True
