"""Every mention of a page or a heading leads somewhere."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def leads_somewhere(link: str, source: Path, folder: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = folder / path if path else source
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_links_of_every_page():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
        if not leads_somewhere(link, page, page.parent)
    ]
    assert not broken


def test_the_pages_that_the_source_names():
    if not (ROOT / ".git").exists():
        pytest.skip("it searches the files that git tracks")
    search = ["git", "grep", "-hoE", r"docs/[a-z_]+\.md(#[a-z0-9-]+)?"]
    links = subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not {link for link in links.split() if not leads_somewhere(link, ROOT, ROOT)}
