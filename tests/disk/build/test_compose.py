"""Compose files, read by Compose's own program, built by Buildah, and handed by systemd to Podman."""

import json
import re
import shutil
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import containers
import debian_images
from abupdate import compose, parsing
from abupdate.build.compose import model
from abupdate.build.compose.release import Translation
from abupdate.build.containers import quadlets, store
from abupdate.build.project.ignored import Ignored
from abupdate.device.userdata import declared
from abupdate.errors import Error
from abupdate.host import binfmt, cache, tools
from abupdate.release import live
from containers import layer, podman
from trees import picture, put
from user_manager import UNITS, UserManager

pytestmark = pytest.mark.xdist_group("containers")

APP = "services:\n  app:\n    image: oci:./image\n"
STATE = "run/abupdate/state/compose"


@pytest.fixture
def project(tmp_path):
    put(tmp_path / "project", ".gitignore", "/.env\n/ignored*\n")
    return tmp_path / "project"


@pytest.fixture
def translate(project, tmp_path):
    """Returns the translation, with the release's `tree`."""

    def run(text, files=None, extras=()):
        for name, content in {"compose.yaml": text, **(files or {})}.items():
            put(project, name, content)
        found = Translation(model.read(tools.tree_of(model.PACKAGES), model.find(project), Ignored(project)))
        for name in ("tree", "built"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
        found.write(tmp_path / "tree", tmp_path / "built", extras)
        found.tree = tmp_path / "tree"
        return found

    return run


def undated(tree):
    return {name: {**facts, "mtime": None} for name, facts in picture(tree).items()}


def everything_in(tree):
    return b"".join(path.read_bytes() for path in tree.rglob("*") if path.is_file())


def created(tree, project, service="app"):
    """What Podman makes of the command that systemd runs. It is only created, since it is for arm64."""
    work, units = tree.parent, tree.parent / "generated"
    containers.oci_folder(project / "image", layer(("file", b"", {})), Entrypoint=["/own"])
    store.install(tree, project, work)
    compose.prepare(tree, service)
    units.mkdir()
    podman(work, 'QUADLET_UNIT_DIRS="$1" /usr/libexec/podman/quadlet "$2"', tree / quadlets.FOLDERS[1], units)
    text = (units / compose.unit_of(service)).read_text()
    text = re.sub("/(run|usr/lib)/compose", rf"{tree}\g<0>", text)
    recorder = put(work, "record", f'#!/bin/sh\nprintf "%s\\0" "$@" >{work}/words\n', 0o755)
    lines = re.findall("(?m)^(?:ExecStart|EnvironmentFile)=.*", text.partition("[Service]")[2])
    unit = "\n".join(["[Service]", "Type=oneshot", *lines]).replace("/usr/bin/podman", str(recorder))
    put(work / "root", f"{UNITS}/record.service", unit)
    with closing(UserManager(SimpleNamespace(root=work / "root", run=work))) as manager:
        manager.systemctl("start", "record")
    words = (work / "words").read_text().split("\0")[1:-1]
    words = [word for word in words if not re.fullmatch("-d|--(cidfile|cgroups|sdnotify)=.*", word)]
    script = f"""
        set -a; . {tree}/run/compose/{service}/unit.env
        podman() {{ command podman --network-config-dir=/run/networks "$@"; }}
        podman network create compose_default >&2
        podman inspect "$(podman create "$@")"
    """
    return json.loads(podman(work, script, *words, stores=[tree / store.STORE]))[0]


EVERY_KEY = r"""
    container_name: web
    command: [say, "", ";", "50% of $$HOME", "a\nb", "it's \"é\" \\", "%n"]
    entrypoint: [/bin/tini, "--"]
    environment: {PLAIN: "a b $$c %h \"d\" \\e", EMPTY: "", NUMBER: 5}
    restart: unless-stopped
    ports: ["8080:80", "127.0.0.1:53:53/udp", "81"]
    expose: [90]
    networks: {default: {aliases: [www]}}
    volumes: ["data:/data", "./app.conf:/etc/app.conf", "/dev:/host/dev:ro"]
    tmpfs: /scratch
    secrets: [token]
    healthcheck: {test: [CMD, check, "a b"], interval: 1m30s, retries: 7}
    devices: ["/dev/null:/dev/meter"]
    cap_add: [NET_ADMIN]
    user: "70:71"
    hostname: box
    dns: 192.0.2.1
    sysctls: [net.ipv4.ip_forward=1]
    stop_signal: SIGINT
    stop_grace_period: 1m
    platform: linux/arm64
    stdin_open: true
    extra_hosts: ["nas:192.0.2.2"]
    logging: {driver: json-file, options: {max-size: 10m}}
    ulimits: {nofile: {soft: 100, hard: 200}}
    labels: {a: b c}
    security_opt: ["no-new-privileges:true"]
volumes: {data: }
secrets: {token: {file: ./token.txt}}
"""


def test_podman_gets_what_the_file_says(translate, project):
    tree = translate(APP + EVERY_KEY, {"app.conf": "setting"}).tree
    put(tree, f"{STATE}/token", "of the device")
    found = created(tree, project)
    config, host = found["Config"], found["HostConfig"]
    assert config["Cmd"] == ["say", "", ";", "50% of $HOME", "a\nb", 'it\'s "é" \\', "%n"]
    assert (found["Name"], config["Entrypoint"]) == ("web", ["/bin/tini", "--"])
    assert {'PLAIN=a b $c %h "d" \\e', "EMPTY=", "NUMBER=5"} <= set(config["Env"])
    assert (config["User"], config["Hostname"], config["OpenStdin"]) == ("70:71", "box", True)
    assert (config["StopSignal"], config["StopTimeout"], config["Labels"]["a"]) == ("SIGINT", 60, "b c")
    health = config["Healthcheck"]
    assert (health["Test"], health["Interval"], health["Retries"]) == (["CMD", "check", "a b"], 90 * 10**9, 7)
    assert host["PortBindings"]["53/udp"] == [{"HostIp": "127.0.0.1", "HostPort": "53"}]
    assert (host["PortBindings"]["80/tcp"][0]["HostPort"], "81/tcp" in host["PortBindings"]) == ("8080", True)
    assert (host["Dns"], host["ExtraHosts"]) == (["192.0.2.1"], ["nas:192.0.2.2"])
    assert {"CAP_NET_ADMIN", "CAP_NET_RAW"} <= set(host["CapAdd"])
    assert (host["Devices"][0]["PathInContainer"], list(host["Tmpfs"])) == ("/dev/meter", ["/scratch"])
    assert "no-new-privileges" in host["SecurityOpt"]
    assert {"app", "www", "box"} <= set(found["NetworkSettings"]["Networks"]["compose_default"]["Aliases"])
    mounts = {mount["Destination"]: mount for mount in found["Mounts"]}
    assert (mounts["/data"]["Name"], mounts["/data"]["RW"]) == ("compose_data", True)
    for target, content in (("/etc/app.conf", "setting"), ("/run/secrets/token", "of the device")):
        assert ((tree / mounts[target]["Source"]).read_text(), mounts[target]["RW"]) == (content, False)


WITH_SECRETS = """
    network_mode: host
    privileged: true
    env_file: [public.env, ignored.env]
    environment: ["URL=db://u:${PASSWORD}@db", "ZONE=${ZONE:-UTC}", LINES, ABSENT, OWN=file]
    command: serve --password=${PASSWORD}
    healthcheck: {test: "check ${PASSWORD}"}
    secrets: [token]
secrets: {token: {file: ./token.txt}}
"""


def test_secrets_stay_out_of_the_release_and_come_from_the_device(translate, project):
    public = {"public.env": "A=public\nB=public\n"}
    of_a_clone = undated(translate(APP + WITH_SECRETS, public).tree)
    files = {
        ".env": "PASSWORD=laptop\nZONE=laptop\nLINES=laptop",
        "ignored.env": "B=laptop",
        "token.txt": "laptop",
    }
    tree = translate(APP + WITH_SECRETS, files).tree
    assert b"laptop" not in everything_in(tree)
    assert undated(tree) == of_a_clone

    with pytest.raises(SystemExit, match=r"the service app lacks its secret token, ignored[.]env, PASSWORD"):
        compose.main(["check"], tree)
    password = """a "b" 'c' $d %e \\f `g`"""
    for name, text in {"PASSWORD": f"{password}\r\n", "env": 'LINES="1\\n2"', "token": "t"}.items():
        put(tree, f"{STATE}/{name}", text)
    put(tree, f"{STATE}/ignored.env", "B=device\r\nOWN=device\r\n".encode("utf-16"))
    found = created(tree, project)
    config = found["Config"]
    expected = {f"URL=db://u:{password}@db", "ZONE=UTC", "LINES=1\n2", "A=public", "B=device", "OWN=file"}
    assert expected <= set(config["Env"]) and "ABSENT" not in str(config["Env"])
    assert config["Cmd"] == ["serve", f"--password={password}"]
    assert config["Healthcheck"]["Test"] == ["CMD-SHELL", f"check {password}"]
    assert (found["HostConfig"]["NetworkMode"], found["HostConfig"]["Privileged"]) == ("host", True)


def test_a_device_reads_a_dotenv_as_compose_does(translate, project):
    lines = [
        *("A=plain # note", "export B = 'single $A # \\n'", 'C="double $A ${A} \\$A \\"q\\" \\n\\\\"', "D="),
        *('E="two\nlines"', "# F=comment", "G=${NONE:-default}$$", "H=a#b=c", "I: colon", "J=it's"),
    ]
    names = "ABCDEGHIJ"
    files = {".gitignore": "", ".env": "\r\n".join(lines).encode("utf-8-sig")}
    translate(f"{APP}    environment: [{', '.join(names)}]\n", files)
    read = model.read(tools.tree_of(model.PACKAGES), project / "compose.yaml", Ignored(project))
    assert compose.read_dotenv(project / ".env") == read.services["app"]["environment"]


def test_data_is_the_devices_and_files_follow_the_release(translate, tmp_path):
    mounts = [
        "./volumes/db:/db",
        "./ignored:/cache",
        "./empty:/empty",
        "./site:/site:ro",
        "./uploads:/site/up",
    ]
    text = f"{APP}    volumes: {json.dumps(mounts)}\nx-abupdate: {{data: [./uploads]}}\n"
    files = {
        "ignored/db": "laptop",
        "empty/.gitkeep": "",
        "uploads/photo": "laptop",
        "site/index.html": "page",
    }
    files |= {"site/.gitignore": "key\n", "site/key": "laptop"}
    own = put(tmp_path / "extra", live.FILE, "/opt/own own\r\n".encode("utf-16"))
    tree = translate(text, files, [(tmp_path / "extra", "")]).tree
    assert b"laptop" not in everything_in(tree)
    site = tree / "usr/lib/compose/app/files/site"
    assert ((site / "index.html").read_text(), (site / "up").is_dir()) == ("page", True)
    compose.prepare(tree, "app")
    made = {path.name for path in (tree / "var/lib/compose").iterdir()}
    assert made == {"volumes", "ignored", "empty", "uploads"}
    assert list(map(str, declared.read(tree))) == ["var/lib/compose", "var/lib/containers/storage/volumes"]
    lines = (line for line in parsing.lines((tree / live.FILE).read_bytes(), own) if line[1] != "containers")
    assert live.parse(lines) == {
        "opt/own": ["own.service"],
        "usr/lib/compose": [],
        "usr/lib/compose/app": ["compose-app.service"],
    }

    tree = translate(text.replace("data: [./uploads]", "no-fallback: [./uploads, ./ignored]")).tree
    assert list(map(str, declared.read(tree))) == ["var/lib/compose/empty", "var/lib/compose/volumes/db"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("volumes: [./site:/site]", "./site could be part of the release, or the device's data"),
        ("volumes: [./site/app.db:/app.db]", "./site/app.db could be part"),
        ("volumes: ['./.env:/app/.env:ro']", "./.env is a secret or ignored by git"),
        ("volumes: ['./gone:/gone:ro']", "there is no ./gone"),
        ("volumes: [/srv/data:/data]", "/srv/data is read-only on a device"),
        ("volumes: [/var/run/docker.sock:/sock]", "a device has no Docker"),
        ("ports: ['${HIDDEN:-80}:80']", "the build needs ${HIDDEN}, but git ignores .env"),
        ("user: ${UNSET}", "the build needs ${UNSET}, which is not set"),
        ("environment: ['A=${B:+c}']", "a device cannot work out ${B}"),
        ("platform: linux/amd64", "services.app.platform"),
        ("runtime: nvidia", "services.app.runtime"),
        ("deploy: {replicas: 2}", "services.app.deploy.replicas"),
        ("logging: {driver: gelf}", "services.app.logging.driver"),
        ("build: {context: site, ssh: [default]}", "services.app.build.ssh"),
        (
            "imagee: x",
            "Compose cannot read it: validating compose.yaml: services.app Additional property imagee",
        ),
        ("init: true\nx-abupdate: {date: [a]}", "x-abupdate: abupdate cannot read this"),
        pytest.param(f"init: true\n#{'x' * 2**20}", "larger than 1 MiB", id="large"),
    ],
)
def test_what_a_device_cannot_do_is_refused_by_name(translate, more, message):
    with pytest.raises(Error, match=re.escape(message)) as caught:
        translate(f"{APP}    {more}\n", {"site/app.db": b"SQLite format 3\0", ".env": "HIDDEN=81\n"})
    assert caught.value.hint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(translate, encoding):
    text, files = APP + EVERY_KEY, {"app.conf": "setting"}
    clean = undated(translate(text, files).tree)
    assert undated(translate(text.replace("\n", "\r\n").encode(encoding), files).tree) == clean


