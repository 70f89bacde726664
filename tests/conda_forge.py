"""Programs that Debian lacks, from conda-forge. Run this module with their names to fetch them."""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from abupdate.host import cache


async def _install(name, prefix, downloads):
    import rattler  # only ci/test's own Python has it

    records = await rattler.solve(
        ["conda-forge"],
        [name],
        gateway=rattler.Gateway(cache_dir=cache.folder("conda", "indexes")),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)


def program(name):
    """The tool tree has no conda client, so a test finds only what ci/test has fetched before."""
    prefix = cache.folder("conda") / name
    with cache.locked("conda"):
        if not (prefix / "complete").exists():
            print(f"Fetching {name} from conda-forge (once)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=prefix.parent) as downloads:
                asyncio.run(_install(name, prefix, Path(downloads)))
            (prefix / "complete").touch()
    return prefix / "bin" / name


if __name__ == "__main__":
    print(*map(program, sys.argv[1:]), sep="\n")
