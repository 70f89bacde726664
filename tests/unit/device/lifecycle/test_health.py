import pytest

from abupdate.device.lifecycle.health import TryAgain, run_executables
from abupdate.errors import Error
from trees import put


@pytest.fixture
def checks(tmp_path):
    def run(**scripts):
        for name, body in scripts.items():
            put(tmp_path, name.replace("_", "/"), f"#!/bin/sh\ncd {tmp_path}\n{body}\n", 0o755)
        run_executables((tmp_path / "usr", tmp_path / "etc", tmp_path / "missing"), tmp_path / "note")

    return run


def test_checks_run_in_order_and_local_ones_replace_or_mask(checks, tmp_path):
    put(tmp_path, "etc/d~", "exit 1")
    (tmp_path / "etc/c").symlink_to("/dev/null")
    checks(usr_b="exit 1", etc_b="echo b >>ran", usr_a="echo a >>ran", usr_c="exit 1")
    assert (tmp_path / "ran").read_text() == "a\nb\n"
    assert not (tmp_path / "note").exists()


def test_a_failing_check_is_named(checks, tmp_path):
    with pytest.raises(Error, match="check b failed with exit status 3"):
        checks(usr_a="true", usr_b="exit 3")
    assert (tmp_path / "note").read_text() == "b"


@pytest.mark.parametrize(("mode", "cause"), [(0o644, "not executable"), (0o755, "cannot run")])
def test_a_check_that_cannot_run_does_not_pass(checks, tmp_path, mode, cause):
    put(tmp_path, "usr/a", "no program", mode)
    with pytest.raises(Error, match=cause):
        checks()


def test_a_check_can_ask_for_another_try_unless_a_later_one_fails(tmp_path):
    folder, note = tmp_path / "checks", tmp_path / "note"
    put(folder, "1-carrier", "#!/bin/sh\nexit 75\n", 0o755)
    put(folder, "2-app", "#!/bin/sh\n", 0o755)
    with pytest.raises(TryAgain, match="1-carrier"):
        run_executables((folder,), note)
    put(folder, "2-app", "#!/bin/sh\nexit 1\n", 0o755)
    with pytest.raises(Error, match="2-app failed") as caught:
        run_executables((folder,), note)
    assert not isinstance(caught.value, TryAgain)
