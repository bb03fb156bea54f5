"""The pages of the manual, and the examples in them."""

import re

from .processes import ROOT

PAGES = {page.stem: page for page in [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
