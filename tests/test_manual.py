"""The manual holds together: its links lead somewhere, and the README lists every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
CHAPTERS = sorted(ROOT.glob("docs/*.md"))
SOURCE_SUFFIXES = (".py", ".proto", ".yaml", ".tpl", ".txt")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them of headings."""
    return [
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    ]


def links(page):
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")) + CHAPTERS, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_to_one_heading(page):
    broken = [
        link for link, file, anchor in links(page) if not file.exists() or (anchor and anchors(file).count(anchor) != 1)
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in CHAPTERS} <= {file for _, file, _ in links(README)}


def test_each_page_that_the_sources_name_exists():
    folders = ("bench", "collector", "deploy", "tests")
    sources = [file for folder in folders for file in ROOT.glob(f"{folder}/**/*") if file.suffix in SOURCE_SUFFIXES]
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text(errors="replace"))}
    assert named
    assert {page for page in named if not (ROOT / page).exists()} == set()
