"""What the manual points at exists."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_files_that_a_page_names_exist(page):
    files = [
        path.as_posix() for top in ("moemesh", "tests", "scripts", "benchmarks") for path in (ROOT / top).rglob("*.py")
    ]
    others = {"convert_hf_to_gguf.py"}  # llama.cpp's
    for name in set(re.findall(r"`([\w/]+\.py)`", prose(page))) - others:
        assert any(path.endswith(f"/{name}") for path in files), name


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*\]\(docs/(\w+\.md)\)", prose(ROOT / "README.md"), re.MULTILINE))
    assert listed == {page.name for page in PAGES[1:]}
