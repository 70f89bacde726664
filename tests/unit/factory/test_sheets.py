"""The sheet that `provision` reads, as spreadsheets save it."""

import pytest

from abupdate.device.setup import wifi
from abupdate.errors import Error
from abupdate.factory import provision, sheet
from abupdate.factory.ledger import ledger_of
from trees import put

TEXT = 'DeviceID,WifiName,WifiPassword,text:token\n007,Café,"a, b; ""c""","two\nlines"\n008,Open,none,x\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(",", "\t").replace("a\t", "a,").encode("utf-16"),
        f"sep=;\n{TEXT.replace(',', ';').replace('a;', 'a,')};;;\n".encode(),
        f"\n{TEXT.replace('ID,', 'ID, ').replace('token', 'token,,')}\n\n".encode(),
    ],
)
def test_every_way_of_saving_reads_alike(tmp_path, data):
    rows = sheet.read(put(tmp_path, "devices.csv", data))
    assert {name: (dict(row.settings), row.texts) for name, row in rows.items()} == {
        "007": (
            {"DeviceID": "007", "WifiName": "Café", "WifiPassword": 'a, b; "c"'},
            {"token": "two\nlines"},
        ),
        "008": ({"DeviceID": "008", "WifiName": "Open", "WifiPassword": ""}, {"token": "x"}),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("PK\3\4", "a workbook"),
        ("", "no row"),
        ("a,sesame\nb,sesame", "title of column 1 is unknown"),
        ("DeviceID,ID\na,b", "two columns have DeviceID"),
        ("DeviceID\na\n\na", "row 4: it has the DeviceID of .*row 2"),
        ("DeviceID,Hostname\n,a", "row 2: it has no DeviceID"),
        ("DeviceID,WifiPassword\na,open, sesame", "column 3 has no title"),
        ("DeviceID;Hostname\n1,23457E+11;a", "rounded the number"),
        ("DeviceID,text:token,file:token:app\na,b,c", "two columns have token"),
        ("DeviceID,WifiName,WifiPassword\na,home,", "row 2: it has no WifiPassword"),
        ("DeviceID,text:token\na,sesame ", "row 2: the text for token starts or ends with a space"),
        ("DeviceID,text:token\na", "nothing for token"),
        ('DeviceID,Hostname\na,"sesame\nb,c', "row 2: it cannot be read as CSV"),
    ],
)
def test_a_mistake_is_named_without_a_secret(tmp_path, text, cause):
    with pytest.raises(Error, match=cause) as refusal:
        sheet.read(put(tmp_path, "devices.csv", text))
    assert "sesame" not in str(refusal.value)


@pytest.fixture
def orders(tmp_path):
    def read(text, *, settings=(), setup=None, files=()):
        request = provision.Request(
            disk=tmp_path / "card",
            setup=setup and put(tmp_path, "setup.txt", setup),
            settings=list(settings),
            files=list(files),
            sheet=text and put(tmp_path, "devices.csv", text),
            row=None,
        )
        return provision.orders(request)

    return read


@pytest.mark.parametrize("cell", ["Kiosk #1", "kiosk ;1", "kiosk # north", "'kiosk'"])
@pytest.mark.parametrize("title", ["DeviceID", "Hostname"])
def test_nothing_is_cut_from_a_cell_to_make_it_fit(orders, title, cell):
    row = {"DeviceID": "a", title: cell}
    with pytest.raises(Error, match=f"row 2: {title} must be"):
        orders(f"{','.join(row)}\n{','.join(row.values())}")
    with pytest.raises(Error, match=f"the options: {title} must be"):
        orders(None, settings=[(title, cell)])


def test_cells_are_literal(orders):
    key = "-----BEGIN\n  key #1\n-----END\n"
    [order] = orders(f'DeviceID,WifiName,WifiPassword,text:a,text:b\n12e45,#1 ;x, a #b ;c ,"{key}",#Sesame!')
    assert order.form.device_id == "12e45"
    assert [secret.data for secret in order.secrets] == [key.encode(), b"#Sesame!"]
    written = wifi.configuration(*order.form.networks).decode()
    assert f"ssid={b'#1 ;x'.hex()}\n" in written
    assert f"sae_password={b' a #b ;c '.hex()}\n" in written


