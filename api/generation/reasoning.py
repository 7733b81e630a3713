"""Parts a chat answer into the reasoning that opens it and the answer proper."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from logitrt.api.generation.calls.literals import skip_space
from logitrt.api.generation.guided import grammar_source
from logitrt.api.inputs.grammars import GrammarSource
from logitrt.api.inputs.vocabulary import Vocabulary
from logitrt.api.params import GuidedDecodingParams

# GBNF is converted to Lark by Python code in this process, and not in the grammar's own.
MAX_GBNF_CHARACTERS = 2**14


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    always_reasons: bool = False  # even if neither the prompt nor the model writes the opener
    label: str = ""  # ordinary text that follows the opener, and is no part of the reasoning


_THINK_TAGS = ReasoningFormat("<think>", "</think>")
# By vLLM's names.
PARSERS = {
    "deepseek_r1": _THINK_TAGS._replace(always_reasons=True),
    "deepseek_v3": _THINK_TAGS,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought\n"),
    "glm45": _THINK_TAGS,
    "glm47": _THINK_TAGS,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "olmo3": _THINK_TAGS,
    "qwen3": _THINK_TAGS,
}


class Reasoning:
    """How the answers to one prompt may reason."""

    def __init__(self, form: ReasoningFormat, prompt: str, continued_text: str = "") -> None:
        """`continued_text` is that of the message which the prompt ends inside.

        Only it and the prompt's very end count, since any earlier message may quote a marker.
        """
        self.markers = (form.opener, form.closer)
        self.opener = form.opener + form.label
        self.closer = form.closer
        ending = prompt.rstrip()
        self.is_open = ending.endswith(self.opener.rstrip()) or (
            continued_text.rfind(self.opener) > continued_text.rfind(self.closer)
        )
        self.is_over = not self.is_open and (ending.endswith(self.closer) or bool(continued_text.strip()))
        if form.always_reasons and not self.is_over:
            self.is_open = True

    def answer_of(self, text: str) -> str:
        """What follows the reasoning in a finished text."""
        return ReasoningSplitter(self).advance(text, is_final=True)[1]

    def count_tokens(self, vocabulary: Vocabulary, token_ids: Sequence[int]) -> int:
        """How many of an answer's tokens hold its reasoning, with the markers."""
        if self.is_over:
            return 0
        data = vocabulary.joined_bytes(token_ids)
        if not self.is_open and not data.lstrip().startswith(self.opener.encode()):
            return 0
        before, closer, _ = data.partition(self.closer.encode())
        if not closer:
            return len(token_ids)
        token_ends = list(accumulate(len(vocabulary.bytes_of(token)) for token in token_ids))
        return 1 + bisect_left(token_ends, len(before) + len(closer))

    def then(self, guided: GuidedDecodingParams) -> GuidedDecodingParams:
        """Leaves the reasoning free, and holds only the answer to `guided`."""
        if self.is_over:
            return guided
        opening = "" if self.is_open else json.dumps(self.opener)
        rules = [
            "start: reasoning answer" if self.is_open else "start: reasoning? answer",
            f"reasoning[lazy]: {opening} /(?s:.*)/ {json.dumps(self.closer)}",
            f"answer: {as_lark_expression(grammar_source(guided))}",
        ]
        return GuidedDecodingParams(grammar="\n".join(rules))


class ReasoningSplitter:
    """Follows one text as it grows. Each step reads only its end, so a stream costs the same for every token."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._reasoning = reasoning
        self._position: int | None = None  # how far the reasoning has been given out; None until it is known to begin
        self._answer_start = 0 if reasoning.is_over else None

    def advance(self, text: str, *, is_final: bool) -> tuple[str, str]:
        """`text` is all of it so far. Returns the reasoning that is new, and all the answer so far.

        What may be the start of a marker is held back until it is known.
        """
        if self._answer_start is None and self._position is None:
            self._read_opening(text, is_final)
        if self._answer_start is not None:
            return "", text[self._answer_start :]
        if self._position is None:
            return "", ""

        start = self._position
        closer = self._reasoning.closer
        end = text.find(closer, start)
        if end >= 0:
            self._answer_start = end + len(closer)
            return text[start:end], text[self._answer_start :]
        end = len(text)
        if not is_final:
            recent = range(max(start, end - len(closer)), end)
            end = next((place for place in recent if closer.startswith(text[place:])), end)
        self._position = end
        return text[start:end], ""

    def _read_opening(self, text: str, is_final: bool) -> None:
        opener = self._reasoning.opener
        first = skip_space(text, 0)
        if text.startswith(opener, first):
            self._position = first + len(opener)
        elif is_final or not opener.startswith(text[first:]):
            if self._reasoning.is_open:
                self._position = 0
            else:
                self._answer_start = 0


def as_lark_expression(source: GrammarSource) -> str:
    if source.kind == "json_schema":
        return f"%json {source.text}"
    if source.kind == "regex":
        return f"/{llguidance.regex_to_lark(source.text)}/" if source.text else '""'
    return f"%lark {{\n{_as_lark(source)}\n}}"


def _as_lark(source: GrammarSource) -> str:
    if source.kind == "lark" or "::=" not in source.text:
        return source.text
    if len(source.text) > MAX_GBNF_CHARACTERS:
        raise ValueError(
            f"a grammar in GBNF that follows reasoning may have {MAX_GBNF_CHARACTERS:,} characters; write it in Lark"
        )
    try:
        return any_to_lark(source.text)
    except Exception as error:  # the converter raises plain `Exception`s
        raise ValueError(f"guided_decoding's grammar is not valid GBNF: {error!s:.200}") from None
