"""Locked files, newer versions and sources, from local archives that stand for Debian's on two dates."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

import archives
from abupdate.build.compliance import outdated, sources
from abupdate.build.mkosi import layers
from abupdate.build.project import versions
from abupdate.build.project.lock import Lock
from abupdate.errors import Error
from abupdate.host import archive as archive_module
from abupdate.host import indexes, loaders, pi_firmware, tools
from abupdate.host.tools import Source
from abupdate.release.bundle import open_bundle
from trees import bundle_of, put

THEN = ["kept=1", "dropped=1:1.9", "fixed=2"]
LATER = "Fri, 04 Dec 2026 08:00:00 UTC"


@pytest.fixture
def debian(tmp_path, monkeypatch):
    """Gives the archive as it is now, and the lock that was made before it changed."""
    www, archive = tmp_path / "www", archive_module.Archive()
    monkeypatch.setenv("ABUPDATE_CACHE", str(tmp_path / "cache"))
    archives.write(www / "debian", THEN)
    archives.write(www / "security", ["fixed=2+deb13u1"], suite="trixie-security", label="Debian-Security")
    with archives.served(www) as url:
        monkeypatch.setenv("ABUPDATE_SNAPSHOT_SERVICE", url)
        suites = {"debian": "trixie", "security": "trixie-security"}
        archive.sources = [
            Source(f"{url}/{name}", suite, ("main",), "[trusted=yes]") for name, suite in suites.items()
        ]
        with archive.indexes("deb", archive.sources[:1]) as lists:
            files = {
                f"{name}={version}": file
                for name, version, file in indexes.binaries(lists, {"kept", "dropped", "fixed"})
            }
        # The service has taken that state in half a day after its date.
        (www / "archive/debian").mkdir(parents=True)
        (www / "debian").rename(www / "archive/debian/20261201T200000Z")
        archives.write(www / "debian", ["kept=1", "dropped=1:1.10", "fixed=3"], date=LATER)
        yield archive, Lock(base=dict(package.split("=") for package in THEN)).with_files(debs=files)


def test_a_dropped_version_comes_from_the_snapshot_of_its_date(debian, tmp_path, capsys):
    archive, lock = debian
    assert {file.date for file in lock.all_files()} == {archives.STAMP}
    archive.copy_into(tmp_path / "debs", lock.all_files())
    assert sorted(path.name for path in (tmp_path / "debs").iterdir()) == [
        "dropped_1.9_all.deb",
        "fixed_2_all.deb",
        "kept_1_all.deb",
    ]
    said = capsys.readouterr().err
    assert ("Took dropped_1.9_all.deb from the snapshot" in said, "kept" in said) == (True, False)


def test_other_bytes_under_the_locked_name_are_refused(debian, tmp_path):
    archive, lock = debian
    shutil.rmtree(tmp_path / "www/archive")
    archives.write(tmp_path / "www/debian", ["kept=1"], content="tampered")
    with pytest.raises(Error, match="cannot get kept_1_all"):
        archive.copy_into(tmp_path / "debs", [lock.files("debs")["kept=1"]])
    archive.vendor = tmp_path / "vendor"
    put(archive.vendor, "debian/kept_1_all.deb", "damaged")
    with pytest.raises(Error, match="missing or damaged in"):
        archive.copy_into(tmp_path / "debs", [lock.files("debs")["kept=1"]])
    assert not list((tmp_path / "debs").iterdir())


def test_newer_versions_are_listed_and_security_updates_marked(debian):
    archive, lock = debian
    lock.added["vendors-own"] = "1"
    assert outdated.check(archive, lock) == (
        [("dropped", "1:1.9", "1:1.10", False), ("fixed", "2", "3", True)],
        ["vendors-own"],
    )


PAST, FUTURE = "Wed, 02 Dec 2026 08:00:00 UTC", "Fri, 01 Jan 2100 00:00:00 UTC"


def write_security(tmp_path, valid_until):
    options = {"suite": "trixie-security", "label": "Debian-Security", "valid_until": valid_until}
    archives.write(tmp_path / "www/security", ["u-boot=1"], **options)


def test_an_expired_index_does_not_say_what_is_newest(debian, tmp_path, capsys):
    archive, lock = debian
    write_security(tmp_path, PAST)
    for choose in (lambda: outdated.check(archive, lock), lambda: loaders.source(archive, {}, refresh=True)):
        with pytest.raises(Error, match="index of trixie-security expired on 2026-12-02") as raised:
            choose()
        assert raised.value.code == "stale-index"
    assert list(loaders.source(archive, {})) == ["u-boot_1.dsc"]
    assert "trixie-security expired on 2026-12-02" in capsys.readouterr().err
    archive.copy_into(tmp_path / "debs", lock.all_files())

    write_security(tmp_path, FUTURE)
    assert outdated.check(archive, lock)[0]


def test_apt_s_own_option_waives_the_expiry_of_that_archive_alone(debian, tmp_path):
    archive, lock = debian
    write_security(tmp_path, PAST)
    main, security = archive.sources
    waived = "[trusted=yes check-valid-until=no]"
    archive.sources = [main._replace(options=waived), security]
    with pytest.raises(Error, match="expired"):
        outdated.check(archive, lock)
    archive.sources = [main, security._replace(options=waived)]
    assert outdated.check(archive, lock)[0]


def test_no_firmware_is_refreshed_or_called_current_by_an_expired_index(debian, tmp_path, capsys):
    archive, lock = debian

    def offer(version, valid_until):
        options = {"suite": "forky", "component": "non-free-firmware", "valid_until": valid_until}
        archives.write(tmp_path / "www/debian", [f"raspi-firmware={version}"], **options)

    offer(2, FUTURE)
    locked = pi_firmware.choose(archive, {}, refresh=False)
    offer(1, PAST)
    assert pi_firmware.choose(archive, locked, refresh=True) == locked
    assert "raspi-firmware stays as it is locked" in capsys.readouterr().err
    with pytest.raises(Error, match="forky expired"):
        pi_firmware.choose(archive, {}, refresh=True)
    assert outdated.check(archive, lock.with_files(pi_firmware=locked))[1] == ["raspi-firmware"]
    with pytest.raises(Error, match="forky expired"):
        outdated.check(archive, Lock(base={"kept": "1"}).with_files(pi_firmware=locked))
    offer(3, FUTURE)
    assert list(pi_firmware.choose(archive, locked, refresh=True)) == ["raspi-firmware=3"]


def test_mkosi_s_indexes_count_where_it_has_chosen_a_version(debian, tmp_path, capsys):
    archive, lock = debian
    write_security(tmp_path, PAST)
    work = SimpleNamespace(archive=archive, folder=tmp_path / "build", packages=tmp_path / "packages")
    with archive.indexes_of_any_age("deb", archive.sources) as lists:
        shutil.copytree(lists, work.packages / "lib/apt/lists")
    debs = lock.files("debs")
    layers._check_expiry(work, debs, debs, refresh=False)
    assert "expired" not in capsys.readouterr().err
    layers._check_expiry(work, debs, {}, refresh=False)
    assert "expired" in capsys.readouterr().err
    stanza = f"Types: deb\nURIs: {archive.sources[1].uri}/\n"
    own = put(work.folder, "sandbox-tree/0/tree/etc/apt/sources.list.d/own.sources", stanza)
    own.write_text(f"{stanza}# Check-Valid-Until: no\n")
    with pytest.raises(Error, match="expired"):
        layers._check_expiry(work, debs, {}, refresh=True)
    own.write_text(f"{stanza}# a snapshot\nCheck-Valid-Until: no\n")
    layers._check_expiry(work, debs, {}, refresh=True)


def test_the_sources_are_those_of_exactly_that_release(debian, tmp_path, key):
    archive, lock = debian
    write_security(tmp_path, PAST)  # these versions are chosen already
    stanza = "Package: {}\nStatus: install ok installed\nVersion: {}\n"
    status = [
        stanza.format("dropped", "1:1.9") + "Built-Using: fixed (= 2)\n",
        stanza.format("kept", 1),
        stanza.format("own", 1),
    ]
    put(tmp_path, "tree/var/lib/dpkg/status", "\n".join(status))
    put(tmp_path, "tree/usr/share/doc/kept/copyright", "License: MIT")
    put(tmp_path, "tree/opt/app-1.dist-info/METADATA", "Name: app\nVersion: 1\n")
    put(tmp_path, "tree/opt/app-1.dist-info/licenses/LICENSE", "the app's")
    with open_bundle(str(bundle_of(tmp_path / "tree", tmp_path / "1.abu", key)), None) as bundle:
        found = sources.gather(bundle, out := tmp_path / "out", archive, lock)
    assert found == (
        2,
        ["dropped 1:1.9", "own 1"],
        ["dropped 1:1.9", "fixed 2", "kept 1"],
        ["own 1"],
        ["app 1"],
    )
    assert (out / "sources/dropped_1_1.9/dropped_1.9.dsc").read_text() == "the source of dropped_1.9"
    assert (out / "licences/release/pypi/app_1/LICENSE").read_text() == "the app's"


def test_a_branch_s_version_is_later_than_every_tag(tmp_path):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words],
            cwd=tmp_path,
            check=True,
        )

    git("init", "--quiet")
    git("commit", "--allow-empty", "--message=first")
    for tag in ("v1.9", "v1.10-rc1", "nightly"):
        git("tag", tag)
    assert versions.of_commit(tools.ensure(), tmp_path).startswith("1.10~rc1^1.g")
