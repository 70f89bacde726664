"""Which of mkosi's settings a project can use. Any other would be accepted by mkosi, and do nothing here."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abupdate.build.project.findings import Finding
from abupdate.errors import Code, Error, printable
from abupdate.host import tools
from abupdate.signing import signers

Settings = dict[str, Any]  # as 'mkosi summary' gives them

WORKING = frozenset(
    """
    Autologin BuildDirectory BuildPackages BuildScripts BuildSources BuildSourcesEphemeral CacheOnly
    Environment EnvironmentFiles ExtraSearchPaths ExtraTrees FinalizeScripts Hostname ImageId ImageVersion
    KernelCommandLine Locale LocaleMessages MinimumVersion PackageDirectories Packages PostInstallationScripts
    PostOutputScripts PrepareScripts Profiles ProxyClientCertificate ProxyClientKey ProxyExclude
    ProxyPeerCertificate ProxyUrl RemoveFiles RemovePackages Repositories RepositoryKeyCheck RootPassword
    RootShell SandboxTrees SkeletonTrees SourceDateEpoch SyncScripts Timezone VolatilePackageDirectories
    VolatilePackages WithDocs WithNetwork WithRecommends WithTests
    """.split()  # noqa: SIM905
)
# No release could be made with another value.
_DECIDED = {
    "Distribution": "debian",
    "Release": tools.SUITE,
    "Architecture": "arm64",
    "Format": "directory",
    "Output": "tree",
    "Bootable": "disabled",
    "CleanPackageMetadata": "disabled",
    "Incremental": "yes",
    "BaseTrees": [],
    "Overlay": False,
    "ToolsTree": None,
    "Devicetree": None,
    "Initrds": [],
    "Mirror": None,
    "LocalMirror": None,
}
# The first of these whose pattern matches the start of a setting's name.
_WAYS_OUT = {
    "Ssh": "Every release has an SSH server. Put a key into setup.txt, or /etc/ssh/root.authorized_keys.",
    "KernelModules": "Name the modules to keep in /usr/lib/abupdate/keep-modules.",
    "KernelCommandLineExtra": "Use KernelCommandLine=.",
    "Repart|SectorSize": "Set the sizes of the partitions with --size.",
    "Credentials": "Put credentials into mkosi.extra/usr/lib/credstore/.",
    "Keymap": "Add the package console-setup, and write /etc/default/keyboard.",
    "MachineId|Seed": "Each device makes its own IDs.",
    "OutputDirectory": "Use -o.",
    "CacheDirectory|PackageCache|Workspace": "Set the variable ABUPDATE_CACHE.",
    "Sign|Key|Checksum": "abupdate signs each release; see --key.",
    "ConfigureScripts": "Use a profile, or a [Match] section.",
    "": "Take it out of the project.",
}


def _line_of(name: str, found: Settings, *, empty: bool = False) -> str:
    for file in map(Path, reversed(found["Files"])):
        for number, line in enumerate(file.read_text().splitlines(), 1):
            if re.match(rf"\s*@?{name}\s*=" + empty * r"\s*(#|$)", line):
                return f"{file}, line {number}"
    return ""


def check_decided(found: Settings) -> None:
    for name, value in _DECIDED.items():
        if found[name] != value:
            hint = "Use --apt-sources." if "Mirror" in name else "Take it out of the project's mkosi.conf."
            raise Error(
                f"the project sets {name}=, which is abupdate's to decide", hint=hint, code=Code.BAD_PROJECT
            )


def without_effect(found: Settings, own: Settings, project: Path) -> Iterator[Finding]:
    """`own` are the settings of abupdate's configuration alone."""
    for name in sorted(found.keys() - WORKING - {"Files"}):
        if name == "Seed":  # random, unless it is set
            is_set = bool(_line_of(name, found)) or (project / "mkosi.seed").exists()
        else:
            is_set = found[name] not in (own[name], str(project.resolve() / "mkosi.output"))
        if is_set:
            value = found[name][0] if isinstance(found[name], list) and found[name] else found[name]
            place = _line_of(name, found) or (value if str(value).startswith("/") else "the project")
            hint = next(text for pattern, text in _WAYS_OUT.items() if re.match(pattern, name))
            yield Finding(printable(f"{place}: {name}= has no effect in abupdate"), hint)


def unsafe(found: Settings, own: Settings) -> Iterator[Finding]:
    """What would take a part of abupdate out of the release, or hand a key to the project's scripts."""
    for name in ("ExtraTrees", "PrepareScripts", "PostInstallationScripts", "PostOutputScripts"):
        if any(item not in found[name] for item in own[name]):
            message = f"{_line_of(name, found, empty=True)}: an empty {name}= also drops abupdate's own"
            yield Finding(printable(message), "Take that line out, or put the first value on it.")
    for name, value in found["Environment"].items():
        if signers.is_signing_key(value):
            yield Finding(
                printable(f"Environment= would give the signing key in {name} to the project's scripts"),
                "Take it out. Build with --unsigned, and then run 'abupdate sign'.",
            )
