"""Keeping a channel."""

import json
import re
import shutil
import subprocess
import sys
import time
from functools import cache

import pytest

from abupdate.build.project import memory
from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.publish import serials
from abupdate.release import channel
from abupdate.release.bundle import open_bundle
from abupdate.signing import keys
from trees import bundle_of, flip, noise, put


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, key):
    work = tmp_path_factory.mktemp("bundles")

    @cache
    def make(version, compatible="box", salt=""):
        tree = work / f"{compatible}{version}{salt}"
        put(tree, "large", noise("large", 300_000) + f"{version}{salt}".encode())
        return bundle_of(tree, work / f"{tree.name}.abu", key, version=version, compatible=compatible)

    return make


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def publish(cli, site, key_file):
    def run(*arguments, to="stable", key=key_file, status=0):
        options = ["--to", site, "--channel", to, "--key", key, "--json"]
        return json.loads(cli("publish", *arguments, *options, status=status).stdout)

    return run


def files_in(site):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in site.iterdir()}


def test_a_release_comes_with_deltas_and_changes_no_file_but_the_index(publish, bundle, site, key):
    for version in "1234":
        publish(bundle(version))
    before = files_in(site)
    answer = publish(bundle("5"), "--deltas", 2)
    after = files_in(site)
    assert [name for name in before if before[name] != after[name]] == ["stable.index"]
    assert sorted(answer["files"]) == sorted({*after} - {*before} | {"stable.index"})
    assert answer["files"][-1] == "stable.index"
    assert after["stable.index"][0] >= before["stable.index"][0] + 10**9

    index = channel.decode("it", after["stable.index"][1], {keys.public_of(key)}, "stable")
    flashed, _, third, fourth, fifth = index.releases
    assert [delta.base for delta in fifth.deltas] == [flashed.id, third.id, fourth.id]
    assert all(len(after[delta.file][1]) == delta.size < 3000 for delta in fifth.deltas)
    assert after[fifth.file][1] == bundle("5").read_bytes()

    assert publish(bundle("5"), "--deltas", 2)["result"] == "nothing-to-do"
    assert files_in(site) == after


def test_promotion_shares_the_files(publish, bundle):
    publish(bundle("1"))
    publish(bundle("2"), "--no-flashed", to="beta")
    publish(bundle("3"), "--rollout", 50, to="beta")
    answer = publish("3", "--from", "beta", "--rollout", "5%")
    assert [name.rpartition("_")[0] for name in answer["files"]] == ["box_3_from_1", ""]
    assert [(release["version"], release["rollout"]) for release in answer["releases"]] == [
        ("1", 100),
        ("3", 5),
    ]
    publish("2", "--withdraw", to="beta")
    assert "withdrawn" in publish("2", "--from", "beta", status=1)["error"]


def test_each_change_raises_the_serial_and_keeps_the_others(publish, bundle):
    answers = [publish(bundle("1"), "--rollout", 0.5), publish("1", "--required"), publish("1", "--withdraw")]
    assert answers[0]["serial"] < answers[1]["serial"] < answers[2]["serial"]
    [release] = answers[2]["releases"]
    assert (release["rollout"], release["required"], release["withdrawn"]) == (0.5, True, True)
    [release] = publish(bundle("1"), "--no-required", "--reinstate")["releases"]
    assert (release["rollout"], release["required"], release["withdrawn"]) == (0.5, False, False)


def test_the_index_stays_small_but_keeps_what_devices_need(publish, bundle):
    publish(bundle("1"), "--required")
    publish(bundle("2"))
    publish(bundle("2.1"), "--urgent", "--deltas", 0)
    publish(bundle("2.2"), "--urgent", "--deltas", 0)
    publish(bundle("3"))
    for number in range(4, 15):
        answer = publish(bundle(str(number)), "--rollout", 1, "--deltas", 0)
    assert [float(release["version"]) for release in answer["releases"]] == [1, 2.2, 3, *range(5, 15)]


def urgent_in(answer):
    return [release["version"] for release in answer["releases"] if release["urgent"]]


