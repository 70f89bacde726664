"""Crash states of the writes that the image's own kernel and U-Boot make in one update."""

from types import SimpleNamespace

import pytest

from abupdate.vm import Boot, writelog
from cards import Card, enter_private_mounts, sh
from crash.replay import Replay, finish_update, powered
from crash.states import Log, State
from stories import KEPT, NEW_INITRD

pytestmark = pytest.mark.strategy("snapshot")


@pytest.fixture
def replay(machines, used_card, built, release, scratch):
    two = release("2", NEW_INITRD)
    device = machines(used_card, write_log=scratch / "writes")
    device.resume()
    device.apply(two)
    device.reboot()
    device.expect_release("2")
    device.cut_power()

    enter_private_mounts()
    trees = {1: built / "tree", 2: two.with_suffix("")}
    releases = SimpleNamespace(tree=trees.get, bundle={2: two}.get, card=Card)
    log = Log(used_card, writelog.read(scratch / "writes"))
    return Replay(log, releases, scratch, finish_update(2), 2, KEPT)


def check(replay, states):
    """Comparing a root takes seconds, so it is done once for each content of the system partition."""
    log, compared = replay.log, set()
    for state in states:
        print(state, log.touched(state.flushes))
        system = tuple(offset for offset, _ in log.writes(state) if log.partition_at(offset) == "system")
        entries = boot_partition(replay, state)[:2]
        replay.check(state, roots=(system, entries) not in compared)
        compared.add((system, entries))


def boot_partition(replay, state):
    """The next boot, the default, and whether the FAT is consistent."""
    path = replay.log.write(state, replay.work / "look.img")
    with powered(path, replay.releases, replay.work) as card:
        card.plug_in()
        entry, default = card.upcoming(), card.entries()[0]
        sound = not sh("fsck.fat", "-n", f"{card.loop}p2", check=False).returncode
    return Boot(int(entry["abupdate.install"]), entry["abupdate.trial"] == "1"), default["name"], sound


def expect_boot(machines, replay, state, boot):
    device = machines(replay.log.write(state, replay.work / "boot.img"))
    device.power_on()
    device.run("true")
    assert (device.boots, "RESET" in device.events) == ([boot], False), state
    device.cut_power()


@pytest.mark.full
@pytest.mark.minutes(10)
def test_the_states_of_a_real_update(machines, replay):
    log = replay.log
    states = list(log.states(on_esp=3, elsewhere=0))
    on_esp = [state for state in states if "esp" in log.touched(state.flushes)]
    assert boot_partition(replay, State(len(log.parts))) == (Boot(2, False), "abupdate-2.conf", True)
    check(replay, states)

    # The real boot loader has to agree, in one state of each kind.
    kinds = {boot_partition(replay, state): state for state in [*on_esp, states[-1]]}
    assert {boot for boot, _, _ in kinds} == {Boot(1, False), Boot(2, True), Boot(2, False)}
    for (boot, _, _), state in kinds.items():
        expect_boot(machines, replay, state, boot)
    print(f"{len(log.parts)} flushes, {len(states)} states, {len(kinds)} kinds")
