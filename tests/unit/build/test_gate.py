"""`bundle`, `sign`, `delta` and `publish` refuse what devices could not take, or not get past."""

import hashlib
import json

import pytest

from abupdate.build import gate, traits
from abupdate.device.lifecycle import rehearsal
from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.release import record
from systems import Systems
from trees import put


@pytest.fixture
def systems(tmp_path):
    return Systems(tmp_path)


@pytest.fixture
def answer(cli, tmp_path):
    def run(*arguments, status=0):
        return json.loads(cli(*arguments, "--json", status=status, cwd=tmp_path).stdout)

    return run


@pytest.fixture
def publish(answer, systems, tmp_path):
    """A refusal must leave the folder as it was."""

    def files():
        return {path.name: path.read_bytes() for path in tmp_path.glob("site/*")}

    def run(*arguments, by=("main",), to="stable", status=0):
        before, signing = files(), (f"--key={systems.key(name)}" for name in by)
        found = answer("publish", *arguments, "--to=site", f"--channel={to}", *signing, status=status)
        assert files() == before or not (status or "--dry-run" in arguments)
        return found

    return run


ADDRESS = hashlib.sha256(b"https://example.com/stable").hexdigest()[:8]
MOVED = {"etc/abupdate/abupdate.conf": "Channel=https://example.com/beta"}
UNFIT = {
    "cmdline is not valid": {"usr/lib/kernel/cmdline": "x" * 3000},
    "has no initrd": {"usr/lib/modules/6.1/initrd": None},
    "has no kernel": {"usr/lib/modules/6.1/vmlinuz": None},
    "device tree of release 2 is damaged": {"usr/lib/modules/6.1/devicetree": "text"},
    "longer than a sector": {"usr/lib/abupdate/boot-set/config.txt": "#" * 600},
    "cannot fall back": {"usr/lib/abupdate/trial-data": "/opt/app"},
    "unknown setting": {"etc/abupdate/abupdate.conf": "Chanel=https://example.com/stable"},
    "not an Ed25519 public key": {"usr/lib/abupdate/keys/spare.pub": "ssh-ed25519 AAAA"},
    "ReportTo= has a login": {"etc/abupdate/abupdate.conf": "ReportTo=https://a:b@example.com/r\nReportTo="},
    "login or a query": {"etc/abupdate/abupdate.conf": "ReportTo=https://example.com/r?sig=b"},
    "a login is no setting": {"etc/abupdate/abupdate.conf": "ReportLogin=s3:a:b"},
    "setup.txt holds a report login": {"boot/firmware/setup.txt": "report login: s3:a:b"},
    "report-login holds a report login": {"etc/abupdate/report-login": "s3:a:b"},
    "inside the channel's folder": {
        "etc/abupdate/abupdate.conf": "Channel=https://example.com/a/stable\nReportTo=http://EXAMPLE.com:80//a/r/"
    },
    "release.json cannot be read": {record.FILE: "{"},
}


@pytest.mark.parametrize("cause", UNFIT)
def test_what_a_device_would_refuse_is_not_bundled(answer, systems, tmp_path, cause):
    options = ["-o", "2.abu", "--version=2", "--compatible=box", "--key", systems.key("main")]
    assert cause in answer("bundle", systems.tree("2", files=UNFIT[cause]), *options, status=1)["error"]
    assert not (tmp_path / "2.abu").exists()


HOOK = "usr/lib/abupdate/hooks.d/app"
SETTINGS = "etc/abupdate/abupdate.conf"


def verdict(systems, programs, links=None, files=None):
    """Of the gate, on a release whose /bin is a link, as Debian's is."""
    tree = systems.tree("2", files=files)
    for name, content in {"usr/bin/dash": "\x7fELF", "usr/bin/env": "\x7fELF", **programs}.items():
        put(tree, name, content, 0o755)
    for name, target in {"bin": "usr/bin", "usr/bin/sh": "dash", **(links or {})}.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).symlink_to(target)
    with traits.in_tree(tree, pack.describe(tree, version="2", compatible="box"), []) as release:
        try:
            gate.check_release(release)
        except Error as error:
            return str(error)
    return None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("#!/bin/sh\r\nexit 0\r\n", "has CRLF line ends"),
        ("exit 0\n", "does not start with #!"),
        ("", "does not start with #!"),
        ("\N{BYTE ORDER MARK}#!/bin/sh\n", "does not start with #!"),
        # This machine has these two.
        ("#!/bin/bash\n", "needs /bin/bash, which the release lacks"),
        ("#!/usr/bin/env python3\n", "needs python3, which the release lacks"),
        ("#!/usr/bin/env sh -e\n", "has more than one argument in its #! line"),
        ("#!/bin/sh -e -u\n", "has more than one argument in its #! line"),
        ("#! /bin/sh -eu\n", None),
        ("#!/usr/bin/env -S LANG=C sh -e\n", None),
        ("#!/var/lib/app/bin/python\n", None),
        ("\x7fELF", None),
    ],
)
def test_a_hook_has_to_be_able_to_start(systems, script, cause):
    assert verdict(systems, {HOOK: script}) == (cause and f"the hook /{HOOK} {cause}")


