"""The manual's pages, and the code in them."""

import re
import sys
from types import ModuleType

from .tools import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_blocks(page, *headings):
    """Run the Python blocks of a page, or of some of its sections, as one module, and return it.

    The section of the page's title ends at the first subheading.
    """
    text = (ROOT / page).read_text(encoding="utf-8")
    sections = [text.split(f"# {heading}\n")[1].split("\n## ")[0] for heading in headings]
    module = sys.modules["manual_page"] = ModuleType("manual_page")  # Dynamo looks it up by name
    for section in sections or [text]:
        blocks = re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
        assert blocks
        for block in blocks:
            exec(compile(block, f"<a block of {page}>", "exec"), vars(module))
    return module
