"""The bill of materials."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from packageurl import PackageURL

from abupdate.build.compliance import inventory, licences, sbom
from abupdate.encode import pack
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


@pytest.fixture
def validator():
    from cyclonedx.validation.json import JsonStrictValidator  # it would add seconds to each collection

    return JsonStrictValidator(SchemaVersion.V1_6)


def test_it_is_valid(text, validator):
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


KERNEL = """\
Package: linux-image-6.12.1-arm64
Status: install ok installed
Source: linux-signed-arm64 (6.12.1+1)
Version: 6.12.1-1
Built-Using: linux (= 6.12.1-1)

Package: login
Status: install ok installed
Source: util-linux (1:2.41-5-x-2)
Version: 1:4.16
"""
METADATA = "Metadata-Version: 2.4\nName: {}\nVersion: 1.0\n{}\n\nLicense: only a word in its description\n"
FORMAT = "Format: https://www.debian.org/doc/packaging-manuals/copyright-format/1.0/\n\n"
LAYER = "usr/lib/containers/storage/overlay/1/diff"
FILES = {
    "var/lib/dpkg/status": KERNEL,
    "var/lib/dpkg/info/login.list": "/usr/lib/python3/dist-packages/debians-1.0.dist-info\n",
    "usr/share/doc/util-linux/copyright": FORMAT
    + "Files: *\nLicense: GPL-2+ or Expat\n\nLicense: public-domain\n",
    "usr/lib/python3/dist-packages/debians-1.0.dist-info/METADATA": METADATA.format(
        "debians", "License: MIT"
    ),
    "opt/venv/Py_App-1.0.dist-info/METADATA": METADATA.format("Py_App", "License-Expression: Apache-2.0"),
    "opt/web/node_modules/@scope/left/package.json": '\ufeff{"name": "@scope/left", "version": "2.0.0", '
    '"license": "ISC"}',
    "opt/web/node_modules/@scope/left/esm/package.json": '{"name": "inner", "version": "9"}',
    "opt/web/node_modules/broken/package.json": "[",
    "usr/lib/abupdate/unpacked/u-boot": "Package: u-boot\nVersion: 2025.01-3\n",
    "usr/lib/containers/storage/overlay-images/images.json": '[{"names": ["localhost/app:release"], '
    '"layer": "1"}]',
    f"{LAYER}/etc/os-release": 'ID=alpine\nVERSION_ID="3.20.1"\n',
    f"{LAYER}/lib/apk/db/installed": "P:libssl3\nV:3.3.1-r0\nA:aarch64\nL:Apache-2.0\no:openssl\n",
    f"{LAYER}/app/flask-1.0.dist-info/METADATA": METADATA.format(
        "flask", "Classifier: License :: OSI Approved :: BSD License"
    ),
}


def test_it_lists_languages_containers_and_the_boot_set_with_their_licences(tmp_path, validator):
    for name, content in FILES.items():
        put(tmp_path, name, content)
    (tmp_path / "usr/share/doc/login").symlink_to("/usr/share/doc/util-linux")
    text = sbom.describe(tmp_path, pack.describe(tmp_path, version="1", compatible="box"), "ab" * 32).decode()
    assert validator.validate_str(text) is None
    found = {item["purl"]: item for item in json.loads(text)["components"] if "purl" in item}
    named = {
        purl: [next(iter(one["license"].values())) for one in item.get("licenses", [])]
        for purl, item in found.items()
    }
    login = "pkg:deb/debian/login@1:4.16?distro=debian-13&upstream=util-linux%401:2.41-5-x-2"
    assert named == {
        "pkg:deb/debian/linux-image-6.12.1-arm64@6.12.1-1?distro=debian-13&upstream=linux": [],
        login: ["GPL-2.0-or-later", "MIT", "public-domain"],
        "pkg:deb/debian/u-boot@2025.01-3?distro=debian-13": [],
        "pkg:pypi/py-app@1.0": ["Apache-2.0"],
        "pkg:npm/%40scope/left@2.0.0": ["ISC"],
        "pkg:apk/alpine/libssl3@3.3.1-r0?arch=aarch64&distro=alpine-3.20.1&upstream=openssl": ["Apache-2.0"],
        "pkg:pypi/flask@1.0": ["BSD License"],
    }
    source = {item["name"].rpartition(":Src")[2]: item["value"] for item in found[login]["properties"]}
    assert source == {"Name": "util-linux", "Epoch": "1", "Version": "2.41-5-x", "Release": "2"}
    assert {"name": "abupdate:container", "value": "localhost/app:release"} in found["pkg:pypi/flask@1.0"][
        "properties"
    ]


def test_no_link_leads_out_of_the_tree(tmp_path):
    put(tmp_path, "outside", "the host's")
    own = put(tmp_path, "tree/outside", "the release's")
    for name, target in {"up": "../../outside", "absolute": tmp_path / "outside", "loop": "loop"}.items():
        (tmp_path / "tree" / name).symlink_to(target)
    assert [inventory.inside(own.parent, name) for name in ("up", "absolute", "loop")] == [own, None, None]


@pytest.mark.parametrize(
    ("notice", "named"),
    [
        ("Version 3, or any later version. See `/usr/share/common-licenses/GPL-3'.", ["GPL-3"]),
        (
            "/usr/share/common-licenses/LGPL-2.1, /usr/share/common-licenses/Apache-2.0.",
            ["Apache-2.0", "LGPL-2.1"],
        ),
        ("See /usr/share/common-licenses/Artistic.", ["Artistic"]),
        ("Free text.\nLicense: GPL-2\n", ["GPL-2"]),
        (FORMAT + "License: GPL-2 or LGPL-2.1+\n", ["GPL-2.0-only", "LGPL-2.1-or-later"]),
        (FORMAT + "License: GPL-2\n\nLicense: GPL-2\n version 2, or any\n later version\n", ["GPL-2"]),
        (FORMAT + "License: Artistic or GPL\n", ["Artistic", "GPL"]),
    ],
)
def test_no_identifier_is_guessed_from_a_notice(notice, named):
    assert licences.named_in(notice) == named


@pytest.mark.parametrize(
    ("name", "licence"),
    [
        ("GPL-3.0", {"name": "GPL-3.0"}),
        ("LGPL-2.1", {"name": "LGPL-2.1"}),
        ("Artistic", {"name": "Artistic"}),
        ("GPL-3.0-only", {"id": "GPL-3.0-only"}),
        ("GPL-2.0+", {"id": "GPL-2.0-or-later"}),
    ],
)
def test_no_identifier_is_guessed_from_a_language_s_metadata(tmp_path, name, licence):
    put(tmp_path, "opt/app-1.0.dist-info/METADATA", METADATA.format("app", f"License: {name}"))
    document = json.loads(
        sbom.describe(tmp_path, pack.describe(tmp_path, version="1", compatible="box"), "ab" * 32)
    )
    assert document["components"][-1]["licenses"] == [{"license": licence}]


def test_it_lists_compiled_modules_by_their_source(tmp_path, validator):
    stanzas = {
        "linux-source-6.12": "Version: 6.12.1-1\nSource: linux\nArchitecture: all\nPath: /extra\n",
        "acme": "Version: 2.1\nLicense: Dual MIT/GPL\nPath: /updates/acme\n",
    }
    for name, text in stanzas.items():
        put(tmp_path, f"{inventory.COMPILED}/{name}/control", f"Package: {name}\n{text}")
    notice = put(tmp_path, f"{inventory.COMPILED}/acme/LICENSE", "Terms.\n")
    text = sbom.describe(tmp_path, pack.describe(tmp_path, version="1", compatible="box"), "ab" * 32).decode()
    assert validator.validate_str(text) is None
    parts = {part["name"]: part for part in json.loads(text)["components"]}
    assert PackageURL.from_string(parts["linux-source-6.12"]["purl"]).qualifiers["upstream"] == "linux"
    assert parts["acme"]["purl"] == "pkg:generic/acme@2.1"
    assert parts["acme"]["licenses"] == [{"license": {"name": "Dual MIT/GPL"}}]
    assert inventory.take(tmp_path)[0].packages[0].notices == [notice]