@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ({HOOK: "/opt/app/good"}, None),
        ({HOOK: "../../../../opt/app/crlf"}, "CRLF"),
        ({HOOK: "/opt/app/plain"}, "not executable"),
        ({HOOK: "/bin/true"}, "not executable"),  # this machine has it
        ({HOOK: "app"}, "not executable"),
        ({HOOK: "/var/lib/app/hook"}, None),
        ({HOOK: "/opt/app/crlf", "etc/abupdate/hooks.d/app": "/dev/null"}, None),
        ({f"{HOOK}~": "/opt/app/crlf"}, None),
        ({"etc/abupdate/hooks.d": "/opt/app"}, "CRLF"),
        ({"usr/lib/abupdate/abupdate.conf": "/opt/app/plain"}, "DownloadLimit= is 500 B"),
    ],
)
def test_links_are_followed_as_on_a_device(systems, links, cause):
    programs = {"opt/app/good": "#!/bin/sh\n", "opt/app/crlf": "#!/bin/sh\r\n"}
    said = verdict(systems, programs, links, {"opt/app/plain": "DownloadLimit=500"})
    assert cause in said if cause else said is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("DownloadLimit=500", "DownloadLimit= is 500 B, so no update could come"),
        ("DownloadLimit=15K", "so no update could come"),
        ("RateLimit=256", "RateLimit= is 256 B"),
        ("downloadlimit = '50000' # kB", "line 1: downloadlimit='50000' has no unit"),
        ("RateLimit=2048/s", "has no unit"),
        ("DownloadLimit=16K\nRateLimit=2048B", None),
        ("DownloadLimit=500000000\nRateLimit=0", None),
    ],
)
def test_a_limit_has_to_let_an_update_through(systems, line, cause):
    said = verdict(systems, {}, files={SETTINGS: line})
    assert cause in said if cause else said is None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("#!/bin/sh\nif true; then\n", "syntax error: 3: Syntax error: end of file"),
        ("#!/bin/sh\nwords=(a b)\n", "syntax error: 2:"),
        ("#!/bin/sh\nexit 0\r\n", "CRLF"),
        ("#!/usr/bin/env bash\n\nfi\n", "syntax error: line 3:"),
        ("#!/usr/bin/python3\n\nprint 1\n", "syntax error: line 3: SyntaxError"),
        ("\x7fELF" + "\0" * 14 + "\x08\0", "another kind of processor"),
        ("#!/bin/bash\nshopt -s extglob\nls !(a)\ntouch ran\n", None),
        ("#!/bin/sh\n'''exec' python3 \"$0\"\n' '''\nprint(1)\n", None),
        ("#!/usr/bin/python3\nopen('ran', 'w')\r\n", None),
    ],
)
def test_inside_the_release_a_hook_is_read_by_its_interpreter(tmp_path, monkeypatch, script, cause):
    """The build runs this in the tree, where the interpreters are the release's."""
    monkeypatch.chdir(tmp_path)
    for name in ("bin/sh", "bin/bash", "usr/bin/env", "usr/bin/python3"):
        put(tmp_path, name, "", 0o755)
    put(tmp_path, HOOK, script, 0o755)
    said = [str(fault) for _, fault in rehearsal.faults(tmp_path) if HOOK in str(fault)]
    assert [cause in line for line in said] == [True] if cause else said == []
    assert not (tmp_path / "ran").exists()


def test_nor_is_a_copy_of_a_key_that_signs_updates(answer, systems):
    tree = systems.tree("2", ["main", "spare"], {"opt/app/notes": systems.key("spare").read_text()})
    options = ["-o", "2.abu", "--version=2", "--compatible=box", "--key", systems.key("main")]
    assert "/opt/app/notes holds the private key" in answer("bundle", tree, *options, status=1)["error"]


