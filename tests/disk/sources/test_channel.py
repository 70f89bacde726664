"""A device that follows a channel, which nginx serves."""

import json
import os
import shutil
import signal
import time

import pytest

from abupdate.cli import device
from abupdate.device.record.state import Failure
from abupdate.encode.writer import write_delta
from abupdate.errors import Error
from abupdate.release import channel
from abupdate.release import delta as decoder
from abupdate.service.server import connection_error
from abupdate.signing import keys
from cards import make_tree
from trees import bundle_of, flip, noise, put

pytestmark = pytest.mark.strategy("snapshot")


@pytest.fixture
def publish(card, site, releases):
    card.configure(Channel=f"{site.url}/stable", DeviceID="pole-7")
    site.publish(releases.bundle(1))
    with site.serve():
        yield lambda number, *options: site.publish(releases.bundle(number), *options)


def take(card, number):
    outcome = card.follow()
    assert (outcome.result.value, outcome.version) == ("reboot-needed", str(number))
    assert card.boot() == number


@pytest.mark.strategy("snapshot", "seed")
def test_check_says_what_apply_then_fetches(card, site, publish):
    assert card.follow(dry_run=True).result.value == "nothing-to-do"
    publish(2)
    delta, _ = publish(3)["releases"][-1]["deltas"]
    site.hits()
    offer = card.follow(dry_run=True)
    assert (offer.result.value, offer.version) == ("update-available", "3")
    assert offer.figures["bytes_to_fetch"] == delta["size"]
    assert ([hit.name for hit in site.hits()], card.states()) == (["stable.index"], {"1": "committed"})

    take(card, 3)
    index, *fetched = site.hits()
    assert (index.status, {hit.name for hit in fetched}) == (304, {delta["file"]})
    assert delta["size"] < sum(hit.sent for hit in fetched) < delta["size"] + 400 * len(fetched)
    card.commit()
    card.expect_whole()
    assert card.follow().result.value == "nothing-to-do"
    [poll] = site.hits()
    assert (poll.status, poll.received + poll.sent < 450) == (304, True)
    assert card.status()["last_check"]["result"] == "nothing-to-do"


def test_without_a_delta_only_the_lacking_blocks_are_fetched(card, site, publish, releases):
    publish(2, "--deltas", 0)
    cost = card.follow(dry_run=True).figures["bytes_to_fetch"]
    site.hits()
    take(card, 2)
    assert (
        cost * 0.9 < sum(hit.sent for hit in site.hits()) < cost * 1.1 < releases.bundle(2).stat().st_size / 2
    )


def test_a_rejected_release_is_skipped_and_the_next_is_taken(card, publish):
    publish(2)
    take(card, 2)
    card.fail()
    assert card.boot() == 1
    assert "Release 2 was rejected" in card.follow().message
    assert card.follow(dry_run=True, retry=True).version == "2"
    publish(3)
    take(card, 3)


def test_a_required_release_cannot_be_skipped(card, publish):
    publish(2, "--required")
    publish(3)
    take(card, 2)
    card.fail()
    card.boot()
    assert "cannot be skipped" in card.follow().message
    card.follow(retry=True)
    assert card.boot() == 2
    card.commit()
    take(card, 3)


def test_a_rollout_reaches_a_device_at_its_own_share(card, site, publish):
    release = channel.Release(**publish(2, "--rollout", 0)["releases"][-1])
    while not release.reaches("pole-7"):
        release.rollout += 1
    site.publish("2", "--rollout", release.rollout - 1)
    assert "not yet rolled out" in card.follow().message
    site.publish("2", "--rollout", release.rollout)
    take(card, 2)


@pytest.mark.strategy("snapshot", "seed")
def test_a_withdrawn_release_is_called_off_before_its_trial(card, site, publish):
    publish(2)
    assert card.follow().result.value == "reboot-needed"
    site.publish("2", "--withdraw")
    assert card.follow(dry_run=True).result.value == "nothing-to-do"
    assert (card.boot(), card.states()) == (1, {"1": "committed"})
    card.expect_tidy()


