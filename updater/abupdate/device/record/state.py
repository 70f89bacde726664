"""What a device has to remember: only what subvolumes and entries cannot show.

No other module reads or writes state.json. The original lies on the state partition, and a copy on the data
partition. The original is written first and has the last word, since older updaters know no other. Only a
copy that was written in its place is *ahead*: it then names the state that it began from, so that its changes
can be merged with any that the original has had.
"""

import json
import os
import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from abupdate import durable, log, progress
from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk.reserve import Reserve
from abupdate.errors import Code, Error
from abupdate.release.version import compare

FORMAT = 1
FILE = "state.json"
_RESERVE = 8 * 1024**2
_PAUSES = (0, 0.1, 0.4)  # seconds before each attempt to read
_MOST_SET_ASIDE = 9
_MOST_RECALLED = 20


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
class Recall:
    """The way back from a recalled release. The target's entry is uncommitted meanwhile, for its trial."""

    id: str  # of the recalled release
    serial: int
    with_data: bool
    source: int  # deployments
    target: int


@dataclass
class Recalled:
    id: str
    serial: int = 0  # of the last recall that has had its trial
    problem: str = ""  # why the device stays on the release
    is_copied: bool = False  # its data is set aside


@dataclass
class Answer:
    """How a request to this device has ended."""

    id: str
    kind: str
    result: str  # done, refused or failed
    message: str = ""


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
    recall: Recall | None = None
    recalled: list[Recalled] = field(default_factory=list)
    failed_boot: str = ""  # the ID under which the last trial that failed has logged
    request_counters: dict[str, int] = field(default_factory=dict)  # the highest of each key, in hex
    answers: list[Answer] = field(default_factory=list)  # to the last requests
    unknown: dict[str, Any] = field(default_factory=dict)  # a newer updater's fields, kept for it

    def rejection(self, release_id: str) -> Failure | None:
        return next((failure for failure in self.rejected if failure.id == release_id), None)

    def recalled_of(self, release_id: str) -> Recalled | None:
        return next((entry for entry in reversed(self.recalled) if entry.id == release_id), None)

    def note_recalled(self, entry: Recalled) -> None:
        self.recalled = [*(other for other in self.recalled if other.id != entry.id), entry][-_MOST_RECALLED:]


