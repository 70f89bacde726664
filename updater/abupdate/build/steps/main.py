"""The steps that mkosi's scripts run: python3 -m abupdate.build.steps.main STEP."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from abupdate import parsing, progress
from abupdate.build.boot import arguments, boot_set, kernel
from abupdate.build.compliance import inventory, sbom
from abupdate.build.containers import checks as container_checks
from abupdate.build.containers import live as live_containers
from abupdate.build.containers import quadlets, store
from abupdate.build.image import disk_image, shipped
from abupdate.build.project import dates, devkey, findings, inputs, lock
from abupdate.build.project.findings import Finding
from abupdate.build.steps import accounts, bytecode, live, modules, private_keys, strays, systemd
from abupdate.build.steps.packaged import Packaged
from abupdate.device.record import config
from abupdate.encode import pack
from abupdate.errors import Code, Error, explain
from abupdate.process import run
from abupdate.release.manifest import Manifest
from abupdate.signing import keys

# In the output folder: the files of the firmware partition that are no part of the boot set.
_FIRMWARE = "firmware"
_QUADLET = "usr/libexec/podman/quadlet"
_KIT = Path(os.environ.get("ABUPDATE_KIT") or os.environ["SRCDIR"])


@contextmanager
def _locked() -> Iterator[lock.Lock]:
    """`abupdate build` lays the lock into the kit, and takes it from the output. Plain mkosi has none."""
    output, name = Path(os.environ["OUTPUTDIR"]), os.environ["IMAGE_ID"]
    yield (pins := lock.load(output if (output / lock.FILE).exists() else _KIT, name))
    if (_KIT / lock.FILE).exists():
        lock.save(output, name, pins)


def _own_packages() -> list[str]:
    """mkosi gathers the project's .deb files there, with those that its build scripts have made."""
    debs = Path("/repository").glob("*.deb")
    return [run("dpkg-deb", "--field", deb, "Package").stdout.decode().strip() for deb in debs]


def postinst() -> None:
    tree = Path(os.environ["BUILDROOT"])
    systemd.write_presets(tree, Packaged(tree, _own_packages()))


def finalize() -> None:
    tree, own_packages = Path(os.environ["BUILDROOT"]), _own_packages()
    findings.report(list(strays.without_effect(tree, Packaged(tree, own_packages))))
    private_keys.remove_package_keys(tree)
    kernel.unpack(tree)
    outputs = Path(os.environ["OUTPUTDIR"])
    can_compile = "ABUPDATE_KIT" in os.environ and "own-kernel" not in _setting("Profiles")
    drivers = modules.Supplier(tree, outputs if can_compile else None)
    drivers.add_named()
    pi5 = bool({"pi5", "own-kernel"} & set(_setting("Profiles")))
    found = boot_set.assemble(tree, _KIT / "loaders", outputs / _FIRMWARE, pi5=pi5, drivers=drivers)
    _trim(tree, drivers.used)
    found = [*found, *systemd.check_watchdog(tree), *_missing_locales(), *_idle_quadlets(tree)]
    findings.report(found)
    arguments.add(tree, _setting("KernelCommandLine"))
    _note_u_boot(tree)
    if os.environ.get("ABUPDATE_DEVELOPMENT") == "1":
        _allow_pushes(tree / config.RELEASE_FILE)
    with _locked() as pins:
        accounts.pin(tree, pins)
    if "containers" in _setting("Profiles"):  # only now, since the owners inside an image must not be moved
        images = store.install(tree, Path(os.environ["SRCDIR"]), _KIT / "containers")
        _check_quadlets()
        live.add_containers(tree, live_containers.paths(tree, images))
    findings.report(list(live.without_effect(tree, Packaged(tree, own_packages))))
    bytecode.untie_from_dates(tree)
    if "ABUPDATE_KIT" not in os.environ and not keys.trusted_by(tree):
        (tree / keys.TRUSTED_FOLDER).mkdir(parents=True, exist_ok=True)
        (tree / keys.TRUSTED_FOLDER / "development.pub").write_bytes(keys.public_pem(devkey.ensure(_KIT)))
    _check_secrets(tree, own_packages)


def _check_secrets(tree: Path, own_packages: list[str]) -> None:
    strays.remove_repositories(tree)
    findings.report(list(strays.lasting_logins(tree)))
    private_keys.check(tree, own_packages=own_packages)
    sources, packaged = Path(os.environ["SRCDIR"]), Packaged(tree, own_packages)
    findings.report(list(strays.copies_of_ignored(tree, sources, _KIT / inputs.IGNORED, packaged)))


def _note_u_boot(tree: Path) -> None:
    """For the SBOM, as the base's script does for the Pi's firmware."""
    shutil.copyfile(_KIT / "loaders/control", tree / inventory.UNPACKED / "u-boot")
    (notice := tree / "usr/share/doc/u-boot/copyright").parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_KIT / "loaders/copyright", notice)


