"""What the real scanners make of the SBOM, as far as they run without their databases."""

import json
import os
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

import conda_forge
from abupdate.tree import scan
from vm.maker import run

pytestmark = [pytest.mark.full, pytest.mark.strategy("snapshot"), pytest.mark.minutes(1)]


@pytest.fixture
def sources(built):
    """Each package's source and its version, as dpkg gives them."""
    fields = "--showformat=${Package} ${source:Package} ${source:Version} ${Version}\n"
    rows = map(
        str.split,
        run("dpkg-query", f"--admindir={built}/tree/usr/lib/sysimage/dpkg", "--show", fields).splitlines(),
    )
    found = {
        name: ("linux", own) if re.match(r"linux-image-\d", name) else (source, version)
        for name, source, version, own in rows
    }
    assert len(found) == len(scan.packages(built / "tree")) > 100
    assert {"glibc", "openssh", "linux"} <= {source for source, _ in found.values()}
    return found


def test_trivy_has_every_source_and_licences(built, sources, tmp_path):
    options = ["--offline-scan", "--skip-version-check", "--disable-telemetry", f"--cache-dir={tmp_path}"]
    options += ["--scanners=license", "--list-all-pkgs", "--format=json"]
    results = json.loads(run(conda_forge.program("trivy"), "sbom", *options, built / "appliance_1.cdx.json"))[
        "Results"
    ]
    [packages] = (result["Packages"] for result in results if result.get("Type") == "debian")

    def version(package):
        epoch, release = package.get("SrcEpoch"), package.get("SrcRelease")
        return (f"{epoch}:" if epoch else "") + package["SrcVersion"] + (f"-{release}" if release else "")

    seen = {package["Name"]: (package["SrcName"], version(package)) for package in packages}
    assert seen.keys() - sources.keys() == {"raspi-firmware", "u-boot"}
    assert {name: seen[name] for name in sources} == sources
    assert sum("Licenses" in package for package in packages) > 0.9 * len(packages)


def test_grype_looks_up_every_source(built, sources, tmp_path):
    with closing(sqlite3.connect(tmp_path / "vulnerability.db", isolation_level=None)) as database:
        database.execute(
            "CREATE TABLE db_metadata (build_timestamp datetime, model int, revision int, addition int)"
        )
        database.execute("INSERT INTO db_metadata VALUES ('2026-01-01 00:00:00+00:00', 6, 1, 0)")
    switches = dict.fromkeys(
        ("GRYPE_DB_AUTO_UPDATE", "GRYPE_DB_VALIDATE_AGE", "GRYPE_CHECK_FOR_APP_UPDATE"), "false"
    )
    environment, grype = (
        {**os.environ, **switches, "GRYPE_DB_CACHE_DIR": str(tmp_path / "db")},
        conda_forge.program("grype"),
    )
    run(grype, "db", "import", tmp_path / "vulnerability.db", env=environment)
    command = [grype, "-vvv", f"sbom:{built}/appliance_1.cdx.json"]
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    asked = {}
    for part in log.split("searching for vulnerability matches package=pkg:deb/debian/")[1:]:
        asked[part.partition("@")[0].replace("%2B", "+")] = re.findall(
            r"distro=debian@13 .*package\(name=(\S+)\)", part
        )
    assert [name for name, (source, _) in sources.items() if source not in asked[name]] == []


def test_the_licence_texts_cover_the_boot_set(built, cli, scratch):
    answer = json.loads(
        cli("sources", built / "appliance_1.abu", scratch, "--licences-only", "--json").stdout
    )
    assert answer["without_licence"] == []
    for name, word in (("raspi-firmware", "Broadcom"), ("u-boot", "GPL-2"), ("libc6", "LGPL")):
        assert word in next(scratch.glob(f"licences/release/deb/{name}_*/copyright")).read_text()
