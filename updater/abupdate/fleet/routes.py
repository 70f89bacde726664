"""Reaching a release by the cheapest of its files that serves: a delta, and otherwise the full bundle."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from abupdate import progress
from abupdate.device.install import apply
from abupdate.device.model import Device
from abupdate.device.outcome import Outcome
from abupdate.errors import Code, Error, explain, printable
from abupdate.fleet.sources import authenticated

# These concern the network or the device, so another file would fare no better.
_NOT_THE_FILE = {
    Code.UNREACHABLE,
    Code.BAD_SETTING,
    Code.BUSY,
    Code.DOWNGRADE,
    Code.REBOOT_FIRST,
    Code.REJECTED,
    Code.STATE_UNAVAILABLE,
    Code.TRIAL_RUNNING,
    Code.VETOED,
}


class Route(NamedTuple):
    location: str
    size: int = 0  # if it is known


def blames_file(error: Error | OSError) -> bool:
    return explain(error).code not in _NOT_THE_FILE


def take(
    device: Device,
    release_id: str,
    routes: Sequence[Route],
    options: apply.Options,
    reaches_server: apply.ServerProbe,
    watcher: Callable[[int, int], None] | None = None,
) -> Outcome:
    """`routes` lead to one release, the cheapest first. If none serves, the last one's failure is raised."""

    def attempt(route: Route) -> Outcome:
        with authenticated(device, route.location, size=route.size) as bundle:
            if bundle.header.id != release_id:
                raise Error(
                    f"{bundle.source.name} is not the release that the index names",
                    hint="Upload it again.",
                    code=Code.BAD_ANSWER,
                )
            bundle.link.watcher = watcher
            return apply.apply_bundle(device, bundle, options, reaches_server)

    for route in routes[:-1]:
        try:
            return attempt(route)
        except (Error, OSError) as error:
            if not blames_file(error):
                raise
            cause = str(explain(error))
        except Exception as error:  # no memory, or a fault in the decoder, which only an update can mend
            cause = f"decoding failed with {type(error).__name__}"
        progress.warn(f"{printable(cause)}; trying the release's next larger file")
    return attempt(routes[-1])
