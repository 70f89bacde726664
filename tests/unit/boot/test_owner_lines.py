"""What becomes of the lines that an owner has added to a card's config.txt."""

import pytest

from abupdate.boot import owner_lines
from abupdate.build.boot import config_txt

# As 0.2.0 generated it, for a release with a line for the first stage.
EARLIER = (
    b"arm_64bit=1\nstart_file=start-a.elf\nfixup_file=fixup-a.dat\n[pi4]\nstart_file=start4-a.elf\n"
    b"fixup_file=fixup4-a.dat\n[all]\ngpu_mem=16\nos_prefix=slot-a/\ninclude slot-a/settings.txt\n[all]\n"
    b"include usercfg.txt\n"
)
TODAY = config_txt.main_file([]).encode().replace(b"@", b"a")


def sorted_out(config, generated, release=b"", present=b""):
    """The lines for the main file and for usercfg.txt."""
    lines = owner_lines.added(config, generated)
    moved = owner_lines.for_owners_file(lines, [release], present)
    return owner_lines.for_main_file(lines, [release]), moved.partition(b"config.txt.\n")[2]


@pytest.mark.parametrize("generated", [EARLIER, TODAY])
def test_a_generated_line_is_never_the_owners(generated):
    for edited in (
        generated,
        b"[pi3]\n" + generated.replace(b"[all]\n", b""),
        generated.replace(b"\n", b"\r\n"),
    ):
        assert sorted_out(edited, generated) == sorted_out(edited, None) == (b"", b"")


def test_a_setting_of_the_first_stage_stays_in_the_main_file_with_its_filter():
    config = EARLIER + b"[pi4]\r\ngpu_mem=128\r\narm_freq=1800\r\n[ALL] # back\r\nuart_2ndstage=1"
    assert sorted_out(config, EARLIER, present=b"uart_2ndstage=1\n") == (
        b"[all]\n[pi4]\ngpu_mem=128\n[all]\nuart_2ndstage=1\n[all]\n",
        b"[all]\n[pi4]\narm_freq=1800\n[all]\n",
    )


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (b"gpu_mem=16", b"gpu_mem=32"),
        (b"gpu_mem_1024=0x1F # little", b"gpu_mem_1024=32"),
        (b"gpu_mem=032", b"gpu_mem=32"),
        (b"gpu_mem=33", b"gpu_mem=33"),
        (b"bootcode_delay=1", b"bootcode_delay=1"),
    ],
)
def test_the_full_firmware_gets_the_memory_that_it_needs(line, kept):
    assert sorted_out(TODAY + line, TODAY)[0] == b"[all]\n%s\n[all]\n" % kept


def test_a_line_that_the_release_has_too_is_the_releases():
    assert sorted_out(b"kernel=u-boot.bin\ngpu_mem=16\n", b"", release=EARLIER) == (b"", b"")


@pytest.mark.parametrize(
    "line",
    [
        b"enable_uart=0",
        b"kernel=mine.img",
        b"os_prefix=old/",
        b"start_x=1",
        b"start_file=start.elf",
        b"arm_64bit=0",
    ],
)
def test_a_line_that_would_undo_the_boot_chain_becomes_a_comment_once(line):
    main, moved = sorted_out(TODAY + line, TODAY)
    assert (main, moved) == (b"", b"[all]\n# The release decides this: %s\n[all]\n" % line)
    assert sorted_out(TODAY + line, TODAY, present=moved) == (b"", b"")


def test_the_files_that_the_owners_lines_load():
    files = {
        "usercfg.txt": b"\xef\xbb\xbfdtoverlay=one,pin=4\r\n#dtoverlay=off\r\ninclude More.txt\r\n",
        "more.txt": b"dtoverlay=two:pin=4\ndevice_tree=own.dtb\ndtoverlay=../up\ninclude usercfg.txt",
    }
    assert owner_lines.files_named(files.get) == {"overlays/one.dtbo", "overlays/two.dtbo", "own.dtb"}
