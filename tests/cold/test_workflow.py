"""The workflow that `abupdate init` writes, from a git tag to a device."""

import json
import re
import shutil
import sys

import pytest

import hosts
from abupdate.host import tools
from abupdate.vm import Machine, prepare_disk
from abupdate.vm.machine import SERVER
from archives import served
from cold.runner import runner
from trees import put
from vm.maker import CHECKOUT, commit, edit, run

pytestmark = pytest.mark.full

SETTINGS = f"Channel=http://{SERVER}/updates/app/stable\nCheckInterval=15s\nRebootWindow=always\n"


def abupdate(*arguments, **options):
    return json.loads(run(sys.executable, "-m", "abupdate", *arguments, "--json", **options))


@pytest.fixture
def project(tmp_path, key_file):
    """With release 1.0, which its maker has built and shipped."""
    folder = tmp_path / "app"
    abupdate("init", folder)
    put(folder, "mkosi.extra/etc/abupdate/abupdate.conf", SETTINGS)
    put(folder, "mkosi.extra/usr/lib/sysusers.d/app.conf", "u app -\n")
    abupdate("build", "--version=1.0", "--key", key_file, "--output", tmp_path / "www", cwd=folder)
    yield folder
    shutil.rmtree(tmp_path / "www")


def check_out(project, machine, *tags):
    """With a change to the app."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", machine.disk / "home", cwd=CHECKOUT)
    [wheel] = machine.disk.glob("home/*.whl")
    put(project, "requirements.txt", f"/mnt/home/{wheel.name}\npytest\n")
    edit(project / "mkosi.extra/usr/share/hello/index.html", "Hello", "Hello again")
    commit(project)
    for tag in tags:
        run("git", "tag", tag, cwd=project)
    run("git", "clone", "--bare", project, machine.disk / "home/origin.git")
    run("git", "clone", project, machine.project)
    run("git", "remote", "set-url", "origin", "/mnt/home/origin.git", cwd=machine.project)


@pytest.mark.minutes(30)
def test_a_tag_reaches_a_provisioned_card(project, tmp_path, key_file, record_property):
    with (
        runner(tmp_path, cold=True) as machine,
        served(tmp_path / "www") as www,
        hosts.s3(tmp_path / "s3") as (bucket, login),
    ):
        to = ["--to=s3://updates/app", "--channel=beta"]
        abupdate("publish", tmp_path / "www/app_1.0.abu", *to, "--key", key_file, env=login)
        check_out(project, machine, "v1.1-rc1")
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
        by_hand = {
            "github.event_name": "workflow_dispatch",
            "inputs.version": "1.1~rc1",
            "inputs.rollout": "100",
        }
        printed += machine.trigger(context | by_hand)
        assert (hosts.SECRET in printed, "PRIVATE KEY" in printed) == (False, False)
        record_property("summary", f"The tag's job used at most {machine.peak / 1e9:.1f} GB of disk.")

    sheet = put(
        tmp_path,
        "devices.csv",
        "DeviceID,Hostname,Address,text:app/token:app\npole-7,seven,10.0.2.77/24,its own\n",
    )
    image = tmp_path / "www/app_1.0.img"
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
            assert record["ssh_host_key"] in device.run("ssh-keyscan", "-T120", "127.0.0.1").output
    assert "_from_1.0_" in (tmp_path / "public/log").read_text()


@pytest.mark.minutes(27)
def test_a_branch_is_tested_from_the_published_release_and_a_refresh_is_proposed(project, tmp_path, key_file):
    abupdate(
        "publish", tmp_path / "www/app_1.0.abu", "--to", tmp_path / "www", "--channel=beta", "--key", key_file
    )
    lock = json.loads((project / "abupdate.lock").read_text())
    lock["devices"]["app"]["added"]["tree"] = "0.1"  # as if an earlier release had had it
    put(project, "abupdate.lock", json.dumps(lock))
    with runner(tmp_path, cold=False) as machine, served(tmp_path / "www") as www:
        check_out(project, machine, "v1.0")
        context = {"vars.UPDATE_URL": www}
        printed = machine.trigger(context | {"github.event_name": "push", "github.ref_type": "branch"})
        assert ("start from the published release 1.0" in printed, "1 passed" in printed) == (True, True)

        machine.shell("sudo git -c 'safe.directory=*' clean -xdf && git checkout .", {})
        printed = machine.trigger(context | {"github.event_name": "schedule"})
        assert re.search(r"(?m)^tree +0\.1 ", printed)
        assert "pr create --head refresh-packages" in (machine.disk / "home/temp/gh").read_text()
        assert "    Packages that differ: " in (machine.disk / "home/temp/text").read_text()
        proposed = machine.shell("git -C ../origin.git show refresh-packages:abupdate.lock", {})
        assert json.loads(proposed)["devices"]["app"]["added"] == {}
