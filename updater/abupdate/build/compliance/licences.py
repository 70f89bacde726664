"""The licences that a Debian package's copyright file names, and their SPDX identifiers."""

import re

_SPDX = {
    name.lower(): name
    for name in """
        0BSD Apache-2.0 Artistic-2.0 BSD-1-Clause BSD-2-Clause BSD-3-Clause BSD-4-Clause BSL-1.0 CC0-1.0
        CC-BY-3.0 CC-BY-4.0 CC-BY-SA-3.0 CC-BY-SA-4.0 curl FSFAP FSFUL FSFULLR ISC MIT MIT-0 MPL-1.1 MPL-2.0
        OFL-1.1 OpenSSL PSF-2.0 Python-2.0 Unlicense X11 Zlib
        """.split()  # noqa: SIM905
}
_GNU = {"gpl": "1.0 2.0 3.0", "lgpl": "2.0 2.1 3.0", "agpl": "3.0", "gfdl": "1.1 1.2 1.3"}
# What these short names mean in Debian's machine-readable format, and nowhere else.
_DEBIANS = {"expat": "MIT", "cc0-1": "CC0-1.0", "apache-2": "Apache-2.0"}
_LATER = re.compile(r"\b(later|newer|higher|subsequent|any\s+version)\b", re.I)


def spdx_id(name: str) -> str | None:
    """Only if the name says it all. A GNU licence's number does not say whether later versions apply."""
    if match := re.fullmatch(r"([a-z]+)-(\d)(\.\d)?(\+|-or-later|-only)", name.lower()):
        family, version = match[1], match[2] + (match[3] or ".0")
        if version in _GNU.get(family, "").split():
            return f"{family.upper()}-{version}-{'only' if match[4] == '-only' else 'or-later'}"
    return _SPDX.get(name.lower())


def _by_the_format(name: str, texts: list[str]) -> str | None:
    """There, a GNU licence without a plus is that version only. Some notices then go on to say otherwise."""
    if only := spdx_id(f"{name}-only"):
        return None if any(map(_LATER.search, texts)) else only
    return _DEBIANS.get(name.lower())


def named_in(notice: str) -> list[str]:
    """By its License fields, or, in a file of free form, by the common licences that it points to."""
    texts: dict[str, list[str]] = {}
    for field, text in re.findall(r"^Licen[cs]e: *(\S.*)((?:\n[ \t].*)*)", notice, re.M):
        for name in re.split(r",? +(?:and/or|and|or) +|, +", field.strip()):
            texts.setdefault(name, []).append(text)
    names = texts or re.findall(r"/usr/share/common-licenses/([\w.+-]*\w)", notice)
    has_format = texts and re.search(r"^Format:.*(copyright-format|dep5)", notice, re.M)
    return sorted(
        {
            spdx_id(name) or (_by_the_format(name, texts[name]) if has_format else None) or name
            for name in names
        }
    )
