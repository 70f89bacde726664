"""The workflow that `abupdate init` writes, from a git tag to a device."""

import json
import re
import shutil
import sys
from contextlib import ExitStack

import pytest

import hosts
from abupdate.host import tools
from abupdate.signing import keys
from abupdate.vm import Machine, prepare_disk
from abupdate.vm.machine import SERVER
from archives import served
from cold.runner import runner
from trees import put
from vm.maker import CHECKOUT, run

pytestmark = pytest.mark.full

SETTINGS = f"Channel=http://{SERVER}/updates/app/stable\nCheckInterval=15s\nRebootWindow=always\n"


def abupdate(*arguments, **options):
    return json.loads(run(sys.executable, "-m", "abupdate", *arguments, "--json", **options))


def first_image(machine, desk):
    """The maker's first day, as a user with sudo. The private keys lie outside the project."""
    shutil.copytree(
        CHECKOUT, machine.disk / "home/checkout", ignore=shutil.ignore_patterns(".*", "mkosi.output")
    )
    script = """
        python3 -m venv ~/desk && ~/desk/bin/pip install -q ~/checkout && rm -r ~/checkout
        sudo ln -s ~/desk/bin/abupdate /usr/local/bin/
        abupdate keygen ~/release.key && abupdate keygen ~/spare.key
        abupdate init ~/app
        mkdir -p mkosi.extra/etc/abupdate mkosi.extra/usr/lib/sysusers.d
        printf %s "$SETTINGS" >mkosi.extra/etc/abupdate/abupdate.conf
        echo 'u app -' >mkosi.extra/usr/lib/sysusers.d/app.conf
        sudo abupdate build --version 1.0 --profile multipath --unsigned -o ~/www \\
            --trust ~/release.key.pub --trust ~/spare.key.pub
        abupdate sign ~/www/app_1.0.abu --key ~/release.key
        rm -r ~/desk
    """
    machine.shell(script, {"SETTINGS": SETTINGS})
    for name in ("www", "release.key", "spare.key", "release.key.pub", "spare.key.pub"):
        run("mv", machine.disk / "home" / name, desk)  # out of the runner's reach
    return desk / "release.key"


def push(machine, *tags):
    """A change to the app."""
    script = """
        sed -i 's/Hello/Hello again/' mkosi.extra/usr/share/hello/index.html
        git init -q -b main && git add .
        git -c user.name=test -c user.email=test@example.com commit -qm all
        for tag in $TAGS; do git tag "$tag"; done
        git clone -q --bare . ../origin.git
    """
    machine.shell(script, {"TAGS": " ".join(tags)})


@pytest.fixture(autouse=True)
def without_images(tmp_path):
    yield
    shutil.rmtree(tmp_path / "www", ignore_errors=True)


