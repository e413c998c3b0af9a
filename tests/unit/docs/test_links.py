"""Every link in the manual leads somewhere, and every test that it names exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return [link for link in re.findall(r"\[([^]]+)\]\(([^)\s]+)\)", prose) if "://" not in link[1]]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_headings_and_tests(page):
    for text, link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
        if test := re.fullmatch(r"`([Tt]est\w+)`", text):
            assert re.search(rf"^((async )?def )?{test[1]}\b", target.read_text(), flags=re.M), text


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for _, link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in listed] == []
