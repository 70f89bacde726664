"""The recipes for Node and PostgreSQL, with the files and the commands that the docs show."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

import conda_forge
from abupdate.encode import pack
from abupdate.host import cache
from abupdate.vm import prepare_disk
from trees import put
from vm.maker import CHECKOUT, run

MIGRATION = "ALTER TABLE visits ADD note text DEFAULT 'second';"
# It succeeds, and the server cannot use the result.
BAD_MIGRATION = "INSERT INTO visits (note) VALUES ('on trial'); ALTER TABLE visits RENAME TO gone;"


def write_recipes(project):
    """Returns the blocks that are commands, and no files."""
    page = (CHECKOUT / "docs/applications.md").read_text()
    text = "".join(re.findall(r"(?ms)^## (?:Node|PostgreSQL)$.*?(?=^## )", page))
    files, commands = re.findall(r"(?m)^\| `(.*?)` \| `(.*?)` \|", text), []
    for block in re.findall(r"(?ms)^```\w*\n(.*?)\n```", text):
        if named := re.fullmatch(r"(?s)(?:#|//|--) (\S+)\n(.*)", block):
            files.append(named.groups())
        else:
            commands.append(block)
    for name, lines in files:
        old = (project / name).read_text() if (project / name).exists() else ""
        put(project, name, f"{old}{lines}\n", 0o755 if lines.startswith("#!") else 0o644)
    return commands


@pytest.fixture
def work():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.mark.full
@pytest.mark.minutes(10)
def test_a_migration_goes_live_and_a_bad_one_falls_back_and_can_be_read(machines, cli, work, key_file, key):
    def release(version, migration):
        put(tree, f"opt/db/00{version}.sql", migration)
        described = pack.describe(tree, version=version, compatible="app")
        pack.write_bundle(tree, described, work / f"{version}.abu", [key], cache=cache.folder("blocks"))
        return work / f"{version}.abu"

    def ask(*options):
        return json.loads(device.run("busybox", "wget", "-qO-", *options, "http://127.0.0.1:3000/").output)

    def server():
        return device.run("head", "-n1", "/var/lib/postgresql/17/main/postmaster.pid").output

    cli("init", project := work / "app")
    install, read_aside = write_recipes(project)
    path = f"{conda_forge.program('nodejs').parent}:{os.environ['PATH']}"
    run("sh", "-ec", install, cwd=project, env={**os.environ, "PATH": path})
    with cache.locked("tests-build"):
        built = json.loads(cli("build", "--json", f"--key={key_file}", "--version=1", cwd=project).stdout)
        run("cp", "-a", "--reflink=auto", project / built["tree"], tree := work / "tree")
    good, bad = release("2", MIGRATION), release("3", BAD_MIGRATION)
    shutil.rmtree(tree)

    device = machines(prepare_disk(project / built["raw_image"], work / "card.img"), memory="1G")
    device.boot()
    device.expect_release("1")
    assert ask("--post-data=x") == [{"id": 1}]
    process = server()

    assert device.apply(good, "--activate")["result"] == "done"
    assert (device.expect_release("2")["booted"], server()) == ("1", process)
    assert ask() == [{"id": 1, "note": "second"}]

    device.apply(bad)
    device.start("abupdate", "activate")
    device.wait_for_event("RESET")
    device.settle()
    fallback = device.expect_release("2")["fallback"]
    assert (fallback["version"], "web" in fallback["reason"]) == ("3", True)
    assert ask() == [{"id": 1, "note": "second"}]

    [name] = re.findall(r"(?m)^data-\d+", device.run("abupdate", "data").output)
    device.run("sh", "-ec", read_aside.replace("data-1", name))
    assert (
        "public.gone (id, note) FROM stdin;\n1\tsecond\n2\ton trial\n"
        in device.run("cat", "/root/aside.sql").output
    )
    assert len(ask("--post-data=x")) == 2
