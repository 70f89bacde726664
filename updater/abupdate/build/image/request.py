"""What `abupdate build` is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from abupdate.build import lock
from abupdate.build.image import disk_image
from abupdate.build.project import versions
from abupdate.errors import Code, Error
from abupdate.release.version import check_name


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is left empty is the project's to say. Without a project, the reference appliance is built."""

    output: Path
    project: Path | None = None
    version: str = ""
    tag: str | None = None  # in place of the version; empty for a commit that has none
    compatible: str = ""
    strategy: str = ""
    profiles: Sequence[str] = ()
    key: str | Path | None = None
    unsigned: bool = False
    trust: Sequence[Path] = ()
    retire: Sequence[str] = ()
    drop_profiles: Sequence[str] = ()
    drop_channel: str | None = None  # empty for the one that the project remembers
    extra_trees: Sequence[Path] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    image: bool = True
    refresh: bool = False
    locked: bool = False
    apt_sources: Path | None = None
    vendor: Path | None = None  # the folder to take all inputs from
    save_inputs: Path | None = None  # the folder to make such a one of

    def check(self) -> None:
        """What can be told before any tool is installed."""
        versions.check(self.version or "1")
        check_name("compatible name", self.compatible or "a")
        disk_image.Sizes.of(self.sizes)
        for extra in self.extra_trees:
            if not extra.is_dir():
                raise Error(
                    f"the extra tree {extra} is not a folder", hint="Check the path.", code=Code.NOT_FOUND
                )
        if self.vendor and self.refresh:
            hint = "Leave out --refresh."
            raise Error("--vendor has only the locked versions", hint=hint, code=Code.INVALID_ARGUMENT)
        if self.locked and not (self.project and (self.project / lock.FILE).exists()):
            hint = "Build once without --locked, and commit it."
            raise Error(f"there is no {lock.FILE}", hint=hint, code=Code.LOCK_MISMATCH)
