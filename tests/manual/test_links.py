"""Every link in the manual, and every mention of a page elsewhere, leads somewhere. The README lists every page."""

import re

import pytest

from tests.manual.pages import DOCS
from tests.support.paths import DATA, ROOT

MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(DATA.rglob("README.md"))]
MENTION = re.compile(rb"(?<![\w/])docs/[\w/-]+\.(?:md|png)")


def anchors(page):
    prose = re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in MANUAL if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


@pytest.mark.parametrize("folder", ["router", "policies", "scripts", "configs", "tests"])
def test_the_pages_that_other_files_mention_exist(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    mentions = [
        (path, name.decode())
        for path in files
        if DATA not in path.parents
        for name in MENTION.findall(path.read_bytes())
    ]
    assert mentions
    assert [(path, name) for path, name in mentions if not (ROOT / name).exists()] == []
