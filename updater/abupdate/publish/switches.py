"""Which devices can take a release without a reboot."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from abupdate import progress
from abupdate.publish.deltas import bases
from abupdate.publish.folder import Folder
from abupdate.release import live, opening
from abupdate.release.bundle import open_bundle
from abupdate.release.channel import Index, Release
from abupdate.release.manifest import Manifest


class Update(NamedTuple):
    old: str  # versions
    new: str
    switch: live.Switch


def manifest_of(bundle: Path) -> Manifest:
    with open_bundle(str(bundle.absolute()), None) as opened:
        return opening.reader_of(opened).manifest


def updates_to(
    release: Release, index: Index, folder: Folder, count: int, at_hand: Mapping[str, Path]
) -> Iterator[Update]:
    """From the same releases as its deltas. `at_hand` has, by their IDs, bundles that the folder may lack."""

    def manifest(of: Release) -> Manifest | None:
        if of.id in at_hand or folder.fetch(of.file):
            return manifest_of(at_hand.get(of.id) or folder.path / of.file)
        progress.warn(f"cannot tell whether the update is live: {of.file} is missing or damaged")
        return None

    # No bundle is downloaded for a project that declares nothing.
    older = [old for old in bases(index, release, count) if old.live or release.live]
    listed = {other.id for other in index.releases}
    unlisted = [path for release_id, path in at_hand.items() if release_id not in listed]
    if not (older or unlisted) or not (new := manifest(release)):
        return
    lines = list(new.lines())
    for manifests in (map(manifest_of, unlisted), filter(None, map(manifest, older))):
        for old in manifests:
            if (switch := live.compare(old.lines(), lines)).is_declared:
                yield Update(old.version, release.version, switch)
