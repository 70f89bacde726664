import platform
from contextlib import ExitStack

import pytest

from abupdate.host import binfmt, cache, tools
from abupdate.process import run
from cards import enter_private_mounts


@pytest.mark.skipif(platform.machine() == "aarch64", reason="nothing is emulated there")
def test_builds_side_by_side_keep_their_own_entries(tmp_path, monkeypatch):
    tree = tools.ensure()
    monkeypatch.setenv("ABUPDATE_CACHE", str(tmp_path))
    enter_private_mounts()
    registry = cache.folder("observed")
    with ExitStack() as stack:
        # A host that has not mounted the registry, and a view of it for this test.
        for kind, path in (("tmpfs", "/proc/sys/fs/binfmt_misc"), ("binfmt_misc", registry)):
            run("mount", "-t", kind, kind, path)
            stack.callback(run, "umount", path)

        def entries():
            return len(list(registry.glob(f"abupdate-{tmp_path.stat().st_dev}-{tmp_path.stat().st_ino}-*")))

        with cache.slot("build") as first, binfmt.arm64(tree, first):
            with cache.slot("build") as second, binfmt.arm64(tree, second):
                assert entries() == 2
            assert entries() == 1
        assert entries() == 0