@pytest.mark.parametrize("title", ["DeviceID", "WifiName", "WifiPassword", "text:token", "file:key"])
@pytest.mark.parametrize(
    "cell",
    [
        *("9E+18", "8.9e+18", "1,23457E+11", "1.2E-05", "########", "Err:502"),
        *(
            "#N/A",
            "#REF!",
            "#DIV/0!",
            "#NAME?",
            "#VALUE!",
            "#NV",
            "#BEZUG!",
            "#¡VALOR!",
            "#\u041d/\u0414",
            "#ЗНАЧ!",
        ),
    ],
)
def test_what_a_spreadsheet_has_made_of_a_value_is_refused(orders, title, cell):
    row = {"DeviceID": "a", title: cell}
    with pytest.raises(Error, match=r"row 2: .*a spreadsheet"):
        orders(f"{';'.join(row)};#note\n{';'.join(row.values())};#N/A")


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("DeviceID,Hostname\na,Gate\nb,door\nc,gate", {}, "row 4: it has the Hostname of .*row 2"),
        ("DeviceID,Address\na,10.0.0.7/24\nb,10.0.0.7/25", {}, "row 3: it has the Address of .*row 2"),
        ("DeviceID,Address\na,fd00::7/64\nb,FD00:0::7/64", {}, "row 3: it has the Address of"),
        ("DeviceID\na\nb", {"settings": [("Hostname", "gate")]}, "row 3: it has the Hostname of"),
        ("DeviceID\na\nb", {"setup": "Address=10.0.0.7/24"}, "row 3: it has the Address of"),
        ("DeviceID\na", {"setup": "WifiName=a\nWifiName=b"}, "line 2: WifiName must be given only once"),
        ("DeviceID,file:key\na,keys\\a.pem", {}, "row 2: .*a.pem: No such file"),
        ("DeviceID,WifiName\na,Склад".encode("cp1251"), {}, "devices.csv, line 2: this is not UTF-8"),
        (None, {"setup": "WifiName=Склад".encode("cp1251")}, "setup.txt, line 1: this is not UTF-8"),
    ],
)
def test_no_card_is_written_from_a_sheet_with_a_slip(orders, text, options, cause):
    with pytest.raises(Error, match=cause):
        orders(text, **options)


def test_rows_may_share_dhcp_and_the_release_s_host_name(orders):
    assert len(orders("DeviceID,Hostname,Address\na,,dhcp\nb,,dhcp")) == 2


def test_one_place_takes_one_file(orders, tmp_path):
    file = put(tmp_path, "token", "sesame")
    with pytest.raises(Error, match="names app/token twice"):
        orders(None, files=[("app/token", file), ("app/token:app", file)])


RECORD = '{"device_id": "007", "hostname": "gate", "card": "c", "machine_id": "m"}'


@pytest.mark.parametrize(
    "line", [RECORD[:30], "[]", '{"device_id": "b"}', '{"device_id": 7, "card": "c"}', "\0x"]
)
def test_the_damaged_line_of_a_ledger_is_named(tmp_path, line):
    put(tmp_path, "devices.csv.provisioned", f"{RECORD}\n\n{line}\n{RECORD}\n")
    with pytest.raises(Error, match=r"provisioned, line 3\b"), ledger_of(tmp_path / "devices.csv"):
        pass


@pytest.mark.parametrize(
    ("name", "device_id", "hostname", "cause"),
    [
        ("devices.csv", "7", "", "already, as 007"),
        ("devices.csv", "north", "gate", "already, as 007"),
        ("devices (2).csv", "007", "", "already, says .*devices.csv.provisioned"),
    ],
)
def test_no_edit_or_copy_of_the_sheet_frees_a_row(tmp_path, name, device_id, hostname, cause):
    put(tmp_path, "devices.csv.provisioned", RECORD)
    with ledger_of(tmp_path / name) as ledger:
        ledger.check_is_free("008", "door")
        with pytest.raises(Error, match=cause):
            ledger.check_is_free(device_id, hostname)
