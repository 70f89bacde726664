"""What state each device is in, and why it needs attention. Nothing here does input or output."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

from abupdate.fleet.sighting import Doubt, Sighting
from abupdate.release import version
from abupdate.release.channel import Index
from abupdate.release.report import ID_DIGITS, Report
from abupdate.signing import ssh

_HOUR, _DAY = 3600, 86400
_TRIAL_TAKES = 2 * _HOUR  # three tries at their default deadlines, and the way back, take less
_LOW = 10  # per cent free
_compare = lru_cache(4096)(version.compare)


class State(StrEnum):
    """The gravest first. A device is in the first that applies to it. All before ON_TRIAL need attention."""

    FORGED = "forged"
    TWO_CARDS = "two-cards"
    REPLAYED = "replayed"
    SILENT_IN_TRIAL = "silent-in-trial"
    OLD_CARD = "old-card"
    SILENT = "silent"
    UNHEALTHY = "unhealthy"
    FELL_BACK = "fell-back"
    DISK_ERRORS = "disk-errors"
    STUCK = "stuck"
    UPDATE_FAILED = "update-failed"
    STALE_INDEX = "stale-index"
    BACKUP_OVERDUE = "backup-overdue"
    LOW_SPACE = "low-space"
    NEW_CARD = "new-card"
    SAME_ID = "same-id"
    WARNING = "warning"
    NEVER_SEEN = "never-seen"
    JUNK = "junk"

    ON_TRIAL = "on-trial"
    WAITING = "waiting"
    OK = "ok"
    REPLACED = "replaced"
    RETIRED = "retired"


RANK = {state: rank for rank, state in enumerate(State)}
ATTENTION = [state for state in State if RANK[state] < RANK[State.ON_TRIAL]]
_GONE = (State.REPLACED, State.RETIRED)
Finding = tuple[State, str]


@dataclass(frozen=True)
class Published:
    index: Index
    time: float


Channels = Mapping[tuple[str, str], Published]  # by the channel's name and the kind of device


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    now: float
    silent_after: float
    stuck_after: float
    channels: Channels = field(default_factory=dict)
    notes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by device ID and title


@dataclass(slots=True)
class Device:
    sighting: Sighting
    device_id: str  # the one that the maker knows its key by, else the one that it claims
    notes: Mapping[str, str]
    calm: State  # its state, if nothing is found
    findings: list[Finding]
    requests: Sequence[Mapping[str, str]] = ()

    @property
    def state(self) -> State:
        return self.findings[0][0] if self.findings else self.calm

    @property
    def label(self) -> str:
        return self.device_id or self.sighting.name

    @property
    def fingerprint(self) -> str:
        return ssh.fingerprint(self.sighting.key) if self.sighting.key else ""

    @property
    def counts(self) -> bool:
        """Whether it stands for a device of today's fleet."""
        if self.calm in _GONE:
            return False
        return bool(self.sighting.enrolled_as or (self.sighting.report and self.state is not State.FORGED))

    def has(self, state: State) -> bool:
        return any(found is state for found, _ in self.findings)

    def add(self, state: State, text: str) -> None:
        self.findings = sorted([*self.findings, (state, text)], key=lambda finding: RANK[finding[0]])


def span(seconds: float) -> str:
    if seconds < 2 * _HOUR:
        return f"{max(0, int(seconds // 60))} min"
    return f"{int(seconds // _HOUR)} h" if seconds < 2 * _DAY else f"{int(seconds // _DAY)} days"


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _doubts(s: Sighting) -> Iterator[Finding]:
    if s.doubt is Doubt.TWO_CARDS:
        yield State.TWO_CARDS, "two boards report with this key, so its card has been copied"
    elif s.doubt is Doubt.REPLAYED:
        yield State.REPLAYED, "an older report has been written again, or the card restored from a backup"
    elif s.doubt and s.key and "newer abupdate" not in s.why:
        yield State.FORGED, f"something else lies in the place of its report: {s.why}"
    elif s.doubt:
        yield State.JUNK, s.why


