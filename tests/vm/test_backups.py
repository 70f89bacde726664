"""The Compose project's card dies, and one from the shelf takes its place."""

import pytest

import restic
from abupdate.vm.machine import SERVER
from sites import Site
from trees import put
from vm.maker import edit
from vm.test_compose import expect_healthy, project, readings, record  # noqa: F401 - a fixture

# Each transaction adds to both tables, so a backup from two moments would have them differ.
TABLES = "CREATE TABLE a (n int); CREATE TABLE b (n int)"
WRITE = """DO $$ BEGIN LOOP
    INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); COMMIT; PERFORM pg_sleep(0.1);
END LOOP; END $$"""


def sql(device, statement, *options):
    return device.run("podman", "exec", *options, "db", "psql", "-Atc", statement).output.strip()


@pytest.mark.full
@pytest.mark.minutes(20)
def test_a_new_card_comes_up_with_the_readings_of_the_last_backup(project):  # noqa: F811
    site = Site(project.scratch / "site", None, None)
    project.add_profile("backup")
    settings = f"Channel=http://{SERVER}/stable\nAutomatic=check\nBackupTo=rest:http://{SERVER}/backups\nBackupRateLimit=0\n"
    put(project.folder, "mkosi.extra/etc/abupdate/abupdate.conf", settings)
    unit = "[Service]\nExecStart=sleep 1d\n[Install]\nWantedBy=default.target\n"
    put(project.folder, "mkosi.extra/usr/lib/systemd/system/compose-beside.service", unit)
    built = project.build("1.0")
    project.build("1.0.1", "--no-image")
    edit(project.folder / "recorder/record", "as first written", "as changed")
    project.build("1.1", "--no-image")
    for version, *options in (["1.0"], ["1.0.1", "--required"], ["1.1"]):
        where = ["--to", site.folder, "--channel", "stable"]
        project.abupdate("publish", project.bundle(version), *where, *options)
    secrets = [
        *project.secrets(),
        f"--file=backup-login={put(project.scratch, 'login', 'basic:meter-1:word')}",
    ]

    with (
        restic.server(project.scratch / "backups", {"meter-1": "word"}) as port,
        site.serve(f"location /backups/ {{ client_max_body_size 0; proxy_pass http://127.0.0.1:{port}/; }}"),
    ):
        with project.machine(project.card(built, "first", "--id=meter-1", *secrets)) as device:
            device.port = site.port
            device.boot()
            for version in ("1.0.1", "1.1"):
                assert device.abupdate("apply", "--activate")["version"] == version
            record(device, "21.5")
            sql(device, TABLES)
            sql(device, WRITE, "--detach")
            device.wait_until("podman exec db psql -Atc 'SELECT 1 FROM a LIMIT 1' | grep -q 1")
            assert device.abupdate("backup")["result"] == "done"
            record(device, "lost")
            at_last = int(sql(device, "SELECT count(*) FROM a"))

        with project.machine(project.card(built, "second", "--replace=meter-1", *secrets)) as device:
            device.port = site.port
            device.boot()
            for version in ("1.0", "1.0.1"):
                device.wait_until("abupdate status | grep -q 'waits for a backup'")
                assert device.status()["running"] == version
                units = device.run("systemctl", "list-units", "--state=active,activating").output
                assert "compose-" not in units
                device.wait_for_event("RESET")
                device.settle()
            status = expect_healthy(device, "1.1")
            assert (status["device_id"], readings(device)) == ("meter-1", ["21.5"])
            a, b = (int(sql(device, f"SELECT count(*) FROM {table}")) for table in "ab")
            assert 0 < a == b < at_last
