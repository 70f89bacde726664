"""Small arm64 images of Debian's programs, for tests that can reach no registry. Needs the tool tree."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from abupdate.host import cache, tools
from trees import put

POSTGRESQL = "usr/lib/postgresql/17/bin"
PATH = f"PATH=/{POSTGRESQL}:/usr/sbin:/usr/bin"
_PACKAGES = ["busybox", "mosquitto", "mosquitto-clients", "postgresql-17"]
_LOADER = "usr/lib/aarch64-linux-gnu/ld-linux-aarch64.so.1"
_APPLETS = "cat chown cp date echo false httpd id install ls mkdir rm sh sleep sync test true wc wget"
# The programs of each image, and its further files.
_IMAGES = {
    "busybox": ([], []),
    "mosquitto": (["usr/sbin/mosquitto", "usr/bin/mosquitto_pub"], []),
    "clients": (["usr/bin/mosquitto_sub", f"{POSTGRESQL}/psql"], []),
    "postgres": (
        [f"{POSTGRESQL}/{name}" for name in ("postgres", "initdb", "psql", "pg_isready")],
        [
            *("usr/share/postgresql", "usr/share/zoneinfo/Etc", "usr/share/zoneinfo/UTC"),
            *(f"usr/lib/postgresql/17/lib/{name}.so" for name in ("plpgsql", "dict_snowball")),
        ],
    ),
}


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not result.returncode, result.stdout + result.stderr
    return result.stdout


def _unpack(work, packages):
    """Installing them would take minutes under emulation."""
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State": work,
        "Dir::State::status": put(work, "status", ""),
        "Dir::Cache": work,
    }
    apt = ["apt-get", *(f"--option={name}={value}" for name, value in settings.items())]
    for folder in ("lists/partial", "archives/partial", "all/usr/lib"):
        (work / folder).mkdir(parents=True)
    _run(*apt, "update", env=tools.environment())
    _run(
        *apt,
        "install",
        "--yes",
        "--download-only",
        "--no-install-recommends",
        *packages,
        env=tools.environment(),
    )
    (work / "all/lib").symlink_to("usr/lib")
    for package in work.glob("archives/*.deb"):
        if not re.search("llvm|perl|libz3|locales", package.name):
            _run("dpkg-deb", "--extract", package, work / "all")
    return work / "all"


def _assemble(everything, root, programs, files):
    programs = ["usr/bin/busybox", *programs]
    listed = "".join(
        _run("qemu-aarch64", "-L", everything, everything / _LOADER, "--list", everything / program)
        for program in programs
    )
    libraries = [f"usr/lib/{name}" for name in set(re.findall(r"=> \S*/lib/(aarch64\S+)", listed))]
    (root / "tmp").mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    _run("cp", "-RL", "--parents", *{*programs, *files, *libraries, _LOADER}, root, cwd=everything)
    links = {"bin": "usr/bin", "lib": "usr/lib", "usr/lib/ld-linux-aarch64.so.1": f"/{_LOADER}"}
    for name, target in (links | {f"usr/bin/{applet}": "busybox" for applet in _APPLETS.split()}).items():
        (root / name).symlink_to(target)
    put(
        root,
        "etc/passwd",
        "root:x:0:0::/:/bin/sh\npostgres:x:999:999::/:/bin/sh\nmosquitto:x:998:998::/:/bin/sh\n",
    )
    put(root, "etc/group", "root:x:0:\npostgres:x:999:\nmosquitto:x:998:\n")
    _run("install", "-d", "-o999", "-g999", "-m700", root / "var/lib/postgresql/data")


def layer(name):
    """The one layer of that image. BusyBox alone takes a much smaller download."""
    names, packages = (["busybox"], ["busybox"]) if name == "busybox" else (list(_IMAGES), _PACKAGES)
    folder = cache.folder("debian-images", cache.key(Path(__file__)))
    with cache.locked("debian-images"), tempfile.TemporaryDirectory(dir=folder) as work:
        if not (folder / f"{name}.tar").exists():
            everything = _unpack(Path(work), packages)
            for image in names:
                _assemble(everything, root := Path(work, image), *_IMAGES[image])
                _run("tar", "--create", "--numeric-owner", "--file", f"{root}.tar", "--directory", root, ".")
                shutil.move(f"{root}.tar", folder / f"{image}.tar")
    return (folder / f"{name}.tar").read_bytes()
