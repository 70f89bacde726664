"""`sudo abupdate vm --reports`. Only root can give a file away, so this is no unit test."""

from abupdate.net import put
from abupdate.net.settings import HttpSettings


def test_a_report_belongs_to_whoever_called_sudo(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "1234")
    monkeypatch.setenv("SUDO_GID", "2345")
    name = "a" * 32 + ".report"
    put.put(f"http://127.0.0.1:{server.server_port}{server.collect(tmp_path)}/{name}", b"x", HttpSettings())
    assert ((found := (tmp_path / name).stat()).st_uid, found.st_gid) == (1234, 2345)
