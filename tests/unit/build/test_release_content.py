"""Which of a project's files get into a release, and which stop the build."""

import subprocess

import pytest

from abupdate.build.project import inputs, public_files
from abupdate.build.steps import strays
from abupdate.build.steps.packaged import Packaged
from abupdate.errors import Error
from trees import put

PUBLIC = f"mkosi.extra/{public_files.FILE}"


def git(folder, command):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *who, *command.split()], cwd=folder, check=True, capture_output=True)


def names(tree):
    return {str(path.relative_to(tree)) for path in tree.rglob("*") if not path.is_dir()}


@pytest.fixture(params=["a repository", "no repository", "in a repository", "ignored by a repository"])
def project(request, tmp_path):
    project = tmp_path / "outer" / "a project"
    put(project, ".gitignore", ".env\n*.key\n__pycache__/\n/image.tar\ndist/\n.DS_Store\nvenv/\n")
    put(project, "mkosi.conf", "")
    put(project, "app/main.py", "code")
    put(project, "mkosi.extra/etc/app.conf", "settings")
    if request.param == "ignored by a repository":
        put(project.parent, ".gitignore", "*")
    if request.param != "no repository":
        git(project if request.param == "a repository" else project.parent, "init")
    return project


@pytest.fixture
def gather(project, tmp_path_factory):
    """Gives the workspace, and the names in mkosi's copy of the last tree."""

    def run(*more, **changes):
        (folder := tmp_path_factory.mktemp("workspace")).joinpath("kit").mkdir()
        lists = ["SkeletonTrees", "SandboxTrees", "PackageDirectories", "VolatilePackageDirectories"]
        settings = {name: [] for name in (*lists, "RemoveFiles")}
        settings |= {"BuildSources": [{"Source": project, "Target": None}]}
        settings |= {"Hostname": "box", "Timezone": "UTC", "Locale": None, **changes}
        trees = [(project / "mkosi.extra", None), (project / "app", "/opt/app"), *more]
        given = inputs.Inputs(folder, project, settings, [{"Source": s, "Target": t} for s, t in trees])
        return folder, names(given.extras[-1][0])

    return run


def test_repositories_and_litter_never_ship(project, gather, capsys):
    for name in ("__pycache__/main.pyc", "lib/.DS_Store", "lib/code.py", "lib/.git", ".hg/store"):
        put(project / "app", name, "x")
    put(project, "app/.pytest_cache/.gitignore", "*")
    put(project, "image.tar", "in no tree")
    put(project, "signing.key", "in no tree")
    git(project / "app", "init")
    put(project, "app/.gitignore", "__pycache__\n.DS_Store")
    put(project, PUBLIC, "/opt/app/.git")
    assert gather()[1] == {".gitignore", "main.py", "lib/code.py"}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "shown"), [(".env", ".env"), ("new/a b.key", "new/a b.key"), ("dist/js/app.js", "dist")]
)
def test_an_ignored_file_is_named_by_the_build_until_the_project_decides(project, gather, name, shown):
    put(project / "app", name, "secret")
    with pytest.raises(Error, match=f"git ignores app/{shown}, but it would ship as /opt/app/{shown},") as e:
        gather()
    assert f"RemoveFiles=/opt/app/{shown} " in e.value.hint
    gather(RemoveFiles=[f"/opt/app/{shown}"])
    put(project, PUBLIC, f"/opt/app/{shown}")
    assert gather()[1] == {"main.py", name}


def test_naming_one_file_does_not_name_its_neighbours(project, gather):
    put(project, "app/dist/app.js", "code")
    put(project, "app/dist/token", "secret")
    put(project, PUBLIC, "/opt/app/dist/*.js")
    with pytest.raises(Error, match="git ignores app/dist/token"):
        gather()


def test_an_ignored_folder_is_named_by_being_a_tree(project, gather):
    put(project, "dist/app.js", "code")
    put(project, "dist/.git/config", "login")
    folder, shipped = gather((project / "dist", "/srv/dist"))
    assert (shipped, (folder / "kit" / inputs.IGNORED).read_text()) == ({"app.js"}, "[]")


def test_a_file_that_git_tracks_ships(project, gather):
    put(project, "app/.env", "defaults")
    git(project, "init")
    git(project, "add --force app/.env")
    assert gather()[1] == {"main.py", ".env"}


