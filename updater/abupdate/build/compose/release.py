"""What a Compose file adds to a release, as extra trees."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from abupdate import compose, parsing, progress
from abupdate.build.compose import images, units
from abupdate.build.compose.model import Model
from abupdate.build.compose.mounts import Mounts
from abupdate.build.containers import quadlets
from abupdate.disk.initrd import TRIAL_DATA
from abupdate.host import cache
from abupdate.host.tools import Tools
from abupdate.process import run
from abupdate.release import live

_QUADLETS = quadlets.FOLDERS[1]
_CHECK = f"#!/bin/sh\nexec {units.PROGRAM} check\n"
_DATA_UNIT = """\
[Unit]
Description=Make the folders for the data of Compose services
# Before Podman would make a plain folder, of which a live trial cannot take a quick snapshot.
Before=abupdate-volumes.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -c 'for f; do [ -e "$$f" ] || btrfs subvolume create --parents "$$f"; done' sh {folders}
ExecStart=install -d -m 700 /var/lib/compose /var/lib/containers/storage

[Install]
WantedBy=multi-user.target
"""
# A service that publishes port 53 needs it free of the device's own two name servers.
_WITHOUT_PORT_53 = {
    "usr/lib/systemd/resolved.conf.d/60-compose.conf": "[Resolve]\nDNSStubListener=no\n",
    "etc/containers/containers.conf.d/60-compose.conf": "[network]\ndns_bind_port = 1153\n",
}


def _write(tree: Path, name: str, text: str) -> None:
    (path := tree / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(0o755 if name.endswith("health.d/compose") else 0o644)
    for folder in path.relative_to(tree).parents:
        (tree / folder).chmod(0o755)


def _own_lines(extras: Iterable[tuple[Path, str]], name: str) -> list[str]:
    """Of the project's file, which ours takes the place of."""
    wanted, found = PurePosixPath("/", name), []
    for source, target in ((source, PurePosixPath("/", target)) for source, target in extras):
        if wanted.is_relative_to(target) and (path := source / wanted.relative_to(target)).is_file():
            found = parsing.all_lines(path.read_bytes(), str(wanted))
    return found


class Translation:
    """Raises for whatever a device could not do as Compose does."""

    def __init__(self, model: Model) -> None:
        self._model, self._mounts = model, Mounts(model)
        sections = model.services
        self.recipes = {name: images.Recipe(model, name) for name in sections if "build" in sections[name]}
        self.built: dict[str, Path] = {}  # each image's folder in the cache, by its service
        self.services = {
            name: units.Service(model, self._mounts, name, self._image(name)) for name in sections
        }
        used = {name for section in sections.values() for name in section.get("networks", ())}
        self._networks = {name: units.network(model, name) for name in sorted(used)}
        self._falling_back = self._mounts.falling_back()

    def _maker_of(self, name: str) -> str:
        """The service that builds this one's image, if any does."""
        sections = self._model.services
        same = (
            other for other in self.recipes if sections[other].get("image") == sections[name].get("image")
        )
        return name if name in self.recipes else next(same, "")

    def _image(self, name: str) -> str:
        maker = self._maker_of(name)
        return images.built_name(maker) if maker else images.whole_name(self._model.services[name]["image"])

    def write(self, tree: Path, built: Path, extras: Sequence[tuple[Path, str]]) -> None:
        """`built` takes the quadlets whose images are not fetched. `extras` are the project's own trees."""
        built.mkdir(parents=True)
        for name, service in self.services.items():
            _write(
                built if self._maker_of(name) else tree,
                f"{_QUADLETS}/compose-{name}.container",
                service.quadlet,
            )
            self._write_files(tree, name, service)
        for name, text in self._networks.items():
            _write(tree, f"{_QUADLETS}/compose-{name}.network", text)
        ports = (port for section in self._model.services.values() for port in section.get("ports", ()))
        if any(
            port.get("published") == "53" and port.get("host_ip", "0.0.0.0") == "0.0.0.0" for port in ports
        ):
            for name, text in _WITHOUT_PORT_53.items():
                _write(tree, name, text)
        _write(tree, "usr/lib/abupdate/health.d/compose", _CHECK)
        folders = " ".join(units.quoted(units.literal(str(folder))) for folder in self._falling_back)
        _write(
            tree, "usr/lib/systemd/system/abupdate-compose-data.service", _DATA_UNIT.format(folders=folders)
        )
        paths = [f"/{compose.RELEASE}/{name} {compose.unit_of(name)}" for name in self.services]
        for name, lines in (
            (live.FILE, [live.CONTAINERS, f"/{compose.RELEASE}", *paths]),
            (TRIAL_DATA, [str(folder) for folder in self._falling_back]),
        ):
            _write(tree, name, "".join(f"{line}\n" for line in (*_own_lines(extras, name), *lines)))

    def _write_files(self, tree: Path, name: str, service: units.Service) -> None:
        plan = json.dumps(service.plan, indent=1, sort_keys=True)
        for path, text in {f"{compose.RELEASE}/{name}/{compose.PLAN}": plan, **service.written}.items():
            _write(tree, path, text)
        for mount in sorted(service.mounts, key=lambda mount: mount.target):
            if mount.shipped:
                if (place := tree / mount.source[1:]).is_dir():
                    shutil.rmtree(place)
                self._mounts.copy(mount.shipped, place)
        for outer in (mount for mount in service.mounts if mount.shipped):
            # Podman cannot make a mount point in a folder that is read-only.
            for inner in (
                m for m in service.mounts if PurePosixPath(outer.target) in PurePosixPath(m.target).parents
            ):
                point = tree / outer.source[1:] / PurePosixPath(inner.target).relative_to(outer.target)
                if not point.exists() and point.resolve().is_relative_to(tree.resolve()):
                    point.parent.mkdir(parents=True, exist_ok=True)
                    is_file = inner.source.startswith((f"/{compose.RUNTIME}/", f"/{compose.RELEASE}/"))
                    point.touch() if is_file else point.mkdir()

    def answers_for(self, ignored: Path, *, has_scripts: bool) -> bool:
        """Whether the release may have the same as this ignored file or folder, without a leak.

        No Dockerfile sees it, but one may well make the same files as the laptop did, as in dist/.
        """
        in_context = any(ignored.is_relative_to(recipe.context.resolve()) for recipe in self.recipes.values())
        is_listed = any(path.is_relative_to(ignored) for path in self._mounts.listed_for_release)
        return is_listed or (in_context and not has_scripts)

    def name_secrets(self) -> None:
        plans = [service.plan for service in self.services.values()]
        needed = {name for plan in plans for name in plan["needed_files"]}
        needed |= {name for plan in plans for name, use in plan["variables"].items() if use[0].endswith("?")}
        if needed:
            how = f"abupdate provision --file {compose.SECRETS}/NAME=FILE"
            progress.say(f"Each device needs the secrets {', '.join(sorted(needed))}, from '{how}'")

    def build_images(
        self, tree: Tools, buildah: Tools, folder: Path, pins: Mapping[str, str], *, anew: bool
    ) -> dict[str, str]:
        """Returns the digests of their bases, to lock."""
        builder = images.Builder(self._model, self._mounts, tree, buildah, folder)
        if anew:
            builder.forget_layers()
        self.built = {name: builder.build(recipe, pins, anew=anew) for name, recipe in self.recipes.items()}
        return builder.digests

    def add_images(self, fetched: Path) -> None:
        """Where the build's last step looks for those that were fetched."""
        for name, image in self.built.items():
            run("cp", "-RlT", "--", image, fetched / cache.key(images.built_name(name)))
