"""Getting the pieces of a bundle that a device lacks.

They wait on the data partition. If that cannot take them, each is fetched as the release is written.
"""

from abupdate import durable, log
from abupdate.device.install import plan as planning
from abupdate.device.install import staging
from abupdate.device.record.device import Device
from abupdate.device.record.this_boot import housekeeping
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.reader import Base, BundleReader


def open_reader(device: Device, bundle: Bundle, base: Base | None) -> BundleReader:
    header = bundle.header
    if bundle.source.remote:
        with housekeeping("deleting old downloads", device.boot):
            device.data.drop_downloads(but=header.id)
        _make_room(device, bundle, header.manifest.size + header.index.size)
        bundle.spool_in(device.data.spool(header.id))
    return opening.reader_of(bundle, base)


def lacking(reader: BundleReader, plan: planning.Plan) -> list[Piece]:
    return reader.bundle.unspooled(reader.pieces(plan.lacking()))


def fetch(device: Device, bundle: Bundle, pieces: list[Piece]) -> None:
    if bundle.source.remote:
        _make_room(device, bundle, sum(piece.size for piece in pieces))
    bundle.fetch(pieces)


def _make_room(device: Device, bundle: Bundle, size: int) -> None:
    with log.ignoring("deleting what failed trials wrote"):
        while device.data.lack_of_space(size) and device.data.records.give_up_failed_trial():
            pass
    bundle.overflow = device.data.lack_of_space(size)
    if not bundle.overflow:
        with log.ignoring("making room for the download"):
            device.data.make_room(size)


def only(device: Device, bundle: Bundle, base: Base | None) -> None:
    """Fetches all that a later `apply` needs."""
    reader = open_reader(device, bundle, base)
    fetch(device, bundle, lacking(reader, planning.make(device, reader, base)))
    if bundle.overflow:
        raise bundle.overflow
    durable.sync_filesystem(device.data.mount)


def estimate(device: Device, bundle: Bundle, base: Base | None) -> tuple[int, int]:
    """The bytes to fetch, and the space needed. It writes nothing."""
    bundle.spool_in(device.data.spool(bundle.header.id), add=False)
    reader = opening.reader_of(bundle, base)
    plan = planning.make(device, reader, base)
    if (error := planning.lack_of_space(device, plan)) and not staging.dispensable(device, plan):
        raise error
    pieces = lacking(reader, plan)
    bundle.check_quota(pieces)
    return bundle.cost(pieces), plan.space
