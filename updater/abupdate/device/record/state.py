"""What the state partition records: only what subvolumes and entries cannot show."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from abupdate import durable, progress
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error

FORMAT = 1
_FILE = "state.json"
_RESERVE = 8 * 1024**2


@dataclass
class Failure:
    version: str
    id: str
    reason: str
    log: list[str] = field(default_factory=list)
    final: bool = True  # otherwise a further try may go better


@dataclass
class Trial:
    install: int  # the deployment's number
    id: str
    tries: int = 0  # counted when armed
    needs_data: bool = False  # the release that armed it could mount the data partition
    needs_server: bool = False  # and could reach its server
    boot: str = ""  # the ID under which this try has logged
    healthy: bool = False
    failure: Failure | None = None


@dataclass
class Action:
    """What hawkBit has asked for."""

    number: int
    artifacts: list[str]  # their hashes, since a server that is set up anew uses the numbers again
    release: str
    version: str
    downloaded: bool = False
    started: bool = False  # the device was told to install it
    said: str = ""


@dataclass
class SetTrial:
    """A boot set in the idle slot, on its way to being the active one."""

    deployment: int
    slot: str
    id: str
    tries: int  # as the release's trial counts them; an older updater arms a further try without the set
    alone: bool = False  # its release is committed already
    needs_server: bool = False  # when alone
    requested: bool = False  # when alone: the one-shot is known to have been set
    started: bool = False
    probing: bool = False  # it did not start, and the next boot tests the firmware with the active set
    proven: bool = False  # it becomes the active one as soon as its deployment is the default


@dataclass
class BootSets:
    trial: SetTrial | None = None
    tryboot_works: bool = False
    declined: str = ""  # the set that is not in use, and gets no further trial of its own
    reason: str = ""  # why
    proven: list[int] = field(default_factory=list)  # the deployments that have run on their own set


@dataclass
class Transition:
    time: str
    version: str
    id: str
    deployment: int
    event: str
    reason: str | None


@dataclass
class State:
    trial: Trial | None = None
    rejected: list[Failure] = field(default_factory=list)
    fallback: Failure | None = None  # why the device last left a release, until the next commit
    keys: list[str] = field(default_factory=list)  # the trusted ones, in hex; empty until the first trial
    retired_keys: list[str] = field(default_factory=list)
    newest_version: str = ""  # the highest ever committed; only a higher one retires a key
    staged_by_hand: int = 0  # the last deployment that came from a stick or a named bundle
    tries_used: dict[str, int] = field(default_factory=dict)  # by the release whose trial was called off
    channels: dict[str, int] = field(default_factory=dict)  # the highest serial seen of each
    action: Action | None = None
    events: list[list[str]] = field(default_factory=list)  # those that the hooks have yet to hear of
    last_deployment: int = 0  # no number up to this one is given out again
    history: list[Transition] = field(default_factory=list)
    boot_sets: BootSets = field(default_factory=BootSets)
    unknown: dict[str, Any] = field(default_factory=dict)  # a newer updater's fields, kept for it

    def rejection(self, release_id: str) -> Failure | None:
        return next((failure for failure in self.rejected if failure.id == release_id), None)


_Record = TypeVar("_Record", Action, BootSets, Failure, SetTrial, Transition, Trial)


def _record(kind: type[_Record], values: dict[str, Any]) -> _Record:
    return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})


def _decode(data: bytes) -> State:
    values = json.loads(data)
    if (found := values.pop("format")) != FORMAT:
        hint = "It needs a newer abupdate."
        raise Error(
            f"the device's state has format {found}, and this abupdate reads {FORMAT}",
            hint=hint,
            code=Code.UNSUPPORTED_FORMAT,
        )
    state = State(rejected=[_record(Failure, failure) for failure in values.pop("rejected")])
    if trial := values.pop("trial"):
        state.trial = _record(Trial, trial)
        state.trial.failure = trial.get("failure") and _record(Failure, trial["failure"])
    if fallback := values.pop("fallback"):
        state.fallback = _record(Failure, fallback)
    state.keys, state.retired_keys = (
        [bytes.fromhex(key).hex() for key in values.pop(name, [])] for name in ("keys", "retired_keys")
    )
    state.newest_version = str(values.pop("newest_version", ""))
    state.staged_by_hand = int(values.pop("staged_by_hand", 0))
    state.tries_used, state.channels = (
        {key: int(number) for key, number in values.pop(name, {}).items()}
        for name in ("tries_used", "channels")
    )
    if action := values.pop("action", None):
        state.action = _record(Action, action)
    state.events = [[str(event), str(version)] for event, version in values.pop("events", [])]
    state.last_deployment = int(values.pop("last_deployment", 0))
    state.history = [_record(Transition, transition) for transition in values.pop("history", [])]
    state.boot_sets = _record(BootSets, sets := values.pop("boot_sets", {}))
    state.boot_sets.trial = sets.get("trial") and _record(SetTrial, sets["trial"])
    state.unknown = values
    return state


def load(folder: Path) -> State:
    try:
        return _decode((folder / _FILE).read_bytes())
    except FileNotFoundError:
        return State()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        # Refusing every update from now on would be worse than forgetting.
        progress.warn(
            f"{_FILE} is damaged ({error}); earlier tries, rejections and retired keys are forgotten"
        )
        return State()


def keep_reserve(folder: Path) -> None:
    """Applications have folders on this partition too. Its data and metadata share their space."""
    Reserve(folder).take(_RESERVE, 0)


def _write(path: Path, data: bytes) -> None:
    Reserve(path.parent).lend(lambda: durable.write(path, data, private=True))


def save(folder: Path, state: State) -> None:
    if state != load(folder):
        values = asdict(state)
        values = {"format": FORMAT, **values.pop("unknown"), **values}
        _write(folder / _FILE, json.dumps(values, indent=1).encode() + b"\n")
        # fsync leaves it in the log of Btrfs, which a read-only card cannot replay.
        durable.sync_filesystem(folder)


def check_writable(folder: Path) -> None:
    """By trying, since a full Btrfs may still show free space."""
    try:
        _write(folder / "probe", bytes(65536))
        (folder / "probe").unlink()
    except OSError as error:
        hint = "Remove what does not belong there, or see the kernel's log."
        raise Error(
            f"the state partition cannot be written: {error.strerror}", hint=hint, code=Code.STATE_UNAVAILABLE
        ) from None
