"""Tool calls in chat: the grammar that forces one, and the split of an answer into content and calls."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from logitrt.api.generation.calls.literals import DECODER, skip_space
from logitrt.api.generation.calls.reader import Call, CallReader
from logitrt.api.generation.harmony.channels import Channels
from logitrt.api.generation.harmony.grammar import answer_grammar
from logitrt.api.generation.reasoning import Reasoning
from logitrt.api.generation.tool_parser import MARKERS, ToolParser
from logitrt.api.inputs import validation
from logitrt.api.inputs.chat.forms import short_id
from logitrt.api.inputs.conversation import function_of
from logitrt.api.inputs.grammars import json_schema
from logitrt.api.inputs.vocabulary import Vocabulary
from logitrt.api.params import GuidedDecodingParams

ToolCall: TypeAlias = dict[str, Any]  # in OpenAI's shape

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ENDS_A_RECIPIENT = re.compile(r"[\s<]")


class Tools:
    """A request's `tools` and `tool_choice`, in OpenAI's shapes. Without `parallel`, an answer has at most one call."""

    reasoning: Reasoning | None = None  # if it is set, calls are sought, or forced, only after the reasoning
    channels: Channels | None = None  # if it is set, the answer is parted as it is detokenised, and never by its text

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
        return self.finds_calls or self.reasoning is not None or self.channels is not None

    @property
    def markers(self) -> tuple[str, ...]:
        """These stay in the text even as special tokens."""
        of_calls = MARKERS if self.finds_calls and not self.channels else ()
        return (*of_calls, *self.reasoning.markers) if self.reasoning else of_calls

    def use_channels(self, channels: Channels | None) -> None:
        self.channels = channels
        for name in self._functions if channels else ():
            if _ENDS_A_RECIPIENT.search(name):
                raise ValueError(f"this model cannot call {name!r:.80} in tools, because the name has a space or a <")

    def guided_decoding(self) -> GuidedDecodingParams:
        """A Lark grammar that allows nothing but calls of these tools, for when `forces_call`."""
        if self.channels:
            return answer_grammar(self.channels, None, {name: self._schema_of(name) for name in self._functions})
        rules = ['start: call ("\\n" call)*' if self._parallel else "start: call"]
        rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(self._functions))))
        for index, name in enumerate(self._functions):
            opening = _forced_opening(name)
            rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: %json {json.dumps(self._schema_of(name))}")
        guided = GuidedDecodingParams(grammar="\n".join(rules))
        return self.reasoning.then(guided) if self.reasoning else guided

    def in_final_channel(self, guided: GuidedDecodingParams) -> GuidedDecodingParams:
        """With `channels`, `guided` holds only the content, and the model may still choose to call a tool."""
        if self.channels is None:
            return guided
        any_object = json_schema("arguments", {"type": "object"})
        return answer_grammar(
            self.channels, guided, dict.fromkeys(self._functions if self.finds_calls else (), any_object)
        )

    def read_call(self, name: str, arguments: str) -> Call | None:
        """For a message with a recipient. Forced arguments keep their text, as in `_forced_calls`."""
        if not self.finds_calls:
            return None
        try:
            value = DECODER.decode(arguments)
            return Call(name, arguments) if self.forces_call else CallReader(self._functions).call(name, value)
        except (ValueError, RecursionError):
            return None

    def as_tool_calls(self, calls: Sequence[Call]) -> list[ToolCall]:
        return [_as_tool_call(call) for call in (calls if self._parallel else calls[:1])]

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
        return content.rstrip(), self.as_tool_calls(calls)

    def without_special_markers(self, text: str, vocabulary: Vocabulary) -> str:
        """For a whole text, when special tokens are skipped. One with `reasoning` needs them until it is parted."""
        return text if self.reasoning else self.part_without_special_markers(text, vocabulary)

    def part_without_special_markers(self, content: str, vocabulary: Vocabulary) -> str:
        """The special tokens among the `markers` were kept only for parsing."""
        for token in vocabulary.special_ids_named(self.markers):
            content = content.replace(vocabulary.bytes_of(token).decode(), "")
        return content

    def _schema_of(self, name: str) -> dict[str, Any]:
        parameters = self._functions[name].get("parameters") or _NO_ARGUMENTS
        return {"type": "object", **json_schema(f"the parameters of {name} in tools", parameters)}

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
