"""A release's kernel, whether it is Debian's or a maker's own: where it lies, and which modules it needs."""

import gzip
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from abupdate import parsing
from abupdate.errors import Code, Error

KEEP_FILE = "usr/lib/abupdate/keep-modules"

# A driver for anything on these stays, since it can be plugged in or wired to the header. MHI is for modems.
_PLUGGABLE = {"usb", "sdio", "i2c", "spi", "hid", "mhi"}
# Makers of other systems on a chip, as device trees name them.
_OTHER_CHIPS = re.compile(
    r"C(allwinner|amlogic|apm|cavium|fsl|hisilicon|marvell|mediatek|nvidia|qcom|renesas|rockchip|socionext|xlnx),"
)
# The insides of servers, PCs and other hypervisors. The PCIe cards that people do fit to a CM4 stay.
_OTHER_MACHINES = re.compile(
    r"""kernel/(
        drivers/(acpi|atm|cxl|firewire|hv|hwtracing|infiniband|message|nvdimm|perf|ufs|xen)/
      | drivers/gpu/drm/(amd|arm|ast|etnaviv|hisilicon|hyperv|i915|lima|nouveau)/
      | drivers/gpu/drm/(panfrost|panthor|qxl|radeon|vmwgfx|xe)/
      | drivers/media/pci/
      | drivers/net/(fddi|hyperv|vmxnet3|xen-netback)/
      | drivers/net/ethernet/(?!adi|aquantia|asix|broadcom/(genet|tg3)|cadence|davicom
                               |intel/(e1000|igb|igc)|micr|realtek|wiznet)
      | drivers/scsi/(?!device_handler)[^/]+/
      | sound/(firewire|pci|soc/sof)/
      | fs/(gfs2|ocfs2)/
    )""",
    re.VERBOSE,
)
# Not those of TV receivers, which USB drivers load without naming them as a dependency.
_LIBRARIES = re.compile(r"kernel/(drivers/(?!media/(tuners|dvb-frontends))|sound/)")


def folder(tree: Path) -> Path:
    """That of its modules, which also holds the kernel itself."""
    kernels = sorted(tree.glob("usr/lib/modules/*/vmlinuz"))
    if len(kernels) != 1:
        raise Error(
            f"a release needs one kernel, and this has {len(kernels)}",
            hint="To replace Debian's, add the profile own-kernel.",
            code=Code.BAD_PROJECT,
        )
    return kernels[0].parent


def device_trees(tree: Path) -> Path:
    """The folder that holds broadcom/, and overlays/ if the kernel has any."""
    modules = folder(tree)
    return modules / "dtb" if (modules / "dtb").is_dir() else tree / f"usr/lib/linux-image-{modules.name}"


def unpack(tree: Path) -> None:
    """Raspberry Pi packs its kernel with gzip, which only its firmware undoes."""
    file = folder(tree) / "vmlinuz"
    if (data := file.read_bytes()).startswith(b"\x1f\x8b"):
        file.write_bytes(data := gzip.decompress(data))
    if not data.startswith(b"MZ"):
        raise Error(
            f"the kernel {file.parent.name} is no EFI program",
            hint="Build it with CONFIG_EFI=y.",
            code=Code.BAD_PROJECT,
        )


def module_name(path: str) -> str:
    return path.rpartition("/")[2].partition(".ko")[0].replace("-", "_")


def _rows(path: Path) -> Iterator[list[str]]:
    return (line.split() for line in path.read_text().splitlines() if line and line[0] != "#")


def _is_foreign(path: str, aliases: list[str]) -> bool:
    buses = {alias.partition(":")[0] for alias in aliases}
    if buses & _PLUGGABLE or not path.startswith("kernel/"):  # the others are the project's own
        return False
    chips = [_OTHER_CHIPS.search(alias) for alias in aliases if alias.startswith("of:")]
    return bool(_OTHER_MACHINES.match(path) or (chips and all(chips) and "pci" not in buses))


def _listed(tree: Path) -> Iterator[tuple[str, str, str]]:
    """Each module of the project's list: its name in lower case, its place there, and its spelling."""
    file = tree / KEEP_FILE
    for number, line in parsing.lines(file.read_bytes() if file.is_file() else b"", f"/{KEEP_FILE}"):
        for word in line.replace(",", " ").split():
            yield module_name(word.strip("\"'").lower()), f"/{KEEP_FILE}, line {number}", word


def lacking_modules(tree: Path, modules: Path) -> dict[str, str]:
    """Those of the project's list that the kernel does not have, each with its place in the list."""
    rows = (row for name in ("dep", "builtin") for row in _rows(modules / f"modules.{name}"))
    known = {module_name(path).lower() for path, *_ in rows}
    return {name: place for name, place, _ in _listed(tree) if name not in known}


def _wanted(tree: Path, modules: Path) -> set[str]:
    lacking = lacking_modules(tree, modules)
    for name, place, word in _listed(tree):
        if name in lacking:
            raise Error(
                f"{place}: the kernel has no module {word[:60]!r}",
                hint="Write one name on each line, as modprobe takes it.",
                code=Code.BAD_PROJECT,
            )
    return {name for name, *_ in _listed(tree)}


def unwanted_modules(tree: Path, modules: Path, used: Iterable[str] = ()) -> list[Path]:
    """Those for hardware that no Pi has. Each would cost bytes in every kernel update.

    It goes by what depmod has written in the folder `modules`. Those in `used` stay.
    """
    paths, needs, aliases = {}, {}, defaultdict(list)
    for path, *others in _rows(modules / "modules.dep"):
        paths[module_name(path)], needs[module_name(path)] = path.rstrip(":"), set(map(module_name, others))
    for _, name, *others in _rows(modules / "modules.softdep"):
        needs.get(module_name(name), set()).update(paths.keys() & map(module_name, others))
    for _, *alias, name in _rows(modules / "modules.alias"):
        aliases[name].append(" ".join(alias))

    foreign = {name for name, path in paths.items() if _is_foreign(path, aliases[name])}
    # The libraries of those drivers go with them, unless something else needs them.
    helpers = {other for name in foreign for other in needs[name] if not aliases[other]}
    foreign |= {name for name in helpers if _LIBRARIES.match(paths[name])}

    wanted = _wanted(tree, modules) | {name.lower() for name in used}
    kept = {name for name in paths if name not in foreign or name.lower() in wanted}
    while more := {other for name in kept for other in needs[name]} - kept:
        kept |= more
    return [modules / path for name, path in paths.items() if name not in kept]