def test_a_release_is_urgent_until_that_is_taken_back(publish, bundle, site, cli, key):
    assert urgent_in(publish(bundle("1"))) == []
    assert b"urgent" not in (site / "stable.index").read_bytes()
    assert urgent_in(publish(bundle("2"), "--urgent")) == ["2"]
    assert publish(bundle("2"))["result"] == "nothing-to-do"
    assert urgent_in(publish("1", "--urgent")) == ["1", "2"]
    assert urgent_in(publish("2", "--no-urgent")) == ["1"]
    index = channel.decode("it", (site / "stable.index").read_bytes(), {keys.public_of(key)}, "stable")
    assert [release.urgent for release in index.releases] == [True, False]
    table = cli("publish", "--list", "--to", site, "--channel=stable").stdout.splitlines()
    assert [row.split()[0] for row in table if "urgent" in row] == ["1"]


def test_only_a_release_on_offer_can_be_made_urgent(publish, bundle):
    publish(bundle("1"))
    assert "no release is named" in publish("--urgent", status=1)["error"]
    assert "contradict" in publish("1", "--withdraw", "--urgent", status=1)["error"]
    publish("1", "--withdraw")
    assert "--reinstate" in publish("1", "--urgent", status=1)["hint"]


def test_a_promotion_is_urgent_only_if_it_says_so(publish, bundle, site, cli, key_file):
    publish(bundle("1"), "--urgent", "--required", to="beta")
    publish(bundle("2"), "--urgent", to="beta")
    promotion = cli("publish", "2", "--from=beta", "--to", site, "--channel=stable", "--key", key_file)
    assert "urgent only in beta" in promotion.stderr
    assert "urgent" not in promotion.stdout.partition("VERSION")[2]
    assert urgent_in(publish("2", "--from=beta", "--urgent")) == ["2"]
    assert urgent_in(publish("2", "--from=beta")) == ["2"]


def test_an_earlier_abupdate_reads_an_index_with_an_urgent_release(publish, bundle, site, released, key_file):
    publish(bundle("1"), "--urgent")
    answer = released.answer(
        "publish", "1", "--required", "--to", site, "--channel=stable", "--key", key_file
    )
    assert [(release["version"], release["required"]) for release in answer["releases"]] == [("1", True)]


def test_a_mistake_changes_nothing(publish, bundle, site, tmp_path):
    publish(bundle("1"))
    delta = site / publish(bundle("2"))["releases"][1]["deltas"][0]["file"]
    flip(damaged := shutil.copy(bundle("3"), tmp_path / "damaged.abu"), 200_000)
    before = files_in(site)
    for arguments, cause in [
        ([bundle("2", salt="other")], "another release 2"),
        ([bundle("3", "kiosk")], "for 'box'"),
        ([delta], "is a delta"),
        ([damaged], "damaged"),
        ([tmp_path / "missing.abu"], "missing.abu"),
        (["7", "--withdraw"], "no release '7'"),
        (["2", "--from", "beta"], "no channel beta"),
        (["--rollout", 5], "no release is named"),
    ]:
        assert cause in publish(*arguments, status=1)["error"]
    assert "channel" in publish(bundle("3"), to="../stable", status=1)["error"]
    assert files_in(site) == before


def test_a_stranger_s_index_is_not_signed_unless_the_key_is_named(publish, bundle, site, key_file, tmp_path):
    publish(bundle("1"))
    new = keys.generate(tmp_path / "new.key")
    assert "--trust" in publish(key=tmp_path / "new.key", status=1)["hint"]
    old = put(tmp_path, "old.pub", keys.public_pem(keys.load_private(key_file)))
    assert publish("--trust", old, key=tmp_path / "new.key")["files"] == ["stable.index"]
    assert channel.decode(
        "it", (site / "stable.index").read_bytes(), {keys.public_of(new)}, "stable"
    ).releases


def test_no_byte_of_an_index_can_be_changed(publish, bundle, site, key):
    publish(bundle("1"))
    data = (site / "stable.index").read_bytes()
    for at in range(len(data)):
        for changed in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(Error):
                channel.decode("it", changed, {keys.public_of(key)}, "stable")


def test_a_wider_rollout_only_adds_devices():
    def reached(release_id, share):
        release = channel.Release("1", release_id, "file", 0, rollout=share)
        return {number for number in range(20_000) if release.reaches(f"device {number}")}

    groups = {share: reached("a", share) for share in (0, 1, 10, 50, 100)}
    assert set() == groups[0] < groups[1] < groups[10] < groups[50] < groups[100]
    assert all(abs(len(group) / 200 - share) < 1 for share, group in groups.items())
    assert len(groups[10] & reached("b", 10)) < len(groups[10]) / 5


