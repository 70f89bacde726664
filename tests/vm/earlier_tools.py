"""Run this module to make each earlier release's tool tree. The tests cannot, from inside today's."""

import tempfile
from pathlib import Path

from released import RELEASES, check_out

if __name__ == "__main__":
    for name in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            check_out(name, Path(folder)).python("-m", "abupdate.host", "true")
