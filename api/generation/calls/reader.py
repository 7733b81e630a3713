"""Reads a tool call from where it starts in a model's text.

Hermes, Qwen3, SmolLM3:  <tool_call>{"name": …, "arguments": …}</tool_call>
Qwen3-Coder, Qwen3.5:    <tool_call><function=name><parameter=key>value</parameter></function></tool_call>
GLM:                     <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>
Llama 3:                 {"name": …, "parameters": …}, as the whole answer or after <|python_tag|>
Mistral:                 [TOOL_CALLS][{"name": …, "arguments": …}], or [TOOL_CALLS]name[CALL_ID]id[ARGS]{…}
Gemma 4:                 <|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>
OLMo 3:                  <function_calls>name(key="value")</function_calls>, with a call on each line
DeepSeek-V3.1:           a list of calls between its markers, each with a name, a separator and {…}
DeepSeek-V3:             the same, with "function" before the separator, and {…} in a Markdown block after the name
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from logitrt.api.generation.calls.literals import DECODER, GEMMA_QUOTE, PYTHON_CONSTANTS, expect, read_pairs, skip_space


def _deepseek_marker(words: str) -> str:
    return "<\N{FULLWIDTH VERTICAL LINE}" + words.replace(" ", "▁") + "\N{FULLWIDTH VERTICAL LINE}>"


_OPEN_TAG = "<tool_call>"
_CLOSE_TAG = "</tool_call>"
_LLAMA_TAG = "<|python_tag|>"
_MISTRAL_TAG = "[TOOL_CALLS]"
_GEMMA_TAG = "<|tool_call>"
_GEMMA_CLOSE_TAG = "<tool_call|>"
_OLMO_TAG = "<function_calls>"
_OLMO_CLOSE_TAG = "</function_calls>"
_DEEPSEEK_TAG = _deepseek_marker("tool calls begin")
_DEEPSEEK_CLOSE_TAG = _deepseek_marker("tool calls end")
_DEEPSEEK_CALL = _deepseek_marker("tool call begin")
_DEEPSEEK_CLOSE_CALL = _deepseek_marker("tool call end")
_DEEPSEEK_SEPARATOR = _deepseek_marker("tool sep")

CALL_OPENERS = (_OPEN_TAG, _LLAMA_TAG, _MISTRAL_TAG, _GEMMA_TAG, _OLMO_TAG, _DEEPSEEK_TAG)
INNER_MARKERS = (
    *(_CLOSE_TAG, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[CALL_ID]", "[ARGS]"),
    *(_GEMMA_CLOSE_TAG, GEMMA_QUOTE),
    _OLMO_CLOSE_TAG,
    *(_DEEPSEEK_CLOSE_TAG, _DEEPSEEK_CALL, _DEEPSEEK_CLOSE_CALL, _DEEPSEEK_SEPARATOR),
)

_NEXT_OBJECT = re.compile(r"[\s;]*(?=\{)")
_MISTRAL_NAME = re.compile(r"([^\s\[{]+)\s*(?:\[CALL_ID\]\s*[\w-]*\s*)?(?:\[ARGS\]\s*)?")
_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))", re.S)
_XML_END = re.compile(r"\s*</function>")
_GLM_NAME = re.compile(r"[^\s<]+")
_GLM_ARGUMENT = re.compile(
    rf"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|{_CLOSE_TAG}|\Z))", re.S
)
_GEMMA_NAME = re.compile(r"call:([^\s{]+)\{")
_OLMO_NAME = re.compile(r"[\s,]*+([^\s(]+)\(")
_DEEPSEEK_V3_NAME = re.compile(rf"\s*{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}([^\s<]+)\s*```json\s*")
_DEEPSEEK_V31_NAME = re.compile(rf"\s*{_DEEPSEEK_CALL}([^\s<]+){_DEEPSEEK_SEPARATOR}\s*")
_DEEPSEEK_END_OF_CALL = re.compile(rf"\s*+(?:```\s*)?(?:{_DEEPSEEK_CLOSE_CALL}|\Z)")

# A stop string may take the closing tag.
_END_OF_BLOCK = re.compile(rf"[\s;]*(?:{_CLOSE_TAG}|(?={_OPEN_TAG})|\Z)")
_GEMMA_END = re.compile(rf"\s*(?:{re.escape(_GEMMA_CLOSE_TAG)}|\Z)")
_OLMO_END = re.compile(rf"\s*(?:{_OLMO_CLOSE_TAG}|\Z)")
_DEEPSEEK_END = re.compile(rf"\s*(?:{_DEEPSEEK_CLOSE_TAG}|\Z)")


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallReader:
    """Each method that reads returns the calls and where they end. It raises `ValueError` for any other text."""

    def __init__(self, functions: Mapping[str, Mapping[str, Any]]) -> None:
        """Only calls of `functions`, which are by name, count as calls."""
        self._functions = functions

    def read_after(self, opener: str, text: str, start: int) -> tuple[list[Call], int]:
        if opener == _GEMMA_TAG:
            return self._read_gemma_call(text, start)
        if opener == _OLMO_TAG:
            return self._read_olmo_calls(text, start)
        if opener == _DEEPSEEK_TAG:
            return self._read_deepseek_calls(text, start)

        if text.startswith("{", start):
            calls, end = self.read_json_calls(text, start)
        elif text.startswith("[", start):
            calls, end = self._read_json_list(text, start)
        elif opener == _MISTRAL_TAG:
            calls, end = self._read_mistral_call(text, start)
        elif opener == _OPEN_TAG and not text.startswith("<", start):
            calls, end = self._read_glm_call(text, start)
        else:
            calls, end = self._read_xml_call(text, start)
        if opener == _OPEN_TAG:
            end = expect(_END_OF_BLOCK, text, end).end()
        return calls, end

    def _read_json_list(self, text: str, start: int) -> tuple[list[Call], int]:
        values, end = DECODER.raw_decode(text, start)
        if not values:
            raise ValueError("this list has no call")
        return [self._call_from_json(value) for value in values], end

    def read_json_calls(self, text: str, start: int) -> tuple[list[Call], int]:
        """A run of calls, with spaces or semicolons between them."""
        value, end = DECODER.raw_decode(text, skip_space(text, start))
        calls = [self._call_from_json(value)]
        while gap := _NEXT_OBJECT.match(text, end):
            value, end = DECODER.raw_decode(text, gap.end())
            calls.append(self._call_from_json(value))
        return calls, end

    def _read_mistral_call(self, text: str, start: int) -> tuple[list[Call], int]:
        head = expect(_MISTRAL_NAME, text, start)
        arguments, end = DECODER.raw_decode(text, head.end())
        return [self.call(head[1], arguments)], end

    def _read_xml_call(self, text: str, start: int) -> tuple[list[Call], int]:
        head = expect(_XML_FUNCTION, text, start)
        call, end = self._read_unquoted(head[1], _XML_PARAMETER, text, head.end())
        return [call], expect(_XML_END, text, end).end()

    def _read_glm_call(self, text: str, start: int) -> tuple[list[Call], int]:
        head = expect(_GLM_NAME, text, start)
        call, end = self._read_unquoted(head[0], _GLM_ARGUMENT, text, head.end())
        # The name alone is a whole call, so one that is cut short there must not pass for it.
        if end == head.end() and not text.startswith(_CLOSE_TAG, skip_space(text, end)):
            raise ValueError("this call is not closed")
        return [call], end

    def _read_unquoted(self, name: str, pair: re.Pattern[str], text: str, start: int) -> tuple[Call, int]:
        properties = _entry(self._functions.get(name, {}).get("parameters"), "properties")
        arguments = {}
        end = start
        while match := pair.match(text, end):
            key, value = match.groups()
            arguments[key] = _typed_value(value, _entry(properties, key))
            end = match.end()
        return self.call(name, arguments), end

    def _read_gemma_call(self, text: str, start: int) -> tuple[list[Call], int]:
        head = expect(_GEMMA_NAME, text, start)
        arguments, end = read_pairs(text, head.end(), between=":", closer="}")
        return [self.call(head[1], arguments)], expect(_GEMMA_END, text, end).end()

    def _read_olmo_calls(self, text: str, start: int) -> tuple[list[Call], int]:
        calls: list[Call] = []
        end = start
        while not (calls and (closing := _OLMO_END.match(text, end))):
            head = expect(_OLMO_NAME, text, end)
            arguments, end = read_pairs(text, head.end(), between="=", closer=")")
            calls.append(self.call(head[1], arguments))
        return calls, closing.end()

    def _read_deepseek_calls(self, text: str, start: int) -> tuple[list[Call], int]:
        calls: list[Call] = []
        end = start
        while not (calls and (closing := _DEEPSEEK_END.match(text, end))):
            head = _DEEPSEEK_V3_NAME.match(text, end) or expect(_DEEPSEEK_V31_NAME, text, end)
            arguments, end = DECODER.raw_decode(text, head.end())
            calls.append(self.call(head[1], arguments))
            end = expect(_DEEPSEEK_END_OF_CALL, text, end).end()
        return calls, closing.end()

    def _call_from_json(self, value: object) -> Call:
        if not isinstance(value, dict) or not isinstance(value.get("name"), str):
            raise ValueError("this is not a call")
        return self.call(value["name"], value.get("arguments", value.get("parameters", {})))

    def call(self, name: str, arguments: object) -> Call:
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if name not in self._functions or not isinstance(arguments, dict):
            raise ValueError("this is not a call of one of the tools")
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # A lone surrogate, which a model can write as an escape, must stay one to be valid UTF-8.
        return Call(name, written.encode(errors="backslashreplace").decode())


def _typed_value(text: str, schema: object) -> object:
    """The XML forms quote nothing, so only the schema tells the string "5" from the number."""
    types = _types(schema)
    if types == {"string"}:
        return text
    try:
        value = PYTHON_CONSTANTS[text.strip()] if text.strip() in PYTHON_CONSTANTS else json.loads(text)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if isinstance(value, str) or (types == {"string", "null"} and value is not None):
        return text
    return value


def _types(schema: object) -> set[str]:
    named = _entry(schema, "type")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    for keyword in ("anyOf", "oneOf"):
        if isinstance(options := _entry(schema, keyword), list):
            types.update(*map(_types, options))
    return types


def _entry(schema: object, key: str) -> object:
    return schema.get(key) if isinstance(schema, Mapping) else None
