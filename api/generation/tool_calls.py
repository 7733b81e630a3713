"""Tool calls in chat: the grammar that forces one, and the split of an answer into content and calls."""

import json
import uuid
from collections.abc import Mapping
from typing import Any, TypeAlias

from logitrt.api.generation.reasoning import Reasoning
from logitrt.api.generation.tool_parser import MARKERS, Call, ToolParser, skip_space
from logitrt.api.inputs import validation
from logitrt.api.inputs.chat.forms import short_id
from logitrt.api.inputs.conversation import function_of
from logitrt.api.inputs.grammars import json_schema
from logitrt.api.inputs.vocabulary import Vocabulary
from logitrt.api.params import GuidedDecodingParams

ToolCall: TypeAlias = dict[str, Any]  # in OpenAI's shape

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tools:
    """A request's `tools` and `tool_choice`, in OpenAI's shapes. Without `parallel`, an answer has at most one call."""

    reasoning: Reasoning | None = None  # if it is set, calls are sought, or forced, only after the reasoning

    def __init__(self, tools: object, tool_choice: object, parallel: bool = True) -> None:
        if not isinstance(tools, list | tuple | None):
            raise ValueError("tools must be a list")
        self.definitions: list[Mapping[str, Any]] = list(tools or [])  # what the chat template is given
        functions = [function_of(f"item {index} of tools", tool) for index, tool in enumerate(self.definitions)]
        self._functions = {validation.text("a name in tools", function["name"]): function for function in functions}
        if len(self._functions) < len(functions):
            raise ValueError("two of the tools have the same name")

        self.finds_calls = bool(functions) and tool_choice != "none"
        self.forces_call = tool_choice not in (None, "auto", "none")
        self._parallel = parallel
        if tool_choice == "required":
            if not functions:
                raise ValueError('tool_choice="required" needs tools')
        elif self.forces_call:
            name = function_of('tool_choice, unless it is "none", "auto" or "required",', tool_choice)["name"]
            if name not in self._functions:
                raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools")
            self._functions = {name: self._functions[name]}
            self._parallel = False

    @property
    def is_active(self) -> bool:
        """Whether the answer is parsed at all."""
        return self.finds_calls or self.reasoning is not None

    @property
    def markers(self) -> tuple[str, ...]:
        """These stay in the text even as special tokens."""
        of_calls = MARKERS if self.finds_calls else ()
        return (*of_calls, self.reasoning.opener, self.reasoning.closer) if self.reasoning else of_calls

    def guided_decoding(self) -> GuidedDecodingParams:
        """A Lark grammar that allows nothing but calls of these tools, for when `forces_call`."""
        rules = ['start: call ("\\n" call)*' if self._parallel else "start: call"]
        rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(self._functions))))
        for index, (name, function) in enumerate(self._functions.items()):
            opening = _forced_opening(name)
            parameters = json_schema(f"the parameters of {name} in tools", function.get("parameters") or _NO_ARGUMENTS)
            schema = {"type": "object", **parameters}
            rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: %json {json.dumps(schema)}")
        guided = GuidedDecodingParams(grammar="\n".join(rules))
        return self.reasoning.then(guided) if self.reasoning else guided

    def split(self, text: str, prompt: str | None = None) -> tuple[str, list[ToolCall]]:
        """A finished text's content and its calls. Whatever does not parse as a call stays in the content."""
        if self.reasoning:
            text = self.reasoning.answer_of(text)
            prompt = None
        content = ""
        calls = []
        if self.forces_call:
            calls = self._forced_calls(text)
        elif self.finds_calls:
            position = 0
            for span in ToolParser(self._functions).find(text, prompt or ""):
                content += text[position : span.start]
                calls += span.calls
                position = span.end
            content += text[position:]
        if not calls:
            return text, []
        return content.rstrip(), [_as_tool_call(call) for call in (calls if self._parallel else calls[:1])]

    def without_special_markers(self, text: str, vocabulary: Vocabulary) -> str:
        """For a whole text, when special tokens are skipped. One with `reasoning` needs them until it is parted."""
        return text if self.reasoning else self.part_without_special_markers(text, vocabulary)

    def part_without_special_markers(self, content: str, vocabulary: Vocabulary) -> str:
        """The special tokens among the `markers` were kept only for parsing."""
        for token in vocabulary.special_ids_named(self.markers):
            content = content.replace(vocabulary.bytes_of(token).decode(), "")
        return content

    def _forced_calls(self, text: str) -> list[Call]:
        """Empty if the text was cut short.

        The arguments are the text that the grammar accepted, because a number such as 1e999 would not survive parsing
        and writing.
        """
        calls = []
        start = skip_space(text, 0)
        while start < len(text):
            try:
                value, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                return []
            calls.append(Call(value["name"], text[start + len(_forced_opening(value["name"])) : end - 1]))
            start = skip_space(text, end)
        return calls


def _forced_opening(name: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": '


def _as_tool_call(call: Call) -> ToolCall:
    """The id is one that every template takes back, Mistral's too."""
    return {"id": short_id(uuid.uuid4().hex), "type": "function", "function": call._asdict()}
