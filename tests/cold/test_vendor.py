"""The same build next year: on an empty cache, and without a network."""

import json
import os
import shutil
import sys

import pytest

from vm.maker import commit, run


@pytest.mark.full
@pytest.mark.minutes(15)
def test_a_vendored_folder_gives_the_same_release(tmp_path, key_file, record_property):
    abupdate, first, second = [sys.executable, "-m", "abupdate"], tmp_path / "app", tmp_path / "clone"
    build = [*abupdate, "build", "--version=1", "--no-image", "--json", "--key", key_file]
    run(*abupdate, "init", first, "--template=python")
    made = json.loads(run(*build, cwd=first))
    commit(first)
    try:
        saved = json.loads(run(*abupdate, "vendor", tmp_path / "vendor", "--json", cwd=first))
        record_property("summary", f"The Python template's inputs take {saved['size'] / 1e6:.0f} MB.")
        run("git", "clone", first, second)
        empty = {**os.environ, "ABUPDATE_CACHE": str(tmp_path / "cache")}
        again = run("unshare", "--net", *build, "--vendor", tmp_path / "vendor", cwd=second, env=empty)
        assert json.loads(again)["id"] == made["id"]
    finally:
        for name in ("vendor", "cache"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
