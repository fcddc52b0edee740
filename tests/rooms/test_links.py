"""The manual's links lead somewhere, and so does each of its pages that a source file names."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
SOURCES = ("benchmarks", "deploy", "examples", "proto", "python", "scripts", "src", "tests")


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_has_its_page_and_heading():
    pages = [*ROOT.glob("*.md"), *MANUAL]
    assert [(page, link) for page in pages for link in links(page) if not exists(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set() < set(MANUAL) <= listed


def test_every_page_that_a_source_names_exists():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*") if file.is_file()]
    named = [
        (file, path)
        for file in files
        if "__pycache__" not in file.parts
        for path in re.findall(r"\bdocs/[\w/-]+\.\w+(?:#[\w-]+)?", file.read_text(errors="ignore"))
    ]
    assert named
    assert [(file, path) for file, path in named if not exists(path, ROOT / "README.md")] == []
