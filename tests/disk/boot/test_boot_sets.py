"""Boot sets update, fall back and roll back with their releases."""

import errno
import json
from datetime import datetime

import pytest

from abupdate.boot.slots import Slots
from abupdate.device.install import verify
from abupdate.device.lifecycle.health import Unhealthy
from abupdate.disk.fat import Fat
from abupdate.errors import Code, Error
from abupdate.pi import config
from abupdate.pi.boards import BOARDS
from abupdate.service import scrub, supervisor
from cards import in_memory, sh
from crash.boot_sets import await_move, pass_checks
from pi_cards import BROKEN, FLASHED, PiCard, PiReleases
from played import Reset
from released import LAST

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
def test_a_release_whose_set_cannot_be_committed_has_a_trial_on_the_old_set(pi):
    pi.apply(2)
    assert pi.pair() == (2, 2)
    with pi.firmware_failing():
        pass_checks(pi)
        with pytest.raises(Error) as refusal:
            pi.commit()
    assert (refusal.value.code, pi.status()["default"]) == (Code.REBOOT_FIRST, "1")
    assert (pi.pair(), pi.status()["trial"]["try"]) == ((2, 1), 1)
    pi.fail()
    assert pi.pair() == (1, 1)

    pi.apply(3)
    assert pi.pair() == (3, 3)
    pi.write("config.txt", pi.read("config.txt") + b"gpu_mem=128\n")  # so that tryboot.txt has to be written
    with pi.firmware_failing(), pytest.raises(Error, match="release 3 is not committed"):
        pi.commit()
    assert pi.pair() == (3, 1)
    assert pi.commit() == "done"
    assert (pi.pair(), pi.status()["trial"]) == ((3, 1), None)
    assert "the boot set of release 3 is not in use" in problem(pi)


@snapshot
def test_a_commit_that_a_power_cut_has_left_without_its_set_is_undone_if_the_set_cannot_follow(
    pi, monkeypatch
):
    pi.apply(2)
    pi.boot()
    with monkeypatch.context() as patch, pytest.raises(Reset):
        patch.setattr(Slots, "activate", lambda *_: pi.systemd.reset())
        pi.commit()
    pi.start()
    with pi.firmware_failing():
        supervisor.run(pi.access("supervisor"))
    assert (pi.systemd.rebooting, pi.status()["default"]) == (True, "1")
    assert (pi.pair(), pi.states()["2"]) == ((2, 1), "trial")


@snapshot
def test_a_set_that_lies_in_its_slot_already_does_not_hold_up_its_release(pi):
    pi.apply(2)
    pi.unstage()
    pi.firmware("mdel", "::/tryboot.txt")
    with pi.firmware_failing():
        assert pi.apply(2) == "reboot-needed"
    assert pi.pair() == (2, 1)


@snapshot
def test_a_rollback_that_cannot_bring_its_set_back_changes_nothing(pi, monkeypatch):
    def expect_refusal():
        before = pi.status(), pi.history()
        with pytest.raises(Error, match="nothing is rolled back") as refusal:
            pi.rollback("1")
        assert "--allow-downgrade" in refusal.value.hint
        assert (pi.status(), pi.history()) == before

    def overwrite(fat, name, data, real=Fat.overwrite):
        if name == "config.txt":
            raise OSError(errno.EIO, "Input/output error")
        return real(fat, name, data)

    pi.update(2)
    pi.boot()
    with pi.firmware_failing():
        expect_refusal()
    assert pi.pair() == (2, 2)

    pi.apply(3)
    with pi.firmware_failing():
        expect_refusal()
    with monkeypatch.context() as patch:  # only the last write fails, after the staged set has lost its slot
        patch.setattr(Fat, "overwrite", overwrite)
        expect_refusal()
    assert pi.pair() == (3, 3)
    pi.rollback("1")
    assert pi.pair() == (1, 1)


@snapshot
def test_no_file_in_the_idle_slot_keeps_a_set_out(pi):
    pi.update(2)
    pi.firmware("mmd", "::/slot-a/[d]")
    pi.firmware("mdel", "::/slot-a/u-boot.bin")
    pi.firmware("mmd", "::/slot-a/u-boot.bin")
    for name in ("[old]", "[", "\\[d]/[a-z].txt", "u-boot.bin/inside", "Größe 日本.txt"):
        pi.write(f"slot-a/{name}", b"stray")
    pi.firmware("mattrib", "+r", "+h", "::/slot-a/\\[old]")
    # As a Mac or Windows stores an emoji, which mtools can neither write nor match.
    pi.write("slot-b/stray note.txt", b"stray")
    with open(f"{pi.loop}p1", "r+b") as partition:
        data = partition.read()
        at = data.index("stray".encode("utf-16-le"))
        partition.seek(at)
        partition.write("\N{PAPERCLIP}".encode("utf-16-le"))
    for number, slot in ((3, "a"), (4, "b")):
        pi.update(number)
        assert (pi.pair(), problem(pi)) == ((number, number), None)
        names = (
            "",
            "main.txt",
            "settings.txt",
            "u-boot.bin",
            "overlays/",
            f"overlays/a-long-name-{number}.dtbo",
        )
        found = Fat(pi.run / "partitions/firmware").walk()
        assert {name for name in found if name.startswith(f"slot-{slot}")} == {
            f"slot-{slot}/{n}" for n in names
        }


