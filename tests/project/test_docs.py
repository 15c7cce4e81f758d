"""The code in the README and the core pages runs, and the links between pages lead somewhere."""

import re

import pytest

from ..support.manual import PAGES, run_blocks

SELF_CONTAINED = [
    "README.md",
    "docs/backends.md",
    "docs/compile.md",
    "docs/exact.md",
    "docs/function.md",
    "docs/mods.md",
]


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_code_blocks_run(page):
    run_blocks(page)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
