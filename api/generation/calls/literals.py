"""Reads the values in tool calls that are nearly JSON: Gemma 4's, and Python's as OLMo 3 writes them.

Each function returns what it read and where that ends. It raises `ValueError` if the text is anything else.
"""

import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'  # on both sides of a string, in which nothing is escaped
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as Jinja prints them in the model's examples
DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings

_NOT_SPACE = re.compile(r"\S")
_WORD = re.compile(r"\w+")
_BARE_KEY = re.compile(r"[^:=,{}()\[\]<\n]+")
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.S)
_QUOTE_OR_ESCAPE = re.compile(r'"|\\.', re.S)
_IN_DOUBLE_QUOTES = {'"': '\\"', "\\'": "'"}


def skip_space(text: str, start: int) -> int:
    match = _NOT_SPACE.search(text, start)
    return match.start() if match else len(text)


def expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    raise ValueError("this is not a call")


def read_pairs(text: str, start: int, *, between: str, closer: str) -> tuple[dict[str, Any], int]:
    """Keys and values with `between` between them, from just after the bracket that `closer` closes."""
    pairs = {}
    position = skip_space(text, start)
    while not text.startswith(closer, position):
        key, position = _read_key(text, position)
        position = skip_space(text, position)
        if not text.startswith(between, position):
            raise ValueError("this key has no value")
        pairs[key], position = _read_value(text, skip_space(text, position + 1))
        position = _next_item(text, position, closer)
    return pairs, position + 1


def _read_key(text: str, start: int) -> tuple[str, int]:
    if text.startswith((GEMMA_QUOTE, '"', "'"), start):
        return _read_string(text, start)
    key = expect(_BARE_KEY, text, start)
    return key[0].rstrip(), key.end()


def _read_value(text: str, start: int) -> tuple[Any, int]:
    if text.startswith((GEMMA_QUOTE, '"', "'"), start):
        return _read_string(text, start)
    if text.startswith("{", start):
        return read_pairs(text, start + 1, between=":", closer="}")
    if text.startswith("[", start):
        return _read_list(text, start + 1)
    if (word := _WORD.match(text, start)) and word[0] in PYTHON_CONSTANTS:
        return PYTHON_CONSTANTS[word[0]], word.end()
    return DECODER.raw_decode(text, start)


def _read_list(text: str, start: int) -> tuple[list[Any], int]:
    items = []
    position = skip_space(text, start)
    while not text.startswith("]", position):
        item, position = _read_value(text, position)
        items.append(item)
        position = _next_item(text, position, "]")
    return items, position + 1


def _read_string(text: str, start: int) -> tuple[str, int]:
    if text.startswith(GEMMA_QUOTE, start):
        start += len(GEMMA_QUOTE)
        end = text.index(GEMMA_QUOTE, start)
        return text[start:end], end + len(GEMMA_QUOTE)
    if text.startswith('"', start):
        return DECODER.raw_decode(text, start)
    quoted = expect(_SINGLE_QUOTED, text, start)
    inside = _QUOTE_OR_ESCAPE.sub(lambda match: _IN_DOUBLE_QUOTES.get(match[0], match[0]), quoted[1])
    return DECODER.decode(f'"{inside}"'), quoted.end()


def _next_item(text: str, start: int, closer: str) -> int:
    """Where the next item begins, or the closer."""
    position = skip_space(text, start)
    if text.startswith(",", position):
        return skip_space(text, position + 1)
    if not text.startswith(closer, position):
        raise ValueError("this item is followed by neither a comma nor a bracket")
    return position