def test_nor_is_it_signed_or_published(answer, publish, systems):
    unfit = systems.bundle("2", files=UNFIT["cmdline is not valid"])
    assert "cmdline" in answer("sign", unfit, "--key", systems.key("main"), status=1)["error"]
    assert "cmdline" in publish(unfit, status=1)["error"]
    for number, files in enumerate([{HOOK: "#!/bin/sh"}, {SETTINGS: "DownloadLimit=500"}], 4):
        assert publish(systems.bundle(str(number), files=files), status=1)["code"] == "not-updatable"
    assert "trusts no key" in publish(systems.bundle("3", []), status=1)["error"]


def test_a_development_build_is_marked_and_no_real_key_vouches_for_it(answer, publish, systems):
    real, mark = systems.bundle("1"), systems.fingerprint("development")
    made = systems.bundle("2", ["main", "development"], signer="development", development_key=mark)
    assert (answer("info", real)["development"], answer("info", made)["development"]) == (False, True)
    key = f"--key={systems.key('main')}"
    answer("delta", real, made, "-o", "own.abu", "--key", systems.key("development"))
    for refused in (
        answer("sign", made, key, status=1),
        answer("sign", "own.abu", key, status=1),
        answer("delta", real, made, "-o", "delta.abu", key, status=1),
        answer("bundle", "tree-2", "-o", "3.abu", "--version=3", "--compatible=box", key, status=1),
        publish(made, status=1),
    ):
        assert "is a development build" in refused["error"]
    publish(made, by=["development"], to="desk")
    trust = f"--trust={systems.key('development')}.pub"
    assert "development build" in publish("2", "--from=desk", trust, status=1)["error"]


def test_so_it_is_with_one_of_an_older_abupdate(answer, systems):
    files = {"usr/lib/abupdate/abupdate.conf": "AllowPush=yes\n# These are the defaults.\n"}
    made = systems.bundle("1", ["development"], files, signer="development", stated=False)
    assert "development build" in answer("sign", made, "--key", systems.key("main"), status=1)["error"]


def test_a_key_signs_only_what_trusts_it_or_retires_it_on_purpose(answer, systems):
    old = f"--key={systems.key('main')}"
    slip = systems.bundle("2", ["new"], signer="new")
    assert "would retire that key" in answer("sign", slip, old, status=1)["error"]
    meant = systems.bundle("3", ["new"], signer="new", gives_up=[f"key:{systems.fingerprint('main')}"])
    assert answer("sign", meant, old)["result"] == "done"


@pytest.mark.parametrize("publisher", ["today", "earlier"])
def test_nothing_is_lost_unless_the_release_gives_it_up(publish, systems, released, tmp_path, publisher):
    has = {"usr/lib/abupdate/open-data": "#!/bin/sh"}
    if publisher == "today":
        publish(systems.bundle("1", ["main", "spare"], profiles=["encrypted"]))
    else:
        first = systems.bundle("1", ["main", "spare"], has, stated=False)
        released.run("publish", first, "--to=site", "--channel=stable", "--key=main.key", cwd=tmp_path)
    spare, no_channel = systems.fingerprint("spare"), {"etc/abupdate/abupdate.conf": ""}
    slips = {
        f"--retire {spare}": systems.bundle("2", profiles=["encrypted"]),
        "--drop-profile encrypted": systems.bundle("3", ["main", "spare"]),
        f"--drop-channel {ADDRESS}'": systems.bundle("4.1", ["main", "spare"], MOVED, profiles=["encrypted"]),
        "--drop-channel": systems.bundle("4", ["main", "spare"], no_channel, profiles=["encrypted"]),
    }
    for option, slip in slips.items():
        assert option in publish(slip, status=1)["hint"]
    meant = systems.bundle(
        "5", files=no_channel, gives_up=[f"key:{spare}", "profile:encrypted", f"channel:{ADDRESS}"]
    )
    assert publish(meant)["devices"][-1]["effects"] == [
        f"loses the Channel= or HawkBit= address {ADDRESS}",
        f"loses the key {spare}",
        "loses the profile encrypted",
    ]


def test_a_promotion_is_judged_by_the_channel_that_it_goes_to(publish, systems):
    publish(systems.bundle("1", profiles=["pi5"]))
    publish(systems.bundle("2"), to="beta")
    assert "lacks the profile pi5" in publish("2", "--from=beta", status=1)["error"]


