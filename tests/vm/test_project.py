"""A maker's first day: installing abupdate, and building and testing a project of their own."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from abupdate.host import cache
from released import RELEASES
from trees import put

CHECKOUT = Path(__file__).parents[2]
FIRST, *LATER = RELEASES
CONTROL = "Package: own\nVersion: %d\nArchitecture: all\nMaintainer: -\nDescription: -\n"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not result.returncode, result.stdout[-9000:] + result.stderr
    return result.stdout


def make_package(scratch, version, folder):
    put(scratch, "own/DEBIAN/control", CONTROL % version)
    put(scratch, "own/var/lib/own/shipped", "in /var")
    folder.mkdir(exist_ok=True)
    run("dpkg-deb", "--build", scratch / "own", folder)


@pytest.fixture
def installed(scratch):
    """The environments of abupdate from a wheel, and from a git URL."""
    source = scratch / "source"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "mkosi.output", "mkosi.cache"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        run("git", *command.split(), cwd=source)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", scratch, cwd=source)
    environments = []
    for name, origin in (("wheel", *scratch.glob("*.whl")), ("git", f"git+{source.as_uri()}")):
        site = scratch / name
        run("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, origin)
        variables = {"PYTHONPATH": str(site), "PATH": f"{site}/bin:{os.environ['PATH']}"}
        environments.append({**os.environ, **variables})
    shutil.rmtree(source)
    return environments


@pytest.mark.minutes(9)
@pytest.mark.parametrize(
    "released", [FIRST, *(pytest.param(name, marks=pytest.mark.full) for name in LATER)], indirect=True
)
def test_from_nothing_to_a_tested_update(installed, released, scratch):
    """Release 1.0 is built from what an earlier `init` wrote, unedited, and 1.1 from today's, edited."""
    wheel, git = installed
    project = scratch / "a, b: #1 $HOME" / "kiosk"

    def build(version, environment, *options):
        command = ["abupdate", "build", "--json", "--version", version, *options]
        return json.loads(run(*command, cwd=project, env=environment))

    written = released.answer("init", project)["files"]
    with cache.locked("tests-build"):
        build("1.0", wheel)

    for path in written:
        Path(path).unlink()
    run("abupdate", "init", project, env=git)
    assert "\nabupdate @ git+file://" in (project / "requirements.txt").read_text()
    make_package(scratch, 7, project / "mkosi.packages")
    with (project / "mkosi.conf").open("a") as file:
        file.write("        tree\n        own\nKernelCommandLine=kiosk.mode=1\n")
    put(project, "mkosi.extra/usr/share/hello/index.html", "Hello again", 0o664)
    put(project, "mkosi.extra/boot/firmware/config.txt", "gpu_mem=16\n")
    put(project, "test_rollback.py", (project / "test_rollback.py").read_text() + MORE)
    with cache.locked("tests-build"):
        made = build("1.1", git, "--no-image")
    assert json.loads((project / "abupdate.lock").read_text())["devices"]["kiosk"]["added"].keys() == {"tree"}

    changes = run("abupdate", "diff", "mkosi.output/kiosk_1.0.abu", made["bundle"], cwd=project, env=git)
    assert "Packages that differ: 2\n  added   own 7\n  added   tree " in changes
    assert "  changed /usr/share/hello/index.html (content)\n" in changes
    assert "/initrd" not in changes
    assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=project, env=git)


MORE = """
    assert device.run("cat", "/var/lib/own/shipped").output == "in /var"
    assert "kiosk.mode=1" in device.run("cat", "/proc/cmdline").output
    assert device.run("tree", "--version").status == 0
"""


@pytest.fixture
def build_in(cli):
    def build(project, *options, status=0):
        with cache.locked("tests-build"):
            return json.loads(
                cli("build", "--json", "--no-image", *options, cwd=project, status=status).stdout
            )

    return build


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[Content]\nPackages=sqlight3", "no archive has the package sqlight3"),
        ("[Content]\nPakages=tree", "Unknown setting Pakages"),
        ("[Config]\nProfiles=pi6", "there is no profile 'pi6'"),
        ("[Output]\nFormat=disk", "the project sets Format="),
    ],
)
@pytest.mark.minutes(0.2)
def test_a_mistake_in_the_project_is_named(build_in, scratch, text, cause):
    put(scratch, "mkosi.conf", text)
    assert cause in build_in(scratch, status=1)["error"]
    assert not (scratch / "abupdate.lock").exists()


@pytest.fixture
def archive(scratch):
    """A maker's apt repository. Gives its line for apt, and a function that sets the versions in it."""
    folder = scratch / "archive"

    def publish(*versions):
        stanzas = []
        for version in versions:
            make_package(scratch, version, folder)
            data = (folder / (name := f"own_{version}_all.deb")).read_bytes()
            fields = f"Filename: {name}\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
            stanzas.append(CONTROL % version + fields)
        put(folder, "Packages", "\n".join(stanzas))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"deb [trusted=yes] http://127.0.0.1:{server.server_port} ./\n", publish
        server.shutdown()


@pytest.mark.full
@pytest.mark.minutes(8)
def test_the_lock_holds_versions_and_gives_the_same_release_again(build_in, archive, scratch, key_file):
    line, publish = archive
    first, second, key = scratch / "first", scratch / "a, b", f"--key={key_file}"
    put(first, "mkosi.conf", "[Content]\nPackages=own\n")
    put(first, "mkosi.sandbox/etc/apt/sources.list.d/own.list", line)
    put(first, "mkosi.extra/opt/app", "the app")
    publish(1)
    made = build_in(first, key)

    # Another checkout, with another umask, and a comment that keeps the cached layer from serving.
    shutil.copytree(first, second, copy_function=shutil.copy, ignore=shutil.ignore_patterns("mkosi.output"))
    run("chmod", "-R", "g+w", second)
    put(second, "mkosi.sandbox/etc/apt/sources.list.d/own.list", f"{line}#")
    publish(2)
    assert "no archive has what abupdate.lock holds: own 1" in build_in(second, key, status=1)["error"]
    publish(1, 2)
    assert build_in(second, key, "--locked")["id"] == made["id"]

    put(second, "mkosi.extra/usr/lib/sysusers.d/app.conf", "u app 900\n")
    assert "out of date, in: users, groups" in build_in(second, key, "--locked", status=1)["error"]
