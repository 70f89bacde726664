"""The login for a device's reports."""

import pytest

from abupdate.device.setup import report_login
from abupdate.errors import Error
from abupdate.net.put import region_of


@pytest.mark.parametrize(
    ("lines", "login"),
    [
        (["", ' "S3: id :a/b+c" ', ""], ("s3", "id", "a/b+c")),
        (["basic:me:open: sesame"], ("basic", "me", "open: sesame")),
        (["bearer:a:b"], ("bearer", "", "a:b")),
    ],
)
def test_it_is_read_and_stored(lines, login):
    assert report_login.parse(str(report_login.in_lines(lines, "file"))) == login


@pytest.mark.parametrize(
    "text", ["", "id:sesame", "s3:sesame", "s3::sesame", "s3:id:ses ame", "basic::sesame", "bearer:a\nsesame"]
)
def test_a_mistake_is_not_quoted(text):
    with pytest.raises(Error, match=r"^file does not hold a login$"):
        report_login.in_lines(text.split("\n"), "file")


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("reports.s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3.dualstack.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3.us-west-004.backblazeb2.com", "us-west-004"),
        ("s3-my-fleet-2.s3.ap-south-1.amazonaws.com", "ap-south-1"),
        ("127.0.0.1:9000", "us-east-1"),
    ],
)
def test_the_region_comes_from_the_host(host, region):
    assert region_of(f"https://{host}/reports") == region
