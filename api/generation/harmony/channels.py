"""The messages that make up an answer in harmony. Each has a header, which says what its body is:

    <|start|>assistant<|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>{…}<|call|>
    <|start|>assistant<|channel|>final<|message|>content<|return|>

The recipient may also stand before the channel. A prompt ends with the first `<|start|>assistant`.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from logitrt.api.inputs.vocabulary import Vocabulary

PARSER_NAME = "openai_gptoss"  # vLLM's, for --reasoning-parser

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ANSWER_ENDS = ("<|return|>", "<|call|>")
MESSAGE_ENDS = (END, *ANSWER_ENDS)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *MESSAGE_ENDS)

ROLE = "assistant"
FUNCTIONS = "functions."  # the start of a recipient that is one of the request's tools

_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_MARKER = re.compile("|".join(map(re.escape, MARKERS)))
_RECIPIENT = re.compile(r"(?:^|[\s>])to=([^\s<]+)")


class Header(NamedTuple):
    is_analysis: bool = False
    recipient: str | None = None


_REASONING = Header(is_analysis=True)


def read_header(text: str) -> Header:
    channel = _CHANNEL_NAME.search(text)
    recipient = _RECIPIENT.search(text)
    return Header(channel is not None and channel[1] == "analysis", recipient[1] if recipient else None)


def text_after_channel(header: str) -> str:
    channel = _CHANNEL_NAME.search(header)
    return _MARKER.sub("", header[channel.end() :]) if channel else ""


class Opening(NamedTuple):
    """Where a prompt leaves off. With neither field, that is between two messages."""

    header: str | None = None  # what it has written of a header, after the role
    body: Header | None = None  # the header of a message that it ends inside


def has_channels(vocabulary: Vocabulary) -> bool:
    return len(vocabulary.special_ids_named(MARKERS)) == len(MARKERS)


class Channels:
    """How the answers to a prompt in harmony begin, and the ids of the markers."""

    def __init__(self, vocabulary: Vocabulary, opening: Opening) -> None:
        self.vocabulary = vocabulary
        self.opening = opening
        self.markers = {token: vocabulary.special_texts[token] for token in vocabulary.special_ids_named(MARKERS)}
        self.end_ids = vocabulary.special_ids_named(ANSWER_ENDS)

    def check_stop_strings(self, stop_strings: Iterable[str]) -> None:
        for stop in stop_strings:
            if stop not in MARKERS and any(marker in stop for marker in MARKERS):
                raise ValueError(
                    f"stop has {stop!r:.80}, which could never match: this model's chat format keeps its markers out "
                    "of the text; give a marker alone, or text without one"
                )

    def count_tokens(self, token_ids: Sequence[int]) -> int:
        """How many of an answer's tokens are in messages of reasoning, with their headers and ends."""
        count = 0
        start = 0  # of the current message
        header = self.opening.body
        for index, token in enumerate(token_ids):
            marker = self.markers.get(token)
            if marker == MESSAGE and header is None:
                written = self.vocabulary.joined_bytes(token_ids[start:index]).decode(errors="replace")
                header = read_header(written if start else (self.opening.header or "") + written)
            elif marker in MESSAGE_ENDS or (marker in (START, CHANNEL) and header is not None):
                end = index + 1 if marker in MESSAGE_ENDS else index
                if header == _REASONING:
                    count += end - start
                start = end
                header = None
        return count + len(token_ids) - start if header == _REASONING else count


def channels_of(vocabulary: Vocabulary, prompts: Iterable[str]) -> Channels | None:
    """None unless both the tokenizer and the rendered conversations are in harmony."""
    if not has_channels(vocabulary):
        return None
    openings = set(map(_opening_of, prompts))
    if len(openings) > 1:
        raise ValueError("these conversations end in different channels; give each kind to a call of its own")
    opening = openings.pop() if openings else None
    return None if opening is None else Channels(vocabulary, opening)


def _opening_of(prompt: str) -> Opening | None:
    _, start, last_message = prompt.rpartition(START)
    if not start or MESSAGE not in prompt:
        return None
    header, message, body = last_message.partition(MESSAGE)
    if not message:
        return Opening(header=header.removeprefix(ROLE))
    if body.rstrip().endswith(MESSAGE_ENDS):
        return Opening()
    return Opening(body=read_header(header))