def test_services_are_ordered_and_await_their_dependencies(translate):
    needs = "{db: {condition: service_healthy}, migrate: {condition: service_completed_successfully}}"
    others = "  db: {image: postgres}\n  migrate: {image: team/tool:1, network_mode: 'service:db'}\n"
    services = translate(f"{APP}    depends_on: {needs}\n{others}").services
    assert services["app"].plan["awaits"] == ["db", "migrate"]
    assert "After=compose-db.service" in services["app"].quadlet.split()
    assert "Image=docker.io/library/postgres:latest" in services["db"].quadlet.split()
    assert {"Type=oneshot", "Network=compose-db.container"} <= set(services["migrate"].quadlet.split())


DOCKERFILE = """\
ARG BASE
FROM --platform=$BUILDPLATFORM ${BASE} AS first
RUN date >/made && ls /lib/ >/libraries
FROM REGISTRY/app:missing AS unused
FROM REGISTRY/app@DIGEST
COPY --from=first /made /libraries /
COPY . /app
HEALTHCHECK CMD true
"""


def test_a_dockerfile_builds_for_arm64_from_locked_bases_and_only_once(
    translate, project, tmp_path, monkeypatch
):
    trees, base = (tools.ensure(), tools.tree_of(model.PACKAGES)), debian_images.layer("busybox")

    def build(number, pins):
        found = translate(text, files)
        with monkeypatch.context() as patch:
            patch.setenv("ABUPDATE_CACHE", str(tmp_path / "cache"))
            with cache.slot("build") as slot, binfmt.arm64(trees[0], slot):
                pins = found.build_images(*trees, tmp_path / f"work-{number}", pins, anew=False)
        (fetched := tmp_path / f"fetched-{number}").mkdir()
        found.add_images(fetched)
        store.install(tmp_path / "built", project, fetched)
        [root] = (tmp_path / "built").glob(f"{store.STORE}/overlay/*/diff")
        return root, pins, found.built["app"]

    with containers.registry(tmp_path) as registry:
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
        digest = registry.push("base", [base], Env=[debian_images.PATH])["digest"]
        image = f"{registry.host}/app:base"
        text = (
            f"services:\n  app:\n    build: {{context: ., args: [BASE={image}]}}\n    volumes: [./db:/db]\n"
        )
        text += "x-abupdate: {data: [db], release: [ignored/app.jar]}\n"
        files = {
            "Dockerfile": DOCKERFILE.replace("REGISTRY", registry.host).replace("DIGEST", digest),
            "main": "1",
            "ignored/app.jar": "",
        }
        files |= dict.fromkeys([".env", "db/table", "ignored/key", ".abupdate/development.key"], "A=laptop")
        root, pins, first = build(1, {})
    assert pins == {image: digest, f"{registry.host}/app@{digest}": digest}
    assert "aarch64-linux-gnu" in (root / "libraries").read_text()
    assert b"laptop" not in everything_in(root / "app") and (root / "app/ignored/app.jar").exists()
    assert b"Healthcheck" in everything_in(root.parents[2] / "overlay-images")
    made, inode = (root / "made").read_text(), first.stat().st_ino

    put(project, "abupdate.lock", "is no part of the image")
    assert build(2, pins)[2].stat().st_ino == inode
    files["main"] = "2"
    time.sleep(1)  # so that a second run of `date` would show
    root, _, _ = build(3, pins)
    assert ((root / "app/main").read_text(), (root / "made").read_text()) == ("2", made)


def test_init_adopts_a_compose_file_and_the_template_translates(cli, project, tmp_path):
    own = {"docker-compose.yml": APP, "requirements.txt": "flask\n", ".gitignore": "/own", ".env": "A=b"}
    for name, text in own.items():
        put(project, name, text)
    cli("init", project)
    assert "Profiles=containers" in (project / "mkosi.conf").read_text()
    assert not (project / "app").exists() and not (project / "compose.yaml").exists()
    assert (project / "requirements.txt").read_text() == "flask\n"
    install = (project / ".github/actions/install/action.yml").read_text()
    assert " abupdate-requirements.txt >" in install and (project / "abupdate-requirements.txt").exists()
    put(project, ".abupdate/development.key", "")
    put(project, "own", "")
    assert {path.name for path in Ignored(project).under(project)} == {".abupdate", ".env", "own"}

    cli("init", new := tmp_path / "new", "--template", "compose")
    subprocess.run(["git", "init", "--quiet", new], check=True)
    found = Translation(model.read(tools.tree_of(model.PACKAGES), model.find(new), Ignored(new)))
    assert found.recipes["app"].bases == ["busybox:1.37"]
