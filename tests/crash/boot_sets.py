"""Crash scenarios that change the boot set. PiCard checks at each boot that the set which starts is whole."""

from abupdate.service import supervisor


def _expect_tried_pair(card, running):
    """What the device depends on has booted before. Any other pair comes only by a request that is spent."""
    assert card.tryboot or card.set in (running, 0) or card.states()[str(running)] == "trial"


def finish_update(number):
    def finish(card, running):
        _expect_tried_pair(card, running)
        if running != number:
            card.apply(number)
            assert card.boot() == number
        card.commit()
        assert card.pair() == (number, number)

    return finish


def finish_rollback(card, running):
    _expect_tried_pair(card, running)
    card.rollback("2")
    assert card.pair() == (2, 2)


def stage_without_set(card):
    """As the first release's updater does."""
    (card.root / "sys/firmware/devicetree/base/compatible").unlink()
    card.apply(2)


def pass_checks(card):
    supervisor.conclude(card.access("supervisor"), None)


def await_move(card):
    stage_without_set(card)
    card.boot()
    card.commit()


def finish_move(card, running):
    if running == 1:  # the power went before the commit
        assert card.boot() == 2
    for _ in range(3):
        pass_checks(card)
        card.boot()
    assert (card.set, card.tryboot) == (2, False)
    assert b"[pi4]\narm_freq=1800\n" in card.read("usercfg.txt")
