"""Giving a release the kernel modules that it lacks, and having each chip's driver loaded."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from abupdate.build.boot import kernel
from abupdate.build.boot.drivers import Drivers, bus_of
from abupdate.build.compliance import inventory
from abupdate.build.mkosi import module_requests as requests
from abupdate.build.project import findings
from abupdate.build.project.findings import Finding
from abupdate.errors import Code, Error, printable
from abupdate.host import cache, modules
from abupdate.host.modules.packages import Kernel
from abupdate.host.modules.source import Chip
from abupdate.pi.config import Line
from abupdate.pi.fdt import Node
from abupdate.process import output, run
from abupdate.tree import scan

SOURCES = "usr/lib/abupdate/modules"  # a folder for each vendor's
LOAD_FILE = "usr/lib/modules-load.d/abupdate-config-txt.conf"

_OWN_KERNEL = "Use a kernel that has it, with the profile own-kernel."


class Supplier(Drivers):
    """`outputs` is mkosi's output folder, or None if no module can be compiled for this kernel."""

    def __init__(self, tree: Path, outputs: Path | None) -> None:
        super().__init__(kernel.folder(tree))
        self._tree, self._outputs = tree, outputs

    def add_named(self) -> None:
        """Those of the project's list that the kernel lacks, and those of its vendors' sources."""
        lacking, sources = kernel.lacking_modules(self._tree, self._folder), self._sources()
        if not self._outputs and sources:
            raise Error(
                f"/{SOURCES} has no effect: 'abupdate build' compiles modules only for Debian's kernels",
                hint="Compile them with your kernel, or in a script mkosi.build against its headers.",
                code=Code.BAD_PROJECT,
            )
        if self._outputs and (lacking or sources):
            with self._exchange(sorted(lacking), [], sources) as answers:
                findings.report(
                    [
                        Finding(f"{lacking[name]}: {answer['refusal']}", _OWN_KERNEL)
                        for name, answer in zip(sorted(lacking), answers, strict=True)
                        if "refusal" in answer
                    ]
                )
        if (self._tree / SOURCES).exists():
            shutil.rmtree(self._tree / SOURCES)

    def check(self, devices: Sequence[tuple[Line, Node]]) -> list[Finding]:
        lacking = [(line, node) for line, node in devices if self._outputs and not self.serve(node)]
        found, failed = [], set()
        if chips := sorted({_chip(node) for _, node in lacking}):
            with self._exchange([], chips, []) as answers:
                for line, node in lacking:
                    answer = answers[chips.index(_chip(node))]
                    if "module" not in answer:
                        found.append(_no_driver(line, node, answer.get("refusal")))
                        failed.add(node)
                    elif not self.serve(node):
                        self.adopt(answer["module"], node)
        super().check([(line, node) for line, node in devices if node not in failed])
        if self.unannounced:
            (path := self._tree / LOAD_FILE).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{name}\n" for name in sorted(self.unannounced)))
        return list(dict.fromkeys(found))

    def _sources(self) -> list[Path]:
        sources = sorted((self._tree / SOURCES).glob("*"))
        for path in sources:
            is_named_well = re.fullmatch(r"[A-Za-z0-9][\w.+-]*", path.name, re.A)
            has_makefile = any((path / name).is_file() for name in ("Kbuild", "Makefile"))
            if path.is_symlink() or not (is_named_well and has_makefile):
                raise Error(
                    printable(f"/{SOURCES}/{path.name} is not the source of a module"),
                    hint="Give each a folder with a Kbuild or a Makefile, named in letters, digits and '-'.",
                    code=Code.BAD_PROJECT,
                )
        return sources

    @contextmanager
    def _exchange(
        self, names: Sequence[str], chips: Sequence[Chip], sources: Sequence[Path]
    ) -> Iterator[list[dict[str, str]]]:
        """Installs what has been compiled. Gives the answer for each name, or each chip."""
        assert self._outputs
        (folder := requests.folder_in(self._outputs)).mkdir()
        for source in sources:
            shutil.copytree(source, folder / requests.SOURCES / source.name, symlinks=True)
        requests.ask(folder, debian := _debian_kernel(self._tree), names, chips)
        if (result := folder / requests.IN_TREE).exists():
            self._install_in_tree(result, debian)
        for source in sources:
            self._install_vendors(folder / requests.VENDORS / source.name, source)
        run("depmod", "--basedir", self._tree, self._folder.name)
        self.read()
        yield json.loads((result / modules.ANSWERS).read_bytes()) if result.exists() else []
        shutil.rmtree(folder)

    def _install(self, result: Path, place: Path) -> list[Path]:
        for module in result.glob(f"{modules.MODULES}/*.ko"):
            place.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(module, place / module.name)
        return sorted(place.glob("*.ko"))

    def _install_in_tree(self, result: Path, debian: Kernel) -> None:
        if files := self._install(result, self._folder / "extra" / debian.source_package):
            self._note(debian.source_package, debian.version, files, Source="linux", Architecture="all")
            (notice := self._tree / "usr/share/doc" / debian.source_package).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(result / modules.NOTICE, notice / "copyright")

    def _install_vendors(self, result: Path, source: Path) -> None:
        """depmod prefers what is in updates/, so a vendor's driver can replace Debian's."""
        if not (files := self._install(result, self._folder / "updates" / source.name)):
            raise Error(
                f"/{SOURCES}/{source.name} gives no module",
                hint="Add a file Kbuild with a line such as: obj-m := NAME.o",
                code=Code.BAD_PROJECT,
            )
        versions, licences = (
            sorted(set(output("modinfo", "--field", name, *files).splitlines()))
            for name in ("version", "license")
        )
        version = versions[0] if len(versions) == 1 else cache.key(source)
        about = self._note(source.name, version, files, License=", ".join(licences))
        for path in inventory.notices_among(source.iterdir()):
            shutil.copyfile(path, about / path.name)

    def _note(self, name: str, version: str, files: Sequence[Path], **more: str) -> Path:
        """For the SBOM."""
        fields = {"Package": name, "Version": version, **more}
        fields["Description"] = f"compiled kernel modules: {', '.join(file.stem for file in files)}"
        fields["Path"] = f"/{files[0].parent.relative_to(self._tree)}"
        (folder := self._tree / inventory.COMPILED / name).mkdir(parents=True, exist_ok=True)
        (folder / "control").write_text("".join(f"{key}: {value}\n" for key, value in fields.items()))
        return folder


def _chip(node: Node) -> Chip:
    return Chip(tuple(node.strings("compatible")), bus_of(node))


def _no_driver(line: Line, node: Node, refusal: str | None) -> Finding:
    start = printable(
        f"{line.file}, line {line.number}: the kernel has no driver for {node.string('compatible')}"
    )
    if refusal:
        return Finding(f"{start}, and {refusal}", _OWN_KERNEL)
    hint = f"Check the name, or put the driver's source into /{SOURCES}/NAME/. "
    return Finding(
        f"{start}, nor has its source", f"{hint}A node that needs no driver needs no 'compatible'."
    )


def _debian_kernel(tree: Path) -> Kernel:
    release, packages = kernel.folder(tree).name, scan.packages(tree)
    if not (version := packages.get(f"linux-image-{release}")):
        raise Error(
            f"no module can be compiled for the kernel {release}, which is not from Debian's package",
            hint="To replace Debian's, add the profile own-kernel.",
            code=Code.BAD_PROJECT,
        )
    return Kernel(release, version)
