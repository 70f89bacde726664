"""A small device on a loop device: real partitions and filesystems, and the initrd's own scripts.

Only the choice of the entry is played here, from what systemd-boot documents. The vm tier has the real one.
"""

import hashlib
import mmap
import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from abupdate import process
from abupdate.boot import variables
from abupdate.build.image import disk_image
from abupdate.device.lifecycle import trial
from abupdate.device.lifecycle.rollback import unstage
from abupdate.device.record.this_boot import ThisBoot
from abupdate.disk import mounts, table
from abupdate.encode import pack
from abupdate.encode.writer import write_delta
from abupdate.service import operations, supervisor, timer
from abupdate.service.access import Access
from abupdate.service.policy import Request
from abupdate.signing import keys
from abupdate.sources.source import Goal
from played import PlayedSystemd
from trees import ACL, CAPABILITY, built_picture, noise, picture, put

CHECKOUT = Path(__file__).parent.parent
SCRIPTS = CHECKOUT / "mkosi.images/initrd/scripts"
SIZES = disk_image.Sizes.of({"firmware": 36 << 20, "esp": 260 << 20, "system": 1024 << 20, "data": 256 << 20})


def sh(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert not (check and result.returncode), (command, result.stderr)
    return result


def script(name, *arguments, check=True):
    environment = {**os.environ, "PATH": f"{CHECKOUT}/tests/bin:{os.environ['PATH']}"}
    return sh("busybox", "sh", SCRIPTS / name, *arguments, check=check, env=environment)


def request(*, dry_run=False, download_only=False, **options):
    return Request(Goal.CHECK if dry_run else Goal.DOWNLOAD if download_only else Goal.INSTALL, **options)


def fill(path, spare):
    with path.open("wb") as file, suppress(OSError):
        while True:
            os.posix_fallocate(file.fileno(), path.stat().st_size, 1 << 20)
    os.truncate(path, max(0, path.stat().st_size - spare))
    sh("sync", "-f", path)


@contextmanager
def in_memory(folder):
    """For a small card. On a disk, its flushes and its deletion take more time than its use."""
    folder.mkdir(exist_ok=True)
    sh("mount", "-t", "tmpfs", "tmpfs", folder)
    try:
        yield folder
    finally:
        sh("umount", "--lazy", folder)  # the kernel may not yet have detached the loop device


def make_tree(tree, number, key, more=None):
    """Release `number`, with every kind of entry. Many change their kind or attributes with the number."""
    odd = number % 2
    put(tree, "usr/lib/modules/6.1/vmlinuz", noise(f"kernel {number // 3}", 300_000))
    put(tree, "usr/lib/modules/6.1/initrd", noise(f"initrd {number // 2}", 50_000))
    put(tree, "usr/lib/systemd/systemd", "#!/bin/sh\n", 0o755)
    put(tree, f"{keys.TRUSTED_FOLDER}/maker.pub", keys.public_pem(key))
    put(tree, "usr/lib/kernel/cmdline", f"quiet release={number}\n")
    put(tree, "etc/machine-id", "")
    put(tree, "etc/shipped.conf", f"from {number}")
    put(
        tree,
        "usr/large",
        noise("large", 1_500_000) + b"%9d" % number + bytes(1 << 20) + noise("tail", 70_000),
    )
    put(tree, f"usr/share/{number}/moved", noise("moved", 40_000))
    put(tree, os.fsdecode(b"usr/odd \xff\n name"), "")
    for folder in ("var", "home", "root", "tmp", "dev"):
        (tree / folder).mkdir()
    (tree / "tmp").chmod(0o1777)

    # A further subvolume, which every fourth release has as a plain folder, and one nested in it.
    put(tree, "opt/app/version", str(number))
    put(tree, "opt/app/plugins/same", noise("plugin", 9000))
    put(tree, "usr/lib/abupdate/subvolumes", "/opt/app\n" * bool(number % 4) + "/opt/app/plugins\n" * odd)

    ping = put(tree, "usr/bin/ping", "ping")
    os.chown(ping, number, 1000 + number)
    ping.chmod(0o6755)
    os.setxattr(ping, "security.capability", CAPABILITY)
    marked = put(tree, "usr/bin/marked", "marked")
    os.setxattr(marked, f"user.{odd}", b"\0\xff")
    os.setxattr(tree, "user.top", b"%d" % number)
    os.link(marked, tree / "usr/bin/twin") if odd else put(tree, "usr/bin/twin", "marked")
    put(tree, f"usr/shared/new{number}", "made in a folder with a default ACL")
    os.setxattr(tree / "usr/shared", "system.posix_acl_default", ACL)
    os.setxattr(tree / "usr/shared", "system.posix_acl_access", ACL)
    (tree / "usr/shifting").symlink_to("/etc") if odd else put(tree, "usr/shifting/passwd", "inside")
    (tree / "usr/link").symlink_to(f"share/{number}")
    os.chown(tree / "usr/link", 7, number, follow_symlinks=False)
    os.mkfifo(tree / "dev/fifo")
    os.mknod(tree / "dev/socket", 0o140600)
    if number > 1:  # an image cannot hold these two
        os.mknod(tree / "dev/node", 0o020666 if odd else 0o060660, os.makedev(200, 70_000 + number))
    for name, content in (more or {}).items():
        put(tree, name, content)
    for path in [tree, *tree.rglob("*")]:
        os.utime(path, ns=(0, 10**18 + (number * 1001 if path.name == "ping" else 0)), follow_symlinks=False)
    return tree


class Releases:
    """Trees and bundles, made when they are first asked for."""

    def __init__(self, folder, key, more=lambda number: {}):
        self.folder, self.key, self.more = folder, key, more
        self.config_txt, self.card = "", Card

    def tree(self, number):
        tree = self.folder / str(number)
        if not tree.exists():
            make_tree(tree, number, self.key, self.more(number))
            if number == 1:
                disk_image.fit_for_mkfs(tree, pack.describe(tree, version="1", compatible="box"))
        return tree

    def bundle(self, number):
        path = self.folder / f"{number}.abu"
        if not path.exists():
            release = pack.describe(self.tree(number), version=str(number), compatible="box")
            pack.write_bundle(self.tree(number), release, path, [self.key])
        return path

    def delta(self, old, new):
        """In a folder of its own, so that the full bundle is not at hand."""
        path = self.folder / f"deltas/{old}-{new}.abu"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_delta(self.bundle(old), self.bundle(new), path, [self.key])
        return path

    def image(self, path, strategy):
        firmware = put(self.folder, "firmware/config.txt", self.config_txt).parent
        release = pack.describe(self.tree(1), version="1", compatible="box")
        disk_image.make_image(
            built := self.folder / "card.img",
            self.tree(1),
            release,
            firmware=firmware,
            boot_loader=firmware / "config.txt",
            sizes=SIZES,
            strategy=strategy,
        )
        sh("mv", built, path)  # perhaps into memory
        return path


class Card:
    def __init__(self, path, releases, work=None):
        self.path, self.releases = path, releases
        self.work = work or path.with_suffix(".mounts")
        self.run, self.root = self.work / "run", self.work / "root"
        self.this_boot = ThisBoot(self.run, self.root)
        self.systems = [name for name in table.read(path) if name.startswith("system")]
        self.loop, self.systemd = None, PlayedSystemd(self)

    # The boot partition, from outside.

    def fat(self, tool, *arguments, check=True, **options):
        esp = (self.loop and f"{self.loop}p2") or f"{self.path}@@{table.read(self.path)['esp'].offset}"
        return sh(tool, "-i", esp, *arguments, check=check, **options).stdout

    def put_on_esp(self, name, data):
        self.fat("mcopy", "-D", "o", "-", f"::/{name}", input=data)

    def entries(self):
        """Each entry's fields, in systemd-boot's order."""
        found = []
        for name in self.fat("mdir", "-b", "::/loader/entries").decode().split():
            entry = {"name": name.rpartition("/")[2]}
            for line in self.fat("mtype", name, check=False).decode(errors="replace").splitlines():
                key, _, value = line.partition(" ")
                entry |= (
                    dict(w.split("=", 1) for w in value.split() if "=" in w)
                    if key == "options"
                    else {key: value}
                )
            if "linux" in entry:
                found.append(entry)
        return sorted(found, key=lambda entry: (entry.get("sort-key", "~"), -int(entry.get("version", 0))))

    def one_shot(self):
        return variables.one_shot(self.fat("mtype", "::/ubootefi.var", check=False))

    def upcoming(self):
        entries, one_shot = self.entries(), self.one_shot()
        return next((entry for entry in entries if entry["name"] == one_shot), entries[0])

    # Power.

    def plug_in(self):
        if not self.loop:
            self.loop = sh("losetup", "--find", "--show", "--partscan", self.path).stdout.decode().strip()
            # The kernel detaches it once this descriptor is closed, so a killed test leaves nothing.
            self._holder = os.open(self.loop, os.O_RDONLY)
            sh("losetup", "--detach", self.loop)
            sh("partx", "--update", self.loop)
        return f"/sys/block/{Path(self.loop).name}"

    def esp_uuid(self):
        return sh("partx", "-rgo", "UUID", "--nr", 2, self.path).stdout.decode().strip().upper()

    def power_off(self):
        if os.path.ismount(self.work):
            sh("umount", "--recursive", self.work)
        if self.loop:
            os.close(self._holder)
            self.loop = None

    def start(self, *, consume=True):
        """Does what the boot loader and the initrd do. Returns the entry."""
        self.power_off()
        self.systemd.next_run, self.systemd.rebooting = None, False
        disk = self.plug_in()
        entry = self.upcoming() if consume else self.entries()[0]
        if consume and self.one_shot():
            self.put_on_esp(
                "ubootefi.var", variables.with_one_shot(self.fat("mtype", "::/ubootefi.var"), None)
            )
        self.work.mkdir(exist_ok=True)
        sh("mount", "-t", "tmpfs", "tmpfs", self.work)
        self.root.mkdir()
        install, on_trial = entry["abupdate.install"], entry["abupdate.trial"]
        script("find-disk", self.esp_uuid(), self.run, disk)
        script("mount-state", self.run, install, on_trial)
        script("mount-root", self.run, entry["abupdate.partition"], install, self.root)
        self.booted = entry["abupdate.partition"]
        answer = self.count_boot(entry)
        if answer and self.demote(install):
            if answer == b"reject":
                put(self.run, "state/initrd-failure", f"{install} too many boots, for the second time")
            return Card.start(self, consume=consume)
        script("mount-data", self.run, install, on_trial, self.root)
        script("restore-identity", self.run, self.root)
        script("open-runtime", self.run, check=False)
        self.copy_identity()
        return entry

    def copy_identity(self):
        sh(CHECKOUT / "mkosi.extra/usr/lib/abupdate/copy-identity", self.run, check=False)

    def count_boot(self, entry):
        arguments = (entry[f"abupdate.{name}"] for name in ("install", "trial", "id"))
        return script("count-boot", self.run, *arguments).stdout.strip()

    def demote(self, install):
        """On a copy of the entries, since the host may lack vfat."""
        self.fat("mcopy", "-s", "::/loader/entries", self.work)
        if script("demote", self.work / "entries", install, check=False).returncode:
            return False
        name = f"entries/abupdate-{install}.conf"
        self.put_on_esp(f"loader/{name}", (self.work / name).read_bytes())
        return True

    def boot(self, **options):
        """Returns the number of the release that came up."""
        self.start(**options)
        return self.settle()

    def settle(self):
        """The supervisor's part of a boot. A trial stays in its health checks, and any other passes them."""
        _, self.verdict = supervisor.start(self.access("supervisor"))
        on_trial = self.this_boot.resets_on_failure
        if not on_trial and self.entries()[0]["abupdate.install"] == str(self.this_boot.number):
            supervisor.conclude(self.access("supervisor"), None)
        return int(self.this_boot.version)

    def fit_disk(self):
        sh(CHECKOUT / "mkosi.extra/usr/lib/abupdate/fit-disk", self.run)

    # The verbs.

    def access(self, caller="command"):
        access = Access(self.this_boot, caller)
        access.systemd = self.systemd
        return access

    def device(self, *, write=True):
        return self.access().locked("test") if write else self.access().reading()

    def apply(self, release, **options):
        source = self.releases.bundle(release) if isinstance(release, int) else release
        return operations.apply(self.access(), str(source), request(**options)).result.value

    def configure(self, **settings):
        put(self.root, "etc/abupdate/abupdate.conf", "".join(f"{n}={v}\n" for n, v in settings.items()))

    def follow(self, **options):
        """As `apply` without a source; with `dry_run`, as `check`."""
        return operations.follow(self.access(), request(**options))

    def run_timer(self):
        """Returns whether it has asked for the reboot."""
        self.systemd.rebooting = False
        timer.run(self.access("timer"))
        return self.systemd.rebooting

    def commit(self):
        """As when the health checks pass."""
        with self.device() as device:
            trial.mark_healthy(device)
        return operations.commit(self.access()).result.value

    def fail(self, log=("the last line",)):
        with self.device() as device:
            trial.fail(device, "a check failed", list(log), final=True)

    def rollback(self, version=None, **options):
        return operations.rollback(self.access(), version, **options).result.value

    def activate(self):
        return operations.activate(self.access())

    def unstage(self):
        with self.access().changing("test") as device:
            unstage(device, "it was withdrawn")

    def factory_reset(self, **options):
        return operations.factory_reset(self.access(), lambda: None, **options).result.value

    def repair(self, source):
        return operations.repair(self.access(), str(source)).result.value

    def status(self):
        return operations.status(self.access())

    def history(self):
        return [(item["version"], item["event"]) for item in operations.history(self.access())["history"]]

    def states(self):
        return {release["version"]: release["state"] for release in self.status()["releases"]}

    def update(self, number):
        assert self.apply(number) == "reboot-needed"
        assert self.boot() == number
        assert self.commit() == "done"

    # Looking at the disk.

    @contextmanager
    def top_of(self, partition):
        """A system partition's top level."""
        device = (self.run / "partitions" / partition).resolve()
        if (
            partition == self.booted
            or f"[{device}]".encode() in sh("btrfs", "device", "stats", self.run / "system").stdout
        ):
            yield self.run / "system"
        else:
            with mounts.mounted(device, self.work / "look", "ro,rescue=nologreplay") as mount:
                yield mount

    def expect_whole(self, entries=None, *, roots=True):
        """Every entry has its kernel, its initrd and read-only subvolumes identical to the built tree."""
        for entry in entries or self.entries():
            tree = self.releases.tree(int(entry["title"].split()[1]))
            for key, name in (("linux", "vmlinuz"), ("initrd", "initrd")):
                [built] = tree.glob(f"usr/lib/modules/*/{name}")
                assert self.fat("mtype", f"::{entry[key]}") == built.read_bytes()
            if roots:
                with self.top_of(entry["abupdate.partition"]) as top:
                    _expect_root(top / "releases" / entry["abupdate.install"] / "root", tree)

    def expect_tidy(self):
        """Nothing is on the disk that no entry needs, but for the release that a seed was made from."""
        entries = self.entries()
        for partition in {entry["abupdate.partition"] for entry in entries}:
            with self.top_of(partition) as top:
                assert os.listdir(top) == ["releases"]
                assert len(os.listdir(top / "releases")) <= (len(entries) if partition == "system" else 2)
                assert not sh("btrfs", "subvolume", "list", "-d", top).stdout
        assert len(self.fat("mdir", "-b", "::/loader/entries").split()) == len(entries)
        files = set(self.fat("mdir", "-b", "::/abupdate").decode().split())
        assert files == {f"::{entry[key]}" for entry in entries for key in ("linux", "initrd")}
        sh("fsck.fat", "-n", f"{self.loop}p2")

    def digest(self, *partitions):
        """The hash of whole partitions, as the image file has them."""
        hasher = hashlib.sha256()
        with self.path.open("rb") as file:
            for part in map(table.read(self.path).get, partitions):
                for offset in range(part.offset, part.offset + part.size, 1 << 22):
                    if os.lseek(file.fileno(), offset, os.SEEK_DATA) < offset + (1 << 22):
                        hasher.update(os.pread(file.fileno(), 1 << 22, offset))
        return hasher.hexdigest()

    def rot(self, content, partition=None):
        """Damages the one block of the disk that starts with `content`, while the power is off."""
        self.power_off()
        part = table.read(self.path)[partition or self.booted]
        with self.path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as disk:
            at = disk.find(content[:64], part.offset, part.offset + part.size)
            assert at > 0
            disk[at] ^= 1

    @contextmanager
    def system(self):
        """The system partition, writable."""
        mount = self.run / "system"
        sh("mount", "-o", "remount,rw", mount)
        yield mount
        sh("sync", "-f", mount)
        sh("mount", "-o", "remount,ro", mount)


def _expect_root(root, tree):
    assert picture(root) == built_picture(tree)
    names = [name for file in tree.glob("usr/lib/abupdate/subvolumes") for name in file.read_text().split()]
    declared = {root, *(Path(f"{root}{name}") for name in names)}
    assert {path for path in [root, *root.rglob("*")] if path.lstat().st_ino == 256} == declared
    for subvolume in declared:
        assert sh("btrfs", "property", "get", "-ts", subvolume, "ro").stdout == b"ro=true\n"


def enter_private_mounts():
    assert os.geteuid() == 0, "the disk tier needs root: run 'sudo ci/test disk'"
    mounts.make_private()
    process.lower_priority = lambda: None  # it would last, and starve all later tests beside a build
