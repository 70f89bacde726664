"""The folder in which abupdate's mkosi configuration and a project's meet, and running mkosi there."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from abupdate import progress
from abupdate.build.project import findings, settings
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error
from abupdate.host import cache, tools
from abupdate.host.archive import Archive
from abupdate.host.logged import run_logged
from abupdate.process import Argument, run

_PACKAGE = Path(__file__).parents[2]
_CONFIGURATION = ("conf", "extra", "images", "profiles", "postinst", "finalize", "postoutput")
# mkosi reads this before the project. The base is no image of its own here, and so neither is the initrd.
_TOP = """\
[Build]
BuildSources=project
BuildSources=kit:../abupdate
BuildSources=blocks:../abupdate/mkosi.cache/blocks
Environment=ABUPDATE_KIT=/work/abupdate
ExtraSearchPaths=kit/updater/abupdate/build/bin

[Content]
PostInstallationScripts=kit/mkosi.images/initrd/mkosi.postinst

[Include]
Include=kit

[Content]
FinalizeScripts=
"""
# Scripts find no other process in /proc, such as one whose environment holds a key. unshare passes on no
# signal, so a shell stands before it, whose end is the end of mkosi.
_APART = (
    *("setpriv", "--pdeathsig=TERM", "sh", "-c", '"$@"; exit', "sh", "setpriv", "--pdeathsig=KILL"),
    *("unshare", "--pid", "--fork", "--kill-child=TERM", "--mount-proc"),
)


def sources() -> list[Path]:
    """All that a build is made from: the package, then the mkosi configuration."""
    # A wheel carries the configuration inside the package; a checkout has it at its top.
    carried = _PACKAGE / "build/appliance"
    top = carried if carried.exists() else _PACKAGE.parent.parent
    return [_PACKAGE, *(top / f"mkosi.{name}" for name in _CONFIGURATION)]


def copy_plainly(source: Path, target: Path) -> None:
    """Neither the umask of a checkout nor the unpacking of a wheel may decide the modes."""
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        if path.is_file() and not {"__pycache__", "appliance"} & set(path.relative_to(source).parts):
            (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data := path.read_bytes())
            copy.chmod(0o755 if data.startswith(b"#!") else 0o644)


class Workspace:
    """Needs the build slot. mkosi splits and expands the paths that it is given, so it gets only ours."""

    def __init__(self, project: Path | None, archive: Archive, slot: str) -> None:
        self.archive, self.tools = archive, archive.tools
        self.folder, self.packages = cache.folder(slot), cache.folder(slot.replace("build", "packages"))
        self.kit, self.project = self.folder / "kit", self.folder / "project"
        self.log = cache.folder("logs") / f"{slot}.log"
        cache.discard(self.folder)
        package, *configuration = sources()
        copy_plainly(package, self.kit / "updater/abupdate")
        for path in configuration:
            copy_plainly(path, self.kit / path.name)
        run("chmod", "-R", "u+rwX,go=rX", self.kit)
        (self.folder / "blocks").symlink_to(cache.folder("blocks"))
        (self.folder / "mkosi.conf").write_text(_TOP)
        (self.folder / "scratch").mkdir()
        self.project.symlink_to(project.absolute()) if project else self.project.mkdir()
        # For a script inside the release, which has to reach the same servers as this machine.
        run(*self.tools.command("cp", "/etc/ssl/certs/ca-certificates.crt", self.kit))
        self._environment = tools.environment()
        self.needed: list[str] = []  # the packages of abupdate's profiles, once the settings are read
        self._lost: list[str] = []
        # What the build turns out to need, for `abupdate vendor`: tool trees, and images in the cache.
        self.more_trees: list[list[str]] = []
        self.built_images: list[Path] = []
        self.listener: Callable[[str], None] = lambda line: None  # gets each line that mkosi prints

    def options(self, profiles: Iterable[str]) -> list[str]:
        """Those that make mkosi read both configurations."""
        named = [f"--profile={name}" for name in ("", *dict.fromkeys(profiles))]
        named += [f"--package={name}" for name in self._lost]
        return [f"--directory={self.project}", f"--include={self.folder}", *named]

    def is_ours(self, profile: str) -> bool:
        return (self.kit / "mkosi.profiles" / profile).is_dir()

    def settings(
        self, profiles: list[str], remembered: Callable[[str], Sequence[str]] = lambda image_id: ()
    ) -> Settings:
        """The project's own profiles come after abupdate's configuration, which is therefore read again."""
        found = self._summary([option for option in self.options([]) if option != "--profile="])
        if wanted := [*found["Profiles"], *profiles]:
            found = self._with_profiles(wanted)
        if more := [name for name in remembered(found["ImageId"]) if name not in wanted]:
            progress.say(f"Building with the profile {', '.join(more)}, as before")
            found = self._with_profiles(wanted := [*wanted, *more])
        ours = [f"--profile={name}" for name in dict.fromkeys(wanted) if self.is_ours(name)]
        own = self._summary([f"--directory={self.folder / 'scratch'}", f"--include={self.folder}", *ours])
        # A bare Packages= empties the list, and with it what the profiles have put there.
        self.needed = own["Packages"]
        self._lost = [name for name in self.needed if name not in found["Packages"]]
        # Environment=NAME asks for the caller's value.
        unset = [name for name, value in found["Environment"].items() if not value and name in os.environ]
        self._environment |= {name: os.environ[name] for name in unset}
        if unset or self._lost:
            found = self._summary(self.options(wanted))
        settings.check_decided(found)
        findings.report([*settings.without_effect(found, own, self.project), *settings.unsafe(found, own)])
        return found

    def _with_profiles(self, names: list[str]) -> Settings:
        self._check_profiles(names)
        return self._summary(self.options(names))

    def _summary(self, options: list[str]) -> Settings:
        command = self.tools.command("mkosi", "--json", *options, "summary")
        result = run(*command, environment=self._environment, check=False, secret=True)
        said = result.stderr.decode(errors="replace").replace("‣ ", "").splitlines()
        if result.returncode:
            cause = said[-1] if "Traceback" in "".join(said) else " ".join(said)
            raise Error(
                f"mkosi cannot read the project: {cause}",
                hint="See mkosi(1) for its settings.",
                code=Code.BAD_PROJECT,
            )
        found: Settings = json.loads(result.stdout)["Images"][-1]
        return found

    def _check_profiles(self, names: list[str]) -> None:
        """mkosi would ignore an unknown one in silence."""
        paths = (path for top in (self.kit, self.project) for path in top.glob("mkosi.profiles/*"))
        known = sorted({path.name.removesuffix(".conf") for path in paths})
        if unknown := [name for name in names if name not in known]:
            raise Error(
                f"there is no profile {unknown[0]!r}",
                hint=f"There is: {', '.join(known)}. To give up one that was in use, add --drop-profile.",
                code=Code.BAD_PROJECT,
            )

    def mkosi(
        self, options: Iterable[Argument], more: Mapping[str, object], *, under: Sequence[Argument] = ()
    ) -> None:
        """`under` is a command that runs mkosi in turn."""
        common = {
            "ssh": "no",  # mkosi's would take the place of the one on the network
            "workspace-directory": self.folder / "scratch",
            "package-cache-dir": self.packages,
        }
        named = [f"--{name}={value}" for name, value in {**common, **more}.items()]
        command = self.tools.command(*under, *_APART, "mkosi", "--force", *options, *named, "build")
        run_logged(
            "the build", command, self.log, environment=self._environment, watch=_Steps(self.listener).show
        )


class _Steps:
    def __init__(self, listener: Callable[[str], None]) -> None:
        self._listener = listener
        self._total = self._done = 0

    def show(self, line: str) -> None:
        self._listener(line)
        if line.startswith(("‣ ", "warning: ", "Need to get ")):
            progress.say(line)
        elif match := re.match(r"(\d+) upgraded, (\d+) newly installed", line):
            self._total, self._done = int(match[1]) + int(match[2]), 0
        elif line.startswith("Setting up "):
            self._done += 1
            if self._done % 20 == 0 and self._done <= self._total:
                progress.say(f"Set up {self._done} of {self._total} packages")