def test_a_newer_release_replaces_the_staged_one(card, publish):
    publish(2)
    card.follow()
    publish(3)
    take(card, 3)


def test_a_release_staged_manually_stays(card, publish):
    publish(2)
    card.apply(3)
    assert card.follow().version == "3"
    assert card.boot() == 3


def test_an_old_index_or_another_s_is_refused(card, site, publish, releases, tmp_path):
    index = site.folder / "stable.index"
    publish(2)
    old = index.read_bytes()
    site.publish("2", "--withdraw")
    card.follow(dry_run=True)
    card.boot()
    site.publish(releases.bundle(3), channel="beta")
    stranger = keys.generate(tmp_path / "stranger.key")
    forged = channel.decode("it", old, {keys.public_of(releases.key)}, "stable")
    forged.serial += 1000
    cases = [
        (old, "older than one seen before"),
        ((site.folder / "beta.index").read_bytes(), "of the channel beta"),
        (channel.encode(forged, [stranger]), "trust"),
        (b"<html>Please log in", "not a channel's index"),
    ]
    for second, (data, cause) in enumerate(cases):
        index.write_bytes(data)
        os.utime(index, (second, second))
        with pytest.raises(Error, match=cause):
            card.follow()
        assert card.status()["last_check"]["result"] == "error"
    assert card.states() == {"1": "committed"}


def test_a_server_that_reuses_an_etag_holds_a_device_back_for_a_week_at_most(card, site, publish):
    publish(2, "--rollout", 0)
    os.utime(site.folder / "stable.index", (1, 1))
    card.follow()
    site.publish("2", "--rollout", 1)
    os.utime(site.folder / "stable.index", (1, 1))
    site.hits()
    card.follow()
    os.utime(card.run / "data/channel.json", (time.time() - 7 * 86400,) * 2)
    card.follow(dry_run=True)
    card.follow(dry_run=True)
    assert [hit.status for hit in site.hits()] == [304, 200, 304]

    os.utime(site.folder / "stable.index", (2, 2))  # the same index, with a new ETag
    for _ in range(3):
        card.follow(dry_run=True)
    assert [hit.status for hit in site.hits()] == [200, 304, 304]


def test_a_file_has_to_be_the_one_that_the_index_names(card, site, publish, releases):
    shutil.copy(releases.bundle(3), site.folder / publish(2, "--deltas", 0)["releases"][-1]["file"])
    with pytest.raises(Error, match="not the release that was offered"):
        card.follow()


