"""A maker's first day: installing abupdate, and building and testing a project of their own."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import archives
from abupdate.build import traits
from abupdate.build.project import lock
from abupdate.host import cache
from abupdate.host.archive import stored
from abupdate.signing import keys
from released import RELEASES
from trees import put
from vm.maker import build, commit, install, run

FIRST, *LATER = RELEASES
CONTROL = "Package: own\nVersion: %d\nArchitecture: all\nMaintainer: -\nDescription: -\n"


def make_package(scratch, version, folder):
    put(scratch, "own/DEBIAN/control", CONTROL % version)
    put(scratch, "own/var/lib/own/shipped", "in /var")
    folder.mkdir(exist_ok=True)
    run("dpkg-deb", "--build", scratch / "own", folder)


@pytest.mark.minutes(9)
@pytest.mark.parametrize(
    "released", [FIRST, *(pytest.param(name, marks=pytest.mark.full) for name in LATER)], indirect=True
)
def test_from_nothing_to_a_tested_update(released, scratch):
    """Release 1.0 is built from what an earlier `init` wrote, unedited, and 1.1 from today's, edited."""
    wheel, git = install(scratch)
    project = scratch / "a, b: #1 $HOME" / "kiosk"

    written = released.answer("init", project)["files"]
    main, spare = (keys.public_of(keys.generate(scratch / name)) for name in ("main", "spare"))
    build(
        project, wheel, "1.0", "--unsigned", *(f"--trust={scratch}/{name}.pub" for name in ("main", "spare"))
    )

    for path in written:
        Path(path).unlink()
    run("abupdate", "init", project, env=git)
    assert "file:" not in (project / "requirements.txt").read_text()
    make_package(scratch, 7, project / "mkosi.packages")
    with (project / "mkosi.conf").open("a") as file:
        file.write("        tree\n        own\nKernelCommandLine=kiosk.mode=1\n")
    put(project, "mkosi.extra/usr/share/hello/index.html", "Hello again", 0o664)
    put(project, "mkosi.extra/boot/firmware/config.txt", "gpu_mem=16\n")
    put(project, "test_rollback.py", (project / "test_rollback.py").read_text() + MORE)
    for name, text in APP.items():
        put(project, name, text, 0o755 if text.startswith("#!") else 0o644)
    made = build(project, git, "1.1", "--no-image", "--unsigned")
    locked = lock.load(project, "kiosk")
    assert (locked.added.keys(), len(locked.pi_firmware), len(locked.u_boot) > 2) == ({"tree"}, 1, True)
    assert locked.debs.keys() == set(map("=".join, (locked.base | locked.added).items()))

    changes = run("abupdate", "diff", "mkosi.output/kiosk_1.0.abu", made["bundle"], cwd=project, env=git)
    assert "Packages that differ: 2\n  added   own 7\n  added   tree " in changes
    assert "  changed /usr/share/hello/index.html (content, time)\n" in changes
    assert "/initrd" not in changes
    record = (project / "abupdate.dates").read_bytes()
    assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=project, env=git)
    assert (project / "abupdate.dates").read_bytes() == record
    with traits.in_bundle(Path(project, made["bundle"])) as release:
        assert (keys.trusted_by(release.tree), release.signers) == ({main, spare}, [])


APP = {
    "app/pins.txt": "pinned",
    "mkosi.prepare": '#!/bin/sh\ncp app/pins.txt "$BUILDROOT/opt"\n'
    "if grep -qa -e --unsigne[d] /proc/[0-9]*/cmdline; then exit 1; fi\n"  # abupdate's own process
    'cp "$BUILDROOT"/usr/lib/*/libacl.so.1 "$BUILDROOT/usr/local/lib"\n',
    "mkosi.extra/usr/lib/sysusers.d/app.conf": "u app -\n",
    "mkosi.extra/usr/lib/tmpfiles.d/app.conf": "d /run/abupdate/state/app 0700 app app\n"
    "f /run/abupdate/state/app/key 0600 app app - own\nz /etc/app.key 0640 root app\n",
    "mkosi.extra/etc/app.key": " shipped",
    "mkosi.extra/usr/lib/abupdate/public-files": "/etc/app.key\n",
    "mkosi.extra/usr/lib/systemd/system/app.service": "[Service]\nRestart=always\nRestartSec=3\n"
    "ExecStart=sh -c 'cd /usr/lib/abupdate/health.d; "
    "test -e broken || exec sleep infinity; cat no-database'\n"
    "[Install]\nWantedBy=multi-user.target\n",
}
MORE = """
    assert "restarted units: app.service" in status["fallback"]["reason"]
    assert any("no-database: No such file" in line for line in status["fallback"]["log"])

    def read_as(user, *paths):
        command = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "cat", *paths]
        return device.run(*command, check=False).output

    secrets = ["/run/abupdate/state/app/key", "/etc/app.key"]
    device.shell("echo root >/run/abupdate/state/token")
    device.wait_until('[ "$(stat -c %a /run/abupdate/state/token)" = 640 ]')
    assert read_as("app", *secrets, "/run/abupdate/state/token") == "own shipped"
    assert read_as("daemon", *secrets) == ""
    device.wait_until("[ -e /run/abupdate/metrics/abupdate.prom ]")
    assert "abupdate_healthy" in read_as("daemon", "/run/abupdate/metrics/abupdate.prom")

    dated = "/usr/share/hello/index.html", "/usr/share/common-licenses/GPL-2"
    page, unchanged = map(int, device.run("stat", "--format=%Y", *dated).output.split())
    assert page > unchanged
    assert device.run("cat", "/opt/pins.txt").output == "pinned"
    assert "/usr/local/lib/libacl.so.1" in device.run("ldconfig", "-p").output
    assert device.run("cat", "/var/lib/own/shipped").output == "in /var"
    assert "kiosk.mode=1" in device.run("cat", "/proc/cmdline").output
    assert device.run("tree", "--version").status == 0
"""