@pytest.mark.parametrize("kind", ["submodule", "skeleton", "elsewhere"])
def test_every_tree_counts(project, gather, tmp_path, kind):
    top = {"submodule": project / "app/lib", "skeleton": project / "below"}.get(kind, tmp_path / "other")
    put(top, ".gitignore", "token")
    put(top, "token", "secret")
    if kind == "submodule":
        for command in ("init", "add .", "commit -m all"):
            git(top, command)
        git(project, "init")
        git(project, "add app")
    with pytest.raises(Error, match=r"git ignores .*/token"):
        gather(
            *[(top, None)] * (kind == "elsewhere"),
            SkeletonTrees=[{"Source": top, "Target": None}] * (kind == "skeleton"),
        )


def test_the_makers_own_list_of_ignored_files_counts(project, gather, tmp_path, monkeypatch):
    put(tmp_path, "home/.config/git/ignore", "notes.txt")
    put(project, "app/notes.txt", "secret")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("SUDO_UID", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Error, match=r"git ignores app/notes\.txt"):
        gather()


def test_a_script_that_copies_a_folder_does_not_take_secrets_along(project, gather, tmp_path, capsys):
    for name in ("web/.env", "web/.git/config", "web/__pycache__/a.pyc", "venv/pyvenv.cfg", "web/index.html"):
        put(project, name, name)
    listed, tree = gather()[0] / "kit" / inputs.IGNORED, tmp_path / "release"
    put(tree, "etc/.env", "another file of that name")
    subprocess.run(["cp", "-r", project / "web", project / "venv", tree / "etc"], check=True)

    strays.remove_repositories(tree)
    assert "/etc/web/.git is left out" in capsys.readouterr().err
    assert not (tree / "etc/web/.git").exists()
    [finding] = strays.copies_of_ignored(tree, project, listed, Packaged(tree))
    assert finding.message.startswith("git ignores web/.env, but it would ship as /etc/web/.env")
    put(tree, public_files.FILE, "/etc/web/.env")
    assert not list(strays.copies_of_ignored(tree, project, listed, Packaged(tree)))


@pytest.mark.parametrize("project", ["no repository"], indirect=True)
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("boot/config.txt", "mkosi.extra/boot/firmware/config.txt"),
        ("boot/overlays/hat.dtbo", "mkosi.extra/boot/firmware/overlays/hat.dtbo"),
        ("boot/cmdline.txt", "KernelCommandLine="),
        ("boot/wpa_supplicant.conf", "setup.txt"),
        ("boot/kernel8.img", "own-kernel"),
        ("efi/logo.bmp", "mkosi.extra/boot/firmware/logo.bmp"),
        ("usr/lib/raspi-firmware/start4.elf", "mkosi.extra/boot/firmware/start4.elf"),
        ("usr/lib/abupdate/devicetree", "dtoverlay="),
        ("etc/hostname", "Hostname="),
        ("etc/localtime", "Timezone="),
        ("etc/ssh/ssh_host_ed25519_key", "Remove it"),
        ("etc/dropbear/dropbear_rsa_host_key", public_files.FILE),
        ("run/app/settings", "tmpfiles.d"),
        ("tmp/settings", "tmpfiles.d"),
    ],
)
def test_a_file_that_would_be_discarded_is_named_with_its_right_place(project, gather, name, hint):
    put(project / "mkosi.extra", name, "mine")
    with pytest.raises(Error, match=f"^mkosi.extra/{name} has no effect") as raised:
        gather()
    assert hint in raised.value.hint


@pytest.mark.parametrize("project", ["no repository"], indirect=True)
def test_a_file_that_has_its_effect_passes(project, gather):
    for name in ("boot/firmware/config.txt", "etc/locale.conf", "tmp/.gitkeep", "opt/boot/config.txt"):
        put(project / "mkosi.extra", name, "mine")
    gather()
    with pytest.raises(Error, match=r"^mkosi\.conf has no effect"):
        gather((project / "mkosi.conf", "/boot/config.txt"))


def test_what_a_script_has_put_in_the_wrong_place_is_named(tmp_path):
    usual = ["vmlinuz-6.1", "config-6.1", "initrd", "loader/entries.srel", "firmware/config.txt"]
    for name in (*usual, "config.txt", "../usr/lib/abupdate/devicetree"):
        put(tmp_path / "boot", name, "x")
    found = [finding.message.split()[0] for finding in strays.without_effect(tmp_path, Packaged(tmp_path))]
    assert found == ["/boot/config.txt", "/usr/lib/abupdate/devicetree"]


def test_a_login_that_no_update_could_revoke_is_named(tmp_path):
    for name in ("root/.ssh/authorized_keys", "home/pi/.ssh/authorized_keys", "etc/ssh/root.authorized_keys"):
        put(tmp_path, name, "ssh-ed25519 AAAA")
    assert [finding.hint.rpartition("/")[2] for finding in strays.lasting_logins(tmp_path)] == [
        "root.authorized_keys.",
        "pi.authorized_keys.",
    ]
