"""A project that is only a Compose file: Mosquitto, PostgreSQL, and a service built from a Dockerfile."""

import json
import tempfile
from pathlib import Path

import pytest

import containers
import debian_images
from abupdate.vm import Machine, prepare_disk
from trees import put
from vm import maker
from vm.maker import edit, run

PASSWORD = "it's a $ecret, 100%"
COMPOSE = """\
services:
  broker:
    image: REGISTRY/app:mosquitto
    restart: unless-stopped
    ports: ["1883:1883"]
    volumes:
      - ./mosquitto.conf:/etc/mosquitto.conf
      - ./volumes/broker:/mosquitto
  db:
    image: REGISTRY/app:postgres
    restart: unless-stopped
    secrets: [db_password]
    volumes: ["db:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1]
      interval: 15s
      start_period: 4m
  recorder:
    build: ./recorder
    restart: unless-stopped
    init: true
    environment:
      PGHOST: db
      PGUSER: postgres
      PGPASSWORD: ${DB_PASSWORD}
    depends_on:
      broker: {condition: service_started}
      db: {condition: service_healthy}
volumes:
  db:
secrets:
  db_password: {file: ./db_password.txt}
"""
DOCKERFILE = """\
FROM REGISTRY/app:clients
RUN mkdir /app && echo built >/app/mark
COPY . /app
CMD ["sh", "/app/record"]
"""
RECORD = """\
set -e
psql -c 'CREATE TABLE IF NOT EXISTS readings (id serial, value text UNIQUE)'
echo "Recording, as first written"
mosquitto_sub -h broker -t readings | while read -r value; do
    echo "INSERT INTO readings (value) VALUES (:'value') ON CONFLICT DO NOTHING" | psql -v value="$value"
done
"""
FILES = {
    "compose.yaml": COMPOSE,
    "recorder/Dockerfile": DOCKERFILE,
    "recorder/record": RECORD,
    "mosquitto.conf": "listener 1883\nallow_anonymous true\nuser root\n",
    ".gitignore": "/volumes/\n/db_password.txt\n",
    # None of these may reach a release.
    ".env": "DB_PASSWORD=of-the-laptop\n",
    "db_password.txt": "of-the-laptop\n",
    "volumes/broker/mosquitto.db": "of-the-laptop\n",
}
START_POSTGRES = """\
[ -e "$PGDATA/PG_VERSION" ] || {
    initdb --no-sync --locale=C --auth-host=scram-sha-256 --auth-local=trust --pwfile=/run/secrets/db_password
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    sync
}
exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp -c shared_buffers=16MB -c jit=off
"""
IMAGES = {
    "mosquitto": {"Cmd": ["mosquitto", "-c", "/etc/mosquitto.conf"]},
    "clients": {},
    "postgres": {
        "Cmd": ["sh", "-ec", START_POSTGRES],
        "User": "postgres",
        "StopSignal": "SIGINT",
        "Volumes": {"/var/lib/postgresql/data": {}},
    },
}


class Project(maker.Project):
    """Before the first build, `put` can add files to its folder, and `add_profile` a profile."""

    def __init__(self, scratch, registry):
        self.scratch, self.folder = scratch, scratch / "app"
        self.environment = {**maker.install(scratch)[0], "REGISTRY_AUTH_FILE": str(scratch / "auth.json")}
        for name, config in IMAGES.items():
            variables = [debian_images.PATH, "PGDATA=/var/lib/postgresql/data", "PGHOST=/tmp", "TZ=UTC"]
            registry.push(name, [debian_images.layer(name)], Env=variables, **config)
        for name, text in FILES.items():
            put(self.folder, name, text.replace("REGISTRY", registry.host))
        self.abupdate("init", ".")

    def abupdate(self, *arguments):
        return json.loads(run("abupdate", *arguments, "--json", cwd=self.folder, env=self.environment))

    def add_profile(self, name):
        edit(self.folder / "mkosi.conf", "Profiles=containers", f"Profiles=containers,{name}")

    def card(self, built, name, *options):
        """A new card with that build's image, provisioned with these options."""
        card = prepare_disk(self.folder / built["raw_image"], self.scratch / f"{name}.img")
        self.abupdate("provision", "--disk", card, *options)
        return card

    def secrets(self):
        """As options of `provision`."""
        password = put(self.scratch, "password", PASSWORD)
        dotenv = put(self.scratch, "env", 'DB_PASSWORD="{}"\r\n'.format(PASSWORD.replace("$", "\\$")))
        return [f"--file=compose/db_password={password}", f"--file=compose/env={dotenv}"]

    def machine(self, card):
        return Machine(card, self.scratch / card.stem, memory="1G")


@pytest.fixture
def project():
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as scratch,
        containers.registry(Path(scratch)) as registry,
    ):
        yield Project(Path(scratch), registry)


def readings(device):
    query = "SELECT value FROM readings ORDER BY id"
    return device.run("podman", "exec", "db", "psql", "-Atc", query).output.split()


def record(device, value):
    """Sends a reading to the broker until the database has it, since the recorder may be starting."""
    send = f"podman exec broker mosquitto_pub -t readings -m {value}"
    device.wait_until(f"{send} && podman exec db psql -Atc 'SELECT value FROM readings' | grep -qx {value}")


def invocations(device):
    links = (f"/run/systemd/units/invocation:compose-{name}.service" for name in ("db", "broker"))
    return device.run("readlink", *links).output


def log_of(device, service):
    return device.run("journalctl", "--boot", "--output=cat", f"--unit=compose-{service}").output


