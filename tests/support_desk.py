"""Whoever supports the devices: their key, their SSH host, and the command with which they ask."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import hosts
from abupdate.signing import keys
from trees import put

DOCS = Path(__file__).parents[1] / "docs/requests.md"


class Desk:
    def __init__(self, work, site):
        self.work, self.site, self.reports = work, site, work / "store/reports"
        self.key, self.ledger = work / "support.key", put(work, "ledger", "")
        self.reports.mkdir(parents=True)
        self.files = {"usr/lib/abupdate/request-keys/support.pub": keys.public_pem(keys.generate(self.key))}
        self.routes = f"location /reports/ {{ root {work}/store; dav_methods PUT; client_max_body_size 2m; }}"
        self.routes += f"location /updates/ {{ alias {site.folder}/; }}"
        self.environment = None

    def enrol(self, record):
        self.ledger.write_text(self.ledger.read_text() + json.dumps(record) + "\n")

    def options(self):
        return ["--to", self.site.folder, "--reports", self.reports, "--ledger", self.ledger]

    def start(self, *arguments, key=None):
        command = [
            sys.executable,
            "-m",
            "abupdate",
            "request",
            *arguments,
            *self.options(),
            "--key",
            key or self.key,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(command, cwd=self.work, text=True, env=self.environment, **pipes)

    def ask(self, *arguments, status=0, key=None):
        return finish(self.start(*arguments, key=key), status)

    @contextmanager
    def ssh_host(self, device_keys):
        """With the lines of the docs, for a user that this machine has. Gives its port."""
        [lines] = re.findall(r"(?s)```\n(Match User tunnel\n.*?)```", DOCS.read_text())
        with tempfile.NamedTemporaryFile("w", dir="/var/tmp") as file:  # that user has to reach it
            print(*device_keys, sep="\n", file=file, flush=True)
            os.chmod(file.name, 0o644)
            lines = lines.replace("User tunnel", "User sync").replace("/etc/ssh/device_keys", file.name)
            with hosts.sshd(self.work / "ssh", lines) as (url, _):
                yield int(url.rpartition(":")[2])


def finish(command, status=0):
    output, errors = command.communicate(timeout=900)
    assert (command.returncode, "Traceback" in errors) == (status, False), errors
    return output + errors