def _typed(kind: Any, value: Any) -> Any:
    """Makes JSON's `value` a `kind`. Fields that it does not know are left out."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _typed(inner[0], value)
    if origin is list:
        return [_typed(inner[0], item) for item in value]
    if origin is dict:
        return {key: _typed(inner[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        known = kind.__annotations__
        return kind(**{name: _typed(known[name], item) for name, item in value.items() if name in known})
    return value if kind is Any else kind(value)


def _decode(values: dict[str, Any]) -> State:
    state: State = _typed(State, values)
    state.unknown = {name: value for name, value in values.items() if name not in State.__annotations__}
    for keys in (state.keys, state.retired_keys):
        keys[:] = [bytes.fromhex(key).hex() for key in keys]
    return state


def _encode(state: State) -> dict[str, Any]:
    values = asdict(state)
    return {**values.pop("unknown"), **values}


def _merge_field(base: Any, ours: Any, theirs: Any) -> Any:
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if type(base) is type(ours) is type(theirs) is list:
        kept = [item for item in ours if item in theirs or item not in base]
        return kept + [item for item in theirs if item not in ours and item not in base]
    if type(base) is type(ours) is type(theirs) is dict:
        both = {key: _merge_field(base.get(key), ours[key], theirs[key]) for key in ours if key in theirs}
        return {key: value for key, value in (theirs | ours).items() if key not in base} | both
    if type(ours) is type(theirs) is int:
        return max(ours, theirs)
    return ours


def _merge(base: State, ours: State, theirs: State) -> State:
    """With the changes that each has made to `base`. Where they cannot both hold, ours do."""
    merged = State(*map(_merge_field, *(vars(state).values() for state in (base, ours, theirs))))
    if (
        base.newest_version != theirs.newest_version
        and compare(theirs.newest_version, merged.newest_version) > 0
    ):
        merged.newest_version = theirs.newest_version
    merged.keys = [key for key in merged.keys if key not in merged.retired_keys]
    return merged


@dataclass
class _File:
    """What one state.json holds. A file that is missing holds the empty state."""

    state: State = field(default_factory=State)
    # In a copy that is ahead: a name for this version of it, and the state that it began from.
    ahead: str = ""
    base: State | None = None
    # In an original: the name of the last copy that it took in. None if it was begun without regard to one.
    merged: str | None = None


def _parse(data: bytes) -> _File:
    values = json.loads(data)
    if (found := values.pop("format")) != FORMAT:
        raise Error(
            f"the device's state has format {found}, and this abupdate reads {FORMAT}",
            hint="It needs a newer abupdate.",
            code=Code.UNSUPPORTED_FORMAT,
        )
    ahead, base, merged = values.pop("ahead", ""), values.pop("base", None), values.pop("merged", None)
    return _File(_decode(values), ahead, _decode(base) if ahead else None, merged)


def _read(folder: Path) -> _File | None:
    """None if it stays unreadable."""
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            return _parse((folder / FILE).read_bytes())
        except FileNotFoundError:
            return _File()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            log.ignored(f"reading {folder / FILE}", error)
    return None


def _write(folder: Path, new: _File, old: _File | None) -> None:
    if old is None:
        names = [folder / f"{FILE}.damaged-{number + 1}" for number in range(_MOST_SET_ASIDE)]
        with suppress(FileNotFoundError):  # an earlier attempt has set it aside
            (folder / FILE).rename(next((name for name in names if not name.exists()), names[-1]))
    values = {"format": FORMAT, **_encode(new.state)}
    values |= {"ahead": new.ahead, "base": _encode(new.base)} if new.base else {}
    values |= {} if new.merged is None else {"merged": new.merged}
    durable.write(folder / FILE, json.dumps(values, indent=1).encode() + b"\n", private=True)


def _write_for_good(folder: Path, new: _File, old: _File | None) -> None:
    Reserve(folder).lend(lambda: _write(folder, new, old))
    # fsync leaves it in the log of Btrfs, which a read-only card cannot replay.
    durable.sync_filesystem(folder)


def _combine(original: _File | None, copy: _File | None) -> State:
    if not original or not copy:
        return (original or copy or _File()).state
    if copy.base and original.state == copy.base and copy.ahead != original.merged:
        return copy.state
    if original.merged is None:  # the partition is new, or an older updater has forgotten what it held
        return _merge(State(), original.state, copy.state)
    if copy.base and copy.ahead != original.merged:
        return _merge(copy.base, original.state, copy.state)
    return original.state


class Store:
    """The two files. Only `save` writes, and its caller holds the device's lock."""

    def __init__(
        self, folder: Path, data: Path | None = None, *, persistent: bool = True, boot: ThisBoot | None = None
    ) -> None:
        """Unless `persistent`, `folder` is memory. It then serves only if there is no `data` either."""
        self._original, self._copy = folder if persistent or not data else None, data
        self._persistent = list(filter(None, (folder if persistent else None, data)))
        self._boot, self._loaded, self._warned = boot, State(), False

    @property
    def remembers(self) -> bool:
        return any(os.access(folder, os.W_OK) for folder in self._persistent)

    def _read_both(self) -> tuple[_File | None, _File | None]:
        original, copy = (_read(folder) if folder else _File() for folder in (self._original, self._copy))
        if not (original and copy) and not self._warned:
            self._warned, other = True, original or copy
            text = f"{FILE} on the {'data' if original else 'state'} partition is damaged; "
            if other and other != _File():
                text += "the other partition has it too"
            else:  # refusing every update from now on would be worse than forgetting
                text += "earlier tries, rejections, retired keys and the history are forgotten"
            progress.warn(text)
            if self._boot:
                with log.ignoring("noting a warning"):
                    self._boot.warn("state-file", text)
        return original, copy

    def load(self) -> State:
        self._loaded = _combine(*self._read_both())
        return deepcopy(self._loaded)

    def save(self, state: State) -> list[Transition]:
        """Stores what has changed in `state` since `load`. Returns what is new in its history."""
        original, copy = self._read_both()
        stored = _combine(original, copy)
        if stored != self._loaded:  # as when a file that `load` could not read is back
            vars(state).update(vars(_merge(self._loaded, state, deepcopy(stored))))
        if state != stored:
            self._write_both(state, original, copy)
        elif (original, copy) != (_File(), _File()):
            with log.ignoring("bringing the state and its copy into line"):
                self._write_both(state, original, copy)
        self._loaded = deepcopy(state)
        return [item for item in state.history if item not in stored.history]

    def _write_both(self, state: State, original: _File | None, copy: _File | None) -> None:
        if not self._original:
            self._write_ahead(state, (copy.base or copy.state) if copy else State(), copy)
            return
        new = _File(state, merged=(copy and copy.ahead) or (original and original.merged) or "")
        try:
            if new != original:
                _write_for_good(self._original, new, original)
        except OSError as error:
            if not self._copy:
                raise
            log.ignored("writing to the state partition", error)
            began = original.state if original else (copy.base or copy.state) if copy else State()
            self._write_ahead(state, began, copy)
            return
        # Not from the reserve, which would be written anew each time. The next save tries again.
        if self._copy and _File(state) != copy:
            with log.ignoring("copying the state"):
                _write(self._copy, _File(state), copy)

    def _write_ahead(self, state: State, base: State, copy: _File | None) -> None:
        assert self._copy
        if not copy or state != copy.state or base != (copy.base or copy.state):
            _write_for_good(self._copy, _File(state, os.urandom(8).hex(), base), copy)


def load(boot: ThisBoot) -> State:
    """For reading without a `Device`."""
    data = boot.data if boot.data_is_persistent else None
    return Store(boot.state, data, persistent=boot.state_is_persistent, boot=boot).load()


def keep_reserve(folder: Path) -> None:
    """Applications have folders on this partition too. Its data and metadata share their space."""
    Reserve(folder).take(_RESERVE, 0)


def check_writable(folder: Path, *, remembers: bool = False) -> None:
    """By trying, since a full Btrfs may still show free space. `remembers` is the device's."""
    if remembers and not os.access(folder, os.W_OK):
        return  # the copy stands in for a partition that is read-only
    try:
        Reserve(folder).lend(lambda: durable.write(folder / "probe", bytes(65536), private=True))
        (folder / "probe").unlink()
    except OSError as error:
        hint = "Remove what does not belong there, or see the kernel's log."
        raise Error(
            f"the state partition cannot be written: {error.strerror}", hint=hint, code=Code.STATE_UNAVAILABLE
        ) from None
