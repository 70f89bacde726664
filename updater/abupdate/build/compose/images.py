"""The images of a Compose file: their whole names, and building those that have a Dockerfile."""

import os
import re
import resource
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from abupdate import parsing, progress
from abupdate.build.compose.model import Model, Section
from abupdate.build.compose.mounts import Mounts
from abupdate.build.containers import fetch, quadlets
from abupdate.errors import Error
from abupdate.host import cache, tools
from abupdate.host.logged import run_logged
from abupdate.host.tools import Tools
from abupdate.process import Argument, run
from abupdate.tree import listing, scan

_KEYS = (
    *("context", "dockerfile", "dockerfile_inline", "args", "target", "labels", "extra_hosts", "shm_size"),
    *("no_cache", "network", "pull", "tags", "cache_from", "cache_to", "platforms"),
)
# Every stage is for arm64, as on an arm64 laptop, so that one digest serves each base.
_PLATFORM = {
    f"{side}{part}": value
    for side in ("BUILD", "TARGET")
    for part, value in (("PLATFORM", "linux/arm64"), ("OS", "linux"), ("ARCH", "arm64"))
}
# A RUN line finds no other process in /proc, such as one whose environment holds a key.
_APART = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")


def whole_name(image: str) -> str:
    """Docker's meaning of a short one."""
    if re.match(r"(oci-archive|docker-archive|oci):.*[./]", image):
        return image
    first, slash, rest = image.partition("/")
    if not slash or not (re.search("[.:]", first) or first == "localhost"):
        first, rest = "docker.io", image
    rest = f"library/{rest}" if first == "docker.io" and "/" not in rest else rest
    return f"{first}/{rest}" if ":" in rest else f"{first}/{rest}:latest"


def built_name(service: str) -> str:
    return f"localhost/compose-{service}:built"


def _expand(text: str, values: Mapping[str, str]) -> str:
    pattern = r"\$(\w+)|\$\{(\w+)(?::?-([^}]*))?\}"
    return re.sub(pattern, lambda m: values.get(m[1] or m[2]) or m[3] or "", parsing.unquoted(text))


def bases(dockerfile: str, arguments: Mapping[str, str], target: str = "") -> list[str]:
    """The images that the target needs. Buildah pulls none itself, so it refuses any that this misses."""
    values, names, needs = dict(_PLATFORM), dict[str, str | int](), list[list[str | int]]()
    text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*#.*\n", "", dockerfile))
    text = re.sub(r"""(?ms)<<-?["']?(\w+)["']?([^\n]*)\n.*?^\t*\1$""", r"\2", text)
    for instruction, *words in (line.split() for line in text.splitlines() if line.split()[1:]):
        flags = " ".join(word for word in words if word.startswith("--"))
        sources = re.findall(r"[-,=]from=([^\s,]+)", flags)
        if instruction.upper() == "ARG" and not needs:
            for name, _, default in (word.partition("=") for word in words):
                values[name] = arguments.get(name, _expand(default, values) or values.get(name, ""))
        elif instruction.upper() == "FROM":
            words = [word for word in words if not word.startswith("--")]
            sources, needs = words[:1], [*needs, []]
        for source in (_expand(source, values) for source in sources if needs):
            needs[-1].append(int(source) if source.isdecimal() else names.get(source.lower(), source))
        if instruction.upper() == "FROM" and words[2:]:
            names[words[2].lower()] = len(needs) - 1
    found: list[str | int] = [names.get(target.lower(), len(needs) - 1)]
    for stage in found:
        if isinstance(stage, int) and 0 <= stage < len(needs):
            found += [need for need in needs[stage] if need not in found]
    return sorted({need for need in found if isinstance(need, str)} - {"scratch"})


class Recipe:
    """A service's `build`."""

    def __init__(self, model: Model, service: str) -> None:
        self.service, self.key = service, f"services.{service}.build"
        self.section: Section = model.services[service]["build"]
        model.allow_only(self.key, self.section, _KEYS)
        if self.section.get("network", "host") not in ("host", "default"):
            raise model.refusal(f"{self.key}.network", "a build has this machine's network", "Take it out.")
        self.context = model.project / self.section["context"]
        if not self.context.is_dir():
            hint = "Name a folder. For another repository, use a git submodule."
            raise model.refusal(self.key, f"there is no folder {self.section['context']}", hint)
        file = self.context / self.section.get("dockerfile", "Dockerfile")
        if not (text := self.section.get("dockerfile_inline")):
            if not file.is_file():
                shown = os.path.relpath(file, model.project)
                raise model.refusal(self.key, f"there is no {shown}", "Check context and dockerfile.")
            text = "\n".join(parsing.all_lines(file.read_bytes(), file))
        self.dockerfile: str = text
        self.own_ignores = file.with_name(f"{file.name}.dockerignore")
        self.arguments = {k: v for k, v in self.section.get("args", {}).items() if v is not None}
        self.bases = bases(text, self.arguments, self.section.get("target", ""))

    def options(self) -> Iterator[str]:
        yield from (f"--build-arg={name}={value}" for name, value in (_PLATFORM | self.arguments).items())
        yield from (f"--label={name}={value}" for name, value in self.section.get("labels", {}).items())
        yield from (
            f"--add-host={entry.replace('=', ':', 1)}" for entry in self.section.get("extra_hosts", ())
        )
        for key in ("target", "shm_size", "no_cache"):
            yield from [f"--{key.replace('_', '-')}={self.section[key]}"] if self.section.get(key) else []