@pytest.fixture
def build_in(cli):
    def build(project, *options, status=0):
        with cache.locked("tests-build"):
            return json.loads(
                cli(
                    "build", "--json", "--no-image", "--version=1", *options, cwd=project, status=status
                ).stdout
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


@pytest.mark.full
@pytest.mark.minutes(8)
def test_the_lock_holds_versions_and_gives_the_same_release_again(build_in, scratch, key_file, monkeypatch):
    """One local archive stands for Debian's mirror, and another for its snapshot service."""
    first, second, www, key = scratch / "first", scratch / "a, b", scratch / "www", f"--key={key_file}"
    archives.write(www / "debian", ["own=1"], suite="own")
    with archives.served(www) as url:
        monkeypatch.setenv("ABUPDATE_SNAPSHOT_SERVICE", url)
        line = f"deb [trusted=yes] {url}/debian own main\n"
        put(first, "mkosi.conf", "[Content]\nPackages=own\n")
        put(first, "mkosi.sandbox/etc/apt/sources.list.d/own.list", line)
        put(first, "mkosi.extra/opt/app", "the app")
        made = build_in(first, key)

        # Another checkout, with another umask, and a comment that keeps the cached layer from serving.
        shutil.copytree(
            first, second, copy_function=shutil.copy, ignore=shutil.ignore_patterns("mkosi.output")
        )
        run("chmod", "-R", "g+w", second)
        put(second, "mkosi.sandbox/etc/apt/sources.list.d/own.list", f"{line}#")
        for path in (
            stored(lock.load(first, "appliance").files("debs")["own=1"]),
            *cache.folder().glob("packages*/**/own_*"),
        ):
            path.unlink()
        (www / "debian").rename(scratch / "then")
        archives.write(www / "debian", ["own=2"], suite="own", date="Fri, 04 Dec 2026 08:00:00 UTC")
        assert "no archive has what abupdate.lock holds: own 1" in build_in(second, key, status=1)["error"]
        (www / "archive/debian").mkdir(parents=True)
        (scratch / "then").rename(www / "archive/debian" / archives.STAMP)
        assert build_in(second, key, "--locked")["id"] == made["id"]

        put(second, "mkosi.extra/usr/lib/sysusers.d/app.conf", "u app 900\n")
        assert "out of date, in: users, groups" in build_in(second, key, "--locked", status=1)["error"]


@pytest.mark.full
@pytest.mark.minutes(8)
def test_a_clone_under_a_strict_umask_gives_the_same_release(scratch, key_file):
    """With each kind of script, since those see the checkout too."""
    first, second, (wheel, _) = scratch / "first", scratch / "second", install(scratch)
    run("abupdate", "init", first, env=wheel)
    scripts = {
        "mkosi.sync": "echo synced >mkosi.extra/synced",
        "mkosi.prepare": '[ "$1" = final ] || cp app/page "$BUILDROOT/for-the-build"',
        "mkosi.build": 'cp -r app "$BUILDROOT/for-the-build" "$DESTDIR"',
        "mkosi.postoutput": 'cd "$OUTPUTDIR/tree" && stat -c %a app/page for-the-build synced >../modes',
    }
    for name, line in scripts.items():
        put(first, name, f"#!/bin/sh\n{line}\n", 0o755)
    put(first, "app/page", "page")
    made = build(first, wheel, "1", "--no-image", f"--key={key_file}")
    assert (first / "mkosi.output/modes").read_text().split() == ["644"] * 3
    commit(first)
    run("git", "clone", first, second, umask=0o077)
    assert build(second, wheel, "1", "--no-image", f"--key={key_file}", "--locked")["id"] == made["id"]
