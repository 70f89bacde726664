import itertools
from functools import cache

import pytest

from cards import Card, Releases, enter_private_mounts, in_memory, sh
from sites import Site


@pytest.fixture(scope="session")
def releases(tmp_path_factory, key):
    enter_private_mounts()
    return Releases(tmp_path_factory.mktemp("releases"), key)


@cache
def first_image(releases):
    return releases.image(releases.folder / "first.img", "snapshot")


@pytest.fixture
def cards(releases, tmp_path, strategy):
    """Flashes a card with release 1, or takes an image that is there."""
    made, numbers = [], itertools.count()

    def flash(path=None):
        number = next(numbers)
        # Copies share their UUIDs. So a test gets only one, and none with a seed, which is found by its UUID.
        if not path and (number, strategy) == (0, "snapshot"):
            sh("cp", first_image(releases), path := memory / "card0.img")
        path = path or releases.image(memory / f"card{number}.img", strategy)
        made.append(Card(path, releases, tmp_path / f"card{number}.mounts"))
        return made[-1]

    with in_memory(tmp_path / "cards") as memory:
        yield flash
        for card in made:
            card.power_off()
            card.path.unlink(missing_ok=True)


@pytest.fixture
def card(cards):
    """A device that runs release 1."""
    card = cards()
    assert card.boot() == 1
    return card


@pytest.fixture
def site(tmp_path, cli, key_file):
    return Site(tmp_path / "site", cli, key_file)
