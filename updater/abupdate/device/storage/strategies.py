"""Finding out which strategy a device uses."""

from abupdate.device.record.strategy import Strategy, System
from abupdate.device.storage.seed import Seeds
from abupdate.device.storage.snapshot import Snapshots
from abupdate.disk import layout
from abupdate.errors import Code, Error


def of(system: System) -> Strategy:
    for strategy in (Snapshots, Seeds):
        if system.partition in layout.SYSTEM_PARTITIONS[strategy.name]:
            return strategy(system)
    raise Error(
        f"no strategy uses a partition named {system.partition}",
        hint="It needs a newer abupdate.",
        code=Code.UNSUPPORTED_FORMAT,
    )
