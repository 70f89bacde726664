"""The date at which a release's clock starts."""

import os
import time

import pytest

from abupdate.build.steps import systemd
from abupdate.errors import Error
from trees import put


def epoch(tree, built, named=""):
    banner = f"Linux version 6.12 (a@b) (gcc (Debian 14.2.0-19) 14.2.0) #1 SMP Debian 6.12.1-1 ({built})\n"
    put(tree, "usr/lib/modules/6.12/vmlinuz", f"MZ\0{banner}")
    os.utime(path := put(tree, "usr/lib/clock-epoch", ""), (1767225600,) * 2)
    systemd.set_epoch(tree, named)
    return time.strftime("%Y-%m-%d", time.gmtime(path.stat().st_mtime))


def test_it_is_the_latest_date_that_the_sources_give(tmp_path):
    assert epoch(tmp_path, "2025-11-05") == epoch(tmp_path, "no date") == "2026-01-01"
    assert epoch(tmp_path, "2026-03-04") == epoch(tmp_path, "2026-03-04", "2026-02-01") == "2026-03-04"
    assert epoch(tmp_path, "2026-03-04", "2026-04-05") == "2026-04-05"


@pytest.mark.parametrize(("named", "cause"), [("5.4.2026", "must be a date"), ("2300-01-01", "future")])
def test_a_bad_date_fails_the_build(tmp_path, named, cause):
    with pytest.raises(Error, match=cause):
        epoch(tmp_path, "2026-03-04", named)
