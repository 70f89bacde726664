"""A command that is killed at any step leaves a device that boots, and running it again finishes the job."""

import itertools
import os
import signal
from functools import partial

import pytest

from abupdate.vm.server import FileServer, RangeHandler
from cards import make_tree, sh
from kills import killed_at
from trees import bundle_of, noise, put


def each_kill(cards, action, *, earlier, in_this_boot=lambda card: None):
    """Gives a card for each step at which `action` can be killed."""
    saved = cards()
    saved.boot()
    earlier(saved)
    saved.power_off()
    for step in itertools.count():
        sh("cp", "--sparse=always", saved.path, saved.path.with_name("copy.img"))
        card = cards(saved.path.with_name("copy.img"))
        card.boot()
        in_this_boot(card)
        if not killed_at(step, partial(action, card)):
            assert step > 5
            return
        print("killed at step", step)
        card.expect_whole()
        yield card
        card.power_off()
        card.path.unlink()


@pytest.mark.strategy("snapshot", full="seed")
@pytest.mark.parametrize("reboot", [pytest.param(False, marks=pytest.mark.full), True])
def test_apply_killed_at_any_step(cards, releases, reboot):
    releases.bundle(3)
    for card in each_kill(cards, lambda card: card.apply(3), earlier=lambda card: card.update(2)):
        assert card.entries()[0]["title"] == "box 2"
        assert (card.root / "opt/app/version").read_text() == "2"
        if reboot and card.boot() != 2:
            card.boot()
        assert card.apply(3) == "reboot-needed"
        card.expect_tidy()
        assert card.boot() == 3
        card.expect_whole()


@pytest.mark.strategy("snapshot", full="seed")
def test_commit_killed_at_any_step(cards):
    def earlier(card):
        card.update(2)
        card.apply(3)

    def edit(card):
        put(card.root, "etc/mine", "from the trial")

    for card in each_kill(cards, lambda card: card.commit(), earlier=earlier, in_this_boot=edit):
        committed = card.entries()[0]["title"] == "box 3"
        assert card.boot() == (3 if committed else 2)
        assert (card.root / "etc/mine").exists() == committed
        if not committed:
            assert card.boot() == 3
        card.commit()
        assert card.states() == {"3": "committed", "2": "committed"}
        card.expect_tidy()


@pytest.mark.strategy("snapshot", full="seed")
def test_rollback_killed_at_any_step(cards):
    for card in each_kill(cards, lambda card: card.rollback(), earlier=lambda card: card.update(2)):
        assert card.rollback() == "reboot-needed"
        assert card.boot() == 1
        assert card.states() == {"1": "committed", "2": "rejected"}


def test_what_was_downloaded_is_not_fetched_again_after_a_kill_and_a_reboot(card, key, tmp_path):
    tree = make_tree(tmp_path / "tree", 2, key)
    put(tree, "usr/payload", noise("payload", 12 << 20))
    bundle = bundle_of(tree, tmp_path / "2.abu", key, version="2")

    class Stalling(RangeHandler):
        def send_part(self, file, start, end):
            super().send_part(file, start, min(end, 9 << 20) if stall else end)
            if stall and end > 9 << 20:
                self.rfile.read()

    stall = True
    with FileServer(Stalling) as server:
        url = f"http://127.0.0.1:{server.server_port}{server.offer(bundle)}"
        child = os.fork()
        if not child:
            try:
                card.apply(url)
            finally:
                os._exit(1)
        while sum(path.stat().st_size for path in card.run.glob("data/downloads/*/*")) < 7 << 20:
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert card.boot() == 1
        stall, server.bytes_sent = False, 0
        assert card.apply(url) == "reboot-needed"
    assert server.bytes_sent < 8 << 20
    assert not list(card.run.glob("data/downloads/*"))
