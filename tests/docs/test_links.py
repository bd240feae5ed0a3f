"""Links and anchors lead somewhere, from the manual and from the source. URLs are not fetched."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, Page
from tests.docs.repository import sources
from tests.support.server import ROOT

ANCHORS = {page.name: page.anchors for page in PAGES}


def target(page, link):
    """Return the path from the root, and the anchor."""
    parts = urlsplit(link)
    path = os.path.normpath(Path(page.name).parent / unquote(parts.path))
    return path if parts.path else page.name, parts.fragment


def exists(path, anchor):
    return (ROOT / path).exists() and (not anchor or anchor in ANCHORS.get(path, ()))


def broken_links(page):
    local = [link for link in page.links if not urlsplit(link).scheme]
    return [link for link in local if not exists(*target(page, link))]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_missing_file_and_a_missing_heading_are_found():
    text = "[a](api.md#seeds) [b](api.md#gone) ![c](gone.png) [d](https://example.com/gone)"
    assert broken_links(Page("docs/new.md", text)) == ["api.md#gone", "gone.png"]


def test_the_readme_links_to_every_page_of_docs():
    readme = next(page for page in PAGES if page.name == "README.md")
    linked = {target(readme, link)[0] for link in readme.links}
    assert {name for name in ANCHORS if name.startswith("docs/")} - linked == set()


def test_every_page_that_the_source_names_exists():
    named = {
        (file, *found)
        for file, text in sources().items()
        for found in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", text)
    }
    assert named
    assert [entry for entry in named if not exists(*entry[1:])] == []
