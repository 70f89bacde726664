"""The deltas of a channel: which to make, and keeping them signed."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from abupdate import durable, progress
from abupdate.build.traits import Traits
from abupdate.errors import Code, Error, explain
from abupdate.publish.folder import Folder, name_for, portable
from abupdate.release import envelope, opening
from abupdate.release.bundle import open_bundle
from abupdate.release.channel import Delta, Index, Release
from abupdate.signing import keys


def bases(index: Index, release: Release, count: int) -> list[Release]:
    """The last `count` before it, those on which devices may have stayed, and those on cards."""
    older = index.releases[: index.releases.index(release)]
    # Of the last few, every one may have failed its trials, or have reached few devices.
    stayed = [r for r in older if r.rollout >= 100 and not r.withdrawn][-1:]
    stayed += [r for r in older if r.required][-1:]
    return [r for r in older if r in older[::-1][:count] or r in stayed or r.flashed]


class Deltas:
    def __init__(self, folder: Folder, index: Index, signers: Sequence[keys.Signer]) -> None:
        self._folder, self._index, self._signers = folder, index, signers
        self.added: list[str] = []

    def make(self, release: Release, count: int, unlisted: Mapping[str, Path]) -> None:
        """`unlisted` has the bundles, by their IDs, of further releases that were flashed."""
        wanted = {base.id: base.file for base in bases(self._index, release, count)}
        for base in {**unlisted, **wanted} if count else ():
            known = [delta for delta in release.deltas if delta.base == base]
            if known and all(self._folder.holds(delta.file, delta.size) for delta in known):
                continue
            release.deltas = [delta for delta in release.deltas if delta not in known]
            needed = filter(None, (wanted.get(base), release.file))
            if lost := next((name for name in needed if not self._folder.fetch(name)), None):
                progress.warn(f"a delta to {release.version} is left out: {lost} is missing or damaged")
            else:
                old = self._folder.path / wanted[base] if base in wanted else unlisted[base]
                release.deltas += self._deltas(old, release)

    def _deltas(self, old: Path, release: Release, codec: int | None = None) -> list[Delta]:
        """The first is one that every device on `old` can decode: the oldest updater looks at no other."""
        from abupdate.encode import costs, writer

        with open_bundle(str(old.absolute()), None) as opened:
            base = opened.header
        progress.say(f"Making the delta from {base.version} to {release.version}")
        new, draft = (self._folder.path / name for name in (release.file, ".delta"))
        deltas = []
        try:
            made = writer.write_delta(old, new, draft, self._signers, codec=codec, assume_latest_codec=True)
            # So that a device can take any delta that it is offered for its cheapest route.
            if (size := draft.stat().st_size) < _cost_by_blocks(old, new):
                stem = f"{self._index.compatible}_{release.version}_from_{base.version}"
                deltas.append(Delta(base.id, self._adopt(draft, portable(stem)), size))
        finally:
            draft.unlink(missing_ok=True)
        for line in costs.table(made.costs):
            progress.say(line)
        return [*(self._deltas(old, release, codec=1) if made.may_be_too_new else []), *deltas]

    def sign(self, *, thorough: bool) -> None:
        """A device that trusts the index has to trust its deltas: an older updater tries nothing else."""
        for release in self._index.releases:
            is_development = Traits.decode(release.traits or {}).development_key
            for delta in [] if release.withdrawn or is_development else release.deltas:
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


def _cost_by_blocks(old: Path, new: Path) -> int:
    with open_bundle(str(old.absolute()), None) as first, open_bundle(str(new.absolute()), None) as second:
        reader = opening.reader_of(second)
        had, needed = (
            {chunk[0] for entry in release.manifest.entries for chunk in entry.chunks()}
            for release in (opening.reader_of(first), reader)
        )
        pieces = sorted(set(reader.pieces(needed - had)))
        return second.cost([]) + sum(piece.size for piece in pieces)
