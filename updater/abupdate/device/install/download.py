"""Getting the pieces of a bundle that a device lacks. They wait on the data partition."""

from abupdate import durable
from abupdate.device.install import plan as planning
from abupdate.device.model import Device
from abupdate.release import opening
from abupdate.release.bundle import Bundle
from abupdate.release.header import Piece
from abupdate.release.reader import Base, BundleReader


def open_reader(device: Device, bundle: Bundle, base: Base | None) -> BundleReader:
    header = bundle.header
    if bundle.source.remote:
        device.data.drop_downloads(but=header.id)
        device.data.make_room(header.manifest.size + header.index.size)
        bundle.spool_in(device.data.spool(header.id))
    return opening.reader_of(bundle, base)


def lacking(reader: BundleReader, plan: planning.Plan) -> list[Piece]:
    return reader.bundle.unspooled(reader.pieces(plan.lacking()))


def fetch(device: Device, bundle: Bundle, pieces: list[Piece]) -> None:
    if bundle.source.remote:
        device.data.make_room(sum(piece.size for piece in pieces))
    bundle.fetch(pieces)


def only(device: Device, bundle: Bundle, base: Base | None) -> None:
    """Fetches all that a later `apply` needs."""
    reader = open_reader(device, bundle, base)
    fetch(device, bundle, lacking(reader, planning.make(device, reader, base)))
    durable.sync_filesystem(device.data.mount)


def estimate(device: Device, bundle: Bundle, base: Base | None) -> tuple[int, int]:
    """The bytes to fetch, and the space needed. It writes nothing."""
    bundle.spool_in(device.data.spool(bundle.header.id), add=False)
    reader = opening.reader_of(bundle, base)
    plan = planning.make(device, reader, base)
    if error := planning.lack_of_space(device, plan):
        raise error
    pieces = lacking(reader, plan)
    bundle.check_quota(pieces)
    if bundle.source.remote:
        device.data.make_room(sum(piece.size for piece in pieces), dry_run=True)
    return bundle.cost(pieces), plan.space
