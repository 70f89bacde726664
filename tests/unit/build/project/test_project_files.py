"""`abupdate init`, the lock file, and what it remembers of shipped devices."""

import json

import pytest

from abupdate.build.image import shipped
from abupdate.build.image.disk_image import Sizes
from abupdate.build.project import lock
from abupdate.build.project.lock import Lock
from abupdate.device.userdata import declared
from abupdate.encode import pack
from abupdate.errors import Error
from trees import picture, put


def test_init_fills_a_repository_but_overwrites_nothing(cli, tmp_path):
    put(project := tmp_path / "Door_Sign", "README.md", "mine")
    cli("init", ".", cwd=project)
    assert {"ImageId=Door_Sign", "Hostname=door-sign"} <= set(
        (project / "mkosi.conf").read_text().split("\n")
    )
    (project / "mkosi.conf").unlink()
    before = picture(project)
    assert "exists already" in cli("init", project, status=1).stderr
    assert "not valid" in cli("init", project / "my kiosk", status=1).stderr
    assert picture(project) == before


@pytest.mark.parametrize("template", ["python", "container", "kiosk"])
def test_a_template_has_a_test_and_declared_data_and_follows_the_umask(cli, tmp_path, template):
    cli("init", tmp_path / "app", "--template", template, umask=0o027)
    files = {str(path.relative_to(tmp_path / "app")): path for path in tmp_path.rglob("*") if path.is_file()}
    assert {"mkosi.conf", ".gitignore", "test_rollback.py", ".github/workflows/release.yml"} <= files.keys()
    assert len(declared.read(tmp_path / "app/mkosi.extra")) == 1
    assert not [name for name in files if "hello" in name]
    for path in files.values():
        assert b"@NAME@" not in (content := path.read_bytes())
        assert path.stat().st_mode & 0o777 == (0o750 if content.startswith(b"#!") else 0o640)


def test_each_kind_of_device_has_its_own_part_and_later_fields_stay(tmp_path):
    put(tmp_path, lock.FILE, json.dumps({"format": 1, "devices": {"a": {"later": 1}}}).encode("utf-8-sig"))
    lock.save(tmp_path, "a", first := Lock(added={"tree": "1:2~3"}))
    lock.save(tmp_path, "b", Lock(users={"app": 900}))
    assert lock.load(tmp_path, "a") == first
    assert '"later": 1' in (tmp_path / lock.FILE).read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD", "cannot be read"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "devices": {"a": {"users": {"app": "900"}}}}', "'app' cannot be '900'"),
        ('{"format": 1, "devices": {"a": {"base": {"bash": "1\\nPin: x"}}}}', "'bash' cannot be"),
    ],
)
def test_a_damaged_lock_is_refused(tmp_path, text, cause):
    put(tmp_path, lock.FILE, text)
    with pytest.raises(Error, match=cause):
        lock.load(tmp_path, "a")


@pytest.mark.parametrize("partition", ["system", "esp"])
def test_larger_partitions_do_not_help_the_devices_that_have_shipped(tmp_path, partition):
    for name in ("vmlinuz", "initrd"):
        put(tmp_path, f"usr/lib/modules/1/{name}", bytes(1000))
    release, pins = pack.describe(tmp_path, version="1", compatible="box"), Lock()
    shipped.check_room(release, Sizes(), pins)
    shipped.note_image(Sizes(**{partition: 4999}), pins)
    shipped.note_image(Sizes(), pins)
    with pytest.raises(Error, match=f"a {partition} partition of .* devices have 5.0 kB"):
        shipped.check_room(release, Sizes(), pins)


def test_a_change_to_the_firmware_partition_is_named(tmp_path, capsys):
    for name in ("config.txt", "start.elf", "gone"):
        put(tmp_path, name, "old")
    for pins in [Lock()] * 2:
        shipped.note_firmware(tmp_path, pins)
    assert not capsys.readouterr().err
    put(tmp_path, "config.txt", "new")
    (tmp_path / "gone").unlink()
    shipped.note_firmware(tmp_path, pins)
    assert capsys.readouterr().err.endswith("which no update carries: config.txt, gone\n")
