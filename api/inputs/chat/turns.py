"""Finds, for each assistant message, what the model would have seen and what it would have written.

Each turn is rendered as the last one, because a template may rewrite a turn once another follows it.
"""

import json
import os
import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

from logitrt.api.inputs.chat.prompt import ENDING_ARGUMENTS, ChatInput
from logitrt.api.inputs.conversation import REASONING_FIELDS, Message, as_parts, as_string
from logitrt.api.inputs.images.parts import ImagePart
from logitrt.api.inputs.tokenizer import Tokenizer

_MARKER = "LOGITRTMARKER7"
_HARMONY_CALL = "<|call|>"
_REASONING_CLOSERS = ("</think>", "<channel|>")
_UNCLOSED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


class Turn(NamedTuple):
    message_index: int
    context: str
    reply: str  # up to and including its end token


class TurnReader:
    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        end_texts = [vocabulary.bytes_of(token).decode(errors="replace") for token in end_ids]
        self._end_token = _any_of(end_texts)

    def assistant_indices(self, chat: ChatInput) -> list[int]:
        for name in ENDING_ARGUMENTS:
            if name in chat.template_kwargs:
                raise ValueError(f"chat_template_kwargs cannot have {name} when a conversation's turns are scored")
        indices = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not indices:
            raise ValueError("there is no assistant message to score")
        return indices

    def turn(self, chat: ChatInput, index: int) -> Turn:
        message = chat.messages[index]
        context = self._context(chat, chat.messages[:index])
        whole = chat.render(self._tokenizer, chat.messages[: index + 1], add_generation_prompt=False)
        reply = whole[len(context) :] if whole.startswith(context) else self._reply_by_marker(chat, index)
        if reply.count(_HARMONY_CALL) > 1 and len(message.get("tool_calls", ())) > 1:
            raise ValueError(
                f"message {index} has several tool calls, but this model ends its turn at the first; give each call a "
                "message of its own, followed by its result"
            )
        if any(message.get(field) and str(message[field]).strip() not in reply for field in REASONING_FIELDS):
            warnings.warn("the chat template leaves out a reply's reasoning, so it is not scored", stacklevel=2)
        elif any(map(message.get, REASONING_FIELDS)) and context.rstrip().endswith(_REASONING_CLOSERS):
            warnings.warn(
                "a reply has reasoning, but its prompt has turned reasoning off; set enable_thinking in "
                "chat_template_kwargs",
                stacklevel=2,
            )
        return Turn(index, context, self._through_end_token(reply, message))

    def _context(self, chat: ChatInput, earlier: list[Message]) -> str:
        if earlier:
            return chat.render(self._tokenizer, earlier, add_generation_prompt=True)
        # transformers renders no empty conversation, so this is whatever comes before an opening reply's text.
        opening = [{"role": "assistant", "content": _MARKER}]
        return chat.render(self._tokenizer, opening, add_generation_prompt=False).partition(_MARKER)[0]

    def _reply_by_marker(self, chat: ChatInput, index: int) -> str:
        """For a template that opens a new turn otherwise than a finished one, or that moves earlier text.

        The two renderings are compared only from the end of the message before, which a marker finds in each.
        """
        message = chat.messages[index]
        marked = [*chat.messages[: index - 1], _with_marker(chat.messages[index - 1])] if index else []
        _, marker, opening = self._context(chat, marked).partition(_MARKER)
        whole = chat.render(self._tokenizer, [*marked, message], add_generation_prompt=False)
        _, marker_in_whole, written = whole.partition(_MARKER)
        if not (marker and marker_in_whole):
            raise ValueError(f"cannot tell where message {index} starts in what the chat template makes of it")

        shared = os.path.commonprefix([opening, written])  # noqa: RUF071  (these are not paths)
        if shared != opening:
            shared = _UNCLOSED_TAG.sub("", shared)
        opened = opening[len(shared) :].strip()  # such as <think>
        reply = written[len(shared) :]

        # Such a template often cuts the reasoning out of a finished turn, though the model wrote it after `opened`.
        content = as_string(message.get("content", "")).lstrip()
        kept = content.rpartition("</think>")[2].strip()
        if opened and content.strip() not in reply and kept and kept in reply:
            return content.removeprefix(opened).strip() + reply.rpartition(kept)[2]
        if opened and reply.lstrip().startswith(opened):
            return reply.lstrip().removeprefix(opened).lstrip()
        return reply

    def _through_end_token(self, reply: str, message: Message) -> str:
        """The message's own text may quote an end token. A template may also close a turn without one."""
        ends = [match.end() for match in self._end_token.finditer(reply)]
        num_quoted = len(self._end_token.findall(json.dumps(message, ensure_ascii=False, default=str)))
        return reply[: ends[num_quoted]] if len(ends) > num_quoted else reply.rstrip()


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    alternatives = [re.escape(text) for text in sorted(texts, key=len, reverse=True) if text]
    return re.compile("|".join(alternatives) or "(?!)")


def _with_marker(message: Message) -> Message:
    content = message.get("content", "")
    if isinstance(content, str):
        return message | {"content": content + _MARKER}
    *parts, last = as_parts(content)
    if isinstance(last, ImagePart):
        return message | {"content": [*parts, last, *as_parts(_MARKER)]}
    return message | {"content": [*parts, last | {"text": last["text"] + _MARKER}]}