def test_signing_anew_covers_the_deltas(publish, bundle, site, key, key_file, tmp_path):
    new = keys.generate(tmp_path / "new.key")
    for version in "123":
        publish(bundle(version), key=tmp_path / "new.key")
    [forged] = site.glob("box_2_from_1_*")
    flip(forged, forged.stat().st_size - 1)
    before = files_in(site)
    _, second, third = publish("--key", tmp_path / "new.key")["releases"]
    assert (second["deltas"][0]["file"], len(third["deltas"])) == (forged.name, 2)
    for delta in third["deltas"]:
        with open_bundle(str(site / delta["file"]), {keys.public_of(key)}) as opened:
            assert (keys.public_of(new) in opened.signers, opened.size) == (True, delta["size"])
    assert [name for name in before if before[name] != files_in(site)[name]] == ["stable.index"]
    assert publish("--key", tmp_path / "new.key")["result"] == "nothing-to-do"


def test_names_have_only_what_every_host_keeps(publish, bundle, site):
    for version in ("1..0", "1.1~rc1", "1.1^rc2", "1.1+rc3"):
        answer = publish(bundle(version, "a+b"))
    assert [len(release["deltas"]) for release in answer["releases"]] == [0, 1, 2, 3]
    assert all(re.fullmatch(r"[\w-]+(\.[\w-]+)+", name) for name in files_in(site))
    assert publish(bundle("1.1^rc2", "a+b"))["result"] == "nothing-to-do"


