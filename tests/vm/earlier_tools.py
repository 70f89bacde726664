"""Run this module to make each earlier release's tool trees. The tests cannot, from inside today's."""

import tempfile
from pathlib import Path

from released import RELEASES, check_out

if __name__ == "__main__":
    for name in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            release = check_out(name, Path(folder))
            release.python("-m", "abupdate.host", "true")
            if (release.checkout / "updater/abupdate/host/loaders/__main__.py").exists():
                release.python("-m", "abupdate.host.loaders")  # their compilers are a further tree
