"""The manual's Python examples run as written, and its links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = (
    ".ci/",
    "api/",
    "build/",
    "deploy/",
    "docs/",
    "examples/",
    "plugins/",
    "runtime/",
    "scripts/",
    "src/",
    "tests/",
)
SOURCE_SUFFIXES = (".py", ".cu", ".cuh")
EXAMPLES = {
    path.name: blocks
    for path in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page):
    names = {}
    for block in EXAMPLES[page]:
        exec(block, names)
    llm = names.get("llm") or names["scorer"].llm
    assert llm.stats()["computed_tokens"] > 0
    llm.shutdown()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / name if name else page).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
            for line in re.findall("^#+ .*", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings


def named_paths(text):
    """The words in code spans and code blocks that start at one of our folders, or name a source file."""
    code = [contents for _, contents in re.findall(r"(```|`)(.+?)\1", text, re.DOTALL)]
    words = {word.rstrip(".") for word in re.findall(r"[\w./*-]+", " ".join(code))}
    paths = {word for word in words if word.startswith(FOLDERS) or word.endswith(SOURCE_SUFFIXES)}
    return paths - set(SOURCE_SUFFIXES)


def exists(path):
    """A source file may also be named by the end of its path, as `cpu.py` is."""
    if path.startswith(FOLDERS):
        return any(ROOT.glob(path))
    return any(any((ROOT / folder).rglob(path)) for folder in FOLDERS)


def test_a_stale_path_is_noticed():
    text = "`api/llm.py`, `llm.py`, `api/gone/`, `gone.cu`, `.cu`, `/v1/x`, api/prose\n```bash\nscripts/gone -q\n```"
    found = {path: exists(path) for path in named_paths(text)}
    assert found == {"api/llm.py": True, "llm.py": True, "api/gone/": False, "gone.cu": False, "scripts/gone": False}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_paths_exist(page):
    paths = named_paths(page.read_text(encoding="utf-8"))
    assert sorted(path for path in paths if not exists(path)) == []


def test_the_quoted_family_is_the_real_one():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    (quoted,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    source = (ROOT / "build/families/smollm3.py").read_text(encoding="utf-8")
    assert re.sub(r"^from .*\n", "", source, flags=re.MULTILINE).lstrip() == quoted
