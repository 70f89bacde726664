"""`abupdate push --release`: installing the newest build on a device, and waiting for its trial."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from abupdate import log, progress
from abupdate.build.project import builds, devkey
from abupdate.errors import Code, Error, printable
from abupdate.progress import format_size
from abupdate.release.bundle import open_bundle
from abupdate.remote import ssh
from abupdate.remote.ssh import Ssh
from abupdate.signing import keys, signers

_ON_DEVICE = "/var/tmp/abupdate-push.abu"
_TRIAL = 1800  # seconds, with the boot of the old release after a failure


def newest(project: Path, pattern: str) -> Path:
    if not (built := list(project.glob(f"mkosi.output/{pattern}"))):
        raise Error(
            f"there is no mkosi.output/{pattern}", hint="Run 'sudo abupdate build'.", code=Code.NOT_FOUND
        )
    return max(built, key=lambda path: path.stat().st_mtime_ns)


def _find(project: Path, release_id: str) -> Path | None:
    for folder in (builds.FOLDER, "mkosi.output", "shipped"):
        for path in (project / folder).glob("*.abu"):
            with log.ignoring(f"reading {path}"), open_bundle(str(path), None) as bundle:
                if bundle.header.id == release_id and not bundle.header.base:
                    return path
    return None


@contextmanager
def _smallest(project: Path, new: Path, base_id: str, key: str | None) -> Iterator[Path]:
    from abupdate.build import gate
    from abupdate.encode.writer import write_delta

    own = key or (project / devkey.PATH if (project / devkey.PATH).exists() else None)
    signer = signers.load(own) if own else None
    with open_bundle(str(new), None) as bundle:
        can_sign = signer and (key or keys.public_of(signer) in bundle.signers)
    if not (signer and can_sign and (old := _find(project, base_id))):
        why = "the device's release is not in this project" if can_sign else "a delta would need --key"
        progress.warn(f"sending the whole bundle, since {why}")
        yield new
        return
    gate.check_delta_signers(new, [signer])
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_delta(old, new, delta := Path(folder, "delta.abu"), [signer])
        yield delta


def install(project: Path, device: Ssh, key: str | None) -> dict[str, Any]:
    """Returns the result in JSON. It raises if the device falls back."""
    with open_bundle(str(new := newest(project, "*.abu")), None) as bundle:
        version, release_id = bundle.header.version, bundle.header.id

    def running(status: dict[str, Any]) -> str:
        """The ID. Two builds may have one version, and the first of the committed releases is the default."""
        same = (item for item in status["releases"] if item["version"] == status["running"])
        return str(next(item["id"] for item in same if item["state"] in ("trial", "committed")))

    if (base_id := running(device.abupdate("status"))) == release_id:
        return {"result": "nothing-to-do", "version": version, "sent": 0}
    with _smallest(project, new, base_id, key) as file, file.open("rb") as content:
        progress.say(f"Sending release {version}: {format_size(size := file.stat().st_size)}")
        apply = shlex.join(["abupdate", "apply", "--json", "--retry", _ON_DEVICE])
        result = device.run(f"trap 'rm -f {_ON_DEVICE}' EXIT; cat >{_ON_DEVICE} && {apply}", stdin=content)
    if result.returncode:
        raise device.failure(result.stdout, result.stderr)
    progress.say("Rebooting, and waiting for the trial")
    # With AutoCommit=no, a healthy trial stays open, and the commit is left to whoever it was meant for.
    waits = "[ -e /run/abupdate/healthy ] && ((++seen > 200))"
    device.wait_until(f"{{ {ssh.IS_SETTLED}; }} || {{ {waits}; }}", _TRIAL, after=device.reboot())
    if (
        (status := device.abupdate("status"))["trial"]
        and status["health"] == "passed"
        and not status["trial"]["armed"]
    ):
        return {"result": "healthy", "version": version, "sent": size}
    if running(status) == release_id:
        return {"result": "done", "version": version, "sent": size}
    fallback = status["fallback"] or {"reason": "its trial has not started", "log": []}
    for line in fallback["log"]:
        progress.say(printable(line))
    raise Error(
        f"release {version} has fallen back: {fallback['reason']}",
        hint=f"The device runs {status['running']} again.",
        code=Code.UNHEALTHY,
    )
