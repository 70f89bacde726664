"""Each template builds, changes, builds again and passes its own test, with abupdate from a wheel."""

import time

import pytest

from abupdate.vm import Machine, prepare_disk
from abupdate.vm.machine import SERVER
from trees import put
from vm.maker import Project, edit, run


@pytest.mark.full
@pytest.mark.minutes(14)
def test_python(scratch, record_property):
    project = Project(scratch, "python")
    pins = project.folder / "app/requirements.txt"
    [pin] = (line for line in pins.read_text().split() if line.startswith("idna=="))
    edit(pins, pin, "idna==3.10")
    project.build("1.0")
    first = project.files("1.0")
    assert any(path.endswith("_pydantic_core.cpython-313-aarch64-linux-gnu.so") for path in first)
    sources = [
        path.removesuffix(".py").rpartition("/")
        for path in first
        if path.startswith("opt/") and path.endswith(".py")
    ]
    assert all(f"{folder}/__pycache__/{name}.cpython-313.pyc" in first for folder, _, name in sources)

    edit(project.folder / "app/main.py", "Hello", "Howdy")
    put(project.folder, "site/stable.index", "")
    start = time.monotonic()
    assert "Running prepare script" not in project.build("1.1", "--no-image")["log"]
    seconds, size = time.monotonic() - start, project.delta("1.0", "1.1")
    record_property("summary", f"An edit to the Python app took {seconds:.0f} s to build, and {size} bytes.")
    assert size < 20_000
    assert project.files("1.1")["opt/app/main.py"].mtime > first["opt/app/main.py"].mtime

    edit(pins, "idna==3.10", pin)
    project.build("1.2", "--no-image")
    project.test(f"""
    assert "Howdy" in get(device, "/")
    installed = device.run("/opt/venv/bin/python", "-c", "import idna; print(idna.__version__)")
    assert installed.output.strip() == "{pin.partition("==")[2]}"
    assert device.shell("ps -o user= -p $(systemctl show --value -p MainPID app)").output == "app\\n"

    password = device.run("cat", "/run/abupdate/state/app/password").output.strip()
    post = "busybox wget -O - --post-data= http://127.0.0.1:8080/api/updates/check %s 2>&1 || :"
    assert " 401 " in device.shell(post % "").output
    assert " 421 " in device.shell(post % "--header 'Host: example.com'").output
    # abupdate itself answers that the device has no channel.
    assert " 409 " in device.shell(post % ("--header 'Authorization: Bearer " + password + "'")).output
""")


@pytest.mark.full
@pytest.mark.minutes(14)
def test_container(scratch):
    project = Project(scratch, "container")
    project.build("1.0")
    edit(project.folder / "app/www/index.html", "Hello", "Howdy")
    project.build("1.1", "--no-image")
    assert project.delta("1.0", "1.1") < 20_000
    edit(project.folder / "app/start", "exec httpd", "echo no licence; exit 1 #")
    project.build("1.2", "--no-image", "--output=crashing")
    edit(project.folder / "app/start", "echo no licence; exit 1 #", "exec httpd")
    project.test("""
    assert "Howdy" in get(device, "/")
    assert int(device.run("du", "-skx", "/var/lib/containers").output.split()[0]) < 1000

    # The image has no client for a Unix socket, so the container borrows the device's Python.
    ask = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('/run/abupdate-api/read.sock'); "
    ask += "s.sendall(b'GET /status HTTP/1.0' + bytes([13, 10] * 2)); print(s.makefile().read())"
    container = ["podman", "run", "--rm", "--network=none", "--user=4321", "--group-add=736"]
    container += ["--volume=/usr:/usr:ro", "--volume=/usr/lib:/lib:ro"]
    container += ["--volume=/run/abupdate-api:/run/abupdate-api"]
    image = device.run("podman", "images", "--quiet").output.split()[0]
    answer = device.run(*container, "--entrypoint=/usr/bin/python3", image, "-c", ask).output
    assert '"running":"1.1"' in answer.replace(" ", "")

    crashing = new_bundle.parent.with_name("crashing") / "app_1.2.abu"
    device.trust_signer_of(crashing)
    device.apply(crashing)
    device.reboot()
    fallback = device.expect_release("1.1")["fallback"]
    assert (fallback["version"], "app.service" in fallback["reason"]) == ("1.2", True)
    assert any("no licence" in line for line in fallback["log"])

    device.run("sync")
    device.cut_power()
    device.boot()
    device.expect_release("1.1")
    assert get(device, "/cgi-bin/starts") == "5"
""")


