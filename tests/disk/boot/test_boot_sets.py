"""Boot sets update, fall back and roll back with their releases."""

import json

import pytest

from abupdate.device.install import verify
from abupdate.device.lifecycle.health import Unhealthy
from abupdate.disk.fat import Fat
from abupdate.service import scrub
from cards import in_memory
from crash.boot_sets import await_move, pass_checks
from pi_cards import BROKEN, FLASHED, PiCard, PiReleases

snapshot = pytest.mark.strategy("snapshot")


@pytest.fixture(scope="module")
def with_sets(releases, tmp_path_factory, key):
    return {slots: PiReleases(tmp_path_factory.mktemp("pi"), key, slots=slots) for slots in (True, False)}


@pytest.fixture
def slots():
    return True


@pytest.fixture
def pi(with_sets, slots, tmp_path, strategy):
    with in_memory(tmp_path / "cards") as memory:
        card = PiCard(with_sets[slots].image(memory / "card.img", strategy), with_sets[slots])
        assert card.pair() == (1, int(slots))
        yield card
        card.power_off()


def problem(card):
    return card.status()["boot_set"]["problem"]


def findings(card):
    with card.device(write=False) as device:
        return [finding[:2] for finding in verify.verify(device, device.running)]


def test_a_set_is_tried_committed_left_and_rolled_back_with_its_release(pi):
    pi.apply(2)
    assert (pi.set_in("config.txt"), pi.status()["boot_set"]["trial"]["slot"]) == (("a", 1), "b")
    assert pi.pair() == (2, 2)
    assert pi.pair() == (1, 1)  # after a power cut
    assert pi.pair() == (2, 2)
    pi.commit()
    assert (pi.pair(), pi.tryboot) == ((2, 2), False)

    pi.apply(3)
    assert pi.pair() == (3, 3)
    pi.fail()
    assert pi.pair() == (2, 2)
    pi.apply(BROKEN)
    assert pi.pair() == (2, 2)
    status = pi.status()
    assert (status["fallback"]["reason"], status["trial"]) == ("its boot set did not start", None)

    pi.update(4)
    pi.rollback()
    assert (pi.pair(), pi.tryboot) == ((2, 2), False)
    status = pi.status()["boot_set"]
    assert (status["slot"], status["booted_slot"], status["trial"], status["problem"]) == (
        "b",
        "b",
        None,
        None,
    )


@snapshot
def test_a_rollback_writes_a_set_again_that_has_lost_its_slot(pi):
    pi.update(2)
    pi.apply(BROKEN)
    pi.boot()
    pi.rollback()
    assert (pi.pair(), pi.tryboot) == ((1, 1), False)


@snapshot
def test_an_unchanged_set_writes_nothing(pi, cli):
    pi.update(4)
    before = pi.digest("firmware")
    pi.update(5)
    pi.rollback()
    assert (pi.pair(), pi.digest("firmware")) == ((4, 4), before)
    bundles = [pi.releases.bundle(number) for number in (1, 4, 5)]
    assert json.loads(cli("diff", *bundles[:2], "--json").stdout)["boot_set_changed"]
    assert not json.loads(cli("diff", *bundles[1:], "--json").stdout)["boot_set_changed"]


@snapshot
def test_a_broken_set_is_told_from_firmware_that_has_not_been_seen_to_work(pi):
    pi.apply(BROKEN)
    assert pi.pair() == (1, 1)
    assert [item["reason"] for item in pi.status()["rejected"]] == ["its boot set did not start"]


@snapshot
@pytest.mark.parametrize("capabilities", [None, 0x7F, 0x07])
def test_firmware_that_ignores_the_request_is_reported_and_costs_no_try(pi, capabilities):
    pi.honours_tryboot, pi.capabilities = False, capabilities
    pi.boot()
    pi.apply(2)
    assert pi.pair() == (2, 1)
    assert pi.status()["trial"]["try"] == 1
    pi.commit()
    assert pi.pair() == (2, 1)
    assert "the firmware ignores the request" in problem(pi)
    assert pi.status()["boot_set"]["trial"] is None


@snapshot
def test_a_set_that_does_not_fit_is_reported_and_the_next_release_brings_it(pi):
    pi.write("filler", bytes(Fat(pi.run / "partitions/firmware").free() - 100_000))
    pi.update(4)
    assert pi.pair() == (4, 1)
    assert "on the firmware partition" in problem(pi)
    pi.firmware("mdel", "::/filler")
    pi.update(5)
    assert (pi.pair(), problem(pi)) == ((5, 4), None)


@snapshot
def test_lines_that_the_owner_adds_to_config_txt_outlive_it(pi):
    edited = pi.read("config.txt").replace(b"# abupdate", b"#") + b"hdmi_force_hotplug=1\n"
    pi.write("config.txt", b"\xef\xbb\xbf" + edited)
    pi.update(2)
    pi.update(3)
    assert pi.pair() == (3, 3)
    assert pi.read("usercfg.txt").count(b"hdmi_force_hotplug=1") == 1
    assert b"slot-" not in pi.read("usercfg.txt")


@snapshot
def test_verify_finds_damage_and_a_repair_goes_through_the_other_slot(pi):
    assert findings(pi) == []
    pi.write("slot-a/u-boot.bin", b"rotten")
    pi.fat("mdel", "::/EFI/abupdate/slot-a/systemd-boot.efi")
    assert findings(pi) == [
        ("firmware", "/slot-a/u-boot.bin"),
        ("boot", "/EFI/abupdate/slot-a/systemd-boot.efi"),
    ]
    assert pi.repair(pi.releases.bundle(1)) == "done"
    assert (findings(pi), pi.set_in("config.txt")) == ([], ("b", 1))


@snapshot
def test_the_scrub_repairs_the_boot_set(pi):
    pi.write("slot-a/u-boot.bin", b"rotten")
    scrub.run(pi.access("timer"))
    assert (findings(pi), pi.set_in("config.txt")) == ([], ("b", 1))


@snapshot
def test_a_workstation_arms_the_set_too(pi, cli):
    pi.power_off()
    cli("apply", pi.releases.bundle(2), "--disk", pi.path)
    assert pi.pair() == (2, 2)


@pytest.mark.parametrize("slots", [False])
def test_a_card_without_slots_moves_to_them_with_its_lines_and_back(pi):
    await_move(pi)
    assert pi.read("config.txt").decode() == FLASHED
    assert pi.pair() == (2, 2)
    assert (pi.pair(), pi.tryboot) == ((2, 0), False)  # after a power cut
    assert pi.pair() == (2, 2)
    pass_checks(pi)
    assert (pi.pair(), pi.tryboot) == ((2, 2), False)
    # The release has the line for SPI, and so can take it away again.
    assert pi.read("usercfg.txt") == b"\n# Moved here from config.txt.\n[all]\n[pi4]\narm_freq=1800\n[all]\n"
    pi.rollback()
    assert pi.pair() == (1, 0)


@snapshot
@pytest.mark.parametrize("slots", [False])
def test_a_set_that_fails_its_own_trial_is_left_for_good(pi):
    await_move(pi)
    assert pi.pair() == (2, 2)
    pi.turn_unhealthy(Unhealthy("the health check app failed", []))
    assert [pi.pair(), pi.pair()] == [(2, 0), (2, 0)]
    assert problem(pi) == "the boot set of release 2 is not in use: the health check app failed"
