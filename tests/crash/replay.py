"""What must hold in each state that a power cut can leave."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from cards import Card, in_memory, sh
from crash.states import Log


@contextmanager
def powered(path, releases, work):
    card = releases.card(path, releases, work / "mounts")
    try:
        yield card
    finally:
        card.power_off()


def finish_update(number):
    def finish(card, running):
        if running != number:
            if card.states()[str(running)] == "trial":
                card.boot()  # the release that was staged before had its turn
            card.apply(number)
            assert card.boot() == number
        card.commit()

    return finish


@dataclass
class Replay:
    log: Log
    releases: object
    work: Path
    finish: Callable[[Card, int], object]  # runs the command again, given the release that came up
    goal: int  # the release that is then the default
    user_files: dict[str, str]
    formats_data: bool = False
    is_small: bool = False

    def check(self, state, *, roots=True):
        with in_memory(self.work / "memory") if self.is_small else nullcontext(self.work) as folder:
            path = self.log.write(state, folder / "state.img")
            try:
                with powered(path, self.releases, self.work) as card:
                    self._check(card, roots)
            finally:
                path.unlink()

    def _check(self, card, roots):
        card.plug_in()
        default, upcoming = card.entries()[0], card.upcoming()
        assert default["sort-key"] == "a"
        mounted = {"state", "data", default["abupdate.partition"], upcoming["abupdate.partition"]}
        for name in mounted - ({"data"} if self.formats_data else set()):
            sh("btrfs", "check", "--readonly", f"{card.loop}p{self.log.partitions[name].number}")

        # As the boot loader finds them, before the updater has had a chance to repair anything.
        card.start()
        card.expect_whole([default] if default == upcoming else [default, upcoming], roots=roots)
        running = card.settle()
        assert not list(card.run.glob("conditions/no-*"))
        self.finish(card, running)
        assert card.boot() == self.goal
        card.expect_whole(roots=roots)
        for path, text in self.user_files.items():
            assert (card.root / path).read_text() == text
