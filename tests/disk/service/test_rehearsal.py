"""A trial commits only if it could take the next update, and the maker has a way out if it still cannot."""

import pytest

from abupdate.errors import Code, Error
from abupdate.service import operations, supervisor
from cards import Releases
from trees import put

pytestmark = pytest.mark.strategy("snapshot")
HOOK, SETTINGS = "usr/lib/abupdate/hooks.d/app", "usr/lib/abupdate/abupdate.conf"
SLIPS = [
    ({HOOK: "#!/bin/sh\r\nexit 0\r\n"}, "has CRLF line ends"),
    ({HOOK: "#!/usr/bin/ruby-that-is-missing\n"}, "needs /usr/bin/ruby-that-is-missing"),
    ({HOOK: "exit 0\n"}, "does not start with #!"),
    ({HOOK: "#!/bin/sh\nprogram-that-is-missing\n"}, "could not run a program"),
    ({SETTINGS: "DownloadLimit=500\n"}, "DownloadLimit= is 500 "),
]


@pytest.fixture
def bundle(tmp_path, key):
    releases = Releases(tmp_path / "releases", key)

    def make(number, files=None):
        for name, text in {"bin/sh": "", **(files or {})}.items():
            put(releases.tree(number), name, text, 0o644 if name == SETTINGS else 0o755)
        return releases.bundle(number)

    return make


def try_out(card):
    """Returns why the staged release was rejected, if it was."""
    card.start()
    try:
        supervisor.run(card.access("supervisor"))
    except Error as error:
        assert error.code is Code.UNHEALTHY
        card.boot()
        return card.status()["rejected"][-1]["reason"]
    status = card.status()
    assert (status["default"], status["trial"]) == (status["running"], None)
    return None


def test_a_release_that_would_cut_the_device_off_is_rejected(card, bundle):
    for number, (files, cause) in enumerate(SLIPS, 2):
        card.apply(bundle(number, files))
        reason = try_out(card)
        assert reason.startswith("it could not take the next update: ")
        assert cause in reason
    card.apply(bundle(9, {HOOK: "#!/bin/sh\n", SETTINGS: "DownloadLimit=500M\n"}))
    assert try_out(card) is None


@pytest.mark.parametrize("files", [SLIPS[0][0], SLIPS[3][0] | SLIPS[4][0]], ids=["crlf", "program-and-limit"])
def test_what_was_broken_before_keeps_no_release_out(card, bundle, files):
    card.apply(bundle(2, files))
    card.boot()
    card.commit()  # as an updater without the rehearsal did
    assert card.apply(bundle(3, files)) == "reboot-needed"
    assert "so it holds no update back" in card.status()["warnings"][0]
    assert try_out(card) is None


def test_a_missing_token_fails_a_trial_though_the_server_is_down(card, bundle):
    def with_token(number, name):
        card.apply(bundle(number, {SETTINGS: f"Channel=http://127.0.0.1:1/stable\nTokenFile={name}\n"}))
        return try_out(card)

    assert with_token(2, "/run/abupdate/state/token") is None  # it had no server before
    put(card.run, "state/token", "sesame")
    card.configure(NetworkTimeout="1s")
    assert with_token(3, "/run/abupdate/state/tokne").endswith("/state/tokne, which is missing")
    put(card.root, "etc/token", "sesame")
    assert with_token(4, "/etc/token") is None


def test_a_busy_hook_and_a_bad_local_setting_fail_no_trial(card, bundle, tmp_path):
    card.apply(bundle(2, {HOOK: f'#!/bin/sh\necho "$@" >>{tmp_path}/log\nexit 1\n'}))
    card.configure(DownloadLimit=500, CheckInterval="soon")
    put(card.root, "etc/abupdate/hooks.d/local", "#!/bin/sh\r\n", 0o755)
    assert try_out(card) is None
    assert (tmp_path / "log").read_text() == "rehearsal 2\n"


@pytest.mark.parametrize("allowed", [True, False])
def test_an_urgent_release_passes_hooks_limits_holds_and_automatic(card, bundle, site, allowed):
    settings = f"DownloadLimit=20K\nAutomatic=check\nAllowUrgent={'yes' if allowed else 'no'}\n"
    card.apply(bundle(2, {HOOK: "#!/bin/sh\nexit 1\n", SETTINGS: settings}))
    assert try_out(card) is None
    card.configure(Channel=f"{site.url}/stable")
    operations.hold(card.access(), 3600)
    card.systemd.locks = ["the till"]
    site.publish(bundle(3))
    with site.serve():
        with pytest.raises(Error, match="download limit"):
            card.run_timer()
        assert "download limit" in card.status()["waiting"]
        with pytest.raises(Error, match="held back"):
            card.follow()
        assert "held back" in card.status()["waiting"]

        site.publish("3", "--urgent")
        if not allowed:
            with pytest.raises(Error, match="download limit"):
                card.run_timer()
            return
        card.configure(Channel=f"{site.url}/stable", RebootWindow="never")
        assert not card.run_timer()
        assert card.status()["waiting"] == "Release 3 waits for the reboot: there is no RebootWindow=."
        card.configure(Channel=f"{site.url}/stable", RebootWindow="always")
        assert card.run_timer()
    assert (card.boot(), card.status()["default"]) == (3, "2")