def test_a_half_finished_upload_is_harmless(card, site, publish):
    index = site.folder / "stable.index"
    before = index.read_bytes()
    release = publish(2)["releases"][-1]
    delta = site.folder / release["deltas"][0]["file"]
    after, whole = index.read_bytes(), delta.read_bytes()
    index.write_bytes(before)
    delta.write_bytes(whole[: len(whole) // 2])
    assert card.follow().result.value == "nothing-to-do"
    index.write_bytes(after)  # too early
    (site.folder / release["file"]).unlink()
    with pytest.raises(Error):
        card.follow()
    assert card.status()["rejected"] == []
    delta.write_bytes(whole)
    take(card, 2)


def test_what_is_downloaded_is_not_fetched_again(card, site, publish, releases):
    publish(2, "--deltas", 0)
    assert card.follow(download_only=True).result.value == "update-available"
    assert (card.boot(), card.states()) == (1, {"1": "committed"})
    downloaded = sum(hit.sent for hit in site.hits())
    take(card, 2)
    assert sum(hit.sent for hit in site.hits()) < downloaded / 20


def test_the_download_limit_holds_when_the_delta_does_not_fit(card, site, publish):
    limit = 2 * publish(2)["releases"][-1]["deltas"][0]["size"]
    card.configure(Channel=f"{site.url}/stable", DownloadLimit=limit)
    card.rot((card.root / "usr/share/1/moved").read_bytes())
    card.boot()
    for _ in range(2):
        with pytest.raises(Error, match="download limit"):
            card.follow()
    assert sum(hit.sent for hit in site.hits() if hit.name.endswith(".abu")) < limit


def test_a_trial_needs_the_channel_that_it_came_from(card, site, publish):
    publish(2)
    take(card, 2)
    with card.device() as device:
        assert (device.state.trial.needs_server, connection_error(device)) == (True, None)
        put(site.folder, "stable.index", "<html>Please log in")
        assert "not a channel's index" in connection_error(device)


def test_a_card_at_a_workstation_follows_its_own_channel(card, publish, cli):
    card.power_off()
    publish(2)
    assert "Release 2 is available, as a delta of" in cli("check", "--disk", card.path).stdout
    assert json.loads(cli("apply", "--disk", card.path, "--json").stdout)["result"] == "reboot-needed"
    assert card.boot() == 2


def test_check_and_status_print_the_notes(card, site, publish, releases, cli, tmp_path):
    site.publish(releases.bundle(2), "--notes", put(tmp_path, "notes", "New:\r\n\t5\u00a0% sooner\r\n"))
    card.follow(dry_run=True)
    rows = list(device._status_rows(card.status()))
    assert rows[rows.index(("On offer", "2")) + 1 :][:2] == [("", "New:"), ("", "        5 % sooner")]
    card.power_off()
    assert cli("check", "--disk", card.path).stdout.endswith("\n\nNew:\n        5 % sooner\n")


def test_without_a_channel_there_is_nothing_to_check(card, cli):
    card.power_off()
    assert "Channel=" in cli("check", "--disk", card.path, status=1).stderr


@pytest.mark.parametrize("fault", ["missing", "untrusted", "damaged", "another", "memory"])
def test_the_bundle_serves_if_the_delta_cannot(card, site, publish, releases, tmp_path, monkeypatch, fault):
    def run_out(*_):
        raise MemoryError

    release = publish(2)["releases"][-1]
    delta = site.folder / release["deltas"][0]["file"]
    if fault == "missing":
        delta.unlink()
    elif fault == "untrusted":
        write_delta(releases.bundle(1), releases.bundle(2), delta, [keys.generate(tmp_path / "new.key")])
    elif fault == "damaged":
        flip(delta, delta.stat().st_size - 1)
    elif fault == "another":
        shutil.copy(releases.delta(1, 3), delta)
    else:
        monkeypatch.setattr(decoder.Delta, "_decode", run_out)
    take(card, 2)
    assert site.hits()[-1].name == release["file"]
    card.commit()
    card.expect_whole()


def test_an_outage_does_not_lead_to_the_bundle(card, site, releases):
    card.configure(Channel=f"{site.url}/stable")
    for number in (1, 2):
        site.publish(releases.bundle(number))
    with site.serve("location ~ _from_ { add_header Retry-After 3600 always; return 503; }"):
        with pytest.raises(Error, match="HTTP 503"):
            card.follow()
        assert [hit.status for hit in site.hits()] == [200, 503]


def test_the_network_check_asks_what_the_next_update_would(
    card, site, publish, releases, key, key_file, checkout_of, tmp_path
):
    def complaint():
        with card.device(write=False) as device:
            return connection_error(device)

    index, new = site.folder / "stable.index", keys.generate(tmp_path / "new.key")
    stale = index.read_bytes()
    publish(2)
    take(card, 2)
    kiosk = channel.Index("kiosk", "kiosk", 1)
    put(site.folder, "kiosk.index", channel.encode(kiosk, [key]))
    put(site.folder, "old/stable.index", stale)
    for name, cause in (("kiosk", "is for 'kiosk'"), ("old/stable", "older than one seen")):
        card.configure(Channel=f"{site.url}/{name}")
        assert cause in complaint()
    card.configure(Channel=f"{site.url}/stable")
    card.commit()

    # Release 3 would retire the only key that signs the index. Only an older abupdate publishes that.
    slip = bundle_of(make_tree(tmp_path / "3", 3, new), tmp_path / "3.abu", key, version="3")
    checkout_of("0.2.0").run("publish", slip, "--to", site.folder, "--channel=stable", "--key", key_file)
    take(card, 3)
    assert "no trusted signature" in complaint()
    site.publish("--key", tmp_path / "new.key")
    assert complaint() is None


@pytest.mark.parametrize("what", ["repair", "downgrade", "skip"])
def test_what_is_staged_manually_stays_though_the_channel_lists_it(card, site, publish, releases, what):
    if what == "repair":
        card.rot((card.root / "usr/share/1/moved").read_bytes())
        card.boot()
        card.repair(releases.bundle(1))
    elif what == "downgrade":
        publish(2)
        card.update(2)
        card.apply(1, allow_downgrade=True)
    else:
        publish(2, "--required")
        publish(3)
        card.apply(3)
    staged = card.one_shot()
    put(card.root, "etc/abupdate/abupdate.conf", f"Channel={site.url}/stable\nRebootWindow=always")
    assert card.follow().result.value == "reboot-needed"
    # It takes the reboot that the channel's own release would have had, or it would stand in that one's way.
    assert card.run_timer() == (what == "skip")
    assert card.one_shot() == staged is not None


def test_a_downgrade_is_replaced_by_a_new_release_and_says_so(card, publish, capsys):
    card.update(2)
    card.apply(1, allow_downgrade=True)
    publish(3)
    take(card, 3)
    assert "release 1 is replaced by 3" in capsys.readouterr().err


def test_a_staged_release_is_called_off_for_one_that_has_become_required(card, site, publish):
    publish(2)
    publish(3)
    assert card.follow().version == "3"
    site.publish("2", "--required")
    take(card, 2)


def test_the_bundle_serves_if_the_delta_gets_the_updater_killed(card, site, publish, monkeypatch):
    release = publish(2)["releases"][-1]
    monkeypatch.setattr(decoder.Delta, "_text", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    for _ in range(3):
        if not (child := os.fork()):
            try:
                card.follow()
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert release["file"] not in {hit.name for hit in site.hits()}
    monkeypatch.setattr(decoder.Delta, "_text", lambda _: pytest.fail("the delta is tried again"))
    take(card, 2)


def test_the_hint_leads_back_from_a_serial_that_is_years_ahead(card, site, publish):
    site.publish("--serial", int(time.time()) + 10**8)
    card.follow()
    (site.folder / "stable.index").unlink()
    publish(2)
    with pytest.raises(Error, match="older than one seen") as refusal:
        card.follow()
    site.publish(*refusal.value.hint.split("'")[-2].split()[2:])
    take(card, 2)


def test_a_required_release_that_was_rejected_can_be_replaced(card, site, publish):
    publish(2, "--required")
    take(card, 2)
    card.fail()
    card.boot()
    publish(3, "--required")
    site.publish("2", "--withdraw")
    take(card, 3)


def test_the_list_of_rejections_is_bounded_and_loses_its_lowest_version(card):
    with card.device() as device:
        device.state.rejected = [Failure(f"1.{n}", f"{n:064}", "it failed") for n in range(100, 0, -1)]
        device.save_state()
    card.apply(2)
    card.rollback()
    with card.device() as device:
        versions = [failure.version for failure in device.state.rejected]
    assert (len(versions), versions[-2:]) == (100, ["1.2", "2"])


def test_the_bundle_serves_if_the_delta_is_above_the_limit(card, site, publish, key, tmp_path):
    """The bundle costs less, since the device has the release's files from before a rollback."""
    tree = make_tree(tmp_path / "2", 2, key, {"usr/payload": noise("payload", 400_000)})
    bundle = bundle_of(tree, tmp_path / "2.abu", key, version="2")
    release = site.publish(bundle)["releases"][-1]
    card.apply(bundle)
    card.boot()
    card.commit()
    card.rollback()
    card.boot()
    card.configure(Channel=f"{site.url}/stable", DownloadLimit=release["deltas"][0]["size"] // 2)
    assert card.follow(retry=True).result.value == "reboot-needed"
    assert sum(hit.sent for hit in site.hits()) < release["deltas"][0]["size"] // 2
