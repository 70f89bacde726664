"""A cached step is repeated if anything that it has seen is different, and only then."""

import sys

import pytest

from abupdate.build.project import reads
from cards import sh
from trees import put

SCRIPT = """
cd "$1/0"
cat app/requirements.txt linked
[ ! -e app/optional.txt ] || cat app/optional.txt
ls patches
test -f app/main.py
python3 -c 'import json'
mkdir -p made && echo text >made/draft && mv made/draft made/file
chmod 600 made/file && ln -s file made/link
"""


def relink(project):
    (project / "linked").unlink()
    (project / "linked").symlink_to("app/main.py")


@pytest.mark.parametrize(
    ("change", "holds"),
    [
        (lambda project: put(project, "app/main.py", "edited"), True),
        (lambda project: put(project, "app/new.py", "added"), True),
        (lambda project: put(project, "mkosi.output/app_1.abu", ""), True),
        (lambda project: put(project, "app/requirements.txt", "a==1"), True),
        (lambda project: put(project, "app/requirements.txt", "a==2"), False),
        (lambda project: put(project, "app/optional.txt", "b==1"), False),
        (lambda project: put(project, "app/target", "other"), False),
        (lambda project: put(project, "patches/2.patch", ""), False),
        (lambda project: (project / "app/main.py").unlink(), False),
        (lambda project: (project / "made/file").unlink(), False),
        (relink, False),
    ],
)
def test_only_what_was_looked_at_counts(tmp_path, change, holds):
    project, record, view = tmp_path / "a, b", tmp_path / "record", tmp_path / "view"
    for name in ("app/requirements.txt", "app/main.py", "app/target", "patches/1.patch"):
        put(project, name, "a==1")
    (project / "linked").symlink_to("app/target")
    view.mkdir()
    watcher = [sys.executable, "-m", "abupdate.build.mkosi.watcher", record, view, project, "--"]
    assert sh("unshare", "--mount", *watcher, "sh", "-ec", SCRIPT, "sh", view).stdout == b"a==1a==11.patch\n"
    assert (project / "made/link").read_text() == "text\n"
    assert reads.holds(record, [project])
    change(project)
    assert reads.holds(record, [project]) == holds
