"""A project's config.txt, as people write and save it."""

import pytest

from abupdate.build.boot import config_txt
from abupdate.build.project import findings
from abupdate.errors import Error
from abupdate.pi import config
from abupdate.pi.boards import BOARDS

OWN = config_txt.own_lines(upstream=True)
PLAIN = "dtparam=spi=on\n[pi4]\ndtoverlay=i2c-rtc,ds3231\n[all]\narm_boost=1\n"


def read(content, *, has_overlays=False, **others):
    files = {"config.txt": content.encode() if isinstance(content, str) else content}
    files |= {f"{name}.txt": text.encode() for name, text in others.items()}
    found = []
    return config_txt.Reader(files, found, has_overlays=has_overlays).settings(OWN), found


def written(settings):
    return config_txt.settings_file([], settings).encode().decode()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-16"),
        f"# f\u00fcr den Kiosk\n\n{PLAIN}",
        PLAIN.replace("\n", "  # why\n\t"),
        PLAIN.replace("=", " = ").replace(",", ", ").replace("[", "[ "),
        PLAIN.replace("=", "\u00a0=\u00a0"),
        PLAIN.replace("i2c-rtc,ds3231", '"i2c-rtc,ds3231"'),
        PLAIN.replace("i2c-rtc,ds3231", "\u201ci2c-rtc,ds3231\u201d"),
        PLAIN.replace("dtparam", "DTPARAM").replace("pi4", "Pi4"),
        f"arm_64bit=1\nenable_uart=1\nauto_initramfs=0\n[none]\nkernel=other\n[all]\n{PLAIN}",
    ],
)
def test_it_reads_the_same_however_it_was_saved(content):
    settings, found = read(content)
    assert (written(settings), found) == (f"{PLAIN}[pi4]\ndtoverlay=\n[all]\n", [])


def test_a_code_page_is_refused():
    with pytest.raises(Error, match=r"config\.txt, line 1: this is not UTF-8"):
        read(f"# f\u00fcr den Kiosk\n\n{PLAIN}".encode("cp1252"))


def test_an_include_is_written_out_in_place():
    settings, found = read("a=1\ninclude Extra.txt\nc=1\ninclude usercfg.txt", extra="[pi4]\nb=1")
    assert (written(settings), found) == ("a=1\n[pi4]\nb=1\nc=1\n[all]\n", [])
    assert settings[1].line.file == "/boot/firmware/extra.txt"


@pytest.mark.parametrize(
    ("line", "reason", "hint"),
    [
        ("camera_auto_detect=1", "no overlays for CSI cameras", "own-kernel"),
        ("display_auto_detect=1", "no overlays for DSI displays", "own-kernel"),
        ("kernel=kernel8.img", "abupdate decides", "Take the line out"),
        ("arm_64bit=0", "abupdate decides", "Take the line out"),
        ("os_prefix=mine/", "abupdate decides", "Take the line out"),
        ("initramfs initrd.img followkernel", "abupdate decides", "Take the line out"),
        ("cmdline=mine.txt", "arguments come from the release", "KernelCommandLine="),
        ("enable SPI", "it is no setting", "NAME=VALUE"),
        ("dtoverlay=i2c\u2013rtc", "only plain ASCII", "Type the line again"),
        ("gpu_mem_512=24", "by the size of memory", "gpu_mem=16"),
        ("start_file=start_cd.elf", "the cut-down firmware", "gpu_mem=16"),
        ("fixup_file=fixup4cd.dat", "the cut-down firmware", "gpu_mem=16"),
        ("enable_uart=0", "UART has no clock", "dtoverlay=disable-serial-console"),
        ("[pi6]", "no such filter", "[pi4]"),
        ("[pi4] arm_boost=1", "no such filter", "a line of its own"),
        ("include config.txt", "includes itself", "Take the line out"),
    ],
)
def test_a_line_that_can_have_no_effect_is_named_and_left_out(line, reason, hint):
    settings, [finding] = read(f"# first\n{line}\n")
    assert settings == []
    assert finding.message.startswith("/boot/firmware/config.txt, line 2: ")
    assert reason in finding.message
    assert hint in finding.hint


def test_a_kernel_with_overlays_may_look_for_a_camera():
    settings, found = read("camera_auto_detect=1", has_overlays=True)
    assert (written(settings), found) == ("camera_auto_detect=1\n", [])


def test_a_trial_may_differ_from_later_boots_only_in_its_watchdog():
    settings, [finding] = read("[tryboot]\nkernel_watchdog_timeout=15\ndtparam=spi=on")
    assert written(settings) == "[tryboot]\nkernel_watchdog_timeout=15\n[all]\n"
    assert "line 3: 'dtparam=spi=on' has no effect" in finding.message


@pytest.mark.parametrize(
    ("text", "pi3", "pi4", "refused"),
    [
        ("gpu_mem=128", "start.elf", "start4.elf", 0),
        ("gpu_mem=32", "start.elf", "start4.elf", 0),
        ("gpu_mem=16", "start_cd.elf", "start4cd.elf", 0),
        ("gpu_mem=24", "start_cd.elf", "start4cd.elf", 0),
        ("gpu_mem=16\nstart_x=1", "start_x.elf", "start4x.elf", 1),
        ("[pi4]\nstart_x=1", "start.elf", "start4x.elf", 0),
        ("[cm4]\ngpu_mem=16", "start.elf", "start4.elf", 1),
        ("[gpio4=1]\nstart_x=1", "start.elf", "start4.elf", 1),
    ],
)
def test_the_slot_gets_the_firmware_that_the_lines_choose(text, pi3, pi4, refused):
    settings, found = read(text)
    sources, left = config_txt.choose_firmware(settings, list(BOARDS.values()), found)
    assert (sources["start-@.elf"], sources["start4-@.elf"], len(found)) == (pi3, pi4, refused)
    assert "start_x" not in config_txt.main_file(left).encode().decode()


def test_the_first_stage_finds_its_settings_in_the_main_file():
    settings, _ = read("[pi4]\ngpu_mem=128\narm_boost=1")
    assert b"\n[pi4]\ngpu_mem=128\n[all]\n" in config_txt.main_file(settings).encode()
    assert written(settings) == "[pi4]\narm_boost=1\n[all]\n"
    with pytest.raises(Error, match="than fit into one sector"):
        config_txt.main_file(settings * 30)


def test_the_build_fails_on_such_lines(capsys):
    _, found = read("camera_auto_detect=1\nkernel=mine")
    with pytest.raises(Error, match="line 1: 'camera_auto_detect=1' has no effect") as failure:
        findings.report(found)
    assert "own-kernel" in failure.value.hint
    assert "line 2: 'kernel=mine' has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    "owners", [b"enable_uart=0", b"enable_uart=0\n[none]", b"[pi3]\nenable_uart=0\n[pi5]"]
)
def test_the_owners_file_cannot_stop_the_uart(owners):
    card = {"config.txt": config_txt.main_file([]).encode(), "usercfg.txt": owners}
    lines = config.lines(card.get, "config.txt", config.Sections(BOARDS["pi3b"]), [])
    assert [line.value for line in lines if line.name == "enable_uart"] == ["0", "1"]
