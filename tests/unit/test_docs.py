"""What the docs point at exists."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
TESTS = CHECKOUT / "tests"
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])


def prose(page):
    """Without its blocks of code, in which a # starts no heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def links(page):
    """The file and the anchor of each link inside the repository."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page.resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def mentions(pattern):
    found = [(page.name, match) for page in PAGES for match in re.findall(pattern, page.read_text())]
    assert found, f"nothing in the docs matches {pattern}"
    return found


def defined_in(*files):
    return {name for file in files for name in re.findall(r"(?m)^def (test_\w+)", file.read_text())}


def test_every_link_and_anchor_resolves():
    broken = [
        (page.name, file.name, anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = CHECKOUT / "README.md"
    linked = {file for file, _ in links(readme)}
    assert [page.name for page in PAGES if page != readme and page.resolve() not in linked] == []


def test_every_named_path_of_the_repository_exists():
    named = mentions(r"(?<=[` ])(?:updater|tests|ci)/[\w./-]*[\w/]")
    assert [(page, path) for page, path in named if not (CHECKOUT / path).exists()] == []


def test_every_named_test_exists():
    """A test is named by its file below tests/, by its function, or as FILE::FUNCTION."""
    in_files = mentions(r"(?<!abupdate/)\b((?:unit|disk|vm)/[\w/]+\.py)(?:::(\w+))?")
    assert [(page, file) for page, (file, _) in in_files if not (TESTS / file).exists()] == []
    assert [
        (page, file, name) for page, (file, name) in in_files if name and name not in defined_in(TESTS / file)
    ] == []
    anywhere = defined_in(*TESTS.rglob("test_*.py"))
    assert [(page, name) for page, name in mentions(r"`(test_\w+)`") if name not in anywhere] == []
