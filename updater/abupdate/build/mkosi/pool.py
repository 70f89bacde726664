"""The locked packages, as apt sees them in mkosi's sandbox; and finding out which files apt has used."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from abupdate.host import archive as archives
from abupdate.host import indexes
from abupdate.host.archive import Archive
from abupdate.host.indexes import File, Files
from abupdate.process import output

_FOLDER = "opt/abupdate-pool"


def lay_out(sandbox: Path, archive: Archive, files: Iterable[File]) -> str:
    """Puts those that can be had into a sandbox tree. Returns apt's sources for them, in deb822 form.

    Each keeps its suite, so that NAME/SUITE in Packages= finds it.
    """
    found = archive.fetch(files)

    def stanza(file: File) -> str:
        control = output(*archive.tools.command("dpkg-deb", "--field", found[file]))
        place = f"Filename: ./{file.sha256}.deb\nSize: {found[file].stat().st_size}\nSHA256: {file.sha256}"
        return f"{control}\n{place}\n\n"

    suites: dict[str, str] = defaultdict(str)
    with ThreadPoolExecutor(4) as threads:
        for file, text in zip(found, threads.map(stanza, found), strict=True):
            (folder := sandbox / _FOLDER / file.suite).mkdir(parents=True, exist_ok=True)
            os.link(found[file], folder / f"{file.sha256}.deb")
            suites[file.suite] += text
    for suite, text in suites.items():
        (sandbox / _FOLDER / suite / "Packages").write_bytes(data := text.encode())
        (sandbox / _FOLDER / suite / "Release").write_text(
            f"Suite: {suite}\nCodename: {suite}\nDate: Thu, 01 Jan 1970 00:00:01 UTC\n"
            f"SHA256:\n {hashlib.sha256(data).hexdigest()} {len(data)} Packages\n"
        )
    # Trusted, since each file has the hash that the lock took from a signed index.
    return "".join(
        f"Types: deb\nURIs: copy:/{_FOLDER}/{suite}\nSuites: ./\nTrusted: yes\n\n" for suite in suites
    )


def used(packages: Path, installed: Mapping[str, str], locked: Files) -> Files:
    """The file of each installed package, by NAME=VERSION. `packages` is mkosi's package cache."""
    offered: dict[str, list[File]] = defaultdict(list)
    for name, version, file in indexes.binaries(packages / "lib/apt/lists", installed):
        if installed[name] == version:
            offered[f"{name}={version}"].append(file)
    files = {}
    for key, choices in offered.items():
        is_locked = key in locked and any(file.sha256 == locked[key].sha256 for file in choices)
        files[key] = locked[key] if is_locked else choices[0]
        for path in packages.glob(f"cache/apt/archives/{key.replace('=', '_').replace(':', '%3a')}_*.deb"):
            archives.adopt(path, files[key])
    return files