def test_a_name_is_no_pattern(tmp_path):
    (image := tmp_path / "fat").write_bytes(bytes(36 << 20))
    sh("mkfs.fat", "-F32", "-s1", image)
    fat = Fat(image)
    for folder in ("[d]", "d", "[d]/[e]"):
        fat.make_folder(folder)
    for name in ("[d]/[old]", "[d]/o", "d/o"):
        fat.create(name, name.encode())
    assert (fat.read("[d]/[old]"), fat.read_optional("d/[old]"), fat.sha256("d/*")) == (
        b"[d]/[old]",
        None,
        None,
    )
    fat.delete("[d]/[old]")
    assert sorted(fat.walk()) == ["[d]/", "[d]/[e]/", "[d]/o", "d/", "d/o"]


def in_effect(card, name):
    """The settings and the overlays that a Pi 4's firmware finds, by the model."""
    board = next(board for board in BOARDS.values() if "pi4" in board.filters)
    lines = list(config.lines(lambda file: card.read(file) or None, name, config.Sections(board), []))
    settings = {line.name: line.value for line in lines}
    overlays = (line.value.partition(",")[0] for line in lines if line.name == "dtoverlay")
    return settings, [card.read(f"{settings['os_prefix']}overlays/{overlay}.dtbo") for overlay in overlays]


def add_owners_things(card):
    card.write("config.txt", card.read("config.txt") + b"gpu_mem=128\r\ndtoverlay=mine,pin=4\r\n")
    card.write("slot-a/overlays/mine.dtbo", b"mine")


@snapshot
def test_the_owners_settings_and_overlays_keep_their_effect(pi):
    add_owners_things(pi)
    pi.apply(2)
    settings, overlays = in_effect(pi, "tryboot.txt")
    assert (settings["os_prefix"], settings["gpu_mem"], overlays) == ("slot-b/", "128", [b"mine"])
    pi.boot()
    pi.write("slot-a/overlays/mine.dtbo", b"changed")
    pi.write("config.txt", pi.read("config.txt").replace(b"=128", b"=256"))
    pi.commit()
    for step in (lambda: None, lambda: pi.update(3), pi.rollback):
        step()
        settings, overlays = in_effect(pi, "config.txt")
        assert (settings["gpu_mem"], overlays, len(pi.read("config.txt"))) == ("256", [b"changed"], 512)
    assert (pi.pair(), findings(pi)) == ((2, 2), [])

    # More than a sector holds.
    serials = b"".join(b"[0x%08x]\ntotal_mem=1024\n" % number for number in range(30))
    pi.write("config.txt", pi.read("config.txt").replace(b"gpu_mem=256\n", serials))
    pi.update(4)
    assert (pi.pair(), pi.read("config.txt").count(b"total_mem")) == ((4, 4), 30)
    assert "gpu_mem" not in in_effect(pi, "config.txt")[0]


@snapshot
@pytest.mark.parametrize("released", [LAST], indirect=True)
def test_the_owners_settings_outlive_a_set_that_the_last_updater_has_staged(pi, released):
    def old_updater_applies(number):
        pi.power_off()
        released.run("apply", pi.releases.bundle(number), "--disk", pi.path)

    add_owners_things(pi)
    for number in (2, 3):  # the second time, it meets a config.txt of today's
        old_updater_applies(number)
        assert pi.pair() == (number, number)
        pi.commit()
        settings, overlays = in_effect(pi, "config.txt")
        assert (settings["gpu_mem"], overlays) == ("128", [b"mine"])
        assert b"slot-" not in pi.read("usercfg.txt")


@snapshot
@pytest.mark.parametrize("slots", [False])
def test_a_card_without_slots_takes_its_settings_and_overlays_along(pi):
    pi.firmware("mmd", "::/overlays")
    pi.write("overlays/mine.dtbo", b"mine")
    await_move(pi)
    pi.boot()
    pi.write("config.txt", pi.read("config.txt") + b"gpu_mem=16\ndtoverlay=mine\n")
    pass_checks(pi)
    settings, overlays = in_effect(pi, "config.txt")
    assert (settings["gpu_mem"], overlays) == ("32", [b"mine"])


@snapshot
def test_status_warns_of_an_eeprom_that_is_too_old(pi):
    def warnings(built, capabilities):
        pi.eeprom_built = built and int(datetime.fromisoformat(f"{built}T12:00Z").timestamp())
        pi.capabilities = capabilities
        pi.boot()
        return [warning.partition(";")[0] for warning in pi.status()["warnings"]]

    assert warnings("2020-09-03", 0x1F) == [
        "the EEPROM, built on 2020-09-03, is too old to try a new boot set"
    ]
    assert warnings(None, 0) == ["the EEPROM is too old to try a new boot set"]
    assert warnings("2021-03-18", 0x1F) == []  # the default of April 2021
    assert warnings(0, None) == []
    pi.update(2)
    assert warnings("2020-11-24", 0x1F) == []  # it has been seen to work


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
