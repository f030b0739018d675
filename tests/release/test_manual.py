import re

import pytest

from tests.support.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")]
assert PAGES


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_within_the_project_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/**/*.md") if str(page.relative_to(ROOT)) not in readme
    ] == []


def test_every_promise_has_a_test_and_every_citation_names_a_promise():
    page = (ROOT / "docs/concepts/guarantees.md").read_text()
    promises = re.findall(r"^- \*\*`([\w-]+)`\*\*", page, flags=re.MULTILINE)
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    citations = re.findall(r"pytest\.mark\.promise\((.*?)\)", source, flags=re.DOTALL)
    assert promises
    assert sorted(set(citations)) == sorted(f'name="{promise}"' for promise in promises)
