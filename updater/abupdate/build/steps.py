"""The steps that mkosi's scripts run: python3 -m abupdate.build.steps STEP."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from abupdate import progress, typed
from abupdate.build import devkey, image, modules, pack
from abupdate.errors import Error, explain
from abupdate.host import uboot
from abupdate.process import run
from abupdate.release import keys
from abupdate.release.manifest import Manifest

# Where mkosi.finalize gathers what belongs on the firmware partition, in the output folder.
_FIRMWARE = "firmware"


def trust() -> None:
    """Has a tree that trusts no key trust the development key. That is the case under plain mkosi."""
    tree = Path(os.environ["BUILDROOT"])
    if not keys.trusted_by(tree):
        key = devkey.ensure(Path(os.environ["SRCDIR"]))
        (tree / keys.TRUSTED_FOLDER).mkdir(parents=True, exist_ok=True)
        (tree / keys.TRUSTED_FOLDER / "development.pub").write_bytes(keys.public_pem(key))


def trim() -> None:
    tree = Path(os.environ["BUILDROOT"])
    for folder in tree.glob("usr/lib/modules/*"):
        for path in modules.unwanted(tree, folder):
            path.unlink()
        run("find", folder, "-type", "d", "-empty", "-delete")
        run("depmod", "--basedir", tree, folder.name)


def package() -> None:
    """Makes the bundle and the image from the finished tree."""
    project, output = Path(os.environ["SRCDIR"]), Path(os.environ["OUTPUTDIR"])
    tree = output / "tree"
    name, version = os.environ["IMAGE_ID"], os.environ["IMAGE_VERSION"]
    release = image.fit_for_mkfs(tree, pack.describe(tree, version=version, compatible=name))

    signers = [devkey.ensure(project)] if (project / devkey.PATH).exists() else []
    signers = [key for key in signers if keys.public_of(key) in keys.trusted_by(tree)]
    blocks = project / "mkosi.cache/blocks"
    blocks.mkdir(parents=True, exist_ok=True)
    progress.say("‣  Making the bundle")
    pack.write_bundle(tree, release, output / f"{name}_{version}.abu", signers, cache=blocks)
    if os.environ.get("ABUPDATE_IMAGE") != "0":
        progress.say("‣  Making the image")
        _image(output / f"{name}_{version}.img", tree, release, output / _FIRMWARE)
    shutil.rmtree(output / _FIRMWARE)
    if signers:
        devkey.warn()


def _sizes() -> image.Sizes:
    sizes = {}
    for variable, value in os.environ.items():
        if variable.startswith("ABUPDATE_SIZE_"):
            try:
                sizes[variable.removeprefix("ABUPDATE_SIZE_").lower()] = typed.size(value)
            except ValueError as error:
                raise Error(f"{variable} must be {error}") from None
    return image.Sizes.of(sizes)


def _image(path: Path, tree: Path, release: Manifest, firmware: Path) -> None:
    loader = firmware / "u-boot.bin"
    loader.write_bytes(uboot.unattended(loader.read_bytes()))
    systemd_boot = tree / "usr/lib/systemd/boot/efi/systemd-bootaa64.efi"
    image.make_image(
        path,
        tree,
        release,
        firmware=firmware,
        boot_loader=systemd_boot,
        sizes=_sizes(),
        strategy=os.environ.get("ABUPDATE_STRATEGY", "snapshot"),
    )
    commands = [
        ["bmaptool", "create", "-o", f"{path}.bmap", str(path)],
        ["zstd", "--quiet", "--force", "-T0", str(path)],
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda command: run(*command), commands))


if __name__ == "__main__":
    try:
        {"trust": trust, "trim": trim, "package": package}[sys.argv[1]]()
    except (Error, OSError) as failure:
        sys.exit(f"abupdate: {explain(failure)}. {explain(failure).hint}")
