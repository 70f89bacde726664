"""The fleet as a whole: counts, failures by their reason, and how far each release has come."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cmp_to_key, lru_cache

from abupdate.fleet.states import Channels, Device, State
from abupdate.release import version
from abupdate.release.channel import Index
from abupdate.release.report import ID_DIGITS

_STAMP = re.compile(r"^\[ *[\d.]+\] *")
_NUMBERS = re.compile(r"\b(0x)?[0-9a-f]*\d[0-9a-f]*\b")
# These say that something has failed, and the program's own last words say why.
_BYSTANDER = re.compile(r"(systemd|abupdate)(\[\d+\])?: ")
_ALARM = re.compile(
    r"error|exception|fatal|panic|fail|can't|cannot|denied|refused|no such|not found|killed|segfault", re.I
)
_LINES = 3  # for each reason
_newest_first = cmp_to_key(lambda a, b: version.compare(b, a))  # type: ignore[arg-type]


@dataclass
class Failure:
    state: State
    version: str
    reason: str
    devices: list[Device] = field(default_factory=list)
    lines: list[tuple[str, int]] = field(default_factory=list)  # that say why, with their numbers of devices


@dataclass
class Progress:
    """Of one release, in devices. No device is counted twice."""

    version: str
    offered: float | None = None  # per cent; None if no index at hand has it
    withdrawn: bool = False
    running: int = 0
    on_trial: int = 0
    staged: int = 0
    failed: int = 0  # they have rejected it, or gone silent in its trial


@dataclass
class Rollout:
    channel: str
    compatible: str
    devices: int
    releases: list[Progress]  # the newest first


@dataclass
class Overview:
    devices: Sequence[Device]
    versions: dict[str, str]  # of the indexes' releases, by their IDs as reports have them
    total: int  # without junk, forgeries, and cards that were replaced or retired
    without_vote: int
    attention: int
    states: dict[State, int]
    releases: dict[str, int]  # the newest first
    failures: list[Failure]  # the most common first
    rollouts: list[Rollout]


def telling_line(log: Sequence[str]) -> str:
    """The line that most likely says why a release has failed."""
    lines = [line for line in (_STAMP.sub("", line).strip() for line in log) if line]
    own = [line for line in lines if not _BYSTANDER.match(line)] or lines
    return next((line for line in reversed(own) if _ALARM.search(line)), own[-1] if own else "")


@lru_cache(4096)
def _kind(text: str) -> str:
    """The same for texts that differ only in process IDs, addresses, sizes and times."""
    return _NUMBERS.sub("0", text)


def _failures(devices: Iterable[Device]) -> list[Failure]:
    groups: dict[tuple[State, str, str], Failure] = {}
    for device in devices:
        if not (report := device.sighting.report):
            continue
        for state, text in device.findings:
            if state is State.FELL_BACK and report.fallback:
                release, reason = report.fallback.version, report.fallback.reason
            elif state is State.SILENT_IN_TRIAL and report.trial:
                release, reason = report.trial.version, "no report has come since its trial began"
            elif state in (State.UNHEALTHY, State.UPDATE_FAILED):
                release, reason = report.running.version, text
            else:
                continue
            group = groups.setdefault((state, release, _kind(reason)), Failure(state, release, reason))
            group.devices.append(device)
    for group in (group for group in groups.values() if group.state is State.FELL_BACK):
        alike = defaultdict(list)
        for report in (device.sighting.report for device in group.devices):
            if report and report.fallback and (line := telling_line(report.fallback.log)):
                alike[_kind(line)].append(line)
        common = sorted(alike.values(), key=len, reverse=True)[:_LINES]
        group.lines = [(lines[0], len(lines)) for lines in common]
    return sorted(groups.values(), key=lambda group: -len(group.devices))


def _versions(channels: Channels) -> dict[str, str]:
    releases = (release for published in channels.values() for release in published.index.releases)
    return {release.id[:ID_DIGITS]: release.version for release in releases}


def stages_of(device: Device, versions: Mapping[str, str]) -> dict[str, str]:
    """How far each release has come on it, by version, as a field of `Progress`."""
    if not (report := device.sighting.report):
        return {}
    stages = {versions[id]: "failed" for id in report.rejected if id in versions} if report.rejected else {}
    if report.fallback:
        stages[report.fallback.version] = "failed"
    if report.staged:
        stages[report.staged.version] = "staged"
    stages[report.running.version] = "running"
    if report.trial:
        stages[report.trial.version] = "failed" if device.has(State.SILENT_IN_TRIAL) else "on_trial"
    return stages


def _progress(devices: Sequence[Device], index: Index | None, versions: Mapping[str, str]) -> list[Progress]:
    listed = {release.version: release for release in index.releases} if index else {}
    counts = Counter(stage for device in devices for stage in stages_of(device, versions).items())
    # Of the releases that no device has, only those matter that are still to come.
    names = {name for name, _ in counts}
    newest = min(names, key=_newest_first)
    names.update(name for name in listed if version.compare(name, newest) > 0)
    return [
        Progress(
            name,
            listed[name].rollout if name in listed else None,
            name in listed and listed[name].withdrawn,
            *(counts[name, stage] for stage in ("running", "on_trial", "staged", "failed")),
        )
        for name in sorted(names, key=_newest_first)
    ]


def overview(devices: Sequence[Device], channels: Channels) -> Overview:
    counted = [device for device in devices if device.counts]
    running: Counter[str] = Counter()
    groups = defaultdict(list)
    for device in counted:
        if report := device.sighting.report:
            running[report.running.version] += 1
            groups[report.channel, report.compatible].append(device)
    states = Counter(device.state for device in devices)
    versions = _versions(channels)
    return Overview(
        devices,
        versions,
        total=len(counted),
        without_vote=sum(not device.sighting.enrolled_as for device in counted),
        attention=sum(bool(device.findings) for device in devices),
        states={state: states[state] for state in State if state in states},
        releases={name: running[name] for name in sorted(running, key=_newest_first)},
        failures=_failures(device for device in counted if device.findings),
        rollouts=[
            Rollout(
                *name, len(own), _progress(own, channels[name].index if name in channels else None, versions)
            )
            for name, own in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
        ],
    )
