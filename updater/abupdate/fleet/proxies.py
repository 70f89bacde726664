"""The proxies in /etc/environment."""

import os
import re
from pathlib import Path

from abupdate import log, parsing


def adopt_exported(root: Path) -> None:
    """A login reads the lines that start with `export`, but systemd's EnvironmentFile= passes over them."""
    file = root / "etc/environment"
    with log.ignoring(f"reading {file}", OSError, ValueError):
        for _, line in parsing.stored_lines(file.read_bytes() if file.exists() else b""):
            if parsing.is_garbled(line):
                continue
            if match := re.fullmatch(r"export\s+((?i:https?_proxy|no_proxy))\s*=\s*(.*)", line):
                value = parsing.unquoted(match[2])
                is_reference = re.fullmatch(r"\$(\w+|\{\w+\})", value)  # a password may hold a $ too
                os.environ.setdefault(match[1], os.path.expandvars(value) if is_reference else value)
