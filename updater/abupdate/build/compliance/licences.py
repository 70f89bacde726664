"""The licences that a Debian package's copyright file names."""

import re

# Debian's short names, in lower case, whose SPDX identifier is not found by a rule.
_SPDX = {
    **{
        name.lower(): name
        for name in """
        0BSD Apache-2.0 Artistic-2.0 BSD-1-Clause BSD-2-Clause BSD-3-Clause BSD-4-Clause BSL-1.0 CC0-1.0
        CC-BY-3.0 CC-BY-4.0 CC-BY-SA-3.0 CC-BY-SA-4.0 curl FSFAP FSFUL FSFULLR ISC MIT MIT-0 MPL-1.1 MPL-2.0
        OFL-1.1 OpenSSL PSF-2.0 Python-2.0 Unlicense X11 Zlib
        """.split()  # noqa: SIM905
    },
    "expat": "MIT",
    "cc0": "CC0-1.0",
    "apache-2": "Apache-2.0",
    "artistic": "Artistic-1.0-Perl",
}
_GNU = {"gpl": "1.0 2.0 3.0", "lgpl": "2.0 2.1 3.0", "agpl": "3.0", "gfdl": "1.1 1.2 1.3"}


def spdx_id(name: str) -> str | None:
    if match := re.fullmatch(r"([a-z]+)-(\d)(\.\d)?(\+|-or-later|-only)?", name.lower()):
        family, version = match[1], match[2] + (match[3] or ".0")
        if version in _GNU.get(family, "").split():
            return f"{family.upper()}-{version}-{'only' if match[4] in (None, '-only') else 'or-later'}"
    return _SPDX.get(name.lower())


def named_in(notice: str) -> list[str]:
    """By its License fields, or, in a file of free form, by the common licences that it points to."""
    if fields := re.findall(r"^Licen[cs]e: *(\S.*)", notice, re.M):
        names = [name for field in fields for name in re.split(r",? +(?:and/or|and|or) +|, +", field.strip())]
    else:
        names = re.findall(r"/usr/share/common-licenses/([\w.+-]*\w)", notice)
    return sorted({spdx_id(name) or name for name in names})
