"""Volumes and networks. Podman forgets both at a reboot, and makes them as the release describes them."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from abupdate import parsing, progress
from abupdate.build.containers.quadlets import Quadlet, Value, literal
from abupdate.device.userdata import declared
from abupdate.disk.initrd import TRIAL_DATA

FOLDER = "/var/lib/containers/storage/volumes"
# These two are shared with the script restore-volumes.
DESCRIBED = "usr/lib/abupdate/described-by-quadlets"
OWNERS = "/run/containers/volume-owners"
_SCRATCH = ("/run", "/tmp", "/var/run")


def _clean(path: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", path))


def _fields(mount: Value) -> dict[str, str]:
    names = {"src": "source", "dst": "target", "dest": "target", "destination": "target"}
    return {names.get(key, key): text for key, _, text in (p.partition("=") for p in mount.text.split(","))}


def _mounts(quadlet: Quadlet) -> Iterator[tuple[str, str, Value]]:
    """The source and the target of each. An anonymous volume has no source."""
    for value in quadlet.setting("Volume", "--volume", "-v"):
        parts = value.text.split(":")
        yield parts[0] if parts[1:] else "", _clean(parts[:2][-1]), value
    for value in quadlet.setting("Tmpfs", "--tmpfs"):
        yield "/tmpfs", _clean(value.text.partition(":")[0]), value
    for value in (*quadlet.words("Mount"), *quadlet.options("--mount")):
        fields = _fields(value)
        source = fields.get("source", "") if fields.get("type", "volume") == "volume" else "/other"
        yield source, _clean(fields.get("target") or fields.get("source", "")), value


def _inherited(quadlet: Quadlet, everything: list[Quadlet], wanted: Mapping[Path, list[str]]) -> set[str]:
    """The paths that a container's pod mounts, and those that it takes from other containers."""
    givers = {value.text.partition(":")[0] for value in quadlet.setting("Pod", "--volumes-from")}
    others = [
        q for q in everything if q.path.name in givers or (q.section == "Container" and q.name in givers)
    ]
    mounted = {target for other in others for _, target, _ in _mounts(other)}
    return mounted | {literal(_clean(path)) for other in others for path in wanted.get(other.path, ())}


def _lasting_name(quadlet: Quadlet, target: str) -> str:
    """Devices keep data under this name, so it must never change. The hash tells /a/b from /a-b."""
    unit, at, instance = quadlet.path.stem.partition("@")
    mark = hashlib.sha256(f"{unit}{at}{quadlet.path.suffix}:{target}".encode()).hexdigest()[:6]
    unit, instance, target = (
        re.sub(r"[^\w.]+", "-", t, flags=re.A).strip("-") for t in (unit, instance, target)
    )
    return "-".join(filter(None, (unit.lstrip("_."), instance or (at and "%i"), target[-100:], mark)))


def _name_anonymous(quadlet: Quadlet, wanted: list[str], inherited: set[str]) -> tuple[list[str], list[str]]:
    """The lines that give each anonymous volume a name, and those names."""
    mounts, own = list(_mounts(quadlet)), quadlet.all("Volume")
    anonymous = {value: target for source, target, value in mounts if not source}
    for value, target in anonymous.items():
        if value not in own or ":" in value.text:
            raise value.refusal(
                f"the volume at {target} would be empty at each start", f"Write Volume=NAME:{target}."
            )
    lines = ["Volume=", *(f"Volume={v.text}" for v in own if v not in anonymous)] if anonymous else []
    targets = set(anonymous.values())
    if not any(mode.text in ("ignore", "tmpfs") for mode in quadlet.options("--image-volume")):
        targets |= (
            {literal(_clean(path)) for path in wanted} - {target for _, target, _ in mounts} - inherited
        )
    names = []
    for target in sorted(targets):
        if not re.fullmatch(r'/[^:"\\]*[^:"\\ ]', target) or not target.isprintable():
            raise Value("", quadlet.path.name).refusal(
                f"no volume can be mounted at {target!r}",
                "Correct the image's VOLUME, or add PodmanArgs=--image-volume=ignore.",
            )
        if target in _SCRATCH:
            lines.append(f"Tmpfs={target}")
        else:
            names.append(name := _lasting_name(quadlet, target))
            lines.append(f"Volume={name}:{target}")
            progress.say(f"‣  {quadlet.path.name} keeps {target} in the volume {name}")
    if default := quadlet.last("Install.DefaultInstance"):
        names = [name.replace("%i", default.text) for name in names]
    return lines, [name for name in names if "%" not in name]


def _is_plain_folder(volume: Quadlet) -> bool:
    driver = volume.last("Volume.Driver")
    special = any(option.text.startswith(("o=", "device=")) for option in volume.options("--opt", "-o"))
    return not (special or volume.last("Volume.Device") or (driver and driver.text != "local"))


def _makers(quadlet: Quadlet, everything: list[Quadlet]) -> Iterator[str]:
    """Podman orders a unit after a volume or a network only if it names the quadlet's file."""
    networks = quadlet.setting("Network", "--network", "--net")
    used = {("Volume", source) for source, _, _ in _mounts(quadlet)}
    used |= {("Network", value.text.partition(":")[0]) for value in networks}
    return (other.service for other in everything if (other.section, other.name) in used)


def _described(everything: list[Quadlet]) -> Iterator[str]:
    for quadlet in everything:
        if quadlet.section in ("Volume", "Network"):
            yield f"{quadlet.section.lower()} {quadlet.name}"
        yield from (f"volume {source}" for source, _, v in _mounts(quadlet) if "volume-opt=" in v.text)


def _append(tree: Path, name: str, lines: list[str]) -> None:
    if lines:
        (file := tree / name).parent.mkdir(parents=True, exist_ok=True)
        old = parsing.all_lines(file.read_bytes(), f"/{name}") if file.exists() else []
        file.write_text("\n".join([*old, *sorted(set(lines)), ""]))


def arrange(tree: Path, everything: list[Quadlet], wanted: Mapping[Path, list[str]]) -> dict[Path, list[str]]:
    """Returns lines to add to each quadlet. `wanted` has the VOLUMEs of each container's image."""
    added, lasting = dict[Path, list[str]](), list[str]()
    for quadlet in everything:
        lines = added[quadlet.path] = []
        if quadlet.section in ("Container", "Pod"):
            inherited = _inherited(quadlet, everything, wanted)
            mounts, names = _name_anonymous(quadlet, wanted.get(quadlet.path, []), inherited)
            lasting += names
            lines += [f"[{quadlet.section}]", *mounts] if mounts else []
            for service in _makers(quadlet, everything):
                lines += ["[Unit]", f"Wants={service}", f"After={service}"]
        elif quadlet.section == "Volume" and _is_plain_folder(quadlet):
            # Without the owner that restore-volumes has found, Podman would give the folder to root.
            lines += ["[Service]", "Environment=KEEP_OWNER=", f"EnvironmentFile=-{OWNERS}/{quadlet.name}"]
            lines += ["[Volume]", "PodmanArgs=$KEEP_OWNER"]
    # A line that changes nothing would still cost the next update a reboot.
    is_covered = any(Path(FOLDER[1:]).is_relative_to(folder) for folder in declared.read(tree))
    _append(tree, TRIAL_DATA, [] if is_covered else [f"{FOLDER}/{name}" for name in lasting])
    _append(tree, DESCRIBED, list(_described(everything)))
    return added
