"""`abupdate run`."""

import os
import re
import shutil

import pytest

from abupdate.errors import Error
from abupdate.service import operations
from cards import make_tree, sh
from trees import bundle_of, picture, put


@pytest.fixture
def card(cards, tmp_path, key):
    """Runs release 2, which has a shell and allows the verb."""
    tree = make_tree(tmp_path / "tree", 3, key)
    put(tree, "usr/lib/abupdate/abupdate.conf", "AllowRun=yes")
    busybox = shutil.which("busybox")
    for path in [busybox, *re.findall(r"/\S+", sh("ldd", busybox).stdout.decode())]:
        with open(path, "rb") as file:
            put(tree, path[1:], file.read(), 0o755)
    for applet in ("cat", "cp", "mv", "rm", "sleep"):
        (tree / "usr/bin" / applet).symlink_to(busybox)
    (tree / "run").mkdir()
    (tree / "proc").mkdir()
    card = cards()
    card.boot()
    card.apply(bundle_of(tree, tmp_path / "2.abu", key, version="2"))
    card.boot()
    card.commit()
    return card


def run(card, script):
    return operations.run(card.access(), ["busybox", "sh", "-ec", script]).result.value


def test_the_result_goes_on_trial_and_a_signed_release_installs_over_it(card, tmp_path, monkeypatch):
    before = picture(card.run / "system/releases/2/root")
    monkeypatch.chdir(put(tmp_path, "here/input", "from the caller").parent)
    script = "cp input /usr/new; echo 9 >/opt/app/version; mv /usr/shared /usr/renamed; rm /usr/large"
    assert run(card, f"{script}; echo x >/tmp/abupdate-litter; sleep 999 &") == "reboot-needed"
    assert not os.path.exists("/tmp/abupdate-litter")
    assert picture(card.run / "system/releases/2/root") == before

    card.boot()
    assert card.status()["locally_changed"]
    after = picture(card.run / "system/releases/3/root")
    differing = {
        path.decode() for path in before.keys() | after.keys() if before.get(path) != after.get(path)
    }
    moved = {"usr/shared", "usr/shared/new3", "usr/renamed", "usr/renamed/new3"}
    assert differing == {"usr", "usr/new", "usr/large", "opt/app/version", *moved}
    assert (card.root / "usr/new").read_text() == "from the caller"

    card.fail()
    card.boot()
    assert not card.status()["locally_changed"]
    assert (card.root / "opt/app/version").read_text() == "3"

    run(card, script)
    card.boot()
    card.commit()
    card.update(5)
    assert not card.status()["locally_changed"]
    assert picture(card.run / "system/releases/5/root") == picture(card.releases.tree(5))


def test_folders_that_swap_their_names_and_a_link_that_is_parted(card):
    run(
        card,
        "mv /opt /swap; mv /usr/share /opt; mv /swap /usr/share; mv /opt/3 /opt/app; "
        "rm /usr/lib/abupdate/subvolumes; echo 9 >/usr/bin/twin",
    )
    card.boot()
    assert os.listdir(card.root / "opt/app") == ["moved"]
    assert (card.root / "usr/share/app/plugins/same").exists()
    assert [(card.root / f"usr/bin/{name}").read_text() for name in ("marked", "twin")] == ["marked", "9\n"]
    assert operations.verify(card.access(), None).result.value == "nothing-to-do"


def test_a_command_that_fails_or_changes_nothing_leaves_nothing(card):
    def everything():
        status = card.status()
        del status["last_result"]
        return card.digest("esp", *card.systems), status, sorted(os.listdir(card.run / "data"))

    before = everything()
    with pytest.raises(Error, match="busybox failed with exit status 7"):
        run(card, "rm -r /opt; exit 7")
    assert "exit status 7" in card.status()["last_result"]["error"]
    with pytest.raises(Error, match="has no kernel"):
        run(card, "rm -r /usr/lib/modules")
    assert run(card, "cat /opt/app/version") == "nothing-to-do"
    assert everything() == before


def test_only_the_maker_can_turn_it_on(cards, cli):
    card = cards()
    assert "does not allow" in cli("run", "--disk", card.path, "--", "true", status=1).stderr
    card.boot()
    put(card.root, "etc/abupdate/abupdate.conf", "AllowRun=yes")
    with pytest.raises(Error, match="does not allow"):
        run(card, "true")
    assert "only a release may set AllowRun" in card.status()["warnings"][0]