def test_a_clock_that_is_years_ahead_is_caught(capsys):
    now, year = int(time.time()), 365 * 86400
    assert (serials.following(now - year // 2, None) >= now, capsys.readouterr().err) == (True, "")
    assert serials.following(now - 2 * year, None) == now - 2 * year + 1
    assert "if the date is right" in capsys.readouterr().err
    assert serials.following(now - 2 * year, now) == now
    serials.following(0, None, bundle_date=now - 2 * year)
    assert "delete the new index" in capsys.readouterr().err
    assert serials.following(now + year, None) == now + year + 1
    assert "--serial well above" in capsys.readouterr().err


def test_a_serial_can_be_raised_but_not_lowered(publish, bundle):
    publish(bundle("1"))
    assert publish("--serial", 10**12)["serial"] == 10**12
    assert publish("--serial", 10**12)["result"] == "nothing-to-do"
    assert publish(bundle("2"), "--serial", 5)["serial"] == 10**12 + 1
    assert "at most" in publish("--serial", 2**53, status=1)["error"]


def test_listing_needs_no_key_and_pruning_spares_all_that_is_named_or_foreign(publish, bundle, site, cli):
    publish(bundle("1"), to="beta")
    for number in range(1, 13):
        publish(bundle(str(number)), "--deltas", int(number in (2, 12)), "--no-flashed")
    put(site, "by-hand.abu", "another tool's")
    options = ["--to", site, "--channel", "stable"]
    table = cli("publish", "--list", *options).stdout.splitlines()
    assert (table[0].split()[0], len(table)) == ("VERSION", 11)
    assert re.fullmatch(r"12 +100% +[\d.]+ kB +11 \(.*B\)", table[1])

    before, index = files_in(site), put(site, "other.index", "damaged")
    assert "other.index" in cli("publish", "--prune", *options, status=1).stderr
    index.unlink()
    unasked = cli("publish", "--prune", *options, status=1, stdin=subprocess.DEVNULL).stderr
    assert ("box_2_from_1" in unasked, "--yes" in unasked) == (True, True)
    assert "Would delete" in cli("publish", "--prune", "--dry-run", *options).stdout
    assert files_in(site) == before
    deleted = json.loads(cli("publish", "--prune", "--yes", *options, "--json").stdout)["deleted"]
    assert sorted(name.rpartition("_")[0] for name in deleted) == ["box_2", "box_2_from_1"]
    assert files_in(site) == {name: before[name] for name in before.keys() - deleted}


@pytest.mark.parametrize(
    "to", ["gs://bucket/x", "me@host:/srv/www", "remote:path", "ssh://me:hunter2@host/x", "s3://id:hunter2@x"]
)
def test_what_is_meant_for_a_server_becomes_no_local_folder(cli, bundle, key_file, tmp_path, to):
    command = [
        "publish",
        bundle("1"),
        "--to",
        to,
        "--channel",
        "stable",
        "--key",
        key_file,
        "--json",
        "--debug",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "abupdate", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert json.loads(result.stdout)["code"] == "invalid-argument"
    assert ("hunter2" in result.stdout + result.stderr, list(tmp_path.iterdir())) == (False, [])


def listed(answer, *fields):
    return [(release["version"], *(release[name] for name in fields)) for release in answer["releases"]]


def bases(answer):
    """Of the newest release's deltas."""
    versions = {release["id"]: release["version"] for release in answer["releases"]}
    return [versions.get(delta["base"], delta["base"]) for delta in answer["releases"][-1]["deltas"]]


def test_required_and_flashed_releases_come_along_with_a_promotion(publish, bundle):
    for version, options in (("1.0", []), ("1.1", ["--required"]), ("1.2", [])):
        publish(bundle(version), *options, to="beta")
    answer = publish("1.2", "--from", "beta", "--rollout", 10)
    assert listed(answer, "rollout", "required") == [("1.0", 0, False), ("1.1", 10, True), ("1.2", 10, False)]
    assert answer["devices"][-1]["offered"] == [{"version": "1.1", "rollout": 10}]
    assert listed(publish("1.2", "--rollout", 100), "rollout") == [("1.0", 0), ("1.1", 100), ("1.2", 100)]
    assert "may not skip" in publish("--abandon=1.1", status=1)["error"]


def test_a_withdrawn_release_comes_back_only_when_asked_for(publish, bundle, site):
    publish(bundle("1"), to="beta")
    publish("1", "--from", "beta")
    publish("1", "--withdraw")
    before = files_in(site)
    for again in (["1", "--from", "beta", "--rollout", 50], [bundle("1")], ["1", "--rollout", 50]):
        assert "--reinstate" in publish(*again, status=1)["hint"]
    assert files_in(site) == before
    assert listed(publish("1", "--reinstate"), "withdrawn") == [("1", False)]


def test_a_flashed_release_stays_and_an_old_one_is_listed(publish, bundle, site):
    for number in range(1, 13):
        publish(bundle(f"2.{number}"), "--deltas", 0)
    assert publish("--prune", "--yes")["deleted"][0].startswith("box_2.2_")
    assert len(list(site.glob("box_2.1_*"))) == 1
    assert listed(publish(bundle("1.2")))[:3] == [("1.2",), ("2.1",), ("2.3",)]


def test_each_flashed_release_has_a_delta_to_the_newest(publish, bundle, key, tmp_path):
    put(tree := tmp_path / "tree", "large", noise("large", 300_000))
    release = pack.describe(tree, version="1.1", compatible="box")
    pack.write_bundle(tree, release, imaged := tmp_path / "imaged.abu", [key], imaged=True)
    for path in (bundle("1.0"), imaged, *map(bundle, ("1.2", "1.3", "1.4"))):
        publish(path, "--deltas", 0)
    assert bases(publish(bundle("1.5"), "--deltas", 1)) == ["1.0", "1.1", "1.4"]
    publish("1.1", "--no-flashed")
    assert bases(publish(bundle("1.6"), "--deltas", 1)) == ["1.0", "1.5"]


def test_so_has_one_that_only_the_project_knows(cli, bundle, key_file, tmp_path):
    (tmp_path / "shipped").mkdir()
    with open_bundle(str(shutil.copy(bundle("1"), tmp_path / "shipped")), None) as first:
        memory.save(tmp_path, "box", memory.Memory(flashed={"1": first.header.id, "0.9": "a" * 64}))
    result = cli(
        "publish", bundle("2"), "--to=site", "--channel=a", "--key", key_file, "--json", cwd=tmp_path
    )
    assert (listed(answer := json.loads(result.stdout)), bases(answer)) == ([("2",)], [first.header.id])
    assert "cards with release 0.9 get no delta" in result.stderr
