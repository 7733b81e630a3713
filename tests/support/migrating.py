"""The tables of docs/migrating.md."""

import re
from pathlib import Path
from types import SimpleNamespace

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"
ROUTES = ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")


def read_tables():
    """By heading: for each status, its names and the values that each is accepted with, as they are written."""
    tables = {}
    for section in PAGE.read_text(encoding="utf-8").split("\n### ")[1:]:
        heading, _, body = section.partition("\n")
        table = tables[heading.replace("`", "")] = SimpleNamespace(works={}, ignored={}, refused={})
        for status, cell in re.findall(r"^\| (Works|Ignored|Refused) \| (.*?) \|", body, re.MULTILINE):
            for name, values in re.findall(r"`([\w-]+)`(?: \(unless ([^)]*)\))?", cell):
                getattr(table, status.lower())[name] = re.findall("`(.*?)`", values)
    return tables


TABLES = read_tables()
