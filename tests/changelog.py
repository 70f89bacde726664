"""Which changes to the last release's interface are allowed: those that CHANGELOG.md announces."""

import re

from abupdate import __version__
from released import CHECKOUT


def quoted(text):
    """The words in Markdown's backquotes and blocks of code."""
    code = (match[2] for match in re.finditer(r"(`+)(.+?)\1", text, re.S))
    return {word for span in code for word in re.findall(r"-{0,2}\w[\w-]*", span)}


def entries(text, version):
    """Each list item, table row and paragraph in the section of that version."""
    section = re.search(rf"(?ms)^## {re.escape(version)}(?=\s)(.*?)(?=^## |\Z)", text)
    assert section, f"CHANGELOG.md has no section '## {version}'"
    return re.split(r"\n(?=[-*|] |\d+\. |\n\S)", section[1])


def unannounced(losses, names_of, text=None, version=__version__):
    """Those for which no single entry quotes all the names, such as a verb and its option."""
    text = (CHECKOUT / "CHANGELOG.md").read_text() if text is None else text
    announced = [quoted(entry) for entry in entries(text, version)]
    return [
        loss
        for loss in losses
        if not (names := set(names_of(loss))) or not any(names <= words for words in announced)
    ]


def lost_answers(verb, losses):
    """Of the losses in a verb's JSON, those that are not announced with the verb and the field."""
    return unannounced(losses, lambda loss: [verb, [key for key in loss.path if isinstance(key, str)][-1]])
