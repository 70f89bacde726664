"""abupdate's side: the real command line, on a card that is mounted as the initrd mounts it."""

import compileall
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import abupdate
from abupdate.build.image import disk_image
from abupdate.device.record.config import Config
from abupdate.device.record.data import Data
from abupdate.device.record.this_boot import RUNTIME
from abupdate.disk import initrd, mounts, table
from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.host import cache
from abupdate.process import run
from abupdate.release.manifest import Manifest
from abupdate.signing import keys
from abupdate.tree import scan
from abupdate.vm.server import FileServer
from benchmark import meter
from benchmark.meter import Figures

CHECKOUT = Path(__file__).parents[2]


class Updater:
    """The updater, compiled and started as in an image, and a key to sign with."""

    def __init__(self, work: Path, key: Path) -> None:
        self.key, self._work = key, work
        shutil.copytree(Path(abupdate.__file__).parent, work / "site/abupdate", dirs_exist_ok=True)
        compileall.compile_dir(work / "site", quiet=1)
        launcher = (CHECKOUT / "mkosi.extra/usr/bin/abupdate").read_text()
        self.program = work / "abupdate"
        self.program.write_text(
            launcher.replace("import sys\n", f"import sys; sys.path.append({str(work / 'site')!r})\n")
        )
        self.program.chmod(0o755)
        # It would take this machine's /run and EFI variables for a device's.
        mounts.make_private()
        for folder in (RUNTIME.parent, Path("/sys/firmware")):
            run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", folder)
        # No systemd runs here, to start the unit that checks the boot files at the shutdown.
        run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/usr/local/sbin")
        Path("/usr/local/sbin/systemctl").symlink_to("/usr/bin/true")

    def bundle(self, tree: Path, version: str, path: Path) -> Manifest:
        release = disk_image.fit_for_mkfs(tree, pack.describe(tree, version=version, compatible="bench"))
        pack.write_bundle(tree, release, path, [keys.load_private(self.key)], cache=cache.folder("blocks"))
        return release

    def flash(self, tree: Path, release: Manifest, card: Path) -> None:
        firmware = self._work / "firmware"
        firmware.mkdir(exist_ok=True)
        (firmware / "loader").touch()
        system = max(
            disk_image.Sizes().system, 40_000 * len(release.entries)
        )  # mkfs sets 32 KiB aside for each
        disk_image.make_image(
            card,
            tree,
            release,
            firmware=firmware,
            boot_loader=firmware / "loader",
            sizes=disk_image.Sizes.of({"data": 3 << 30, "system": system}),
            strategy="snapshot",
        )

    def apply(self, card: Path, bundle: Path, expected: Manifest | None) -> Figures:
        """From a web server, onto a copy of the card. Afterwards, the staged tree is read and compared."""
        with meter.copy_of(card) as copy, booted(copy) as partitions, FileServer() as server:
            url = f"http://127.0.0.1:{server.server_port}{server.offer(bundle)}"
            before = {name: meter.traffic(device) for name, device in partitions.items()}
            cpu = meter.cpu_of_children()
            seconds, memory = meter.timed(self.program, "apply", url)
            seconds += sum(
                meter.timed("sync", "-f", RUNTIME / name)[0] for name in ("system", "state", "data")
            )
            cpu = meter.cpu_of_children() - cpu
            read, written = (
                {
                    name: meter.traffic(device)[side] - before[name][side]
                    for name, device in partitions.items()
                }
                for side in (0, 1)
            )
            staged = RUNTIME / "system" / initrd.RELEASES / "2" / initrd.TREE
            if expected and scan.scan(staged) != expected.entries:
                raise Error("the staged release is not the new tree")
        return {
            "download": server.bytes_sent,
            "requests": server.requests,
            "written_boot": written.pop("esp"),
            "written": sum(written.values()),
            "read_boot": read.pop("esp"),
            "read": sum(read.values()),
            "seconds": seconds,
            "cpu": cpu,
            "memory": memory,
        }

    def extract(self, bundle: Path, base: Path | None) -> Figures:
        target, options = self._work / "extracted", ["--base", str(base)] if base else []
        seconds, memory = meter.timed(
            self.program, "extract", bundle, target, "--trust", f"{self.key}.pub", *options
        )
        shutil.rmtree(target)
        return {"seconds": seconds, "memory": memory}

    def status(self, card: Path) -> Figures:
        """The medians of runs that take turns with a Python that does nothing."""
        commands = {"status": [str(self.program), "status"], "python": ["/usr/bin/python3", "-I", "-c", ""]}
        times: dict[str, list[float]] = {name: [] for name in commands}
        with meter.copy_of(card) as copy, booted(copy):
            for _ in range(41):
                for name, command in commands.items():
                    start = time.perf_counter()
                    run(*command)
                    times[name].append(time.perf_counter() - start)
        return {name: statistics.median(values) for name, values in times.items()}


@contextmanager
def booted(card: Path) -> Iterator[dict[str, Path]]:
    """Has the card's first release run, as far as the updater can tell. Gives the partitions."""
    with ExitStack() as stack:
        backing = stack.enter_context(card.open("r+b"))
        partitions = stack.enter_context(mounts.loop(backing.fileno(), table.read(card)))
        RUNTIME.mkdir(exist_ok=True)
        stack.enter_context(mounts.memory(RUNTIME))
        for folder in ("partitions", "root"):
            (RUNTIME / folder).mkdir()
        for name, device in partitions.items():
            (RUNTIME / "partitions" / name).symlink_to(device)
        scripts = CHECKOUT / "mkosi.images/initrd/scripts"
        run("sh", scripts / "mount-state", RUNTIME, "1", "0")
        run("sh", scripts / "mount-root", RUNTIME, "system", "1", RUNTIME / "root")
        data = stack.enter_context(mounts.mounted(partitions["data"], RUNTIME / "data", "noatime"))
        Data(data, persistent=True).keep_reserve(Config().download_reserve)
        run("sync", "-f", data)
        yield partitions
