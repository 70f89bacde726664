"""What `publish` tells owners, and what it tells the maker about live updates."""

import json

import pytest

from abupdate.errors import Error
from abupdate.publish import notes, plan
from abupdate.publish.folder import Folder
from abupdate.publish.publish import Request, publish
from abupdate.release import channel
from abupdate.signing import keys
from trees import bundle_of, put

TEXT = "# Größer 🎉\n\n\t<b>100%</b>; $(new)"


@pytest.fixture
def bundle(tmp_path, key):
    def make(version, files=()):
        for name, text in {"opt/app/version": version, **dict(files)}.items():
            put(tmp_path / version, name, text)
        return str(bundle_of(tmp_path / version, tmp_path / f"{version}.abu", key, version=version))

    return make


@pytest.fixture
def change(tmp_path, key_file):
    def run(release=None, to="stable", text=None, **options):
        file = None if text is None else put(tmp_path, "notes.txt", text)
        request = Request(tmp_path / "site", to, release, [str(key_file)], notes=file, **options)
        return publish(request, lambda names: None)

    return run


def notes_in(index, tmp_path):
    digest = index.releases[-1].notes
    return digest and (tmp_path / "site" / channel.notes_file(digest)).read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "  \n"])
def test_notes_read_alike_however_they_were_saved(tmp_path, encoding, end):
    saved = f"\n{TEXT}\n\n".replace("\n", end).encode(encoding)
    assert notes.read(put(tmp_path, "notes", saved)) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("é".encode() * 4001, "more than 4000 characters"),
        (b"\n" * 10**6, "more than 4000 characters"),
        ("one\nGröße".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"one\n\x1b[2J", "line 2: this is a control character"),
        (b"{\\rtf1 new}", "formatted document"),
    ],
    ids=range(5),
)
def test_bad_notes_publish_nothing(change, bundle, tmp_path, content, words):
    with pytest.raises(Error, match=words):
        change(bundle("1"), text=content)
    assert not (tmp_path / "site").exists()


def test_notes_travel_and_change_and_cost_the_index_only_their_hash(change, bundle, tmp_path):
    change(first := bundle("1"), "beta")
    before = (index := tmp_path / "site/beta.index").stat().st_size
    assert change("1", "beta", "🎉" * 4000).written[-1] == "beta.index"
    assert index.stat().st_size - before < 80
    change("1", "beta", TEXT)
    assert not change("1", "beta", TEXT).written
    assert notes_in(change(first, "beta").listed, tmp_path) == TEXT
    assert notes_in(change("1", origin="beta").listed, tmp_path) == TEXT
    change("1", text="Its own")
    assert notes_in(change("1", origin="beta").listed, tmp_path) == "Its own"
    assert not change("1", text="Not yet", dry_run=True).written
    assert not change("1", text="\r\n").listed.releases[-1].notes
    assert len(change(prune=True).deleted) == 2
    assert [path.read_text() for path in tmp_path.glob("site/notes_*")] == [TEXT]
    with pytest.raises(Error, match="no release is named"):
        change(text=TEXT)


def test_each_step_of_a_plan_has_the_notes(change, bundle, tmp_path):
    job = keys.generate(tmp_path / "job.key")
    change(bundle("1"))
    change(bundle("2"), text=TEXT, steps=[10, 100], job_key=tmp_path / "job.key.pub")
    steps = plan.load(Folder(tmp_path / "site"), "stable").content(job).indexes
    assert {notes_in(channel.decode("it", step, None, "stable"), tmp_path) for step in steps} == {TEXT}


def test_an_earlier_publisher_goes_on_with_the_channel(released, change, bundle, tmp_path, key_file):
    change(bundle("1"), text=TEXT)
    options = ["--to", tmp_path / "site", "--channel", "stable", "--key", key_file]
    assert [r["version"] for r in released.answer("publish", bundle("2"), *options)["releases"]] == ["1", "2"]


def test_it_says_from_which_releases_an_update_is_live(change, bundle, cli, tmp_path, key_file):
    declared = {"usr/lib/abupdate/live": "/opt/app app.service"}
    change(bundle("1"))
    assert change(bundle("2")).updates == []
    change(bundle("3", {**declared, "usr/tool": "old"}), "beta")
    change(bundle("4", {**declared, "usr/tool": "new"}), "beta")
    fifth = bundle("5", {**declared, "usr/tool": "new"})
    options = ["--to", tmp_path / "site", "--key", key_file, "--channel"]
    assert {
        "The update from 3 to 5 needs a reboot, since /usr/tool differs.",
        "The update from 4 to 5 is live, and restarts app.service.",
    } <= set(cli("publish", fifth, *options, "beta", "--dry-run").stdout.splitlines())
    found = json.loads(cli("publish", fifth, *options, "beta", "--json", "--deltas", 0).stdout)["live"]
    assert [(u["from"], u["to"], u["possible"], u["path"]) for u in found] == [
        ("3", "5", False, "/usr/tool"),
        ("4", "5", True, None),
    ]
    promoted = change("5", origin="beta").updates
    assert {(u.old, u.switch.path) for u in promoted} == {
        ("1", "/opt/app"),
        ("2", "/opt/app"),
        ("3", "/usr/tool"),
    }
