"""The fields of a request that holds a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from logitrt.api.inputs.chat.harmony import check_reasoning_effort, is_harmony
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.base import StrictModel
from logitrt.api.server.protocol.images import image_urls
from logitrt.api.server.protocol.json_size import JsonSize
from logitrt.utils.files import json_text, utf8

Messages = Annotated[list[dict[str, Any]], Field(fail_fast=True, min_length=1, max_length=limits.MAX_MESSAGES)]

# transformers takes these for itself. Above all, a client must not send Jinja for the server to run.
_NOT_TEMPLATE_VARIABLES = frozenset(
    {
        "chat_template",
        "tools",
        "tokenize",
        "tokenizer_kwargs",
        "padding",
        "truncation",
        "max_length",
        "return_dict",
        "return_tensors",
        "return_assistant_tokens_mask",
    }
)


class TemplateFields(StrictModel):
    """What goes with `messages`."""

    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=limits.MAX_TOOLS)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def template_kwargs(self) -> dict[str, Any]:
        kwargs = dict(self.chat_template_kwargs or {})
        if refused := kwargs.keys() & _NOT_TEMPLATE_VARIABLES:
            reason = f"chat_template_kwargs holds only the template's variables, and {min(refused)} is not one"
            raise ApiError(400, reason, param="chat_template_kwargs")
        return kwargs


class ChatFields(TemplateFields):
    """What goes with the `messages` of a prompt."""

    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool | None = None
    documents: Annotated[list[dict[str, str]], Field(fail_fast=True, max_length=limits.MAX_MESSAGES)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def template_kwargs(self) -> dict[str, Any]:
        kwargs = super().template_kwargs()
        for name in ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"):
            value = getattr(self, name)
            if value is not None and kwargs.setdefault(name, value) != value:
                raise ApiError(400, f"{name} has another value in chat_template_kwargs; give it once", param=name)
        if self.reasoning_effort is not None:
            kwargs.setdefault("enable_thinking", self.reasoning_effort != "none")
        return kwargs

    def check_template_reads(self, template: str) -> None:
        """A field that the template never looks at would be dropped without a word."""
        variables = {"documents": ["documents"], "reasoning_effort": ["reasoning_effort", "enable_thinking"]}
        for name, read_as in variables.items():
            if getattr(self, name) and not any(variable in template for variable in read_as):
                message = f"{name} is not supported: the chat template does not read it"
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        if self.reasoning_effort and is_harmony(template):
            try:
                check_reasoning_effort(self.reasoning_effort)
            except ValueError as error:
                raise ApiError(400, str(error), param="reasoning_effort") from None


class ConversationLimits:
    """Checks the conversations of one request, before the template runs.

    What is malformed is passed over here, and refused when the messages are read.
    """

    def __init__(self, param: str, max_seq_len: int) -> None:
        self._param = param
        self._max_characters = limits.MAX_CONVERSATION_TEXTS * limits.longest_text(max_seq_len)
        self._arguments_size = JsonSize("the arguments of tool calls", limits.MAX_JSON_VALUES_WITHOUT_IDS)
        self._rendered_items = 0
        self._rendered_size = 0

    def add(self, messages: Messages, fields: TemplateFields, num_turns: int = 1) -> int:
        """Returns about how many characters the template has to write for one rendering.

        A template may rewrite earlier turns, so the conversation is rendered anew for each of `num_turns`.
        """
        num_parts = _num_parts(messages)
        self._check("the number of parts and tool calls in messages", num_parts, limits.MAX_PARTS)
        self._rendered_items += num_turns * (len(messages) + num_parts + len(fields.tools or ()))
        what = "the number of messages, parts and tools, counted again for each scored turn,"
        self._check(what, self._rendered_items, limits.MAX_RENDERED_ITEMS)

        variables = [fields.chat_template_kwargs]
        if isinstance(fields, ChatFields) and fields.documents:
            variables.append({"documents": fields.documents})
        num_values = _num_values([messages, fields.tools, *variables])
        what = "the number of values in messages, tools and chat_template_kwargs"
        self._check(what, num_values, limits.MAX_JSON_VALUES_WITHOUT_IDS)
        num_characters = _num_characters([messages, *variables])
        num_characters -= sum(map(len, image_urls(messages)))  # the template never sees them
        self._check("the length of messages and chat_template_kwargs", num_characters, self._max_characters)
        tools_size = len(json_text(fields.tools))
        limits.check("the size of tools", tools_size, limits.MAX_GRAMMAR_CHARACTERS, "tools")
        size = num_values + num_characters + tools_size
        self._rendered_size += num_turns * size
        what = "the size of the conversations, counted again for each scored turn,"
        self._check(what, self._rendered_size, limits.MAX_RENDERED_SIZE)

        # These strings are parsed as JSON too.
        for call in (call for message in messages for call in _items(message.get("tool_calls"))):
            match call:
                case {"function": {"arguments": str(arguments)}}:
                    self._arguments_size.add(utf8(arguments))
        return size

    def _check(self, what: str, amount: int, limit: int) -> None:
        limits.check(what, amount, limit, self._param)


def _num_parts(messages: Messages) -> int:
    return sum(len(_items(message.get(field))) for message in messages for field in ("content", "tool_calls"))


def _num_values(value: object) -> int:
    items = value.values() if isinstance(value, dict) else _items(value)
    return len(items) + sum(_num_values(item) for item in items if isinstance(item, list | dict))


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _num_characters(value: object) -> int:
    if isinstance(value, dict):
        return sum(len(key) + _num_characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_num_characters, value))
    if isinstance(value, int):
        return value.bit_length() // 3  # JSON's integers may have thousands of digits
    return len(value) if isinstance(value, str) else 1
