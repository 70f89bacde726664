"""The bill of materials."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL

from abupdate.build import pack
from abupdate.build.image import sbom
from trees import put

STATUS = """\
Package: libstdc++6
Status: install ok installed
Architecture: arm64
Source: gcc-14 (14.2.0-19)
Version: 14.2.0-19+b1
Provides: libcxx (= 6)
Description: a "library"
 Version: not a field

Package: app
Status: hold ok installed
Architecture: all
Version: 1:2~rc1
Depends: absent | libcxx:any (>= 5), app

Package: removed
Status: deinstall ok config-files
Version: 3
"""


@pytest.fixture
def text(tmp_path):
    put(tmp_path, "var/lib/dpkg/status", STATUS)
    return sbom.describe(
        tmp_path, pack.describe(tmp_path, version="1.1", compatible="box"), "ab" * 32
    ).decode()


def test_it_is_valid(text):
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(text) is None
    assert validator.validate_str(text.replace('"library"', '"package"', 1))


def test_it_names_what_is_installed_and_what_that_needs(text):
    document = json.loads(text)
    app, library = (component["purl"] for component in document["components"] if "purl" in component)
    assert PackageURL.from_string(app)[:4] == ("deb", "debian", "app", "1:2~rc1")
    assert PackageURL.from_string(library)[2:5] == (
        "libstdc++6",
        "14.2.0-19+b1",
        {"arch": "arm64", "distro": "debian-13", "upstream": "gcc-14@14.2.0-19"},
    )
    needs = {item["ref"]: item["dependsOn"] for item in document["dependencies"]}
    assert needs == {"release": ["abupdate", app, library], app: [library], library: []}