class Builder:
    """`tree` is the ordinary tool tree, and `buildah` the one for Compose. `folder` is for scratch."""

    def __init__(self, model: Model, mounts: Mounts, tree: Tools, buildah: Tools, folder: Path) -> None:
        self._model, self._mounts, self._tools, self._buildah = model, mounts, tree, buildah
        self._folder = folder
        # Beside the fetched images, so that it expires as they do.
        self._layers = fetch.cached(f"layers-{cache.key(str(model.project))}")
        self.digests: dict[str, str] = {}  # of the bases, to lock

    def forget_layers(self) -> None:
        if self._layers.exists():
            cache.discard(self._layers)

    def _fetch_bases(self, recipe: Recipe, pins: Mapping[str, str], work: Path) -> dict[str, str]:
        """Just as the image of a quadlet is fetched. Returns the digest of each."""
        (folder := work / "bases" / quadlets.FOLDERS[0]).mkdir(parents=True)
        names = {base: whole_name(base) for base in recipe.bases}
        for number, name in enumerate(names.values()):
            (folder / f"{number}.container").write_text(f"[Container]\nImage={name}\n")
        trees = [(work / "bases", "")]
        try:
            found = fetch.fetch_all(
                self._tools, self._model.project, trees, {**pins, **self.digests}, work / "got"
            )
        except Error as error:
            raise self._model.refusal(
                recipe.key, str(error).partition(": ")[2] or str(error), error.hint
            ) from None
        found |= {name: name.partition("@")[2] for name in names.values() if "@" in name}
        for name in sorted(set(names.values()) - found.keys()):
            raise self._model.refusal(recipe.key, f"{name} is in no registry", "Push it to one.")
        self.digests |= found
        return {base: found[name] for base, name in names.items()}

    def _command(self, *arguments: Argument) -> list[Argument]:
        store = [f"--root={self._layers}", f"--runroot={self._folder / 'run'}"]
        return self._buildah.command(*_APART, "buildah", *store, *arguments)

    def build(self, recipe: Recipe, pins: Mapping[str, str], *, anew: bool) -> Path:
        """Returns the image's folder in the cache."""
        work = self._folder / "builds" / recipe.service
        self._mounts.copy(recipe.context, context := work / "input/context")
        (dockerfile := work / "input/Dockerfile").write_bytes(recipe.dockerfile.encode())
        dockerfile.chmod(0o644)
        if recipe.own_ignores.is_file():
            shutil.copyfile(recipe.own_ignores, context / ".dockerignore")
        digests = self._fetch_bases(recipe, pins, work)
        files = b"".join(listing.encode(entry._replace(mtime=0)) for entry in scan.scan(work / "input")[1:])
        key = cache.key(listing.digest(files).hex(), *recipe.options(), *digests.values())
        if not (image := fetch.cached(f"built-{key}")).exists() or anew or recipe.section.get("no_cache"):
            self._run(recipe, digests, work)
            with cache.locked("containers"):
                if image.exists():
                    cache.discard(image)
                (work / "image").rename(image)
        os.utime(image)
        return image

    def _run(self, recipe: Recipe, digests: Mapping[str, str], work: Path) -> None:
        progress.say(f"Building the image of {recipe.service}")
        # Proxies reach RUN lines, and stay out of the image.
        environment = {**tools.environment(), "HOME": str(work), "TMPDIR": "/var/tmp"}
        options = [
            "--platform=linux/arm64",
            "--format=docker",
            "--layers",
            "--pull=never",
            "--isolation=chroot",
        ]
        options += [
            "--identity-label=false",
            f"--iidfile={work / 'id'}",
            f"--file={work / 'input/Dockerfile'}",
        ]
        # Buildah would raise these, which a container does not allow.
        for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            options.append("--ulimit={0}={1}:{1}".format(name, resource.getrlimit(kind)[1]))
        options += recipe.options()
        text = re.sub(r"(?im)^(\s*FROM\s+)--platform=\S*BUILD\S*", r"\1", recipe.dockerfile)
        for base, digest in digests.items():
            pull = self._command("pull", "--quiet", "--platform=linux/arm64", f"dir:{fetch.cached(digest)}")
            found = run(*pull, environment=environment).stdout.decode().split()[-1]
            if "@" in base:  # no tag can have a digest
                text, *options = (words.replace(base, found) for words in (text, *options))
            else:
                run(*self._command("tag", found, whole_name(base)), environment=environment)
        (work / "input/Dockerfile").write_bytes(text.encode())
        log = cache.folder("logs") / f"{self._folder.parent.name}-image.log"
        command = self._command("build", *options, work / "input/context")
        try:
            run_logged(f"building the image of {recipe.service}", command, log, environment=environment)
        except Error as error:
            error.hint += (
                " A Dockerfile sees no file that git ignores, unless x-abupdate lists it under 'release'."
            )
            raise
        made = (work / "id").read_text().removeprefix("sha256:")
        run(*self._command("push", "--quiet", made, f"dir:{work / 'image'}"), environment=environment)
        os.utime(self._layers)
