"""The proxies in /etc/environment."""

import os

from abupdate.sources import network
from trees import put


def test_exported_proxies_count_too(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"no_proxy": "set by systemd"})
    lines = [
        'export http_proxy="http://me:pa$s@127.0.0.1:3128"  # the office',
        "  export\tHTTPS_PROXY=${http_proxy}",
        "export no_proxy=other",
        "#export https_proxy=old",
        "export PATH=/opt",
    ]
    put(tmp_path, "etc/environment", "\r\n".join(lines))
    network.adopt_proxies(tmp_path)
    proxy = "http://me:pa$s@127.0.0.1:3128"
    assert dict(os.environ) == {"http_proxy": proxy, "HTTPS_PROXY": proxy, "no_proxy": "set by systemd"}
