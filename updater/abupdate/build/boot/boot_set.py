"""Assembling a release's boot set: all that runs before the kernel.

In the set's paths and in its config.txt, "-@" stands for the slot, "-a" or "-b".
"""

import re
from collections.abc import Mapping
from pathlib import Path

from abupdate.build.boot import arguments, base_trees, config_txt, effects, hats, kernel
from abupdate.build.boot.config_txt import FOLDER, SLOT
from abupdate.build.boot.drivers import Drivers
from abupdate.build.project.findings import Finding
from abupdate.errors import Code, Error
from abupdate.pi.boards import BOARDS, PiBoard
from abupdate.process import run

PATH = "usr/lib/abupdate/boot-set"
STOCK = "usr/lib/raspi-firmware"
_SYSTEMD_BOOT = "usr/lib/systemd/boot/efi/systemd-bootaa64.efi"
_OVERLAYS = Path(__file__).with_name("overlays")
# These lie at the top of the firmware partition. The EEPROM calls it bootable only if it has the start files.
_AT_THE_TOP = ("bootcode.bin", "copyright.txt", "start.elf", "fixup.dat", "start4.elf", "fixup4.dat")
_NO_CONSOLE = Path(__file__).with_name("disable-serial-console.dtso")
_README = b"The firmware takes a slot's overlays only if this file is here.\n"
_LOADED = re.compile(r"([\w.+-]+\.dtb|overlays/[\w.,+-]+\.dtbo?)", re.A)
_SOURCE = re.compile(r"overlays/([\w.+-]+?)(-overlay)?\.dtso?", re.A)
_RESERVED = re.compile(r"u-boot\.bin|tryboot\.txt|slot-[ab]/.*|(start|fixup)4?-[ab]\.(elf|dat)")

Files = dict[str, bytes]


def assemble(
    tree: Path, loaders: Path, loose: Path, *, pi5: bool, drivers: Drivers | None = None
) -> list[Finding]:
    """Writes the set into the release, and into `loose` what only a flashed image has.

    `loaders` holds u-boot.bin and tryboot.efi. `pi5` says that the kernel can run a Pi 5.
    """
    findings: list[Finding] = []
    given = _project_files(tree, findings)
    project = {name: path.read_bytes() for name, path in given.items()}
    stock = _read(tree / STOCK, "*")
    has_overlays = (kernel.device_trees(tree) / "overlays").is_dir()

    slot = _trees(tree, pi5=pi5, untouched=has_overlays)
    own = config_txt.own_lines(upstream=not any(name.startswith("bcm2710-") for name in slot))
    slot[f"overlays/{_NO_CONSOLE.stem}.dtbo"] = _compile(_NO_CONSOLE)  # it fits any kernel's trees
    slot |= _overlays(tree, has_overlays=has_overlays) | _own_overlays(given, findings)
    slot |= {_spelling(tree, given[name]): data for name, data in project.items() if _LOADED.fullmatch(name)}
    boards = _boards(slot)

    reader = config_txt.Reader(project, findings, has_overlays=has_overlays)
    sources, settings = config_txt.choose_firmware(reader.settings(own), boards, findings)
    texts = {
        "config.txt": config_txt.main_file(settings),
        config_txt.SETTINGS: config_txt.settings_file(own, settings),
    }
    stubs = {setting.line.value.lower() for setting in settings if setting.line.name == "armstub"}
    slot |= {name: project[name] for name in stubs & project.keys()}
    slot["u-boot.bin"] = (loaders / "u-boot.bin").read_bytes()
    firmware = {f"{SLOT}/{name}": data for name, data in slot.items()}
    firmware |= {name: _start_file(stock | project, source) for name, source in sources.items()}
    firmware[config_txt.SETTINGS] = texts[config_txt.SETTINGS].encode()
    main = texts["config.txt"].encode()

    top = {name: stock[name] for name in _AT_THE_TOP if name not in project}
    top |= {
        _spelling(tree, path): project[name]
        for name, path in given.items()
        if name not in reader.used and not _LOADED.fullmatch(name) and not _is_source(name)
    }
    # The owner's file is left out: the model is to judge the project's lines.
    card = {name.lower(): data for name, data in (top | firmware).items() if name != config_txt.OWNERS_FILE}
    findings += effects.unknown_settings(
        settings, [data for name, data in stock.items() if _is_program(name)]
    )
    findings += effects.check(
        card | {"config.txt": main}, texts, settings, boards, drivers or Drivers(kernel.folder(tree))
    )

    if has_overlays:
        arguments.add_those_of_trees(tree, card | {"config.txt": main}, boards)

    programs = {"systemd-boot.efi": tree / _SYSTEMD_BOOT, "tryboot.efi": loaders / "tryboot.efi"}
    _write(tree / PATH, {"config.txt": main})
    _write(tree / PATH / "firmware", firmware)
    _write(
        tree / PATH / "esp/EFI/abupdate" / SLOT, {name: path.read_bytes() for name, path in programs.items()}
    )
    _write(loose, top)
    return findings


