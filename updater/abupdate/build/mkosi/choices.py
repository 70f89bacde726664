"""What `abupdate build` is asked for, and what follows from that, the project and its memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from abupdate import __version__, progress
from abupdate.build import gate, traits
from abupdate.build.image import disk_image
from abupdate.build.mkosi.workspace import Workspace
from abupdate.build.project import devkey, lock, memory, versions
from abupdate.build.project.memory import Memory
from abupdate.build.project.settings import Settings
from abupdate.errors import Code, Error
from abupdate.host import caller
from abupdate.release import full, opening
from abupdate.release.record import Record
from abupdate.release.version import check_name
from abupdate.signing import keys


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


@dataclass(frozen=True)
class Choices:
    compatible: str
    version: str
    settings: Settings
    memory: Memory  # with this build's options
    development_key: bytes | None

    @property
    def trusted(self) -> list[bytes]:
        return [*self.memory.public_keys, *filter(None, [self.development_key])]

    @property
    def record(self) -> Record:
        return Record(
            __version__,
            (full.CODEC, *opening.PATCHES),
            tuple(sorted(set(self.settings["Profiles"]))),
            keys.fingerprint(self.development_key) if self.development_key else "",
            tuple(self.memory.given_up),
        )


def make(work: Workspace, request: Request, signer: bytes | None) -> Choices:
    """`signer` is the public half of --key."""
    own_key = devkey.public(Path.cwd())

    @cache
    def recalled(image_id: str) -> Memory:
        name = check_name("compatible name", request.compatible or image_id)
        known = memory.load(request.project, name) if request.project else None
        if not known:
            at_hand = memory.bundles_at_hand(request.project, request.output, name)
            known = memory.of_bundles(at_hand, keys.fingerprint(own_key or b""))
        return known.giving_up(request.retire, request.drop_profiles, channel=request.drop_channel)

    named = [*request.profiles, *([] if request.project else ["example"])]
    settings = work.settings(named, lambda image_id: recalled(image_id).profiles)
    compatible, known = request.compatible or settings["ImageId"], recalled(settings["ImageId"])
    if still := [name for name in request.drop_profiles if name in settings["Profiles"]]:
        hint = "Take it out of Profiles= and --profile too."
        raise Error(f"the profile {still[0]} is still asked for", hint=hint, code=Code.INVALID_ARGUMENT)

    is_development = not request.unsigned and signer in (None, own_key)
    added = [key for key in map(keys.load_public, request.trust) if key != own_key]
    known = known.trusting(added, None if is_development else signer)
    # A project's own profile may be one for debugging, which must not follow it into a real release.
    known = known.having(name for name in settings["Profiles"] if not is_development or work.is_ours(name))
    variables = settings["Environment"]
    known = replace(
        known,
        strategy=request.strategy or variables.get("ABUPDATE_STRATEGY") or known.strategy,
        sizes={**known.sizes, **disk_image.sizes_in(variables), **request.sizes},
    )
    if is_development:
        own_key = keys.public_of(devkey.ensure(Path.cwd()))
        caller.give(devkey.PATH.parent, *devkey.PATH.parent.iterdir())
    elif not known.keys:
        hint = "Name the public keys with --trust KEY.pub, once and without --locked."
        raise Error("the release would trust no key", hint=hint, code=Code.INVALID_ARGUMENT)

    if not (version := request.version or settings["ImageVersion"]):
        earlier = memory.bundles_at_hand(request.project, request.output, compatible)
        version = versions.following([*known.flashed, *(header.version for _, header in earlier)])
    return Choices(compatible, versions.check(version), settings, known, own_key if is_development else None)


def check_built(choices: Choices, request: Request, bundle: Path, release_id: str) -> Memory:
    """Raises unless devices could take the built release, and then the next. Returns what to remember."""
    with traits.in_bundle(bundle) as release:
        found = gate.check_release(release)
    if kept := [key for key in found.keys if f"key:{key}" in found.gives_up]:
        hint = "Take it out of the project's files."
        raise Error(f"the release still has the retired key {kept[0]}", hint=hint, code=Code.BAD_PROJECT)
    if choices.development_key:
        return choices.memory
    gate.refuse(gate.losses("the project's last release", choices.memory.traits, choices.version, found))
    known = choices.memory.after(found)
    return replace(known, flashed={**known.flashed, choices.version: release_id}) if request.image else known


def remember(project: Path, compatible: str, known: Memory, *, locked: bool) -> None:
    if known == (before := memory.load(project, compatible)):
        return
    if not locked:
        memory.save(project, compatible, known)
        caller.give(project / lock.FILE)
        progress.say(f"Changed {lock.FILE} (memory); commit it")
    elif set(known.given_up) - set((before or Memory()).given_up):
        hint = "Build without --locked, and commit the file."
        raise Error(f"{lock.FILE} has to record what is given up", hint=hint, code=Code.LOCK_MISMATCH)
    elif not before or known != replace(before, flashed=known.flashed, server=known.server):
        progress.warn(f"{lock.FILE} does not remember this build's options. Build once without --locked")
