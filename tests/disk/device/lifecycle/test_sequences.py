"""Seeded random sequences keep the promises. A few lines of model say what must happen."""

import random

import pytest

from abupdate.errors import Error


class Model:
    def __init__(self, card, rng):
        self.card, self.rng = card, rng
        self.running, self.committed = 1, [1]
        self.pending, self.tries, self.armed, self.failed = None, 0, False, False
        self.rejected, self.commits = set(), 0
        self.etc = self.trial_etc = self.var = "0"
        (card.root / "etc/mine").write_text("0")
        (card.root / "var/mine").write_text("0")

    @property
    def on_trial(self):
        return self.running not in self.committed

    def apply(self):
        number = max(2, self.committed[0] + self.rng.choice([-1, 0, 1, 1, 2, 3, 4]))
        retry = self.rng.random() < 0.3
        if number == self.running:
            assert self.card.apply(number) == "nothing-to-do"
        elif (
            self.running != self.committed[0]
            or number < self.running
            or (number in self.rejected and not retry)
        ):
            with pytest.raises(Error, match=r"is the default|older than|was rejected"):
                self.card.apply(number, retry=retry)
        elif number not in self.committed or len(self.card.systems) == 2:
            assert self.card.apply(number, retry=retry) == "reboot-needed"
            self.tries = self.tries if number == self.pending else 1
            self.pending, self.armed = number, True
            self.rejected.discard(number)
            if len(self.card.systems) == 2:
                del self.committed[1:]  # its partition now has the staged release

    def reboot(self):
        if self.armed:
            self.running, self.armed, self.trial_etc = self.pending, False, self.etc
        else:
            self.running = self.committed[0]
            if self.pending and (self.failed or self.tries == 3):
                self.rejected.add(self.pending)
                self.pending = None
            elif self.pending:
                self.tries, self.armed = self.tries + 1, True
        self.failed = False
        assert self.card.boot() == self.running

    def commit(self):
        if self.pending == self.running and not self.failed:
            assert self.card.commit() == "done"
            self.commits += 1
            self.committed, self.pending, self.etc = [self.running, self.committed[0]], None, self.trial_etc
        elif self.pending or self.on_trial:
            with pytest.raises(Error, match=r"has not booted|failed|was rejected"):
                self.card.commit()
        else:
            assert self.card.commit() == "nothing-to-do"

    def fail(self):
        self.card.fail()
        self.failed |= self.pending == self.running

    def rollback(self):
        if self.pending:
            self.rejected.add(self.pending)
            self.pending, self.armed, self.failed = None, False, False
        elif self.running == self.committed[0]:
            if not set(self.committed[1:]) - self.rejected:
                with pytest.raises(Error, match="no earlier release"):
                    self.card.rollback()
                return
            self.rejected.add(self.running)
            self.committed.reverse()
        self.card.rollback()

    def edit(self):
        self.var = str(self.rng.random())
        setattr(self, "trial_etc" if self.on_trial else "etc", self.var)
        for name in ("etc/mine", "var/mine"):
            (self.card.root / name).write_text(self.var)

    def check(self):
        card = self.card
        card.expect_whole()
        assert [e["title"] for e in card.entries() if e["sort-key"] == "a"] == [
            f"box {n}" for n in self.committed
        ]
        assert bool(card.one_shot()) == self.armed
        assert {int(rejected["version"]) for rejected in card.status()["rejected"]} == self.rejected
        assert (card.root / "etc/shipped.conf").read_text() == f"from {self.running}"
        assert (card.root / "etc/mine").read_text() == (self.trial_etc if self.on_trial else self.etc)
        assert (card.root / "var/mine").read_text() == self.var


@pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2, 3, 4))])
def test_a_random_sequence(card, number):
    rng = random.Random(number)
    model = Model(card, rng)
    for _ in range(60):
        # Half of the steps are what a user would do next, so that a sequence gets far.
        usual = "commit" if model.pending == model.running and not model.failed else "reboot"
        if not model.pending and model.running == model.committed[0]:
            usual = "apply"
        step = rng.choice([usual] * 7 + ["apply", "reboot", "commit", "fail", "rollback", "edit", "edit"])
        print(step)
        getattr(model, step)()
        model.check()
    assert model.commits, "the sequence never got to a commit"