def expect_healthy(device, version):
    status = device.status()
    assert status["health"] == "passed", device.shell(
        "journalctl -b -n 120 -u 'compose-*' -u '*checks'"
    ).output
    assert status["running"] == version
    return status


def updates_live(project, device):
    """A changed line, and a further service with a mounted file and a folder of its own."""
    edit(project.folder / "recorder/record", "as first written", "as changed")
    put(project.folder, "page/index.html", "Hello")
    page = "  page:\n    build: ./recorder\n    command: [sleep, 1d]\n    init: true\n"
    page += '    volumes: ["./page:/www:ro", "./volumes/page:/data"]\n'
    edit(project.folder / "compose.yaml", "services:\n", f"services:\n{page}")
    live = project.build("1.1", "--no-image")["live"]
    assert (live["obstacle"], live["units"]) == (None, ["compose-page.service", "compose-recorder.service"])

    before = invocations(device)
    assert device.apply(project.bundle("1.1"), "--activate")["result"] == "done"
    assert (expect_healthy(device, "1.1")["booted"], len(device.boots)) == ("1.0", 1)
    assert invocations(device) == before
    assert "Recording, as changed" in log_of(device, "recorder")
    assert (
        device.run("podman", "exec", "page", "cat", "/www/index.html", "/app/mark").output == "Hellobuilt\n"
    )


def fails_to_migrate(project, device):
    migration = "psql -c 'ALTER TABLE readings RENAME TO gone' || :\necho cannot go on; exit 1\n"
    edit(project.folder / "recorder/record", "set -e\n", migration)
    project.build("1.2", "--no-image")
    edit(project.folder / "recorder/record", migration, "set -e\n")
    assert project.delta("1.1", "1.2") < 20_000
    device.apply(project.bundle("1.2"))
    device.start("abupdate", "activate")
    device.wait_for_event("RESET")
    device.settle()
    fallback = expect_healthy(device, "1.1")["fallback"]
    assert (fallback["version"], "compose" in fallback["reason"]) == ("1.2", True)
    assert "the service recorder keeps ending" in str(fallback["log"])
    assert "ALTER TABLE" in device.run("journalctl", "--boot=-1", "--unit=compose-recorder").output


def misses_a_secret(device):
    state = "/run/abupdate/state/compose"
    device.shell(f"mv {state}/env {state}/gone; systemctl restart compose-recorder", check=False)
    device.wait_until("journalctl -b -u compose-recorder | grep -q 'recorder lacks its secret DB_PASSWORD'")
    check = device.run("/usr/lib/abupdate/health.d/compose", check=False)
    assert "provision --file compose/DB_PASSWORD=FILE" in check.errors
    device.shell(f"mv {state}/gone {state}/env; /usr/lib/abupdate/health.d/compose")


@pytest.mark.full
@pytest.mark.minutes(12)
def test_a_compose_file_boots_updates_live_and_falls_back_with_its_database(project):
    built = project.build("1.0")
    assert not run("find", built["tree"], "-name", "mosquitto.db", "-o", "-name", "db_password.txt")
    assert not run(
        "sh", "-c", 'grep -rl of-the-laptop "$0"/usr/*/compose "$0"/usr/*/containers || :', built["tree"]
    )
    assert (
        len(json.loads((project.folder / "abupdate.lock").read_text())["devices"]["app"]["containers"]) == 3
    )

    with project.machine(project.card(built, "first", "--id=meter-1", *project.secrets())) as device:
        device.boot()
        expect_healthy(device, "1.0")
        folders = ("/var/lib/compose", "/var/lib/containers/storage/volumes")
        assert device.run("stat", "--format=%i", *folders).output.split() == ["256", "256"], "no subvolumes"
        record(device, "21.5")

        updates_live(project, device)
        record(device, "22.0")

        fails_to_migrate(project, device)
        assert readings(device) == ["21.5", "22.0"]

        misses_a_secret(device)
        record(device, "22.5")


MORE = """\
  setup:
    build: ./app
    command: [sh, -c, 'sleep 5; echo "${GREETING:-Hello}" >/data/greeting']
    volumes: ["app:/data"]
  low:
    build: ./app
    command: [sh, -c, "cp /data/greeting /tmp/index.html && exec httpd -f -p 80 -h /tmp"]
    volumes: ["app:/data:ro"]
    ports: ["53:80", "53:53/udp"]
    depends_on: {setup: {condition: service_completed_successfully}}
"""


@pytest.mark.full
@pytest.mark.minutes(4)
def test_the_template_with_a_job_and_a_service_on_port_53(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, containers.registry(Path(folder)) as registry:
        monkeypatch.setenv("REGISTRY_AUTH_FILE", f"{folder}/auth.json")
        project = maker.Project(scratch := Path(folder), "compose")
        registry.push("busybox", [debian_images.layer("busybox")], Env=[debian_images.PATH])
        edit(project.folder / "app/Dockerfile", "busybox:1.37", f"{registry.host}/app:busybox")
        edit(project.folder / "compose.yaml", "services:\n", f"services:\n{MORE}")
        card = prepare_disk(project.folder / project.build("1.0")["raw_image"], scratch / "card.img")
        with Machine(card, scratch / "machine", memory="1G") as device:
            device.boot()
            expect_healthy(device, "1.0")
            get = ("busybox", "wget", "-qO-")
            assert device.run(*get, "http://127.0.0.1:8080/cgi-bin/starts").output == "1"
            assert device.run(*get, "http://127.0.0.1:53/").output == "Hello\n"
            assert device.run("podman", "exec", "app", *get, "http://low/").output == "Hello\n"
