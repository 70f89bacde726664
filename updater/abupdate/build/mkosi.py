"""`abupdate build`: running mkosi in the tool tree, then signing what it made."""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from abupdate import progress
from abupdate.build import devkey, image
from abupdate.errors import Error
from abupdate.host import binfmt, cache, tools
from abupdate.host.logged import run_logged
from abupdate.process import Argument, run
from abupdate.release import envelope, keys
from abupdate.release.version import check_name

_PACKAGE = Path(__file__).parent.parent
_CONFIGURATION = ("conf", "extra", "images", "profiles", "postinst", "finalize", "postoutput")
_SUFFIXES = {"bundle": ".abu", "image": ".img.zst", "block_map": ".img.bmap", "raw_image": ".img"}
_BLOCK_LIFETIME = 30 * 86400


@dataclass(frozen=True, kw_only=True)
class Request:
    version: str
    compatible: str
    output: Path
    strategy: str = "snapshot"
    profiles: Sequence[str] = ()
    key: Path | None = None
    extra_trees: Sequence[Path] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    image: bool = True
    refresh: bool = False
    apt_sources: Path | None = None


def sources() -> list[Path]:
    """All that a build is made from: the package, then the mkosi configuration."""
    return [_PACKAGE, *(_appliance() / f"mkosi.{name}" for name in _CONFIGURATION)]


def _appliance() -> Path:
    # A wheel carries the configuration inside the package; a checkout has it at its top.
    carried = _PACKAGE / "build/appliance"
    return carried if carried.exists() else _PACKAGE.parent.parent


def _check_profiles(names: Sequence[str]) -> None:
    """mkosi would ignore an unknown one in silence."""
    known = sorted(path.name for path in (_appliance() / "mkosi.profiles").iterdir())
    if unknown := [name for name in names if name not in known]:
        raise Error(f"there is no profile {unknown[0]!r}", hint=f"There is: {', '.join(known)}.")


def build(request: Request) -> dict[str, Path]:
    """Returns the files made. The tree lies in the cache, until the next build."""
    check_name("version", request.version)
    check_name("compatible name", request.compatible)
    image.Sizes.of(request.sizes)
    _check_profiles(request.profiles)
    for extra in request.extra_trees:
        if not extra.is_dir():
            raise Error(f"the extra tree {extra} is not a folder", hint="Check the path.")
    work = cache.folder("build")
    key = keys.load_private(request.key) if request.key else devkey.ensure(Path.cwd())
    if not request.key:
        _give_to_caller(devkey.PATH.parent, *devkey.PATH.parent.iterdir())
    if not request.output.is_dir():
        request.output.mkdir(parents=True)
        _give_to_caller(request.output)
    tree = tools.ensure(request.apt_sources)

    with cache.locked("build"), binfmt.arm64(tree):
        _lay_out(work, request, key, tree)
        log = cache.folder("logs") / "build.log"
        progress.say(f"Building release {request.version}; the log is {log}")
        command = tree.command(*_command(work, request, tree))
        run_logged("the build", command, log, environment=tools.environment(), show=["‣ "])
        files = _deliver(work / "output", request, key)
    _expire_blocks()
    if not request.key:
        devkey.warn()
    return files


def _lay_out(work: Path, request: Request, key: keys.PrivateKey, tree: tools.Tools) -> None:
    """Copies the inputs to where mkosi sees them. The private key stays outside."""
    shutil.rmtree(work)
    package, *configuration = sources()
    project = work / "project"
    ignore = shutil.ignore_patterns("__pycache__", "appliance")
    shutil.copytree(package, project / "updater/abupdate", ignore=ignore)
    run("cp", "-r", "--", *configuration, project)
    # Neither the umask of a checkout nor the unpacking of a wheel may decide the modes in a release.
    for path in project.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.read_bytes().startswith(b"#!") else 0o644)

    extra = work / "extra"
    (extra / keys.TRUSTED_FOLDER).mkdir(parents=True)
    (extra / keys.TRUSTED_FOLDER / f"{keys.fingerprint(keys.public_of(key))}.pub").write_bytes(
        keys.public_pem(key)
    )
    run("chmod", "-R", "u=rwX,go=rX", extra)
    for folder in request.extra_trees:
        run("cp", "-RPT", "--preserve=mode,links", "--remove-destination", "--", folder, extra)
    run("chmod", "-R", "go-w", extra)

    # mkosi's own list has Debian's debug archive, which most mirrors lack.
    sources_file = work / "sandbox/etc/apt/sources.list.d/mkosi.sources"
    sources_file.parent.mkdir(parents=True)
    sources_file.write_text(tree.apt_sources())
    (work / "workspace").mkdir()


def _command(work: Path, request: Request, tree: tools.Tools) -> list[Argument]:
    base = cache.folder("bases", cache.key(tree.tree.name, work / "project/mkosi.images/base"))
    cached = any(base.glob("*base.manifest")) and not request.refresh
    options = {
        "directory": work / "project",
        "output-directory": work / "output",
        "workspace-directory": work / "workspace",
        "cache-directory": base,
        "cache-only": "metadata" if cached else "never",  # so that a rebuild needs no network
        "package-cache-dir": cache.folder("packages"),
        "sandbox-tree": work / "sandbox",
        "extra-tree": work / "extra",
        "image-id": request.compatible,
        "image-version": request.version,
    }
    variables: dict[str, object] = {
        f"ABUPDATE_SIZE_{name.upper()}": size for name, size in request.sizes.items()
    }
    variables |= {"ABUPDATE_IMAGE": int(request.image), "ABUPDATE_STRATEGY": request.strategy}
    return [
        "mkosi",
        "-ff" if request.refresh else "-f",
        *(f"--{name}={value}" for name, value in options.items()),
        *(f"--profile={name}" for name in dict.fromkeys(request.profiles)),
        *(f"--environment={name}={value}" for name, value in variables.items()),
        f"--build-sources={work / 'project'}",
        f"--build-sources={cache.folder('blocks')}:mkosi.cache/blocks",
        "build",
    ]


def _deliver(built: Path, request: Request, key: keys.PrivateKey) -> dict[str, Path]:
    stem = f"{request.compatible}_{request.version}"
    envelope.add_signature(built / f"{stem}.abu", key)
    files = {}
    for name, suffix in _SUFFIXES.items():
        target = request.output / (stem + suffix)
        if (built / target.name).exists():
            run("mv", "-fT", "--", built / target.name, target)  # unlike shutil, it keeps holes
            _give_to_caller(target)
            files[name] = target
        else:
            target.unlink(missing_ok=True)  # an image from an earlier build would not match the bundle
    return {**files, "tree": built / "tree"}


def _give_to_caller(*paths: Path) -> None:
    if "SUDO_UID" in os.environ and "SUDO_GID" in os.environ:
        for path in paths:
            os.chown(path, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]), follow_symlinks=False)


def _expire_blocks() -> None:
    for path in cache.folder("blocks").iterdir():
        if path.stat().st_mtime < time.time() - _BLOCK_LIFETIME:
            path.unlink(missing_ok=True)
