"""Staging a release and arming its trial."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from abupdate import durable
from abupdate.boot.entries import BootEntry, EntryState
from abupdate.device import hooks, network, trust
from abupdate.device.etc.changes import Etc
from abupdate.device.install import plan as planning
from abupdate.device.install import staging
from abupdate.device.lifecycle import trial, upkeep
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome, Result
from abupdate.errors import Error
from abupdate.progress import format_size
from abupdate.release import opening
from abupdate.release.bundle import Bundle, open_bundle
from abupdate.release.header import Piece
from abupdate.release.reader import Base, BundleReader
from abupdate.release.source import is_web
from abupdate.signing import keys


def apply(device: Device, source: str, **options: bool) -> Outcome:
    with authenticated(device, source) as bundle:
        return take(device, bundle, **options)


def take(
    device: Device,
    bundle: Bundle,
    *,
    retry: bool = False,
    allow_downgrade: bool = False,
    dry_run: bool = False,
    download_only: bool = False,
) -> Outcome:
    version = bundle.header.version
    if bundle.header.id == device.running.id:
        return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is running already.")
    if not dry_run:
        upkeep.prepare(device)
    planning.admit(device, bundle.header, retry=retry, allow_downgrade=allow_downgrade)
    entry = _already_staged(device, bundle)
    with metered(device, bundle, add=not dry_run):
        if dry_run:
            return _preview(device, bundle)
        if not entry or entry != device.armed:
            hooks.ask(device, version)
        if download_only:
            if not entry:
                opening.or_full(bundle, partial(_download, device, base=planning.base_of(device)))
            return Outcome(
                Result.UPDATE_AVAILABLE, version, f"Release {version} is downloaded, and not staged."
            )
        if entry:
            upkeep.ensure_boot_files(device, entry)
        else:
            entry = opening.or_full(bundle, partial(_install, device, base=planning.base_of(device)))
    outcome = arm(device, entry, f"Release {version}")
    tidy(device)
    return outcome


def metered(device: Device, bundle: Bundle, *, add: bool = True) -> AbstractContextManager[None]:
    return bundle.link.account(
        device.data.spool(bundle.header.id) / "spent", add=add and bundle.source.remote
    )


def arm(device: Device, entry: BootEntry, name: str) -> Outcome:
    trust.note(device)
    with suppress(Error, OSError):
        Etc(device).release_copies()
    is_new = device.armed != entry
    trial.arm(device, entry)
    if is_new:
        hooks.tell(device, "after-stage", entry.version)
    return waiting(entry, name)


def waiting(entry: BootEntry, name: str = "") -> Outcome:
    message = f"{name or f'Release {entry.version}'} is staged. Reboot to start its trial."
    return Outcome(Result.REBOOT_NEEDED, entry.version, message)


def tidy(device: Device) -> None:
    device.data.drop_downloads()
    with suppress(OSError):
        device.data.keep_reserve(device.config.download_reserve)


@contextmanager
def authenticated(device: Device, source: str, *, size: int = 0) -> Iterator[Bundle]:
    _ = device.config  # a bad file is reported before anything else happens
    link = network.link(device) if is_web(source) else None
    try:
        with open_bundle(source, trust.current(device), link, size=size) as bundle:
            yield bundle
    except keys.Untrusted as refusal:
        raise trust.explained(device, refusal) from None


def _already_staged(device: Device, bundle: Bundle) -> BootEntry | None:
    for entry in device.esp.entries():
        if entry.id == bundle.header.id and entry.standing is EntryState.UNCOMMITTED:
            with suppress(Error, OSError):
                upkeep.manifest_of(device, entry)
                if device.tree(entry).is_dir():
                    return entry
    return None


def _install(device: Device, bundle: Bundle, base: Base | None) -> BootEntry:
    contents = open_contents(device, bundle, base)
    return install(device, contents, planning.make(device, contents, base))


def open_contents(device: Device, bundle: Bundle, base: Base | None) -> BundleReader:
    header = bundle.header
    if bundle.source.remote:
        device.data.drop_downloads(but=header.id)
        device.data.make_room(header.manifest.size + header.index.size)
        bundle.spool_in(device.data.spool(header.id))
    return opening.reader_of(bundle, base)


def install(device: Device, contents: BundleReader, plan: planning.Plan) -> BootEntry:
    """Gets and verifies all that the release needs, once it is clear that it fits, and stages it."""
    pieces = _lacking(contents, plan)
    contents.bundle.check_quota(pieces)
    staging.make_room(device, plan)
    _fetch(device, contents.bundle, pieces)
    return staging.stage(device, contents, plan)


def _lacking(contents: BundleReader, plan: planning.Plan) -> list[Piece]:
    return contents.bundle.unspooled(contents.pieces(plan.lacking(contents.manifest)))


def _fetch(device: Device, bundle: Bundle, pieces: list[Piece]) -> None:
    if bundle.source.remote:
        device.data.make_room(sum(piece.size for piece in pieces))
    bundle.fetch(pieces)


def _download(device: Device, bundle: Bundle, base: Base | None) -> None:
    contents = open_contents(device, bundle, base)
    _fetch(device, bundle, _lacking(contents, planning.make(device, contents, base)))
    durable.sync_filesystem(device.data.mount)


def _estimate(device: Device, bundle: Bundle, base: Base | None) -> tuple[int, int]:
    """The bytes to fetch, and the space needed."""
    bundle.spool_in(device.data.spool(bundle.header.id), add=False)
    contents = opening.reader_of(bundle, base)
    plan = planning.make(device, contents, base)
    if error := planning.lack_of_space(device, plan):
        raise error
    pieces = _lacking(contents, plan)
    bundle.check_quota(pieces)
    if bundle.source.remote:
        device.data.make_room(sum(piece.size for piece in pieces), dry_run=True)
    return bundle.cost(pieces), plan.space


def _preview(device: Device, bundle: Bundle) -> Outcome:
    version, fetch, space = bundle.header.version, 0, 0
    if not _already_staged(device, bundle):
        fetch, space = opening.or_full(bundle, partial(_estimate, device, base=planning.base_of(device)))
    message = (
        f"Release {version} can be installed: {format_size(fetch)} to fetch, "
        f"at most {format_size(space)} of space."
    )
    return Outcome(
        Result.UPDATE_AVAILABLE, version, message, {"bytes_to_fetch": fetch, "space_needed": space}
    )
