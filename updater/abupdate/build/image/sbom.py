"""A release's bill of materials, in CycloneDX 1.6. It has no date, so two builds give the same one."""

import json
import re
import uuid
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from abupdate import __version__
from abupdate.release.manifest import Manifest
from abupdate.tree import scan

_Fields = dict[str, str]


def _purl(package: _Fields) -> str:
    """Scanners look up Debian's advisories by the source package, which `upstream` names."""
    upstream = "@".join(re.findall(r"[^\s()]+", package.get("Source", "")))
    qualifiers = {"arch": package.get("Architecture", ""), "distro": "debian-13", "upstream": upstream}
    query = "&".join(f"{name}={quote(value, safe=':')}" for name, value in qualifiers.items() if value)
    return f"pkg:deb/debian/{quote(package['Package'])}@{quote(package['Version'], safe=':')}?{query}"


def _names(package: _Fields, *fields: str) -> list[str]:
    return re.findall(
        r"(?:^|[,|])\s*([a-z0-9][a-z0-9+.-]*)", ",".join(package.get(name, "") for name in fields)
    )


def _component(package: _Fields) -> dict[str, object]:
    optional = {"publisher": package.get("Maintainer"), "description": package.get("Description")}
    return {
        "type": "library",
        "bom-ref": _purl(package),
        "name": package["Package"],
        "version": package["Version"],
        "purl": _purl(package),
        **{name: value for name, value in optional.items() if value},
    }


def describe(tree: Path, release: Manifest, release_id: str) -> bytes:
    packages = sorted(scan.installed(tree), key=_purl)
    providers = defaultdict(list)
    for package in packages:
        for name in _names(package, "Package", "Provides"):
            providers[name].append(_purl(package))
    updater = {"type": "application", "name": "abupdate", "version": __version__}
    needs = {"release": ["abupdate", *map(_purl, packages)]}
    for package in packages:
        found = {ref for name in _names(package, "Pre-Depends", "Depends") for ref in providers[name]}
        needs[_purl(package)] = sorted(found - {_purl(package)})
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.UUID(release_id[:32], version=5).urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [updater]},
            "component": {
                "type": "firmware",
                "bom-ref": "release",
                "name": release.compatible,
                "version": release.version,
                "properties": [{"name": "abupdate:id", "value": release_id}],
            },
        },
        "components": [
            {"type": "operating-system", "name": "debian", "version": "13"},
            {**updater, "bom-ref": "abupdate"},
            *map(_component, packages),
        ],
        "dependencies": [{"ref": ref, "dependsOn": others} for ref, others in needs.items()],
    }
    return json.dumps(document, indent=1).encode() + b"\n"
