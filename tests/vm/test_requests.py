"""The maker reaches a device that accepts no connection: its logs, its token and a shell."""

import json
import socket
import tarfile
import tempfile
from pathlib import Path

import pytest

from abupdate.vm import Machine, prepare_disk
from abupdate.vm.machine import SERVER
from sites import Site, counting_relay
from support_desk import Desk, finish
from trees import put
from vm import maker
from vm.maker import run

ALLOWED = "support logs\nsupport shell\nsupport secret app/token hello\n"
# It logs the token, and has a wrong one fail.
CHECK = """#!/bin/sh
token=$(cat /run/abupdate/state/app/token)
echo "trying $token"
[ "$token" != the-wrong-token ]
"""


@pytest.mark.full
@pytest.mark.minutes(10)
def test_logs_a_token_and_a_shell_take_one_command_each():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        work, environment = Path(folder), maker.install(Path(folder))[0]
        site, project = Site(work / "site", None, None), work / "app"
        desk = Desk(work / "desk", site)

        def abupdate(*arguments):
            return json.loads(run("abupdate", *arguments, "--json", cwd=project, env=environment))

        run("abupdate", "init", project, env=environment)
        settings = (
            f"Channel=http://{SERVER}/updates/stable\nReportTo=http://{SERVER}/reports\nCheckInterval=30s\n"
        )
        files = {**desk.files, "usr/lib/abupdate/requests": ALLOWED, "etc/abupdate/abupdate.conf": settings}
        for name, content in files.items():
            put(project, f"mkosi.extra/{name}", content)
        put(project, "mkosi.extra/usr/lib/abupdate/health.d/token", CHECK, 0o755)
        built = maker.build(project, environment, "1", "--profile=requests")
        abupdate("publish", built["bundle"], "--to", site.folder, "--channel", "stable")
        card = prepare_disk(project / built["raw_image"], work / "card.img")
        record = abupdate(
            "provision",
            "--disk",
            card,
            "--id=shop-117",
            f"--file=app/token={put(work, 'old', 'the-old-token')}",
        )
        desk.enrol(record)

        # A guest reaches one port, so its first bytes say which server it means.
        with (
            site.serve(desk.routes),
            desk.ssh_host([record["ssh_host_key"]]) as ssh_port,
            counting_relay(
                lambda client: ssh_port if client.recv(4, socket.MSG_PEEK) == b"SSH-" else site.port
            ) as (port, _),
            Machine(card, work / "machine") as device,
        ):
            device.port = port
            device.boot()

            def ask(*arguments, status=0):
                command = desk.start("shop-117", *arguments, "--wait=10min")
                device.link.wait("the answer", lambda: command.poll() is not None)
                return finish(command, status)

            ask("logs")
            with tarfile.open(desk.work / "shop-117.tar.gz") as archive:
                journal = archive.extractfile("support/journal.txt").read().decode()
            assert (
                "Started hello.service" in journal
                and "(secret)" in journal
                and "the-old-token" not in journal
            )

            started = device.run("readlink", link := "/run/systemd/units/invocation:hello.service").output
            ask("secret", f"--file=app/token={put(work, 'new', 'the-new-token')}")
            assert device.run("readlink", link).output != started
            [copy] = (path.read_bytes() for path in site.folder.glob("*.req"))
            said = ask("secret", f"--file=app/token={put(work, 'bad', 'the-wrong-token')}", status=1)
            assert "the old secrets are back, since the health check token failed" in said
            next(site.folder.glob("*.req")).write_bytes(copy)
            device.run("systemctl", "start", "abupdate-auto")

            ssh = desk.work / "ssh"
            device.run(
                "sh",
                "-c",
                'echo "$0" >/run/abupdate/state/root.authorized_keys',
                (ssh / "user.pub").read_text(),
            )
            options = [
                f"--tunnel=sync@{SERVER}:80",
                f"--tunnel-key={ssh}/host.pub",
                f"--via=root@127.0.0.1:{ssh_port}",
            ]
            command = "--command=cat /run/abupdate/state/app/token; abupdate status; abupdate history"
            said = ask("shell", *options, f"--ssh-config={ssh}/ssh_config", command)
            assert "the-new-token" in said and f"open to {SERVER}" in said
            assert said.count("secret, by the key") == 2
            device.run("systemctl", "stop", "abupdate-tunnel")
            assert (device.status()["tunnel"], device.status()["health"]) == (None, "passed")