RED_PAGE = """
import pytest

@pytest.fixture
def broken_bundle(pytestconfig):
    return pytestconfig.rootpath / "broken/app_1.2.abu"
"""


@pytest.mark.full
@pytest.mark.minutes(25)
def test_kiosk(scratch):
    project = Project(scratch, "kiosk")
    page = project.folder / "app/index.html"
    project.build("1.0")
    edit(page, "#14532d", "#1e3a8a")
    project.build("1.1", "--no-image")
    edit(page, "#1e3a8a", "#7f1d1d")
    put(project.folder, "mkosi.extra/usr/lib/abupdate/health.d/later", "#!/bin/sh\nexit 1\n", 0o755)
    project.build("1.2", "--no-image", "--output=broken")
    put(project.folder, "conftest.py", RED_PAGE)
    edit(
        project.folder / "test_rollback.py",
        '    screen(device, "first")',
        '    first = screen(device, "first")',
    )
    project.test("""
    assert (first[:3].hex(), updated[:3].hex()) == ("14532d", "1e3a8a")
    assert bytes(6) not in first + updated, "a part of the screen is black"
    assert "later" in status["fallback"]["reason"]
""")


# For each template: the file with the greeting.
PAGES = {"python": "app/main.py", "container": "app/www/index.html", "kiosk": "app/index.html"}
MIGRATION = """
query("ALTER TABLE visits RENAME TO gone")
raise SystemExit("it has migrated, and cannot go on")
"""


@pytest.mark.full
@pytest.mark.minutes(10)
@pytest.mark.parametrize("template", PAGES)
def test_a_published_line_goes_live_unattended(scratch, template):
    project, site = Project(scratch, template), scratch / "site"
    settings = f"Channel=http://{SERVER}/site/stable\nLiveWindow=always\nCheckInterval=20s\n"
    put(project.folder, "mkosi.extra/etc/abupdate/abupdate.conf", settings)

    def publish(version, *options):
        built = project.build(version, *options)
        offer(version)
        return built

    def offer(version):
        command = ["abupdate", "publish", project.bundle(version), "--to", site, "--channel", "stable"]
        run(*command, cwd=project.folder, env=project.environment)

    def get(path):
        return device.run("busybox", "wget", "-qO-", f"http://127.0.0.1:8080{path}").output

    card = prepare_disk(project.folder / publish("1.0")["raw_image"], scratch / "card.img")
    edit(project.folder / PAGES[template], "Hello", "Howdy")
    assert project.build("1.1", "--no-image")["live"]["possible"]
    with Machine(card, scratch / "machine", memory="1G", display=template == "kiosk") as device:
        assert device.offer(site) == f"http://{SERVER}/site"
        device.boot()
        assert "Hello" in get("/")
        offer("1.1")
        device.wait_until("grep -q 1.1 /etc/os-release")
        device.settle()
        assert (device.expect_release("1.1")["booted"], len(device.boots), "Howdy" in get("/")) == (
            "1.0",
            1,
            True,
        )
        if template == "python":
            visits, main = get("/api/visits"), project.folder / "app/main.py"
            main.write_text(main.read_text() + MIGRATION)
            publish("1.2", "--no-image")
            device.wait_for_event("RESET")
            device.settle()
            assert device.expect_release("1.1")["fallback"]["version"] == "1.2"
            assert get("/api/visits") == visits == "2"
