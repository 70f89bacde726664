"""Programs that Debian lacks, from conda-forge. Run this module with their names to fetch them."""

import shutil
import subprocess
import sys

from abupdate.host import cache


def program(name):
    """The tool tree hides the host's micromamba, so a test finds only what has been fetched before."""
    prefix = cache.folder("conda") / name
    with cache.locked("conda"):
        if not (prefix / "complete").exists():
            if not shutil.which("micromamba"):
                sys.exit(f"micromamba is needed, to fetch {name}")
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["--quiet", "--yes", "--root-prefix", cache.folder("conda", "root"), "--prefix", prefix]
            subprocess.run(
                ["micromamba", "create", *options, "-c", "conda-forge", name], stdout=sys.stderr, check=True
            )
            (prefix / "complete").touch()
    return prefix / "bin" / name


if __name__ == "__main__":
    print(*map(program, sys.argv[1:]), sep="\n")
