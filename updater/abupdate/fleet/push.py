"""The device's end of `abupdate push`. Each side sends one line of JSON in turn, over SSH."""

import json
from typing import TextIO

from abupdate.device import attach
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error
from abupdate.process import run
from abupdate.service import pushed

_UNIT_FOLDERS = ("/systemd/system/", "/systemd/system.conf")


def receive(boot: ThisBoot, requests: TextIO, answers: TextIO) -> None:
    with attach.running(boot, write=False) as device:
        running, tree = device.running, device.tree(device.running)
        if not device.config.allow_push:
            hint = "Build it with the development key, or with AllowPush=yes. Or use 'push --release'."
            raise Error(f"release {running.version} does not allow pushes", hint=hint, code=Code.NOT_ALLOWED)
        if not running.committed:  # its checks would judge other files than its own
            raise Error(
                f"release {running.version} is on trial",
                hint="Wait for its verdict.",
                code=Code.TRIAL_RUNNING,
            )
    print(json.dumps({"version": running.version, "id": running.id}), file=answers, flush=True)
    if not (line := requests.readline()).endswith("\n"):
        return
    request = json.loads(line)
    touched = pushed.lay_over(boot, tree, request["files"])
    if any(folder in path for path in touched for folder in _UNIT_FOLDERS):
        run("systemctl", "daemon-reload")
    for verb, units in (("restart", request["restart"]), ("reload-or-restart", request["reload"])):
        if units:
            run("systemctl", verb, "--", *units)
    print(json.dumps({"touched": touched}), file=answers, flush=True)
