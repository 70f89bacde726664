"""A release's bill of materials, in CycloneDX 1.6. It has no date, so two builds give the same one."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from abupdate import __version__
from abupdate.build.compliance import inventory, licences
from abupdate.build.compliance.inventory import Package, System
from abupdate.release.manifest import Manifest

_Component = dict[str, object]
_Needs = dict[str, list[str]]


def _ref(system: System, package: Package) -> str:
    place = f"{system.container}{package.place}"
    return system.purl(package) + (f"#{place}" if place else "")


def _names(package: Package, *fields: str) -> list[str]:
    named = ",".join(package.fields.get(name, "") for name in fields)
    return re.findall(r"(?:^|[,|])\s*([a-z0-9][a-z0-9+.-]*)", named)


def _properties(values: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in values.items() if value]


def _for_trivy(package: Package) -> dict[str, str]:
    """It takes the source package from these alone, and looks up nothing without them."""
    if not package.source:
        return {}
    name, version = package.source
    values = {"SrcName": name, "SrcVersion": version}
    if package.kind == "deb" and (parts := re.fullmatch(r"(?:(\d+):)?(.+?)(?:-([^-]+))?", version)):
        values |= {"SrcEpoch": parts[1] or "", "SrcVersion": parts[2], "SrcRelease": parts[3] or ""}
    return {f"aquasecurity:trivy:{key}": value for key, value in values.items()}


def _component(system: System, package: Package) -> _Component:
    named = (
        {"id": known} if (known := licences.spdx_id(name)) else {"name": name} for name in package.licences
    )
    places = {"abupdate:container": system.container, "abupdate:path": package.place}
    optional = {
        "publisher": package.fields.get("Maintainer"),
        "description": package.fields.get("Description"),
        "licenses": [{"license": licence} for licence in named],
        "properties": _properties(places | _for_trivy(package)),
    }
    return {
        "type": "library",
        "bom-ref": _ref(system, package),
        "name": package.name,
        "version": package.version,
        "purl": system.purl(package),
        **{name: value for name, value in optional.items() if value},
    }


def _needs(system: System) -> _Needs:
    providers = defaultdict(list)
    for package in system.packages:
        for name in _names(package, "Package", "Provides"):
            providers[name].append(_ref(system, package))
    needs = {}
    for package in system.packages:
        found = {ref for name in _names(package, "Pre-Depends", "Depends") for ref in providers[name]}
        needs[_ref(system, package)] = sorted(found - {_ref(system, package)})
    return needs


def describe(tree: Path, release: Manifest, release_id: str) -> bytes:
    updater = {"type": "application", "name": "abupdate", "version": __version__}
    own, *containers = systems = inventory.take(tree)
    # Scanners know one distribution for a document, so those of the containers are only properties.
    components: list[_Component] = [
        {"type": "operating-system", "bom-ref": "debian", "name": own.distribution, "version": own.version},
        {**updater, "bom-ref": "abupdate"},
    ]
    for image in containers:
        about = _properties({"abupdate:distribution": f"{image.distribution} {image.version}".strip()})
        components.append(
            {"type": "container", "bom-ref": image.container, "name": image.container, "properties": about}
        )
    needs: _Needs = {"release": ["abupdate", *(image.container for image in containers)]}
    for system in systems:
        packages = {_ref(system, package): package for package in system.packages}
        components += (_component(system, packages[ref]) for ref in sorted(packages))
        needs.setdefault(system.container or "release", []).extend(sorted(packages))
        needs |= _needs(system)
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.UUID(release_id[:32], version=5).urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [updater]},
            "component": {
                "type": "application",  # Trivy refuses a document about "firmware"
                "bom-ref": "release",
                "name": release.compatible,
                "version": release.version,
                "properties": _properties({"abupdate:id": release_id}),
            },
        },
        "components": components,
        "dependencies": [{"ref": ref, "dependsOn": others} for ref, others in needs.items()],
    }
    return json.dumps(document, indent=1).encode() + b"\n"
