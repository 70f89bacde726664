"""Adding and retiring keys."""

import shutil

import pytest

from abupdate.errors import Error
from abupdate.release import envelope, record
from abupdate.signing import keys
from cards import make_tree
from trees import bundle_of, put


@pytest.fixture
def new(tmp_path):
    return keys.generate(tmp_path / "new.key")


@pytest.fixture
def release(tmp_path):
    def make(number, *, signed, trusts):
        tree = make_tree(tmp_path / str(number), number, signed)
        shutil.rmtree(tree / keys.TRUSTED_FOLDER)
        for index, key in enumerate(trusts):
            put(tree, f"{keys.TRUSTED_FOLDER}/{index}.pub", keys.public_pem(key))
        return bundle_of(tree, tmp_path / f"{number}.abu", signed, version=str(number))

    return make


def update(card, bundle):
    card.apply(bundle)
    assert card.boot() == int(bundle.stem)
    card.commit()


def expect_retired(card, key):
    with pytest.raises(Error, match=f"this device has retired {keys.fingerprint(keys.public_of(key))}"):
        card.apply(9)


def test_a_retired_key_stays_retired(card, release, key, new):
    update(card, release(2, signed=key, trusts=[key, new]))
    update(card, release(3, signed=new, trusts=[new]))
    expect_retired(card, key)

    card.rollback()
    assert card.boot() == 2
    expect_retired(card, key)

    # Not even a release can bring it back, nor leave the device with no other.
    update(card, release(4, signed=new, trusts=[key, new]))
    expect_retired(card, key)
    update(card, release(5, signed=new, trusts=[key]))
    expect_retired(card, key)
    update(card, release(6, signed=new, trusts=[new]))


@pytest.mark.strategy("snapshot")
def test_a_device_that_missed_the_rotation_takes_a_second_signature(card, release, key, new):
    third = release(3, signed=new, trusts=[new])
    with pytest.raises(Error, match="no trusted signature"):
        card.apply(third)
    envelope.add_signature(third, key)
    update(card, third)

    # Release 1 has never heard of the new key.
    card.rollback()
    assert card.boot() == 1
    expect_retired(card, key)
    update(card, release(4, signed=new, trusts=[new]))


@pytest.mark.strategy("snapshot")
def test_a_trial_that_fails_changes_no_key(card, release, key, new):
    card.apply(release(2, signed=key, trusts=[new]))
    assert card.boot() == 2
    card.fail()
    assert card.boot() == 1
    with pytest.raises(Error, match="no trusted signature"):
        card.apply(release(3, signed=new, trusts=[new]))
    card.update(4)


@pytest.mark.strategy("snapshot")
def test_the_commit_point_retires_a_key(card, release, key, new):
    card.apply(release(2, signed=key, trusts=[new]))
    card.boot()
    with card.device() as device:
        device.loader.set_default(device.running)  # and then the power fails
    assert card.boot() == 2
    expect_retired(card, key)


@pytest.mark.parametrize("way_back", ["downgrade", "repair"])
def test_only_a_newer_release_retires_a_key(card, release, releases, key, new, way_back):
    update(card, release(3, signed=key, trusts=[key, new]))
    if way_back == "downgrade":
        card.apply(1, allow_downgrade=True)
    else:
        card.rollback()
        card.boot()
        card.rot((card.root / "usr/share/1/moved").read_bytes())
        card.boot()
        assert card.repair(releases.bundle(1)) == "reboot-needed"
    assert (card.boot(), card.commit()) == (1, "done")
    # Nor does one that is newer only than the running release.
    update(card, release(2, signed=key, trusts=[key]))
    update(card, release(4, signed=new, trusts=[new]))
    expect_retired(card, key)


@pytest.mark.strategy("snapshot")
def test_a_development_build_retires_no_key(card, key, new, tmp_path):
    mark = record.Record(development_key=keys.fingerprint(keys.public_of(new)))
    tree = make_tree(tmp_path / "tree", 2, new, {record.FILE: mark.encode()})
    assert card.status()["development"] is False
    update(card, bundle_of(tree, tmp_path / "2.abu", key, version="2"))
    assert card.status()["development"] is True
    assert card.apply(3) == "reboot-needed"
