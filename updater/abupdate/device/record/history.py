"""The last transitions of a device's releases, in its state and in its journal."""

import time
from enum import StrEnum

from abupdate import log
from abupdate.boot.deployment import Deployment
from abupdate.device.record.state import State, Transition

LENGTH = 100


class Event(StrEnum):
    STAGED = "staged"
    ARMED = "armed"
    UNSTAGED = "unstaged"
    TRIAL = "trial"
    HEALTHY = "healthy"
    FAILED = "failed"
    COMMITTED = "committed"
    REJECTED = "rejected"
    ROLLED_BACK = "rolled-back"
    RECALLED = "recalled"
    BOOT_SET = "boot-set"
    REQUEST = "request"


def record(state: State, event: Event, deployment: Deployment, reason: str | None = None) -> None:
    """It is saved in one write with the change that it describes."""
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    transition = Transition(now, deployment.version, deployment.id, deployment.number, event.value, reason)
    state.history = [*state.history, transition][-LENGTH:]
    message = f"Release {deployment.version}: {event}" + (f": {reason}" if reason else "")
    log.debug(message)
    fields = {"version": deployment.version, "id": deployment.id, "deployment": str(deployment.number)}
    log.to_journal(message, log.NOTICE, event=event, **fields)
