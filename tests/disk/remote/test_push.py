"""From a project's changed files to a device's overlay. The vm tier has SSH and systemd."""

import subprocess
import sys

import pytest

from abupdate.build.project import builds, public_files
from abupdate.errors import Error
from abupdate.remote import push
from abupdate.remote.ssh import Ssh
from cards import Releases
from trees import picture, put

pytestmark = pytest.mark.strategy("snapshot")

SOURCES = {
    "mkosi.conf": "[Content]",
    "mkosi.extra/etc/app.conf": "built",
    "app/main.py": "built",
    "app/old.py": "built",
    "app/requirements.txt": "a==1",
    "README.md": "",
}
RECEIVER = """
import sys, pathlib
from abupdate.cli import boot, dispatch
this = boot.ThisBoot(*map(pathlib.Path, sys.argv[1:]))
boot.ThisBoot = lambda _: this
sys.exit(dispatch.dispatch(["boot", "receive-push", "--json"]))
"""


class Pipe(Ssh):
    def __init__(self, card):
        self.host, self._card = "card", card

    def start(self, script, *, stdin):
        command = [sys.executable, "-c", RECEIVER, self._card.run, self._card.root]
        return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.fixture
def project(card, tmp_path, key):
    """The device has a release of it staged."""
    for name, text in SOURCES.items():
        put(project := tmp_path / "project", name, text)
    (project / ".abupdate").mkdir()
    trees = [
        {"Source": project / "mkosi.extra", "Target": None},
        {"Source": project / "app", "Target": "/opt/own"},
    ]
    settings = dict.fromkeys(["BuildScripts", "PostInstallationScripts", "FinalizeScripts"], ())
    settings |= {"ExtraTrees": trees, "Environment": {}, "RemoveFiles": ["/opt/own/*.log"]}
    sources = builds.in_trees(project, builds.trees_of(project, settings, tmp_path / "kit"))
    files = {name[1:]: path.read_text() for name, path in sources.items()}
    releases = Releases(
        tmp_path / "releases", key, lambda _: {**files, "usr/lib/abupdate/abupdate.conf": "AllowPush=yes"}
    )
    (releases.tree(2) / "etc/app.conf").chmod(0o640)
    card.apply(releases.bundle(2))
    hashes = {name: builds.hash_of(path) for name, path in sources.items()}
    build = builds.describe(project, settings, tmp_path / "kit", hashes, [project / "app/requirements.txt"])
    builds.save(project, card.status()["releases"][-1]["id"], build, releases.bundle(2))
    return project


def test_a_push_lies_in_memory_follows_the_project_and_ends_at_a_reboot(card, project):
    put(card.root, "etc/abupdate/abupdate.conf", "AllowPush=yes")
    with pytest.raises(Error, match="release 1 does not allow pushes"):
        push.push(project, Pipe(card))
    card.boot()
    with pytest.raises(Error, match="release 2 is on trial"):
        push.push(project, Pipe(card))
    card.commit()
    built, system = picture(card.root / "opt/own"), card.digest("system")
    assert push.push(project, Pipe(card)).touched == []

    for name in SOURCES:
        put(project, name, "edited")
    (project / "app/old.py").unlink()
    put(project, "app/a b/new", "#!/bin/sh", 0o755)
    put(project, "mkosi.extra/var/lib/seed", "")
    done = push.push(project, Pipe(card))
    assert done.needs_build == ["app/requirements.txt", "mkosi.conf", "mkosi.extra/var/lib/seed"]
    pushed = ["/etc/app.conf", "/opt/own/a b/new", "/opt/own/main.py", "/opt/own/old.py"]
    assert card.status()["pushed"] == done.files == pushed
    own, now = card.root / "opt/own", picture(card.root / "opt/own")
    assert [(own / name).read_text() for name in ("main.py", "requirements.txt")] == ["edited", "a==1"]
    assert (b"old.py" in now, now[b"a b/new"]["mode"]) == (False, "-rwxr-xr-x")
    assert now[b"main.py"]["mtime"] > built[b"main.py"]["mtime"]
    assert (card.root / "etc/app.conf").stat().st_mode & 0o777 == 0o640

    put(project, "app/old.py", "built")
    (project / "app/a b/new").unlink()
    assert push.push(project, Pipe(card)).files == ["/etc/app.conf", "/opt/own/main.py"]
    assert ((own / "old.py").read_text(), (own / "a b/new").exists()) == ("built", False)

    assert card.digest("system") == system
    card.boot()
    assert (picture(own), card.status()["pushed"]) == (built, [])
    assert (card.root / "etc/app.conf").read_text() == "built"
    for record in (project / builds.FOLDER).iterdir():
        record.unlink()
    with pytest.raises(Error, match="was not built in this folder"):
        push.push(project, Pipe(card))


def test_a_push_leaves_out_what_a_build_would(card, project, key_file, capsys):
    card.boot()
    card.commit()
    put(project, ".gitignore", ".env\n*.log\ndist/\n.DS_Store")
    put(project, f"mkosi.extra/{public_files.FILE}", "/opt/own/dist")
    for name in (".env", ".git/config", ".DS_Store", "debug.log", "dist/app.js"):
        put(project / "app", name, "new")
    assert push.push(project, Pipe(card)).files == ["/opt/own/dist/app.js", f"/{public_files.FILE}"]
    assert capsys.readouterr().err == "warning: app/.env is not pushed, since git ignores it\n"

    put(project, "app/dist/tls.pem", key_file.read_text())
    with pytest.raises(Error, match=r"app/dist/tls\.pem holds a private key"):
        push.push(project, Pipe(card))
    assert not (card.root / "opt/own/dist/tls.pem").exists()


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a b", "a;b", ""])
def test_a_host_is_only_a_host(tmp_path, host):
    with pytest.raises(Error, match="is not a host"):
        Ssh(host, tmp_path)
