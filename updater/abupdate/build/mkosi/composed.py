"""The part of a build that a project's Compose file asks for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abupdate import progress
from abupdate.build.compose import model
from abupdate.build.compose.release import Translation
from abupdate.build.containers import fetch
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import builds
from abupdate.build.project.ignored import Ignored
from abupdate.build.project.inputs import IGNORED, Inputs
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error

_VARIABLE = "ABUPDATE_COMPOSE"


class Composed:
    """Its `trees` have to be the last two of the extra trees."""

    def __init__(self, work: Workspace, settings: Settings, file: Path, extras: list[dict[str, Any]]) -> None:
        self._work, self._settings, self._folder = work, settings, work.folder / "compose"
        self._tools = work.archive.tree_of(model.PACKAGES)
        work.more_trees.append(model.PACKAGES)
        git = Ignored(work.project, work.tools.command("git"))
        self._translation = Translation(model.read(self._tools, file, git))
        self.trees = self._folder / "tree", self._folder / "built"
        own = [(Path(tree["Source"]), tree.get("Target") or "") for tree in extras]
        self._translation.write(*self.trees, own)
        self._translation.name_secrets()

    def get_images(self, inputs: Inputs, pins: Mapping[str, str], *, refresh: bool) -> dict[str, str]:
        """Those of the project's quadlets too. Returns the digests to lock."""
        work, fetched = self._work, self._work.kit / "containers"
        digests = fetch.fetch_all(work.tools, work.project, inputs.extras[:-1], pins, fetched)
        pins = {**pins, **digests}
        digests |= self._translation.build_images(work.tools, self._tools, self._folder, pins, anew=refresh)
        self._translation.add_images(fetched)
        work.built_images += self._translation.built.values()
        self._spare_lookalikes()
        return digests

    def _spare_lookalikes(self) -> None:
        """The build's last step takes each file that is the same as an ignored one for a copy."""
        listed, project = self._work.kit / IGNORED, self._work.project.resolve()
        kinds = [name for name in self._settings if name.endswith("Scripts")]
        has_scripts = builds.has_own_scripts(self._settings, self._work.kit, kinds)
        names = json.loads(listed.read_bytes())
        names = [n for n in names if not self._translation.answers_for(project / n, has_scripts=has_scripts)]
        listed.write_text(json.dumps(names))


def of(work: Workspace, settings: Settings, extras: list[dict[str, Any]]) -> Composed | None:
    named = settings["Environment"].get(_VARIABLE, "")
    if named == "no" or not (file := work.project / named if named else model.find(work.project)):
        return None
    if not file.is_file() or file.parent != work.project:
        hint = "Name a file beside mkosi.conf, or write no."
        raise Error(
            f"{_VARIABLE}={named} is no file in the project's folder", hint=hint, code=Code.BAD_PROJECT
        )
    if "containers" not in settings["Profiles"]:
        progress.warn(
            f"{file.name} is not used. Add Profiles=containers under [Config], "
            f"or Environment={_VARIABLE}=no under [Build]"
        )
        return None
    return Composed(work, settings, file, extras)
