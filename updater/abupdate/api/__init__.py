"""The local API: HTTP with JSON on two Unix sockets."""

from pathlib import Path

# Who may connect is the sockets' modes to decide; abupdate-api-*.socket sets them.
SOCKETS = {name: Path(f"/run/abupdate-api/{name}.sock") for name in ("act", "read")}