def _is_program(name: str) -> bool:
    return name.endswith((".elf", ".bin"))


def _is_source(name: str) -> bool:
    return bool(_SOURCE.fullmatch(name)) or (name.startswith("overlays/") and name.endswith(".dtsi"))


def _read(folder: Path, pattern: str) -> Files:
    return {path.name: path.read_bytes() for path in sorted(folder.glob(pattern)) if path.is_file()}


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    # FAT ignores case, so of two such names the later one stays.
    for name in sorted({name.lower(): name for name in files}.values()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[name])


def _spelling(tree: Path, path: Path) -> str:
    return re.sub("(?i)^overlays/", "overlays/", str(path.relative_to(tree / FOLDER.lstrip("/"))))


def _project_files(tree: Path, findings: list[Finding]) -> dict[str, Path]:
    """By their names in lower case."""
    files: dict[str, Path] = {}
    for path in sorted((tree / FOLDER.lstrip("/")).rglob("*")):
        name = _spelling(tree, path).lower()
        if not path.is_file():
            if path.is_symlink():
                message = f"{FOLDER}/{name} has no effect: the firmware partition cannot hold a link"
                findings.append(Finding(message, "Put a copy there."))
            continue
        if name in files:
            message = f"{FOLDER}/{name} is there in two spellings, which FAT cannot tell apart"
            findings.append(Finding(message, "Remove one of the two."))
        if _RESERVED.fullmatch(name):
            findings.append(Finding(f"{FOLDER}/{name} has no effect: abupdate writes its own", "Remove it."))
            continue
        if name == "cmdline.txt":
            message = f"{FOLDER}/{name} has no effect: the kernel's arguments come from the release"
            findings.append(Finding(message, "Use KernelCommandLine= in mkosi.conf."))
        files[name] = path
    return files


def _trees(tree: Path, *, pi5: bool, untouched: bool) -> Files:
    trees = _read(kernel.device_trees(tree) / "broadcom", "bcm2*-rpi-*.dtb")
    trees = {name: data for name, data in trees.items() if pi5 or not name.startswith("bcm2712")}
    if untouched:
        return trees
    # U-Boot does not know the board in Linux's tree for the D0 stepping. An overlay serves instead.
    return {name: base_trees.adapt(data) for name, data in trees.items() if not name.startswith("bcm2712-d")}


def _boards(slot: Files) -> list[PiBoard]:
    boards = [b for b in BOARDS.values() if slot.keys() & {f"{b.tree}.dtb", f"{b.upstream_tree}.dtb"}]
    if not boards:
        raise Error(
            "the kernel has no device tree for a Raspberry Pi",
            hint="Its package must have them in /usr/lib/linux-image-VERSION/broadcom.",
            code=Code.BAD_PROJECT,
        )
    return boards


def _compile(source: Path | str, *options: str) -> bytes:
    """Takes a file, or the text itself."""
    dtc = ("dtc", "--quiet", *options, "-I", "dts", "-O", "dtb")
    return (run(*dtc, source) if isinstance(source, Path) else run(*dtc, stdin=source.encode())).stdout


def _overlays(tree: Path, *, has_overlays: bool) -> Files:
    if has_overlays:
        folder = kernel.device_trees(tree) / "overlays"
        files = _read(folder, "*.dtbo") | _read(folder, "*.dtb")
    else:
        files = _read(tree / STOCK / "overlays", "*.dtbo")  # Debian's few
        files |= {f"{path.stem}.dtbo": _compile(path) for path in sorted(_OVERLAYS.glob("*.dtso"))}
        files |= {f"{name}.dtbo": _compile(overlay.source()) for name, overlay in hats.overlays().items()}
        files["overlay_map.dtb"] = _compile(_OVERLAYS / "overlay_map.dts")
    return {f"overlays/{name}": data for name, data in {**files, "README": _README}.items()}


def _own_overlays(given: dict[str, Path], findings: list[Finding]) -> Files:
    files = {}
    for name, path in given.items():
        if not (match := _SOURCE.fullmatch(name)):
            continue
        if (compiled := f"overlays/{match[1]}.dtbo") in given:
            message = f"{FOLDER}/{name} has no effect: {FOLDER}/{compiled} is used instead"
            findings.append(Finding(message, "Remove one of the two."))
            continue
        try:
            files[compiled] = _compile(path, "--symbols")
        except Error as error:
            hint = "Correct it. No C preprocessor runs, so write numbers in place of #include and macros."
            findings.append(Finding(f"{FOLDER}/{name} does not compile: {error}", hint))
    return files


def _start_file(files: Files, name: str) -> bytes:
    if (data := files.get(name.lstrip("/").lower())) is None:
        raise Error(
            f"{FOLDER}/config.txt asks for the firmware {name}, and there is none of that name",
            hint=f"Put it into {FOLDER}.",
            code=Code.BAD_PROJECT,
        )
    return data
