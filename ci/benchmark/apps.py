"""Updates of real applications: published arm64 releases, two pairs of each kind.

The deltas were tuned on the first pair of a kind. Fetching needs npm and Maven on this machine.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from abupdate.host import tools
from abupdate.process import run
from benchmark import trees

_Install = Callable[[Path, str], None]
_PLATFORMS = [f"--platform=manylinux{name}_aarch64" for name in ("2014", "_2_24", "_2_28", "_2_34")]
_LIBRARIES = [
    (
        "django==5.1.7 sqlalchemy==2.0.38 pydantic-core==2.33.0 pillow==11.1.0 "
        "aiohttp==3.11.14 jinja2==3.1.5",
        "django==5.2 sqlalchemy==2.0.40 pydantic-core==2.33.1 pillow==11.2.1 aiohttp==3.11.16 jinja2==3.1.6",
    ),
    (
        "tornado==6.4.2 lxml==5.3.1 cryptography==44.0.1 rich==13.9.4 pandas==2.2.3 werkzeug==3.0.6",
        "tornado==6.5 lxml==5.3.2 cryptography==44.0.2 rich==14.0.0 pandas==2.3.0 werkzeug==3.1.3",
    ),
]


def _pip(folder: Path, packages: str) -> None:
    """With the bytecode of the device's Python."""
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--python-version=3.13"]
    trees.fetch(
        "python3", "-m", "pip", "install", *options, *_PLATFORMS, "--target", folder, *packages.split()
    )
    compiler = ["python3", "-m", "compileall", "-q", "--invalidation-mode=checked-hash", "-d", "/opt/app"]
    run(*tools.ensure().command(*compiler, folder))


def _packed(folder: Path, packages: str) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        _pip(Path(work, "app"), packages)
        options = ["--sort=name", "--mtime=@0", "--numeric-owner", "--gzip"]
        run(*tools.ensure().command("tar", "-c", *options, "-f", folder / "app.tar.gz", "-C", work, "app"))


def _npm(folder: Path, package: str) -> None:
    trees.fetch("npm", "pack", "--silent", f"--pack-destination={folder}", package)
    [archive] = folder.iterdir()
    run("tar", "-xf", archive, "-C", folder, "--no-same-owner")
    archive.unlink()


def _maven(folder: Path, artifact: str) -> None:
    options = [f"-Dartifact={artifact}", f"-DoutputDirectory={folder}"]
    trees.fetch("mvn", "--quiet", "--batch-mode", "dependency:copy", *options)


_PAIRS: dict[str, list[tuple[str, _Install, str, str]]] = {
    "python": [
        ("Python libraries: Django and five more", _pip, *_LIBRARIES[0]),
        ("Python libraries: pandas and five more", _pip, *_LIBRARIES[1]),
    ],
    "rust": [
        ("Rust: Ruff", _pip, "ruff==0.11.4", "ruff==0.11.5"),
        ("Rust: maturin", _pip, "maturin==1.8.2", "maturin==1.8.3"),
    ],
    "go": [
        ("Go: esbuild", _npm, "@esbuild/linux-arm64@0.25.1", "@esbuild/linux-arm64@0.25.2"),
        ("Go: Lefthook", _npm, "lefthook-linux-arm64@2.2.1", "lefthook-linux-arm64@2.2.2"),
    ],
    "web": [
        ("Web: Swagger UI", _npm, "swagger-ui-dist@5.20.2", "swagger-ui-dist@5.20.3"),
        ("Web: Redoc", _npm, "redoc@2.5.2", "redoc@2.5.3"),
    ],
    "jar": [
        ("Jar: H2", _maven, "com.h2database:h2:2.3.230", "com.h2database:h2:2.3.232"),
        ("Jar: Guava", _maven, "com.google.guava:guava:33.5.0-jre", "com.google.guava:guava:33.6.0-jre"),
    ],
    "tar": [
        ("tar.gz: Django and five more", _packed, *_LIBRARIES[0]),
        ("tar.gz: pandas and five more", _packed, *_LIBRARIES[1]),
    ],
}
KINDS = {
    "python": "six Python libraries, with bytecode and compiled modules",
    "rust": "a Rust program",
    "go": "a Go program",
    "web": "a web app",
    "jar": "a jar",
    "tar": "those Python libraries as one .tar.gz",
}


def _make(install: _Install, what: str, tree: Path) -> None:
    (tree / "opt/app").mkdir(parents=True)
    install(tree / "opt/app", what)
    run("find", tree, "-exec", "touch", "--no-dereference", "--date=@0", "{}", "+")


def pairs(kind: str) -> Iterator[tuple[str, Path, Path]]:
    for number, (title, install, *releases) in enumerate(_PAIRS[kind]):
        old, new = (
            trees.kept(f"{kind}-{number}-{age}", partial(_make, install, what), what)
            for age, what in zip(("old", "new"), releases, strict=True)
        )
        yield title, old, new
