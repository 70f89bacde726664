"""Giving cards their identities."""

import json
import shutil
import subprocess

import pytest

from abupdate.device.lifecycle import reset
from abupdate.device.setup.apply import set_up
from abupdate.disk.fat import Fat
from abupdate.factory import card as factory
from cards import Card, Releases
from trees import put

pytestmark = pytest.mark.strategy("snapshot")

FILES = {
    factory.MARK: "yes",
    "etc/hostname": "appliance\n",
    "etc/passwd": "root:x:0:0::/:\napp:x:900:901::/:\n",
}
SHEET = """\
Device ID;Hostname;Wifi name;Wifi password;text:app/token:app;file:app/tls/key.pem:app;# Customer
pole-1;one;Café;"open; sesame";token-1;keys/1.pem;a
pole-2;two;;;token-2;keys/2.pem;b
;;;;;;
"""


@pytest.fixture
def flash(releases, tmp_path, key):
    (tmp_path / "releases").mkdir()
    own = Releases(tmp_path / "releases", key, lambda number: FILES)
    image = own.image(tmp_path / "built.img", "snapshot")

    def copy(name, source=image):
        subprocess.run(["cp", "--sparse=always", source, tmp_path / name], check=True)
        return Card(tmp_path / name, own)

    return copy


@pytest.fixture
def provision(cli):
    def run(card, *options, status=0):
        result = cli("provision", "--disk", card.path, "--json", *options, status=status)
        assert not any(secret in result.stdout + result.stderr for secret in ("sesame", "token-", "PRIVATE"))
        return json.loads(result.stdout)

    return run


@pytest.fixture
def sheet(tmp_path):
    for number in (1, 2):
        put(tmp_path, f"keys/{number}.pem", f"key {number}")
    return put(tmp_path, "devices.csv", SHEET.replace("\n", "\r\n").encode("utf-8-sig"))


def test_each_card_gets_one_row_and_keeps_it_through_a_factory_reset(flash, provision, sheet):
    first, second, third = map(flash, "abc")
    login = put(sheet.parent, "login.txt", "S3:id:token-3\r\n".encode("utf-16"))
    record = provision(first, "--csv", sheet, "--report-login", login)
    assert provision(first, "--csv", sheet)["ssh_host_key"] == record["ssh_host_key"]
    assert "another card" in provision(second, "--csv", sheet, "--row", "pole-1", status=1)["error"]
    assert "is pole-1 already" in provision(first, "--csv", sheet, "--row", "pole-2", status=1)["error"]
    other = provision(second, "--csv", sheet)
    assert (other["device_id"], other["ssh_host_key"] == record["ssh_host_key"]) == ("pole-2", False)
    assert "every row" in provision(third, "--csv", sheet, status=1)["error"]
    books = sheet.with_suffix(".csv.provisioned").read_text().splitlines()
    assert [json.loads(line)["hostname"] for line in books] == ["one", "two"]

    try:
        first.boot()
        owners = b"Hostname=mine\nDeviceID=mine\nWifiName=home\nWifiPassword=password\nAddress=10.1.2.3/24\n"
        owners += b"ReportLogin=bearer:mine\n"
        Fat(first.run / "partitions/firmware").create("setup.txt", owners)
        set_up(first.this_boot, first.root)
        state = first.run / "state"
        assert (state / "report-login").read_text() == "bearer:mine\n"
        with first.device() as device:
            reset.request(device)
        first.boot()
        assert (state / "report-login").read_text() == "s3:id:token-3\n"
        with first.device(write=False) as device:
            assert (device.id, (first.root / "etc/hostname").read_text()) == (
                "pole-1",
                "one\n",
            )
        assert f"ssid={'Café'.encode().hex()}" in (state / "wifi.conf").read_text()
        assert (b"home".hex() in (state / "wifi.conf").read_text(), list(state.glob("credentials/*"))) == (
            False,
            [],
        )
        assert ((state / "app/token").read_text(), (state / "app/tls/key.pem").read_text()) == (
            "token-1",
            "key 1",
        )
        modes = [
            (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777)
            for path in (state / "app", state / "app/token")
        ]
        assert modes == [(900, 901, 0o700), (900, 901, 0o600)]
        shown = subprocess.check_output(
            ["ssh-keygen", "-lf", shutil.copy(state / "ssh_host_ed25519_key", sheet.parent)], text=True
        )
        assert record["ssh_fingerprint"] in shown
    finally:
        first.power_off()


def test_copies_of_a_card_that_has_booted_are_found_out(flash, provision, sheet):
    (first := flash("a")).boot()
    first.power_off()
    second = flash("b", first.path)
    provision(first, "--csv", sheet)
    assert "copies of one" in provision(second, "--csv", sheet, status=1)["error"]


def test_a_mistake_changes_no_card_and_spends_no_row(flash, provision, sheet, cards):
    card, secret = flash("a"), sheet.with_name("keys") / "1.pem"
    for options, cause in [
        ([f"--file=token:nobody={secret}"], "no user 'nobody'"),
        ([f"--file=../token={secret}"], "no place for a secret"),
        ([f"--file=state.json={secret}"], "abupdate uses that name"),
        ([f"--file=app/other={secret}", "--csv", sheet], "its folder belongs to root"),
        (["--hostname=a b"], "Hostname must be"),
        (["--setup", put(sheet.parent, "setup.txt", "WifiPassword=open sesame")], "WifiName is missing"),
    ]:
        assert cause in provision(card, *options, status=1)["error"]
    assert "knows no provisioning" in provision(cards(), "--id=x", status=1)["error"]
    assert provision(card, "--csv", sheet)["device_id"] == "pole-1"


def test_a_card_does_not_take_one_device_s_secrets_to_another(flash, provision, sheet):
    card = flash("a")
    provision(card, "--id=pole-1", f"--file=token={sheet}")
    assert provision(card, "--id=pole-1", "--hostname=gate")["device_id"] == "pole-1"
    assert "is pole-1 already" in provision(card, "--id=pole-2", status=1)["error"]
    assert "the sheet names the device" in provision(card, "--id=pole-2", "--csv", sheet, status=1)["error"]


def test_the_image_for_all_cards_gets_no_secret(flash, provision, tmp_path):
    image = flash("app_1.img")
    put(tmp_path, "app_1.img.bmap", "")
    before = image.path.stat().st_mtime_ns
    assert "the image for all cards" in provision(image, "--id=pole-1", status=1)["error"]
    assert image.path.stat().st_mtime_ns == before


def test_a_sheet_that_was_saved_under_another_name_gives_no_row_twice(flash, provision, sheet):
    provision(flash("a"), "--csv", sheet)
    copy, second = shutil.copy(sheet, sheet.with_name("new.csv")), flash("b")
    assert "pole-1 has been given" in provision(second, "--csv", copy, status=1)["error"]
    shutil.copy(f"{sheet}.provisioned", f"{copy}.provisioned")
    assert provision(second, "--csv", copy)["device_id"] == "pole-2"
