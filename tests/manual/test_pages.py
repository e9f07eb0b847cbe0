"""The manual stays short, and every link in it or to it leads somewhere."""

import re

import pytest
from support import manual
from support.manual import ROOT

WORD_LIMIT = 15_000
DOCS = ROOT / "docs"


def prose(page):
    return re.sub(r"^ *```.*?```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    """Make each heading's anchor as GitHub does."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_written_pages_are_under_the_word_limit():
    files = [ROOT / "README.md", *(path for path in DOCS.rglob("*") if path.is_file())]
    generated = manual.generated()
    written = [path for path in files if path not in generated and path.suffix != ".png"]
    assert sum(len(path.read_text().split()) for path in written) < WORD_LIMIT


def test_every_link_resolves():
    found = [(link, page) for page in manual.pages() for link in links(page)]
    assert len(found) > 100
    assert [(page.name, link) for link, page in found if not resolves(link, page)] == []


@pytest.mark.parametrize("link", ["absent.md", "install.md#absent", "#absent"])
def test_a_broken_one_would_be_noticed(link):
    assert not resolves(link, DOCS / "README.md")


def test_every_page_that_the_code_names_exists():
    folders = ("matrixkit", "hardware_checks", "benchmarks")
    source = "\n".join(path.read_text() for each in folders for path in (ROOT / each).rglob("*.py"))
    named = set(re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", source))
    assert named
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_index_leads_to_every_page():
    linked = {DOCS / link for link in links(DOCS / "README.md")}
    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "README.md"}
