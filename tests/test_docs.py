"""The pages that come from the code are true, and the others lead somewhere."""

import re

import pytest

from tests.support.pages import PAGES
from tests.support.programs import ROOT


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_current(file):
    assert (ROOT / "docs" / file).read_text() == PAGES[file](), "run python -m tests.support.pages"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_few_modules_are_loose():
    assert 0 < len(list(ROOT.glob("cudnn_attn/*.py"))) <= 8
