"""One run of `abupdate publish`."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import progress
from abupdate.build import gate
from abupdate.build.project import devkey, memory
from abupdate.build.traits import Traits
from abupdate.errors import Code, Error
from abupdate.publish import notes, planning, switches
from abupdate.publish.channel import Channel
from abupdate.publish.deltas import Deltas
from abupdate.publish.folder import PUBLISHED, Folder
from abupdate.publish.plan import HOLD, TOLERANCE, Plan, Terms
from abupdate.publish.remote import folder_at
from abupdate.release.channel import SUFFIX, Index, Recall, Release, decode, notes_file
from abupdate.release.version import check_name, compare
from abupdate.signing import keys, signers


@dataclass(frozen=True)
class Request:
    to: Path | str  # a folder, or a server's URL
    channel: str
    release: str | None = None  # a bundle's path, or a version; with neither, the index is only signed anew
    key: Sequence[str] | None = None
    trust: Sequence[Path] = ()
    origin: str | None = None
    withdraw: bool = False
    recall: bool = False  # withdraws it too
    with_data: bool | None = None  # which data a recall has devices take
    reinstate: bool = False
    abandon: Sequence[str] = ()
    rollout: float | None = None
    steps: Sequence[float] = ()  # of a plan, in place of `rollout`
    first: Sequence[str] = ()  # device IDs
    hold: int | None = None
    tolerance: float | None = None
    job_key: Path | None = None
    required: bool | None = None
    urgent: bool | None = None
    flashed: bool | None = None
    notes: Path | None = None
    deltas: int = 3
    serial: int | None = None
    prune: bool = False
    list_only: bool = False
    dry_run: bool = False

    @property
    def bundle(self) -> Path | None:
        name = self.release or ""
        return Path(name) if name.lower().endswith(".abu") or Path(name).is_file() else None


class Published(NamedTuple):
    """After a dry run, what would be so."""

    place: str  # the folder's, safe to show
    listed: Index
    written: list[str]
    deleted: list[str]
    devices: list[dict[str, Any]]  # for those on each release, what they are offered
    updates: list[switches.Update]  # to the releases that were added or promoted


def publish(request: Request, confirm: Callable[[list[str]], None]) -> Published:
    """`confirm` gets the files that are to be deleted, and raises unless they may."""
    _validate(request := replace(request, withdraw=request.withdraw or request.recall))
    text = notes.read(request.notes) if request.notes else None
    # Without a release, the index is signed anew, unless all that is asked needs no key.
    has_change = request.release or request.abandon or request.serial is not None
    is_change = bool(has_change) or not (request.list_only or request.prune)
    signing = _signers(request.key) if is_change and (request.key or not request.dry_run) else []
    trust = list(map(keys.load_public, request.trust)) if signing else None
    with _opened(request) as folder:
        written, devices, updates = [], [], list[switches.Update]()
        if is_change:
            channel = Channel(folder, request.channel, signing, trust)
            old_plan = planning.current(folder, channel)
            listed, planned = _change(channel, request, old_plan, signing, text)
            devices = [_offers(channel, release) for release in reversed(channel.index.releases)]
            unlisted = {release.id: _unlisted_flashed(channel.index, release, request) for release in listed}
            for release in listed:
                at_hand = unlisted[release.id] | ({release.id: request.bundle} if request.bundle else {})
                updates += switches.updates_to(release, channel.index, folder, request.deltas, at_hand)
            if not request.dry_run:
                added = [*channel.store(), *notes.store(folder, text or b"")]
                deltas = Deltas(folder, channel.index, signing)
                for release in listed:
                    deltas.make(release, request.deltas, unlisted[release.id])
                written = _write(channel, deltas, folder, added, request, old_plan, planned)
        index = channel.index if is_change else _read(folder, request.channel)
        unnamed = _unnamed(folder, index) if request.prune else []
        if unnamed and not request.dry_run:
            confirm(unnamed)
            folder.delete(unnamed)
        return Published(folder.name, index, written, unnamed, devices, updates)


@contextmanager
def _opened(request: Request) -> Iterator[Folder]:
    folder = folder_at(request.to)
    with tempfile.TemporaryDirectory() as empty:
        if request.bundle and request.bundle.stat() and not folder.is_remote:
            if not request.dry_run:
                folder.path.mkdir(parents=True, exist_ok=True)
            elif not folder.path.exists():
                folder.path = Path(empty)
        with folder.opened(write=not (request.list_only or request.dry_run)):
            yield folder


class _Planned(NamedTuple):
    version: str
    terms: Terms
    job_key: bytes


def _change(
    channel: Channel, request: Request, old_plan: Plan | None, signing: list[keys.Signer], text: bytes | None
) -> tuple[list[Release], _Planned | None]:
    """Changes the index in memory. Returns the releases that have been added or promoted, and any plan."""
    listed: list[Release] = []
    if request.bundle:
        listed = [channel.add(request.bundle)]
    elif request.release and request.origin:
        listed = channel.promote(request.release, request.origin, warn_of_urgent=request.urgent is None)
    named = listed or ([channel.named(request.release)] if request.release else [])
    terms = (
        planning.continued(_terms(request), named[-1].version, old_plan, channel) if request.steps else None
    )
    if named:
        share = terms.steps[0] if terms else request.rollout
        _offer(channel, named[-1], replace(request, rollout=share), is_new=bool(listed))
        named[-1].notes = named[-1].notes if text is None else notes.digest(text)
    channel.abandon(request.abandon)
    channel.check([] if request.withdraw else named, only_warn=request.withdraw)
    if request.recall:
        _recall(named[-1], with_data=bool(request.with_data))
    if terms or request.first:
        channel.check_share(named[-1].version, terms.steps[-1] if terms else 1)
    planned = None
    if terms:
        job_key = planning.job_key(request.job_key, channel.index, list(map(keys.public_of, signing)))
        planned = _Planned(named[-1].version, terms, job_key)
    return [release for release in listed if release in channel.index.releases], planned


def _terms(request: Request) -> Terms:
    return Terms(
        sorted({*request.steps, *([0.0] if request.first else [])}),
        HOLD if request.hold is None else request.hold,
        TOLERANCE if request.tolerance is None else request.tolerance,
    )


def _recall(release: Release, *, with_data: bool) -> None:
    if release.traits is None or Traits.decode(release.traits).ignores_urgent == "old-updater":
        raise Error(
            f"release {release.version} has an abupdate older than 0.3.0, which knows no recall",
            hint="Use --withdraw, and publish a newer release.",
            code=Code.NOT_ALLOWED,
        )
    if not release.recall or release.recall.with_data != with_data:
        release.recall = Recall(0, with_data)  # it gets its serial with the index


def _offer(channel: Channel, release: Release, request: Request, *, is_new: bool) -> None:
    is_offered = is_new or request.rollout or request.first or request.urgent
    if release.withdrawn and is_offered and not (request.reinstate or request.withdraw):
        raise Error(
            f"release {release.version} is withdrawn from {request.channel}",
            hint="Publish a newer one. To offer this one again, add --reinstate.",
            code=Code.REJECTED,
        )
    release.withdrawn = request.withdraw or (release.withdrawn and not request.reinstate)
    release.recall = release.recall if release.withdrawn else None
    release.first = None if request.rollout == 0 or request.first else release.first
    release.rollout = release.rollout if request.rollout is None else request.rollout
    release.required = release.required if request.required is None else request.required
    release.urgent = release.urgent if request.urgent is None else request.urgent
    release.flashed = release.flashed if request.flashed is None else request.flashed
    if request.origin or request.rollout or request.first:
        channel.widen_up_to(release, request.first)
    if is_new and release is not (newest := channel.index.releases[-1]):
        progress.warn(f"release {release.version} is older than the channel's {newest.version}")


def _write(
    channel: Channel,
    deltas: Deltas,
    folder: Folder,
    stored: list[str],
    request: Request,
    old_plan: Plan | None,
    planned: _Planned | None,
) -> list[str]:
    # Otherwise each has had these signatures since its index got them, and need not be fetched.
    if not folder.is_remote or not request.release or channel.has_new_signer:
        deltas.sign(thorough=not request.release)
    # Above all that the old plan has signed, so that none of its indexes can follow this one.
    is_changed = channel.save(request.serial, above=old_plan.serial if old_plan else 0, anew=bool(planned))
    folder.finish(added := [*stored, *deltas.added], index := channel.path.name if is_changed else None)
    if old_plan and is_changed and not (planned and planned.version == old_plan.version):
        planning.end(folder, channel, old_plan, request.release)
    if planned:
        planning.begin(folder, channel, *planned)
    return [*added, index] if index else added


def _unlisted_flashed(index: Index, release: Release, request: Request) -> dict[str, Path]:
    """The bundles of the images that the project in this folder has built, and that are not published."""
    known = memory.load(Path(), index.compatible) or memory.Memory()
    listed = {other.id for other in index.releases}
    wanted = {
        id_: v for v, id_ in known.flashed.items() if id_ not in listed and compare(v, release.version) < 0
    }
    if not wanted:
        return {}
    at_hand = memory.bundles_at_hand(Path(), (request.bundle or Path()).parent, index.compatible)
    found = {header.id: path for path, header in at_hand if header.id in wanted}
    for version in (version for id_, version in wanted.items() if id_ not in found):
        progress.warn(f"cards with release {version} get no delta; publish its bundle, and then this again")
    return found


def _offers(channel: Channel, running: Release) -> dict[str, Any]:
    def shares(index: Index) -> list[dict[str, Any]]:
        own = next((release for release in index.releases if release.id == running.id), None)
        return [
            {"version": r.version, "rollout": r.rollout} for r in (gate.offers(index, own) if own else ())
        ]

    offered = gate.offers(channel.index, running)
    return {
        "running": running.version,
        "before": shares(channel.saved),
        "offered": shares(channel.index),
        "effects": gate.effects(running, offered[0]) if offered else [],
        "urgent": gate.urgent_share(channel.index, running) if offered else 0.0,
        "ignores_urgent": Traits.decode(running.traits or {}).ignores_urgent or None,
    }


def _read(folder: Folder, name: str) -> Index:
    if not (path := folder.path / (check_name("channel", name) + SUFFIX)).exists():
        raise Error(
            f"{folder.name} has no channel {name}", hint="Check the folder and the name.", code=Code.NOT_FOUND
        )
    return decode(f"{folder.name}/{path.name}", path.read_bytes(), None, name)


def _unnamed(folder: Folder, own: Index) -> list[str]:
    """Only what `publish` has named, and nothing if an index cannot be read."""
    names = {path.name.removesuffix(SUFFIX) for path in folder.path.glob(f"*{SUFFIX}")} - {own.channel}
    releases = [r for index in (own, *(_read(folder, name) for name in names)) for r in index.releases]
    named = {release.file for release in releases} | {d.file for release in releases for d in release.deltas}
    named |= {notes_file(release.notes) for release in releases if release.notes}
    return [name for name in folder.names() if PUBLISHED.fullmatch(name) and name not in named]


def _signers(names: Sequence[str] | None) -> list[keys.Signer]:
    if names:
        return list(map(signers.load, names))
    if not devkey.PATH.exists():
        hint = "Name a key that the devices trust, with --key."
        raise Error("the index needs a signature", hint=hint, code=Code.INVALID_ARGUMENT)
    devkey.warn("this channel is signed with")
    return [signers.load(devkey.PATH)]


def _validate(request: Request) -> None:
    def refuse(message: str, hint: str) -> Error:
        return Error(message, hint=hint, code=Code.INVALID_ARGUMENT)

    if request.list_only and (
        request.release or request.abandon or request.prune or request.serial is not None
    ):
        raise refuse("--list changes nothing", "Run it by itself.")
    needs_version = request.origin or request.withdraw
    marks = (request.rollout, request.required, request.urgent, request.flashed, request.notes)
    if request.recall != (request.with_data is not None):
        hint = "Write --recall --keep-data, or --recall --with-data for the data from before the release."
        raise refuse("a recall has to say which data the devices take", hint)
    if not request.steps and (request.job_key or request.hold is not None or request.tolerance is not None):
        raise refuse(
            "--hold, --tolerate and --job-key are for a rollout in steps", "Add --rollout 1,10,50,100."
        )
    if request.first and not request.steps and request.rollout is None:
        raise refuse("--first needs --rollout", "To offer it to those devices alone, add --rollout 0.")
    sets = request.reinstate or request.steps or any(mark is not None for mark in marks)
    if not request.release and (needs_version or sets):
        raise refuse("no release is named", "Name a bundle, or a version that is published.")
    if request.bundle and needs_version:
        raise refuse(
            f"{request.release} is a bundle", "With --from, --withdraw and --recall, name the version."
        )
    if request.release in request.abandon or (
        request.withdraw and (request.reinstate or request.urgent or request.steps or request.first)
    ):
        raise refuse("these options contradict each other", "Leave one out.")
