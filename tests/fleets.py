"""Devices that exist only as their reports."""

import hashlib
import json
import os
import time
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from abupdate.release import channel, report
from abupdate.signing import keys, ssh

HOUR, DAY = 3600, 86400
SERIAL = 1000
WHY = "busybox[{}]: httpd: can't change directory to '/usr/share/helo': No such file or directory"
# Would do harm as markup, as a formula, or on a terminal.
NASTY = [
    "</script><img src=x onerror=document.title='run'><!--",
    '=HYPERLINK("http://127.0.0.1")',
    'a;=1+1;"@SUM(1)',
    "\x1b[2J\x9b\r\n\u202egnp.exe",
    '"} 1\n$data \\ $script',
    "__proto__",
]


def release_id(version):
    return hashlib.sha256(version.encode()).hexdigest()


def release(version):
    return report.Release(version, release_id(version)[: report.ID_DIGITS])


def fallen_from(version, pid=452, reason="the health check hello failed; failed units: hello.service"):
    log = [
        "[   30.1] systemd[1]: Started hello.service.",
        f"[   31.0] {WHY.format(pid)}",
        "[   31.1] systemd[1]: hello.service: Failed with result 'exit-code'.",
    ]
    id = release(version).id
    return {"fallback": report.Fallback(version, id, reason, log), "rejected": [id]}


class Reporter:
    def __init__(self, folder, device_id, *, card=0):
        self.key = Ed25519PrivateKey.from_private_bytes(
            hashlib.sha256(f"{device_id} {card}".encode()).digest()
        )
        self.public, self.device_id = keys.public_of(self.key), device_id
        self.fingerprint = ssh.fingerprint(self.public)
        self.path = folder / report.name_for(self.public)
        self.report = report.Report(
            device_id=device_id,
            hostname=device_id,
            board="Raspberry Pi 4 Model B Rev 1.4",
            hardware=release(device_id).id,
            compatible="box",
            channel="stable",
            abupdate="0.3.0",
            running=release("1"),
            default=release("1"),
            health="passed",
            serial=SERIAL,
            free={"system": 50, "data": 80},
        )

    def send(self, ago=0, *, on=None, **facts):
        """The counter rises with every call. `on` is a release that it has committed."""
        facts |= {"running": release(on), "default": release(on)} if on else {}
        self.report = replace(self.report, **{"counter": self.report.counter + 1, **facts})
        return self.write(report.encode(self.report, self.key), ago)

    def write(self, data, ago=0):
        self.path.write_bytes(data)
        os.utime(self.path, (time.time() - ago,) * 2)
        return self

    @property
    def record(self):
        return {"device_id": self.device_id, "card": "c", "ssh_host_key": ssh.public_line(self.public)}


def ledger(path, reporters):
    path.write_text("".join(json.dumps(reporter.record) + "\n" for reporter in reporters))
    return path


def publish(folder, key, shares, *, ago=0, serial=SERIAL):
    """A share of None is that of a withdrawn release."""
    releases = [
        channel.Release(name, release_id(name), "x.abu", 1, rollout=share or 0, withdrawn=share is None)
        for name, share in shares.items()
    ]
    folder.mkdir(exist_ok=True)
    (path := folder / "stable.index").write_bytes(
        channel.encode(channel.Index("stable", "box", serial, releases), [key])
    )
    os.utime(path, (time.time() - ago,) * 2)
    return folder


def nasty(folder):
    """A device for each of those texts, which it has wherever a report can."""
    for text in NASTY:
        names = ["hostname", "board", "channel", "compatible", "abupdate", "waiting", "error"]
        Reporter(folder, text).send(
            on=text,
            fallback=report.Fallback(text + "2", "0", text, [text]),
            problems=[text],
            fields={text: text},
            free={text: 0},
            **dict.fromkeys(names, text),
        )


def environment(work, base=os.environ):
    """With a cache of its own."""
    return {**base, "XDG_CACHE_HOME": str(work / "cache")}
