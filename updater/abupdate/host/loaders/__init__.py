"""The two programs of the boot chain that abupdate compiles: U-Boot, and the one that asks for tryboot."""

import shutil
from pathlib import Path

from abupdate import progress
from abupdate.host import cache, tools
from abupdate.host.logged import run_logged

PI, VIRT = "rpi_arm64", "qemu_arm64"  # U-Boot's names for its configurations

_HERE = Path(__file__).parent


def ensure(target: str, apt_sources: Path | None = None) -> Path:
    """A folder with u-boot.bin and tryboot.efi, compiled now if the cache lacks them."""
    compilers = tools.tree_of((_HERE / "packages.txt").read_text().split(), apt_sources)
    sources = sorted(path for path in _HERE.iterdir() if path.is_file() and path.suffix != ".py")
    folder = cache.folder("loaders") / cache.key(target, compilers.tree.name, *sources)
    with cache.locked(f"loaders-{target}"):
        if not folder.exists():
            progress.say(f"Compiling U-Boot for {target}; this takes a minute or two, and is cached")
            shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
            command = compilers.command("bash", _HERE / "compile.sh", target, draft)
            log = cache.folder("logs") / f"u-boot-{target}.log"
            run_logged("compiling U-Boot", command, log, environment=tools.environment())
            draft.rename(folder)
    return folder
