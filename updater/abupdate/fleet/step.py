"""What is asked of a device's server, and what comes of it."""

from typing import NamedTuple

from abupdate.device.record.outcome import Outcome


class Request(NamedTuple):
    look: bool = False  # only say what is on offer
    retry: bool = False
    download_only: bool = False
    tends: bool = False  # even as a look, it answers hawkBit about an action that is under way


def server_answered() -> bool:
    """The probe for a release that the server itself has offered."""
    return True


class Step(NamedTuple):
    outcome: Outcome
    ready: bool = False  # a release of this server's waits for the reboot
    window_open: bool = False  # the server has a window of its own for that, which is open
