"""What the maker's programs, and the monitoring, learn of an update."""

import pytest

import services
from abupdate.device.lifecycle import hooks
from abupdate.errors import Error
from abupdate.service import metrics
from trees import put

pytestmark = pytest.mark.strategy("snapshot")


def hook(card, name, script):
    put(card.root, f"etc/abupdate/hooks.d/{name}", f"#!/bin/sh\n{script}\n", 0o755)


def waiting(card):
    with card.device() as device:
        return device.state.events


def test_hooks_hear_of_each_step_once(card, tmp_path):
    hook(card, "log", f'echo "$@" >>{tmp_path}/log')
    card.apply(2, dry_run=True)
    card.apply(2)
    card.apply(2)
    assert (tmp_path / "log").read_text() == "before-stage 2\nafter-stage 2\n"
    card.boot()
    card.fail()
    card.boot()
    card.update(3)
    card.boot()
    assert waiting(card) == [["after-fallback", "2"], ["after-commit", "3"]]


def test_only_a_hook_before_staging_can_veto(card, capsys):
    hook(card, "busy", "exit 3")
    before = card.digest("esp", "system")
    with pytest.raises(Error, match="busy ended with exit status 3"):
        card.apply(2)
    assert (card.digest("esp", "system"), card.status()["rejected"]) == (before, [])
    hook(card, "busy", '[ "$1" = before-stage ]')
    assert card.apply(2) == "reboot-needed"
    assert "after-stage: the hook busy" in capsys.readouterr().err


def test_a_hook_that_hangs_is_ended(card, monkeypatch):
    monkeypatch.setattr(hooks, "TIMEOUT", 1)
    hook(card, "hangs", "sleep 1000")
    with pytest.raises(Error, match="did not finish"):
        card.apply(2)


def test_node_exporter_reads_the_metrics(card):
    card.apply(2)
    card.boot()
    card.fail()
    card.boot()
    card.apply(3)
    with card.device() as device:
        device.boot.note_check("error", "no network")
        metrics.write(device)
    found = services.scraped(card.run / "metrics")
    info = 'abupdate_info{compatible="box",default="1",next_boot="3",running="1",strategy="snapshot"}'
    expected = {
        "node_textfile_scrape_error": "0",
        info: "1",
        "abupdate_reboot_needed": "1",
        "abupdate_rejected_releases": "1",
        "abupdate_fallen_back": "1",
        "abupdate_last_check_success": "0",
    }
    assert {name: found.get(name) for name in expected} == expected
