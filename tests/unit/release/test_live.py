import os

import pytest

from abupdate.build.containers import live as containers
from abupdate.build.steps import live as step
from abupdate.build.steps.packaged import Packaged
from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.release import live
from trees import bundle_of, put

DECLARED = "/opt/app app worker.service\n/opt/app/firmware reboot\n/opt/www\n/opt/db db\n"
FILES = {live.FILE: DECLARED, "opt/app/a": "a", "opt/www/page": "p", "opt/db/b": "b", "usr/bin/c": "c"}


def tree_of(folder, files):
    for name, content in {**FILES, **files}.items():
        if content is not None:
            put(folder, name, content)
    return folder


def lines(tree):
    return pack.describe(tree, version=tree.name, compatible="box").lines()


@pytest.mark.parametrize(
    ("files", "said", "mounts"),
    [
        ({live.OS_RELEASE: "2"}, "is live, and restarts nothing", []),
        ({"opt/app/a": "b"}, "is live, and restarts app.service, worker.service", ["opt/app"]),
        ({"opt/db/b": None, "opt/db/z": "z"}, "is live, and restarts db.service", ["opt/db"]),
        ({"opt/www/page": "new"}, "is live, and restarts nothing", ["opt/www"]),
        ({"opt/app/a": "b", "usr/bin/c": "d"}, "needs a reboot, since /usr/bin/c differs", []),
        ({"opt/application": "b"}, "needs a reboot, since /opt/application differs", []),
        ({"opt/app/firmware/x": "b"}, "needs a reboot, since /opt/app/firmware differs", []),
        ({"opt/db/b": None, "opt/db": "a file"}, "needs a reboot, since /opt/db differs", []),
        ({live.FILE: DECLARED + "/usr/bin/c"}, "needs a reboot, since only one of the two releases", []),
        ({live.FILE: None}, "needs a reboot, since only one of the two releases", []),
    ],
)
def test_what_differs_decides(tmp_path, files, said, mounts):
    old, new = (
        tree_of(tmp_path / "1", {live.OS_RELEASE: "1"}),
        tree_of(tmp_path / "2", {live.OS_RELEASE: "2", **files}),
    )
    switch = live.compare(lines(old), lines(new))
    assert (str(switch)[: len(said)], list(switch.mounts)) == (said, mounts)


def test_a_further_name_of_a_changed_file_differs_too(tmp_path):
    trees = [tree_of(tmp_path / name, {"opt/app/a": name}) for name in "12"]
    for tree in trees:
        os.link(tree / "opt/app/a", tree / "usr/bin/link")
    assert live.compare(*map(lines, trees)).path == "/usr/bin/link"


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf/opt/app/ app.service, worker # both\r\n",
        '"/opt/app"\tapp\ropt/app worker'.encode("utf-16"),
        "\u201c/opt/app\u201d\u00a0app worker\n".encode(),
    ],
)
def test_the_file_reads_as_people_save_it(tmp_path, text):
    release = pack.describe(tree_of(tmp_path, {live.FILE: text}), version="1", compatible="box")
    assert release.live == {"opt/app": ["app.service", "worker.service"]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((path, "system's own files") for path in ("/", "/usr", "/usr/bin", "/etc", "/usr/local")),
        *(
            (f"/usr/lib/{name}", "boot or the updater")
            for name in ("abupdate/health.d", "python3/x", "modules")
        ),
        *((f"/etc/{name} app", "boot or the updater") for name in ("fstab", "systemd/system/other.service")),
        ("/var/lib/app", "no release has files there"),
        ("/opt/../usr/bin", "no plain path"),
        ("/opt/*", "no plain path"),
        ("/opt/app abupdate-api", "is not a service"),
        ("/opt/app multi-user.target", "is not a service"),
        ("/opt/missing", "has no folder or file /opt/missing"),
        ("containers", "Profiles=containers"),
    ],
)
def test_what_cannot_be_live_is_refused(tmp_path, line, cause):
    with pytest.raises(Error, match=cause):
        lines(tree_of(tmp_path / "1", {live.FILE: line}))


def test_the_build_names_a_missing_unit_and_a_file_of_a_package(tmp_path):
    files = {"usr/lib/systemd/system/app.service": "", "var/lib/dpkg/info/db.md5sums": "00  opt/db/b\n"}
    tree = tree_of(tmp_path, {**files, "etc/containers/systemd/db.container": "[Container]\n"})
    missing, packaged = (finding.message for finding in step.without_effect(tree, Packaged(tree)))
    assert "worker.service" in missing and "/opt/db/b is a file of Debian's" in packaged


QUADLETS = {
    "web.container": "[Unit]\nRequires=db.container\n"
    "[Container]\nEnvironmentFile=web.env\nNetwork=net.network\n",
    "side.container": "[Container]\nNetwork=web.container\n",
    "db.container": "[Container]\nServiceName=postgres\n",
    "net.network": "[Network]\n",
    "web.env": "A=1\n",
}
STORE = "usr/lib/containers/storage"


@pytest.mark.parametrize(
    ("name", "said", "reloads"),
    [
        (f"{STORE}/overlay/web/diff/app", "restarts side.service, web.service", False),
        (f"{STORE}/overlay/db/diff/app", "restarts postgres.service", False),
        (f"{STORE}/overlay-images/images.json", "restarts nothing", False),
        ("etc/containers/systemd/db.container", "restarts postgres.service", True),
        ("etc/containers/systemd/web.env", "restarts side.service, web.service", True),
        ("etc/containers/systemd/new.container", "restarts new.service", True),
        ("etc/containers/systemd/net.network", "since /etc/containers/systemd/net.network differs", False),
    ],
)
def test_only_the_containers_that_have_changed_are_restarted(tmp_path, name, said, reloads):
    def built(tree, more):
        files = {f"etc/containers/systemd/{name}": text for name, text in QUADLETS.items()}
        files |= {
            f"{STORE}/{part}": ""
            for part in ("overlay/web/diff/app", "overlay/db/diff/app", "overlay-images/images.json")
        }
        tree_of(
            tree, {**files, live.FILE: "# all\r\nContainers\r\n", **{n: files.get(n, "") + "#" for n in more}}
        )
        images = {
            tree / f"etc/containers/systemd/{n}.container": [tree / STORE / "overlay" / n]
            for n in ("web", "db")
        }
        step.add_containers(tree, containers.paths(tree, images))
        return lines(tree)

    switch = live.compare(built(tmp_path / "1", []), built(tmp_path / "2", [name]))
    assert str(switch).endswith(said) and switch.changes_units == reloads


def test_diff_says_which_path_prevents_it(tmp_path, cli, key):
    trees = tree_of(tmp_path / "1", {}), tree_of(tmp_path / "2", {"usr/bin/c": "d"})
    old, new = (bundle_of(tree, tree.with_suffix(".abu"), key, version=tree.name) for tree in trees)
    assert "The update needs a reboot, since /usr/bin/c differs" in cli("diff", old, new).stdout
