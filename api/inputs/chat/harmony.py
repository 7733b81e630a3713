"""Puts a conversation in OpenAI's shape into the one that gpt-oss's chat template reads."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from logitrt.api.inputs.conversation import REASONING_FIELDS, Message, as_string

_REASONING_EFFORTS = ("low", "medium", "high")


def is_harmony(template: str) -> bool:
    return "<|channel|>" in template and "<|message|>" in template


def check_reasoning_effort(effort: object) -> None:
    """The template would print any word, but the model knows only these."""
    if effort not in _REASONING_EFFORTS:
        raise ValueError(f'reasoning_effort must be "low", "medium" or "high" for this model, not {effort!r:.80}')


def with_descriptions(tools: Sequence[Any]) -> list[Any]:
    """OpenAI's API lets a function go without a description, and the template does not."""
    described = []
    for tool in tools:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if isinstance(function, Mapping) and function.get("description") is None:
            described.append({**tool, "function": {**function, "description": ""}})
        else:
            described.append(tool)
    return described


def harmony_messages(conversation: list[Message]) -> list[Message]:
    """The template writes only a message's first call, and credits every result to the latest call."""
    messages = []
    index = 0
    while index < len(conversation):
        message = _with_thinking(conversation[index])
        index += 1
        if len(message.get("tool_calls", ())) > 1:
            later = (conversation[at] for at in range(index, len(conversation)))
            results = list(takewhile(lambda each: each["role"] == "tool", later))
            messages += _one_call_at_a_time(message, results)
            index += len(results)
        else:
            messages.append(message)
    return messages


def _with_thinking(message: Message) -> Message:
    """The template writes the content beside a call as reasoning, and refuses to have both."""
    reasoning = next((message[field] for field in reversed(REASONING_FIELDS) if message.get(field)), None)
    if not isinstance(reasoning, str):
        return message
    if "tool_calls" in message and message.get("content"):
        return message | {"thinking": "", "content": f"{reasoning}\n{as_string(message['content'])}"}
    return message | {"thinking": reasoning}


def _one_call_at_a_time(message: Message, results: list[Message]) -> list[Message]:
    """A result follows the call that has its id. One without such a call follows the call at its own place."""
    calls = message["tool_calls"]
    place_of = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
    if len(place_of) < len(calls):
        place_of = {}
    groups = [[message | {"tool_calls": calls[:1]}]]
    groups += [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls[1:]]
    for place, result in enumerate(results):
        groups[place_of.get(result.get("tool_call_id"), min(place, len(calls) - 1))].append(result)
    return [each for group in groups for each in group]
