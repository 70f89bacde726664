"""A lock file that an earlier abupdate wrote."""

from dataclasses import replace

import pytest

from abupdate.build.mkosi import builder
from abupdate.build.project import lock
from abupdate.build.project.lock import Lock
from abupdate.errors import Error
from abupdate.host.indexes import File

OLD = Lock(base={"libc6": "1", "python3": "1"}, added={"curl": "1", "libpsl5": "1"}, users={"sshd": 990})
BUILT = replace(OLD, base={**OLD.base, "libpsl5": "1", "python3-pycurl": "7"})


def finish(project, before, after, *, locked):
    lock.save(project, "kiosk", before)
    request = builder.Request(output=project, project=project, compatible="kiosk", locked=locked)
    builder._update_lock(project, request, before, after)
    return lock.load(project, "kiosk")


def test_a_build_adds_the_new_packages(tmp_path):
    assert finish(tmp_path, OLD, BUILT, locked=False) == BUILT


def test_a_locked_build_names_them_and_leaves_the_file_alone(tmp_path, capsys):
    assert finish(tmp_path, OLD, BUILT, locked=True) == OLD
    assert "does not hold: python3-pycurl." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("before", "after", "section"),
    [
        (OLD, replace(BUILT, base={**BUILT.base, "libc6": "2"}), "base"),
        (replace(OLD, base={}), BUILT, "base"),
        (OLD, replace(BUILT, added={**OLD.added, "tree": "1"}), "added"),
        (OLD, replace(BUILT, users={**OLD.users, "app": 900}), "users"),
        (
            replace(OLD, u_boot_patches={"a": "1"}),
            replace(BUILT, u_boot_patches={"a": "2"}),
            "u_boot_patches",
        ),
    ],
)
def test_any_other_change_fails_a_locked_build(tmp_path, before, after, section):
    with pytest.raises(Error, match=f"out of date, in: {section}$"):
        finish(tmp_path, before, after, locked=True)


def test_a_lock_from_before_the_patches_to_u_boot_still_holds(tmp_path):
    assert finish(tmp_path, OLD, replace(OLD, u_boot_patches={"a": "1"}), locked=True) == OLD


def test_a_package_that_moves_into_the_base_keeps_its_version():
    pins = Lock(base={"libc6": "1"}, added={"libc6": "2", "libpsl5": "1", "libssh2": "2~bpo13+1"})
    assert pins.base_pins() == {"libc6": "1", "libpsl5": "1"}


FIRST = replace(
    OLD,
    groups={"video": 44},
    firmware={
        "bootcode.bin": "1",
        "copyright.txt": "1",
        "config.txt": "1",
        "u-boot.bin": "1",
        "start_x.elf": "1",
    },
    partitions={"system": 9, "esp": 9},
)
TODAY = replace(
    FIRST,
    groups={"video": 44, "gpio": 733, "i2c": 734, "spi": 735},
    firmware={"bootcode.bin": "1", "copyright.txt": "1"},
    partitions={**FIRST.partitions, "firmware": 9},
)


def test_a_lock_from_before_boot_sets_is_brought_up_to_date(tmp_path):
    assert FIRST.changed_firmware(TODAY.firmware) == []
    assert FIRST.changed_firmware({**TODAY.firmware, "bootcode.bin": "2"}) == ["bootcode.bin"]
    assert finish(tmp_path, FIRST, TODAY, locked=False) == TODAY


@pytest.mark.parametrize(
    "change",
    [
        {"groups": {**TODAY.groups, "app": 900}},
        {"groups": {**TODAY.groups, "gpio": 990}},
        {"firmware": {**TODAY.firmware, "bootcode.bin": "2"}},
        {"firmware": {**TODAY.firmware, "logo.bmp": "1"}},
        {"partitions": {**TODAY.partitions, "esp": 8}},
    ],
)
def test_it_still_holds_what_it_held(tmp_path, change):
    with pytest.raises(Error, match=f"out of date, in: {next(iter(change))}$"):
        finish(tmp_path, TODAY, replace(TODAY, **change), locked=True)


def file(digit, date="20261201T000000Z"):
    return File(digit * 64, date, "debian", "trixie", "pool/main/g/glibc/libc6_1_arm64.deb")


HASHED = OLD.with_files(debs={"libc6=1": file("a")}, u_boot={"u-boot_1.dsc": file("b")})


def test_a_lock_without_hashes_is_upgraded_in_place(tmp_path):
    assert finish(tmp_path, OLD, HASHED, locked=False).files("debs") == {"libc6=1": file("a")}


def test_a_file_keeps_its_date_until_its_bytes_change():
    later = "20270101T000000Z"
    assert HASHED.with_files(debs={"libc6=1": file("a", later)}) == HASHED
    changed = HASHED.with_files(debs={"libc6=1": file("c", later)})
    assert (HASHED.other_bytes(changed), HASHED.other_bytes(HASHED)) == (["libc6_1_arm64.deb"], [])


@pytest.mark.parametrize("text", ["", "a b c d e", str(file("a", "20261301T000000Z")), f"{file('a')} more"])
def test_a_damaged_line_is_named(tmp_path, text):
    lock.save(tmp_path, "kiosk", replace(OLD, debs={"libc6=1": text}))
    with pytest.raises(Error, match=r"abupdate\.lock cannot be read"):
        lock.load(tmp_path, "kiosk")


def test_the_kernels_source_is_vendored_and_refreshed_with_the_rest(tmp_path):
    assert b"kernel_source" not in finish_and_read(tmp_path, HASHED)
    built = HASHED.with_files(kernel_source={"linux-source-6.12=1": file("d")})
    assert b"kernel_source" in finish_and_read(tmp_path, built)
    assert file("d") in lock.load(tmp_path, "kiosk").all_files()
    assert built.without_versions().kernel_source == {}


def finish_and_read(project, built):
    finish(project, OLD, built, locked=False)
    return (project / lock.FILE).read_bytes()
