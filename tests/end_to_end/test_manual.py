"""The Python examples in the manual run as written, each page's in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page):
    names = {}
    for block in EXAMPLES[page]:
        exec(block, names)
    assert names["llm"].stats()["computed_tokens"] > 0
    names["llm"].shutdown()
