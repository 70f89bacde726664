"""The part of ci/demo that plays in QEMU."""

import shlex
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from abupdate.errors import Error
from abupdate.host import cache
from abupdate.progress import format_size
from abupdate.vm import Machine, prepare_disk


def step(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(device: Machine, *command: str) -> None:
    print(f"device# {shlex.join(command)}", flush=True)
    reply = device.run(*command)
    print(textwrap.indent(reply.errors + reply.output, "    "), end="", flush=True)


def written(device: Machine) -> int:
    return int(device.shell("sync; cat /sys/block/vda/stat").output.split()[6]) * 512


def apply(device: Machine, bundle: Path) -> None:
    url = device.url(bundle)
    fetched, before, start = device.server.bytes_sent, written(device), time.monotonic()
    show(device, "abupdate", "apply", url)
    took, fetched = time.monotonic() - start, device.server.bytes_sent - fetched
    print(
        f"That took {took:.0f} s in QEMU, fetched {format_size(fetched)} "
        f"of {format_size(bundle.stat().st_size)},"
    )
    print(f"and wrote {format_size(written(device) - before)} to the card.")


def story(device: Machine, output: Path) -> None:
    step("Release 1 boots (a boot takes about a minute in QEMU)")
    device.boot()
    device.expect_release("1")
    show(device, "abupdate", "status")

    step("abupdate apply installs release 2")
    apply(device, output / "appliance_2.abu")
    show(device, "abupdate", "status")

    step("Release 2 boots on trial, passes its health check and is committed")
    device.reboot()
    device.expect_release("2")
    show(device, "abupdate", "status")
    show(device, "busybox", "wget", "-qO-", "http://127.0.0.1:8080/")
    show(device, "df", "--si", "--output=size,used", "/")

    step("Release 3, whose service is broken, is applied")
    apply(device, output / "appliance_3.abu")

    step("Release 3 boots on trial and fails its health check; the device falls back by itself")
    device.reboot()
    status = device.expect_release("2")
    show(device, "abupdate", "status")
    if [rejected["version"] for rejected in status["rejected"]] != ["3"]:
        raise Error("release 3 was not rejected")

    step("Done. Flash this with Raspberry Pi Imager or bmaptool, and update it with the bundles beside it:")
    print(output / "appliance-development_1.img.zst")


def main() -> None:
    output = Path(sys.argv[1])
    work = Path(tempfile.mkdtemp(dir=cache.folder("demo")))
    card = work / "card.img"
    try:
        with Machine(prepare_disk(output / "appliance-development_1.img", card), work) as device:
            story(device, output)
    finally:
        # The console's log stays.
        for path in work.glob("card.*"):
            path.unlink()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("demo: interrupted")
    except Error as error:
        sys.exit(f"demo: {error}\n{error.hint}")