@pytest.mark.minutes(30)
def test_a_tag_reaches_a_provisioned_card(tmp_path, record_property):
    with (
        runner(tmp_path, cold=True) as machine,
        hosts.s3(tmp_path / "s3") as (bucket, login),
        ExitStack() as stack,
    ):
        key_file = first_image(machine, tmp_path)
        www = stack.enter_context(served(tmp_path / "www"))
        to = ["--to=s3://updates/app", "--channel=beta"]
        abupdate("publish", tmp_path / "www/app_1.0.abu", *to, "--key", key_file, env=login)
        push(machine, "v1.1-rc1")
        context = {
            "vars.PUBLISH_TO": "s3://updates/app",
            "vars.AWS_ENDPOINT_URL": login["AWS_ENDPOINT_URL"],
            "vars.SHIPPED_IMAGE": f"{www}/app_1.0.img.zst",
            "secrets.SIGNING_KEY": key_file.read_text(),
            **{f"secrets.{name}": login[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")},
        }
        tag = {"github.event_name": "push", "github.ref_type": "tag", "github.ref_name": "v1.1-rc1"}
        printed = machine.trigger(context | tag)
        assert ("start from the shipped image" in printed, "1 passed" in printed) == (True, True)
        assert sorted(path.suffix for path in machine.disk.glob("home/artifact/*")) == [".abu", ".json"]
        manual = {
            "github.event_name": "workflow_dispatch",
            "inputs.version": "1.1~rc1",
            "inputs.rollout": "100",
        }
        printed += machine.trigger(context | manual)
        assert (hosts.SECRET in printed, "PRIVATE KEY" in printed) == (False, False)
        record_property("summary", f"The tag's job used at most {machine.peak / 1e9:.1f} GB of disk.")

    sheet = put(
        tmp_path,
        "devices.csv",
        "DeviceID,Hostname,Address,text:app/token:app\npole-7,seven,10.0.2.77/24,its own\n",
    )
    run("cp", "--sparse=always", tmp_path / "www/app_1.0.img", image := tmp_path / "www/flashed.img")
    provision = ["python3", "-m", "abupdate", "provision", "--disk", image, "--csv", sheet, "--json"]
    record = json.loads(run(*tools.ensure().command(*provision)))
    with hosts.s3(tmp_path / "public", login=False) as (public, anyone):
        (bucket / "app").rename(public / "app")
        with Machine(prepare_disk(image, tmp_path / "www/card.img"), tmp_path / "www") as device:
            device.port = int(anyone["AWS_ENDPOINT_URL"].rpartition(":")[2])
            device.power_on()
            device.wait_for_event("RESET")
            device.settle()
            device.expect_release("1.1~rc1")
            assert device.shell("hostname; hostname -I").output.split()[:2] == ["seven", "10.0.2.77"]
            as_app = ["setpriv", "--reuid=app", "--regid=app", "--clear-groups"]
            assert device.run(*as_app, "cat", "/run/abupdate/state/app/token").output == "its own"
            trusted = {keys.load_public(path).hex() for path in tmp_path.glob("*.key.pub")}
            state = json.loads(device.run("cat", "/run/abupdate/state/state.json").output)
            assert (set(state["keys"]), len(trusted), state["retired_keys"]) == (trusted, 2, [])
            assert "multipath-tools" in device.run("dpkg-query", "--show", "multipath-tools").output
            assert record["ssh_host_key"] in device.run("ssh-keyscan", "-T120", "127.0.0.1").output
    assert "_from_1.0_" in (tmp_path / "public/log").read_text()


@pytest.mark.minutes(27)
def test_a_branch_is_tested_from_the_published_release_and_a_refresh_is_proposed(tmp_path):
    with runner(tmp_path, cold=False) as machine, ExitStack() as stack:
        key_file, folder = first_image(machine, tmp_path), tmp_path / "www"
        abupdate("publish", folder / "app_1.0.abu", "--to", folder, "--channel=beta", "--key", key_file)
        lock = json.loads((machine.project / "abupdate.lock").read_text())
        lock["devices"]["app"]["added"]["tree"] = "0.1"  # as if an earlier release had had it
        (machine.project / "abupdate.lock").write_text(json.dumps(lock))
        www = stack.enter_context(served(folder))
        push(machine, "v1.0")
        context = {"vars.UPDATE_URL": www}
        printed = machine.trigger(context | {"github.event_name": "push", "github.ref_type": "branch"})
        assert ("start from the published release 1.0" in printed, "1 passed" in printed) == (True, True)

        printed = machine.trigger(
            context | {"github.event_name": "schedule", "github.event.schedule": "23 4 * * 1"}
        )
        assert re.search(r"(?m)^tree +0\.1 ", printed)
        assert "pr create --head refresh-packages" in (machine.disk / "home/temp/gh").read_text()
        assert "    Packages that differ: " in (machine.disk / "home/temp/text").read_text()
        proposed = machine.shell("git -C ../origin.git show refresh-packages:abupdate.lock", {})
        assert json.loads(proposed)["devices"]["app"]["added"].keys() & {"tree", "multipath-tools"} == {
            "multipath-tools"
        }
