"""The sheet that `provision` reads, as spreadsheets save it."""

import pytest

from abupdate.build.factory import sheet
from abupdate.errors import Error
from trees import put

TEXT = 'DeviceID,WifiName,WifiPassword,text:token\n007,Café,"a, b; ""c""","two\nlines"\n008,Open,,x\n'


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
        ("DeviceID,text:token\na", "nothing for token"),
        ('DeviceID,Hostname\na,"sesame\nb,c', "cannot be read as CSV"),
    ],
)
def test_a_mistake_is_named_without_a_secret(tmp_path, text, cause):
    with pytest.raises(Error, match=cause) as refusal:
        sheet.read(put(tmp_path, "devices.csv", text))
    assert "sesame" not in str(refusal.value)