def _silence(s: Sighting, report: Report, c: Circumstances) -> Iterator[Finding]:
    if s.seen is None:
        yield State.SILENT, "its report has been deleted"
        return
    quiet = c.now - s.seen
    # One that has reported from within its trial may wait long for someone to commit it.
    is_away = report.trial and report.running != report.trial and quiet > _TRIAL_TAKES
    if report.trial and (is_away or quiet > c.silent_after):
        yield State.SILENT_IN_TRIAL, f"no report for {span(quiet)}, in the trial of {report.trial.version}"
    elif quiet > c.silent_after:
        yield State.SILENT, f"no report for {span(quiet)}"


def _why_stuck(s: Sighting, report: Report, seen: float, c: Circumstances) -> str:
    """By the time of its last report, since nothing is known of what a silent device has done."""
    if report.trial:
        took = seen - (s.changed or seen)
        return f"on trial with {report.trial.version} for {span(took)}" if took > c.stuck_after else ""
    why = report.waiting or report.error
    if s.behind_since is not None and seen - s.behind_since > c.stuck_after:
        what = report.staged.version if report.staged else "an update"
        return f"{what} has waited for {span(seen - s.behind_since)}" + (why and f": {why}")
    published = c.channels.get((report.channel, report.compatible))
    if published and seen - published.time > c.stuck_after:
        for release in reversed(published.index.releases):
            is_newer = _compare(release.version, report.default.version) > 0
            is_open = is_newer and not release.withdrawn and release.id[:ID_DIGITS] not in report.rejected
            if is_open and release.reaches(report.device_id):
                offer = f"{release.version} has been on offer for {span(seen - published.time)}"
                return offer + (why and f": {why}")
    return ""


_Latest = dict[tuple[str, str], tuple[int, float]]  # each channel's serial, and since when it has that


def _latest_indexes(sightings: Sequence[Sighting], channels: Channels) -> _Latest:
    """Of a channel that is not at hand, the devices with a vote tell."""
    latest: _Latest = {}
    for s in sightings:
        if s.enrolled_as and s.report and s.changed is not None:
            serial, since = latest.get(name := (s.report.channel, s.report.compatible), (-1, 0))
            if (s.report.serial, -s.changed) > (serial, -since):
                latest[name] = s.report.serial, s.changed
    return latest | {name: (own.index.serial, own.time) for name, own in channels.items()}


def _why_stale(report: Report, seen: float, latest: _Latest, c: Circumstances) -> str:
    name = report.channel, report.compatible
    serial, since = latest.get(name, (report.serial, seen))
    if not report.channel or report.serial == serial:
        return ""
    if report.serial < serial and seen - since > _DAY:
        return f"it had not seen the index of {report.channel} {span(seen - since)} after that changed"
    if report.serial > serial and name in c.channels:
        return (
            f"it has seen the serial {report.serial}, so it refuses the published index, which has {serial}"
        )
    return ""


def _troubles(s: Sighting, report: Report, latest: _Latest, c: Circumstances) -> Iterator[Finding]:
    seen = s.seen or s.changed or c.now
    if report.health == "failed":
        yield State.UNHEALTHY, "; ".join(report.problems) or "its health checks have failed"
    if report.fallback:
        yield State.FELL_BACK, f"from {report.fallback.version}: {report.fallback.reason}"
    if report.disk_errors:
        yield State.DISK_ERRORS, f"its disk has had errors: {report.disk_errors}"
    if why := _why_stuck(s, report, seen, c):
        yield State.STUCK, why
    if report.error:
        yield State.UPDATE_FAILED, report.error
    if why := _why_stale(report, seen, latest, c):
        yield State.STALE_INDEX, why
    if report.backup_overdue and c.now > report.backup_overdue:
        last = (
            f"its last backup is {span(c.now - report.backed_up)} old"
            if report.backed_up
            else "it has no backup"
        )
        yield State.BACKUP_OVERDUE, last + (report.backup_error and f": {report.backup_error}")
    if report.free and min(report.free.values()) < _LOW:
        full = ", ".join(name for name, share in report.free.items() if share < _LOW)
        yield State.LOW_SPACE, f"less than {_LOW}% is free on {full}"
    if report.problems and report.health != "failed":
        yield State.WARNING, "; ".join(report.problems)
    if s.enrolled_as and report.device_id != s.enrolled_as:
        yield State.WARNING, f"it calls itself {report.device_id}"


