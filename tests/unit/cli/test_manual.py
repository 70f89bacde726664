"""The man page and the completion."""

import re
import subprocess

import pytest


def test_the_man_page_has_all_that_the_help_has(cli):
    page = cli("--man").stdout.replace("\\-", "-")
    sections = {text.split()[0]: text for text in page.split("\n.SS ")[1:]}
    assert list(sections) == re.findall(r"^    ([a-z-]+)\b", cli("--help").stdout, re.M)
    for verb in ("apply", "build", "delta"):
        options = set(re.findall(r"--[a-z-]+", cli(verb, "--help").stdout)) - {"--help"}
        assert options == set(re.findall(r"--[a-z-]+", " ".join(re.findall(r"\\fB.*", sections[verb]))))
    assert set(re.findall(r"^[.']\S*", page, re.M)) == {".TH", ".SH", ".SS", ".TP", ".PP"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("d", "data diff delta"),
        ("bo", ""),
        ("--m", "--man"),
        ("--completion ", "bash"),
        ("apply a.abu --re", "--retry --reboot"),
        ("build --strategy s", "snapshot seed"),
        ("build --key ", ""),
        ("apply ", ""),
    ],
)
def test_what_bash_offers(cli, typed, offered):
    """With nothing on offer, it completes the names of files."""
    script = cli("--completion", "bash").stdout
    script += 'COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))\n'
    script += '_abupdate abupdate "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
    command = ["bash", "-c", script, "bash", "abupdate", *typed.split(" ")]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert sorted(words) == sorted(offered.split())