def _allow_pushes(settings: Path) -> None:
    """In the first line, so that a project's own file can still say no."""
    lines = parsing.all_lines(data := settings.read_bytes(), f"/{config.RELEASE_FILE}")
    if data == (_KIT / "mkosi.extra" / config.RELEASE_FILE).read_bytes():
        lines.remove("AllowPush=no")
    settings.write_text("\n".join(["AllowPush=yes", *lines]))


def _setting(name: str) -> Any:
    return json.loads(Path(os.environ["MKOSI_CONFIG"]).read_text())[name]


def _in_release(*command: str) -> subprocess.CompletedProcess[bytes]:
    return run("mkosi-chroot", *command, environment=os.environ, check=False)


def _missing_locales() -> Iterator[Finding]:
    for name in ("Locale", "LocaleMessages"):
        locale = _setting(name) or "C.UTF-8"
        if locale != "C.UTF-8" and _in_release("env", f"LC_ALL={locale}", "locale").stderr:
            yield Finding(
                f"{name}={locale} has no effect: the release has no such locale",
                "Add the package locales-all, or add locales and run locale-gen in a script.",
            )


def _idle_quadlets(tree: Path) -> Iterator[Finding]:
    yield from container_checks.misplaced(tree)
    if not (tree / _QUADLET).exists() and (found := quadlets.read(tree)):
        yield Finding(
            f"/{found[0].path.relative_to(tree)} has no effect: the release has no Podman",
            "Add Profiles=containers under [Config].",
        )


def _check_quadlets() -> None:
    """On a device, a quadlet with a mistake would simply give no service."""
    if (result := _in_release(f"/{_QUADLET}", "-dryrun")).returncode:
        said = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Error(
            f"Podman cannot read a quadlet: {re.sub(r'^quadlet-generator.*?: ', '', said)}",
            hint="See podman-systemd.unit(5).",
            code=Code.BAD_PROJECT,
        )


def _trim(tree: Path, used: set[str]) -> None:
    for folder in tree.glob("usr/lib/modules/*"):
        for path in kernel.unwanted_modules(tree, folder, used):
            path.unlink()
        run("find", folder, "-type", "d", "-empty", "-delete")
        run("depmod", "--basedir", tree, folder.name)


def package() -> None:
    """Makes the bundle, its SBOM and the image from the finished tree."""
    output = Path(os.environ["OUTPUTDIR"])
    tree, firmware = output / "tree", output / _FIRMWARE
    name, version = os.environ["IMAGE_ID"], os.environ["IMAGE_VERSION"]
    systemd.set_epoch(
        tree, os.environ.get(systemd.DATE_VARIABLE, "")
    )  # only now, since mkosi has reset all times
    release = pack.describe(tree, version=version, compatible=name)
    if after := os.environ.get("ABUPDATE_DATES_AFTER"):
        release, record = dates.assign(tree, release, dates.load(_KIT, name), after=int(after))
        dates.save(output, name, record)
    release = disk_image.fit_for_mkfs(tree, release)
    with_image = os.environ.get("ABUPDATE_IMAGE") != "0"
    with _locked() as pins:
        shipped.check_room(release, disk_image.sizes_as_set(), pins)
        shipped.note_firmware(firmware, pins)
        if with_image:
            shipped.note_image(disk_image.sizes_as_set(), pins)

    signers = [devkey.ensure(_KIT)] if (_KIT / devkey.PATH).exists() else []
    signers = [key for key in signers if keys.public_of(key) in keys.trusted_by(tree)]
    blocks = _KIT / "mkosi.cache/blocks"
    blocks.mkdir(parents=True, exist_ok=True)
    progress.say("‣  Making the bundle")
    with _wherever_it_moves(tree) as source, ThreadPoolExecutor() as pool:
        bundle = output / f"{name}_{version}.abu"
        release_id = pool.submit(
            pack.write_bundle, source, release, bundle, signers, cache=blocks, imaged=with_image
        )
        if with_image:
            progress.say("‣  Making the image")
            _image(output / f"{name}_{version}.img", tree, release, firmware)
    (output / f"{name}_{version}.cdx.json").write_bytes(sbom.describe(tree, release, release_id.result()))
    shutil.rmtree(firmware)
    if signers:
        devkey.warn()


@contextmanager
def _wherever_it_moves(folder: Path) -> Iterator[Path]:
    """Making the image moves the tree, while the bundle is made from it on another core."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _image(path: Path, tree: Path, release: Manifest, firmware: Path) -> None:
    disk_image.make_image_as_set(path, tree, release, firmware)
    run("bmaptool", "create", "-o", f"{path}.bmap", path)
    disk_image.compress(path, Path(f"{path}.zst"))


if __name__ == "__main__":
    try:
        {"postinst": postinst, "finalize": finalize, "package": package}[sys.argv[1]]()
    except (Error, OSError) as failure:
        sys.exit(f"abupdate: {explain(failure)}. {explain(failure).hint}")
