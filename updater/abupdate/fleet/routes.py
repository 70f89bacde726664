"""Reaching a release by the cheapest of its files that serves: a delta, and otherwise the full bundle."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from abupdate import log, progress
from abupdate.device.install import apply
from abupdate.device.record.device import Device
from abupdate.device.record.outcome import Outcome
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

# The kernel's killer leaves no chance to turn to the bundle. Fewer deaths may well have been power cuts.
_MOST_DEATHS = 3
_DEATHS = "deaths"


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
                    f"{bundle.source.name} is not the release that was offered",
                    hint="Upload it again.",
                    code=Code.BAD_ANSWER,
                )
            bundle.link.watcher = watcher
            return apply.apply_bundle(device, bundle, options, reaches_server)

    spool = device.data.spool(release_id)
    if len(routes) > 1 and _deaths(spool) >= _MOST_DEATHS:
        progress.warn("the updater has died on the delta again and again, perhaps for lack of memory")
        routes = routes[::-1]
    for route in routes[:-1]:
        try:
            with nullcontext() if options.dry_run else _counting_death(spool):
                return attempt(route)
        except (Error, OSError) as error:
            if not blames_file(error):
                raise
            cause = str(explain(error))
        except Exception as error:  # no memory, or a fault in the decoder, which only an update can mend
            cause = f"decoding failed with {type(error).__name__}"
        progress.warn(f"{printable(cause)}; trying the release's next file")
    return attempt(routes[-1])


def _pieces(spool: Path) -> int:
    return sum(1 for _ in spool.glob("?" * 64))


def _deaths(spool: Path) -> int:
    """The attempts in a row that never came to an end, and fetched nothing new."""
    with suppress(OSError, ValueError):
        deaths, pieces = map(int, (spool / _DEATHS).read_text().split())
        return deaths if deaths >= _MOST_DEATHS or pieces == _pieces(spool) else 0
    return 0


@contextmanager
def _counting_death(spool: Path) -> Iterator[None]:
    """Counts one in advance, and takes it back if this process lives to."""
    deaths = _deaths(spool)

    def note(count: int) -> None:
        with log.ignoring("counting attempts", OSError):
            if count:
                spool.mkdir(parents=True, exist_ok=True)
                (spool / _DEATHS).write_text(f"{count} {_pieces(spool)}")
            else:
                (spool / _DEATHS).unlink(missing_ok=True)

    note(deaths + 1)
    try:
        yield
    finally:
        note(deaths if spool.exists() and deaths >= _MOST_DEATHS else 0)