def _device(s: Sighting, latest: _Latest, c: Circumstances) -> Device:
    report = s.report
    device_id = s.enrolled_as or s.retired_as or (report.device_id if report else "")
    device = Device(s, device_id, c.notes.get(device_id, {}), State.OK, [])
    if s.retired_as:
        device.calm = State.RETIRED
        return device
    if s.doubt:
        device.findings += _doubts(s)
    if report:
        device.findings += (*_silence(s, report, c), *_troubles(s, report, latest, c))
        if report.trial or report.staged or report.waiting:
            device.calm = State.ON_TRIAL if report.trial else State.WAITING
    elif s.seen is None:
        device.findings.append((State.NEVER_SEEN, "it has been provisioned, and has never reported"))
    if len(device.findings) > 1:
        device.findings.sort(key=lambda finding: RANK[finding[0]])
    return device


def _same_board(one: Sighting, other: Sighting) -> bool:
    return not set(one.boards).isdisjoint(other.boards)


def _follows(new: Sighting, old: Sighting, c: Circumstances) -> bool:
    """Whether one card can have taken the other's place: the old one has stopped, and the new one goes on."""
    if new.seen is None or not new.report:
        return False
    if old.seen is None:
        return True
    return old.seen <= new.seen and (_same_board(new, old) or c.now - old.seen > c.silent_after)


def _tell_apart(group: list[Device], c: Circumstances) -> None:
    """Of keys with one device ID. The holder of the ID is the latest, among those with a vote if any has."""
    holder = max(group, key=lambda d: (bool(d.sighting.enrolled_as), d.sighting.seen or 0))
    own = holder.sighting
    for device in group:
        other = device.sighting
        is_equal = bool(other.enrolled_as) == bool(own.enrolled_as)
        kinds = {s.report.compatible for s in (own, other) if s.report}
        if device is holder or (is_equal and len(kinds) > 1):
            continue
        retire = f"if it is gone, use --retire {device.fingerprint}"
        if _follows(own, other, c):
            device.calm, device.findings = State.REPLACED, []
            if other.enrolled_as:
                device.add(State.OLD_CARD, f"another card has its ID, but it still has a vote; {retire}")
        elif is_equal:
            for each in (device, holder):
                if not each.has(State.SAME_ID):
                    each.add(State.SAME_ID, f"{len(group)} cards have this ID, each with a key of its own")
        elif _follows(other, own, c):
            board = "the same board" if _same_board(own, other) else "a board that is new to it"
            accept = f"if you have replaced the card, use --accept {device.fingerprint}"
            device.add(State.NEW_CARD, f"an unknown key has this ID, on {board}; {accept}")
            if _same_board(own, other) and not holder.has(State.OLD_CARD):
                holder.calm, holder.findings = State.REPLACED, []
                holder.add(State.OLD_CARD, "its board reports with another card, which has no vote yet")
        else:
            device.findings = [(State.FORGED, "an unknown key claims the ID of a device that still reports")]


def _order(device: Device) -> tuple[int, str, int, str]:
    """pole-9 comes before pole-10."""
    label = device.label
    return RANK[device.state], label.rstrip("0123456789"), len(label), label


def assess(sightings: Sequence[Sighting], c: Circumstances) -> list[Device]:
    """The gravest first."""
    latest = _latest_indexes(sightings, c.channels)
    devices = [_device(s, latest, c) for s in sightings]
    first: dict[str, Device] = {}
    further = defaultdict(list)
    for device in devices:
        if device.device_id and device.calm is not State.RETIRED:  # noqa: SIM102
            if first.setdefault(device.device_id, device) is not device:
                further[device.device_id].append(device)
    for device_id, others in further.items():
        _tell_apart([first[device_id], *others], c)
    return sorted(devices, key=_order)


def _plain(text: str) -> str:
    """Without case and accents."""
    if text.isascii():
        return text.lower()
    return "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))


def search(devices: Sequence[Device], words: Sequence[str]) -> list[Device]:
    wanted = _plain(" ".join(words)).split()

    def text_of(device: Device) -> str:
        report, states = device.sighting.report, [state for state, _ in device.findings] or [device.calm]
        return _plain(
            " ".join([device.label, report.hostname if report else "", *device.notes.values(), *states])
        )

    return [device for device in devices if not wanted or all(map(text_of(device).__contains__, wanted))]
