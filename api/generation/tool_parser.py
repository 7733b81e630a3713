"""Finds tool calls in a model's text. Every format of `calls/reader.py` is recognised for every model."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from logitrt.api.generation.calls.literals import expect, skip_space
from logitrt.api.generation.calls.reader import CALL_OPENERS, INNER_MARKERS, Call, CallReader

# Each failed attempt may read all the rest of the text, on the thread that delivers every request's tokens.
MAX_MALFORMED_CALLS = 32

_REASONING_OPENERS = ("<think>", "[THINK]", "<|channel>")
_REASONING_CLOSERS = ("</think>", "[/THINK]", "<channel|>")
_PROMPT_OPENERS = (*_REASONING_OPENERS, "<|channel>thought")
MARKERS = (*CALL_OPENERS, *INNER_MARKERS, *_REASONING_OPENERS, *_REASONING_CLOSERS)


def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


_CALL_OPENER = _any_of(*CALL_OPENERS)
_REASONING_CLOSER = _any_of(*_REASONING_CLOSERS)
_OPENER_OR_REASONING = _any_of(*CALL_OPENERS, *_REASONING_OPENERS, *_REASONING_CLOSERS)
_MARKER_PREFIXES = frozenset(marker[:length] for marker in MARKERS for length in range(1, len(marker)))
_LONGEST_MARKER = max(map(len, MARKERS))

_END_OF_TEXT = re.compile(r"[\s;]*\Z")


class Span(NamedTuple):
    """The calls that `text[start:end]` makes."""

    start: int
    end: int
    calls: list[Call]


class ToolParser:
    def __init__(self, functions: Mapping[str, Mapping[str, Any]]) -> None:
        """Only calls of `functions`, which are by name, count as calls."""
        self._reader = CallReader(functions)

    def find(self, text: str, prompt: str) -> list[Span]:
        """The calls of a finished text, in order. A call that the model only ponders in its reasoning is not one."""
        position = _answer_start(text, prompt)
        if position is None:
            return []
        with suppress(ValueError, RecursionError):
            calls, end = self._reader.read_json_calls(text, position)
            return [Span(position, expect(_END_OF_TEXT, text, end).end(), calls)]

        spans: list[Span] = []
        num_malformed = 0
        # How many spans came before the open reasoning block. Some models close a block that they never opened.
        before_reasoning = None if position else 0
        while marker := _OPENER_OR_REASONING.search(text, position):
            position = marker.end()
            if marker[0] in _REASONING_OPENERS:
                before_reasoning = len(spans)
            elif marker[0] in CALL_OPENERS:
                if num_malformed == MAX_MALFORMED_CALLS:
                    continue
                try:
                    calls, position = self._reader.read_after(marker[0], text, skip_space(text, position))
                except (ValueError, RecursionError):
                    num_malformed += 1
                else:
                    spans.append(Span(marker.start(), position, calls))
            elif before_reasoning is not None:
                del spans[before_reasoning:]
                before_reasoning = None
        return spans


class SettledText:
    """Follows an unfinished text, and gives out what can never become part of a call or of a marker.

    Each step reads only the end of the text, so a stream costs the same for every token.
    """

    def __init__(self, prompt: str) -> None:
        self._in_reasoning = _ends_in_reasoning(prompt)
        self._answer_start: int | None = None
        self._has_answer_begun = False  # with anything but space
        self._call_start: int | None = None
        self._length = 0
        self._num_given = 0

    def advance(self, text: str) -> str:
        """`text` is all of it so far. Space at its end is held back, since a call may follow."""
        if self._call_start is not None:
            return ""
        self._read(text, self._length)
        self._length = len(text)
        end = _marker_prefix_start(text) if self._call_start is None else self._call_start
        settled = text[self._num_given : end].rstrip()
        self._num_given += len(settled)
        return settled

    def _read(self, text: str, old_length: int) -> None:
        recent = max(0, old_length - _LONGEST_MARKER)  # a marker that starts before this has been seen
        if self._answer_start is None and not self._in_reasoning:
            first = skip_space(text, 0)
            if text.startswith(_REASONING_OPENERS, first):
                self._in_reasoning = True
            elif not any(opener.startswith(text[first : first + _LONGEST_MARKER]) for opener in _REASONING_OPENERS):
                self._answer_start = 0
        if self._answer_start is None and self._in_reasoning and (closer := _REASONING_CLOSER.search(text, recent)):
            self._answer_start = closer.end()
        if self._answer_start is None:
            return

        start = max(self._answer_start, recent)
        if not self._has_answer_begun and (first := skip_space(text, start)) < len(text):
            self._has_answer_begun = True
            if text[first] == "{":
                self._call_start = self._answer_start
                return
        if opener := _CALL_OPENER.search(text, start):
            self._call_start = opener.start()


def _marker_prefix_start(text: str) -> int:
    """Where the text ends in the start of a marker, or else its length."""
    starts = range(max(0, len(text) - _LONGEST_MARKER), len(text))
    return next((start for start in starts if text[start:] in _MARKER_PREFIXES), len(text))


def _answer_start(text: str, prompt: str) -> int | None:
    """Where the opening reasoning ends, or None while it goes on. Some templates open it in the prompt."""
    if not text.startswith(_REASONING_OPENERS, skip_space(text, 0)) and not _ends_in_reasoning(prompt):
        return 0
    closer = _REASONING_CLOSER.search(text)
    return closer.end() if closer else None


def _ends_in_reasoning(prompt: str) -> bool:
    return prompt[-4 * _LONGEST_MARKER :].rstrip().endswith(_PROMPT_OPENERS)
