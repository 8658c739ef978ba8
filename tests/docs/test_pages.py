import re
import subprocess

import pytest
from pages import GUIDES, PAGES, ROOT, broken_links, name_of

MOST_WORDS = 13453  # what the guides had at release 0.1.0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_pages_that_the_code_names_exist():
    named = subprocess.check_output(["git", "grep", "-hoE", r"docs/[a-z/]+\.md", "--", ":!*.md"], cwd=ROOT, text=True)
    assert [name for name in set(named.split()) if not (ROOT / name).exists()] == []


def test_the_guides_stay_short():
    counts = subprocess.check_output(["wc", "-w", *map(name_of, GUIDES)], cwd=ROOT, text=True)
    assert int(re.search(r"(\d+) total", counts)[1]) <= MOST_WORDS, counts
