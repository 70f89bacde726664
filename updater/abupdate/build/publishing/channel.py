"""Putting releases into a channel: a folder whose files never change, but for each channel's index."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cmp_to_key
from pathlib import Path

from abupdate import durable, progress
from abupdate.build.publishing import serials
from abupdate.build.publishing.folder import Folder, name_for
from abupdate.errors import Code, Error, explain
from abupdate.release import channel, envelope, opening, version
from abupdate.release.bundle import open_bundle
from abupdate.release.channel import Delta, Index, Release
from abupdate.signing import keys

# Every device fetches the index after each change, so it lists no more than these, and those still needed.
_LISTED = 10


class Channel:
    """Nothing that devices see changes before `save`."""

    def __init__(
        self, folder: Folder, name: str, signers: Sequence[keys.Signer], trust: Collection[bytes]
    ) -> None:
        self._folder, self._signers = folder, signers
        self._own = {keys.public_of(signer) for signer in signers}
        self._trusted = self._own | set(trust)
        self._has_new_signer = False  # whom an index that was read does not have
        self.path = self._path(name)
        self.index = self._read(name) if self.path.exists() else Index(name, "")
        self._saved = deepcopy(self.index)
        self.added: list[str] = []
        self._bundle_date: float | None = None
        if not self.path.exists() and _portable(name) != name:
            progress.warn(
                f"some hosts would rename {self.path.name}; a name such as {_portable(name)} is safe"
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
        self._has_new_signer |= not self._own <= channel.signers_of(path.read_bytes())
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
            opened.fetch(opening.reader_of(opened).all_pieces())
        if self._own.isdisjoint(opened.signers):
            progress.warn("the index gets another key than the bundle has; devices have to trust both")
        self._bundle_date = bundle.stat().st_mtime
        name = name_for(bundle, _portable(f"{header.compatible}_{header.version}"))
        is_there = self._folder.holds(name, opened.size)
        if not is_there or self._folder.is_remote:  # this copy then serves for the deltas
            with bundle.open("rb") as source, durable.replacing(self._folder.path / name) as file:
                shutil.copyfileobj(source, file)
        if not is_there:
            self.added.append(name)
        release = Release(header.version, header.id, name, opened.size)
        # With a further signature it is another file, to which the old deltas do not lead.
        return self._list(known, release, keep_deltas=bool(known and known.file == name))

    def promote(self, wanted: str, origin: str) -> Release:
        other = self._read(origin)
        release = self.named(wanted, other)
        if release.withdrawn:
            raise Error(
                f"release {wanted} is withdrawn from {origin}",
                hint="Publish its bundle instead.",
                code=Code.INVALID_ARGUMENT,
            )
        if not self._folder.holds(release.file, release.size):
            hint = "Fetch it from the server, or publish the bundle."
            raise Error(
                f"{self._folder.name}/{release.file} is missing or damaged", hint=hint, code=Code.NOT_FOUND
            )
        known = self._admit(other.compatible, release.version, release.id)
        return self._list(known, replace(release, rollout=100.0), keep_deltas=False)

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
            release.deltas = known.deltas if keep_deltas else release.deltas
            releases.remove(known)
        releases.append(release)
        releases.sort(key=lambda listed: cmp_to_key(version.compare)(listed.version))
        if release is not releases[-1]:
            progress.warn(f"release {release.version} is older than the channel's {releases[-1].version}")
        return release

    def make_deltas(self, release: Release, count: int) -> None:
        """From the last `count`, and from those on which devices may have stayed."""
        older = self.index.releases[: self.index.releases.index(release)]
        # Of the last few, every one may have failed its trials, or have reached few devices.
        stayed = [r for r in older if r.rollout >= 100 and not r.withdrawn][-1:]
        stayed += [r for r in older if r.required][-1:]
        wanted = [r for r in older if count and (r in older[-count:] or r in stayed)]
        for base in wanted:
            known = [delta for delta in release.deltas if delta.base == base.id]
            if known and all(self._folder.holds(delta.file, delta.size) for delta in known):
                continue
            release.deltas = [delta for delta in release.deltas if delta not in known]
            if lost := next((r.file for r in (base, release) if not self._folder.fetch(r.file)), None):
                progress.warn(f"no delta from {base.version}: {lost} is missing or damaged")
            else:
                release.deltas += self._deltas(base, release)

    def _deltas(self, base: Release, release: Release, codec: int | None = None) -> list[Delta]:
        """The first is one that every device on `base` can decode: abupdate 0.1.0 looks at no other."""
        from abupdate.build.deltas import costs, writer

        progress.say(f"Making the delta from {base.version} to {release.version}")
        old, new, draft = (self._folder.path / name for name in (base.file, release.file, ".delta"))
        deltas = []
        try:
            made = writer.write_delta(old, new, draft, self._signers, codec=codec)
            # So that a device can take any delta that it is offered for its cheapest route.
            if (size := draft.stat().st_size) < _cost_by_blocks(old, new):
                stem = f"{self.index.compatible}_{release.version}_from_{base.version}"
                deltas.append(Delta(base.id, self._adopt(draft, _portable(stem)), size))
        finally:
            draft.unlink(missing_ok=True)
        for line in costs.table(made.costs):
            progress.say(line)
        return [*(self._deltas(base, release, codec=1) if made.may_be_too_new else []), *deltas]

    def sign_deltas(self, *, thorough: bool) -> None:
        """A device that trusts the index has to trust its deltas: an older updater tries nothing else."""
        if self._folder.is_remote and not (thorough or self._has_new_signer):
            return  # each has had these signatures since its index got them, and need not be fetched
        for release in self.index.releases:
            for delta in [] if release.withdrawn else release.deltas:
                try:
                    self._sign(delta)
                except (Error, OSError) as error:
                    if explain(error).code not in (Code.NOT_FOUND, Code.BAD_BUNDLE):
                        raise
                    if thorough or (self._folder.path / delta.file).exists():
                        progress.warn(f"a delta to {release.version} is not signed anew: {explain(error)}")

    def _sign(self, delta: Delta) -> None:
        """Into a further file, since a published one never changes."""
        path, draft = self._folder.path / delta.file, self._folder.path / ".delta"
        self._folder.fetch(delta.file)
        with open_bundle(str(path.absolute()), None) as opened:
            lacking = [signer for signer in self._signers if keys.public_of(signer) not in opened.signers]
        if not lacking:
            return
        try:
            shutil.copyfile(path, draft)
            if name_for(draft, stem := delta.file.rpartition("_")[0]) != delta.file:
                raise Error(f"{path} is damaged", code=Code.BAD_BUNDLE)
            for signer in lacking:
                envelope.add_signature(draft, signer)
            delta.size, delta.file = draft.stat().st_size, self._adopt(draft, stem)
        finally:
            draft.unlink(missing_ok=True)

    def _adopt(self, draft: Path, stem: str) -> str:
        if not self._folder.holds(name := name_for(draft, stem), draft.stat().st_size):
            durable.rename(draft, self._folder.path / name)
            self.added.append(name)
        return name

    def save(self, serial: int | None = None) -> bool:
        """Returns whether the index has changed. Its serial is then at least `serial`."""
        index = self.index
        if not index.compatible:
            raise Error(
                f"{self._folder.name} has no channel {index.channel}",
                hint="Publish a bundle first.",
                code=Code.NOT_FOUND,
            )
        for_all = [r for r in index.releases if r.rollout >= 100 and not r.withdrawn][-1:]
        kept = [*index.releases[-_LISTED:], *for_all]
        index.releases = [r for r in index.releases if r in kept or (r.required and not r.withdrawn)]
        with suppress(FileNotFoundError):
            is_same = index == self._saved and index.serial >= (serial or 0)
            if is_same and self.path.read_bytes() == channel.encode(index, self._signers):
                return False
        index.serial = serials.following(index.serial, serial, bundle_date=self._bundle_date)
        durable.write(self.path, channel.encode(index, self._signers))
        # nginx makes its ETag from the size and the second, so no two indexes may share a second.
        os.utime(self.path, (index.serial % 2**32,) * 2)
        return True


def _portable(name: str) -> str:
    """GitHub renames a file with ~ or ^ or two dots in a row, and S3 reads + as a space."""
    return re.sub(r"[^A-Za-z0-9._-]|\.\.+", "-", name)


def _cost_by_blocks(old: Path, new: Path) -> int:
    with open_bundle(str(old.absolute()), None) as first, open_bundle(str(new.absolute()), None) as second:
        reader = opening.reader_of(second)
        had, needed = (
            {chunk[0] for entry in release.manifest.entries for chunk in entry.chunks()}
            for release in (opening.reader_of(first), reader)
        )
        pieces = sorted(set(reader.pieces(needed - had)))
        return second.cost([]) + sum(piece.size for piece in pieces)