def test_a_key_is_changed_without_cutting_a_device_off(answer, publish, systems):
    retired, old = [f"key:{systems.fingerprint('main')}"], f"--trust={systems.key('main')}.pub"
    publish(systems.bundle("1"))
    stranger = systems.bundle("1.5", ["main", "new"], signer="new")
    assert "on release 1 would refuse 1.5" in publish(stranger, status=1)["error"]
    publish(systems.bundle("2", ["main", "new"]))

    third = systems.bundle("3", ["new"], signer="new", gives_up=retired)
    assert "on release 3 would refuse this channel" in publish(third, status=1)["error"]
    assert "on release 1 would refuse this channel" in publish(third, old, by=["new"], status=1)["error"]
    assert "on release 1 would refuse 3" in publish(third, by=["main", "new"], status=1)["error"]
    publish("2", "--required")
    publish(third, by=["main", "new"])

    assert "would refuse this channel" in publish("3", "--withdraw", by=["new"], status=1)["error"]
    assert [release["version"] for release in publish("--abandon=1", by=["new"])["releases"]] == ["2", "3"]


def test_the_spare_key_takes_over_when_the_main_one_is_lost(publish, systems):
    publish(systems.bundle("1", ["main", "spare"]))
    retired = [f"key:{systems.fingerprint('main')}"]
    rescue = systems.bundle("2", ["spare", "new"], signer="spare", gives_up=retired)
    assert publish(rescue, f"--trust={systems.key('main')}.pub", by=["spare"])["result"] == "done"


def test_what_is_wrong_already_never_holds_up_a_withdrawal(cli, released, systems, tmp_path):
    options = ["--to=site", "--channel=stable", "--key=main.key"]
    for made in (systems.bundle("1", ["main", "spare"]), systems.bundle("2"), systems.bundle("3")):
        released.run("publish", made, *options, "--deltas=0", cwd=tmp_path)
    said = cli("publish", "3", "--rollout=50", *options, cwd=tmp_path, status=1).stderr
    assert "release 2 lacks the key" in said
    assert "withdrawn" in cli("publish", "3", "--withdraw", *options, cwd=tmp_path).stdout


def test_an_unsigned_release_is_signed_first(answer, publish, systems, tmp_path):
    tree = systems.tree("1")
    pack.write_bundle(tree, pack.describe(tree, version="1", compatible="box"), tmp_path / "1.abu", [])
    assert "abupdate sign" in publish("1.abu", status=1)["hint"]
    answer("sign", "1.abu", "--key", systems.key("main"))
    assert publish("1.abu")["result"] == "done"


def test_a_dry_run_says_what_would_change_for_whom(cli, publish, systems, tmp_path):
    first = systems.bundle("1")
    assert publish(first, "--dry-run", by=[])["files"] == []
    assert not (tmp_path / "site").exists()
    publish(first)
    publish(systems.bundle("2"))
    moved = "Channel=https://example.com/stable/?token=another"
    third = systems.bundle("3", ["main", "new"], {"etc/abupdate/abupdate.conf": moved})
    publish(third, "--dry-run")
    command = ["publish", third, "--dry-run", "--rollout=10", "--to=site", "--channel=stable"]
    effects = f"Each gains the key {systems.fingerprint('new')}."
    assert cli(*command, cwd=tmp_path).stdout.splitlines()[:3] == [
        "Devices on 3 would get no update, as before.",
        f"Devices on 2 would get 3 for 10% (before: no update). {effects}",
        f"Devices on 1 would get 3 for 10%, else 2 (before: 2). {effects}",
    ]
    assert (
        "lacks"
        in publish(systems.bundle("4", files={"etc/abupdate/abupdate.conf": ""}), "--dry-run", status=1)[
            "error"
        ]
    )


def test_a_dry_run_says_for_whom_a_release_is_urgent(cli, publish, systems, tmp_path):
    publish(systems.bundle("1", files={"usr/bin/abupdate": "#!/usr/bin/python3"}, stated=False))
    publish(systems.bundle("2", files={"usr/lib/abupdate/abupdate.conf": "AllowUrgent=no"}))
    publish(systems.bundle("3"))
    command = ["publish", systems.bundle("4"), "--urgent", "--dry-run", "--to=site", "--channel=stable"]
    assert cli(*command, cwd=tmp_path).stdout.splitlines()[:4] == [
        "Devices on 4 would get no update, as before.",
        "Devices on 3 would get 4 (before: no update). It is urgent.",
        "Devices on 2 would get 4 (before: 3). They ignore --urgent: they have AllowUrgent=no.",
        "Devices on 1 would get 4 (before: 3). They ignore --urgent: their abupdate is older than 0.3.0.",
    ]
    devices = publish("3", "--urgent", "--rollout=10", "--dry-run")["devices"]
    assert [(d["urgent"], d["ignores_urgent"]) for d in devices] == [
        (0, None),
        (10, "opted-out"),
        (10, "old-updater"),
    ]
