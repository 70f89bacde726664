"""Debian's servers in a project: their keys, their optional units and their logs."""

import json
from pathlib import Path

import pytest

from abupdate.build.project import public_files
from abupdate.host import cache
from abupdate.vm import prepare_disk
from trees import put

TLS_KEY, HOST_KEY = "/etc/ssl/private/ssl-cert-snakeoil.key", "/etc/dropbear/dropbear_ed25519_host_key"
PROJECT = {
    "mkosi.conf": "[Content]\nPackages=dropbear,mosquitto,nginx-light,postgresql\n",
    "mkosi.extra/etc/default/dropbear": "DROPBEAR_PORT=2222\n",  # OpenSSH has port 22
}
# What makes a release like those in the field, which have the packages' keys and an optional unit.
AS_IN_THE_FIELD = {
    f"mkosi.extra/{public_files.FILE}": f"{TLS_KEY}\n/etc/dropbear/*_host_key\n",
    "mkosi.extra/usr/lib/systemd/system-preset/50-wal.preset": "enable pg_receivewal@.service\n",
}
LOGS = ["/var/log/nginx/access.log", "/var/log/mosquitto/mosquitto.log"]


def sql(device, query):
    """Over TLS."""
    login = ["runuser", "-u", "postgres", "--", "psql", "-XAtc"]
    device.run(*login, "ALTER ROLE postgres PASSWORD 'test'")
    return device.run(*login, query, "host=127.0.0.1 sslmode=require password=test").output.strip()


@pytest.mark.full
@pytest.mark.minutes(14)
def test_servers_get_their_own_keys_only_their_usual_units_and_bounded_logs(
    machines, cli, tmp_path, key_file
):
    def build(*options):
        command = ["build", "--json", f"--key={key_file}", *options]
        made = json.loads(cli(*command, cwd=tmp_path).stdout)
        return {name: tmp_path / made[name] for name in ("bundle", "raw_image", "tree") if made.get(name)}

    for name, text in (PROJECT | AS_IN_THE_FIELD).items():
        put(tmp_path, name, text)
    with cache.locked("tests-build"):
        first = build("--version=1")
        for name in AS_IN_THE_FIELD:
            Path(tmp_path, name).unlink()
        second = build("--version=2", "--no-image")
        etc = second["tree"] / "etc"
        assert not [*etc.glob("dropbear/*key*"), *etc.glob("ssl/*/*snakeoil*"), *etc.glob("systemd/**/pg_*")]

    device = machines(prepare_disk(first["raw_image"], tmp_path / "card.img"))
    device.boot()
    device.wait_until("[ -d /var/lib/postgresql/*/main/pg_replslot/pg_receivewal_service ]")
    shared = device.run("sha256sum", TLS_KEY, HOST_KEY).output.splitlines()
    device.run("systemctl", "restart", "postgresql")
    assert sql(device, "SELECT count(*) FROM pg_replication_slots") == "1"

    device.abupdate("apply", device.url(second["bundle"]))
    device.reboot()
    device.expect_release("2")
    assert device.run("systemctl", "is-system-running", "--wait", check=False).output == "running\n"
    own = device.run("sha256sum", TLS_KEY, HOST_KEY).output.splitlines()
    assert not set(own) & set(shared)
    offered = device.run("ssh-keyscan", "-T120", "-p2222", "-ted25519", "127.0.0.1").output.split()[-1]
    assert offered in device.run("dropbearkey", "-y", "-f", HOST_KEY).output
    assert device.run("stat", "--format=%U %G %a", TLS_KEY).output == "root ssl-cert 640\n"
    assert sql(device, "SELECT count(*) FROM pg_replication_slots") == "0"
    assert not device.run("systemctl", "list-units", "--plain", "--no-legend", "pg_*").output
    device.run("systemctl", "restart", "abupdate-package-keys.service")
    assert device.run("sha256sum", TLS_KEY, HOST_KEY).output.splitlines() == own

    device.run("systemctl", "is-active", "logrotate.timer")
    for _ in range(2):  # within a day, so only their size can be the cause
        device.run("truncate", "--size=11M", *LOGS)
        device.run("systemctl", "start", "logrotate.service")
        device.run("busybox", "wget", "-qO-", "http://127.0.0.1/")
        device.wait_until(f"[ -s {LOGS[0]} ] && [ -e {LOGS[1]} ]")  # both servers write to new files
        assert max(map(int, device.run("stat", "--format=%s", *LOGS).output.split())) < 10_000
    device.run("ls", *(f"{log}.2.gz" for log in LOGS))
