"""The message of one chat choice: its reasoning, its content and its tool calls."""

from typing import Any

from logitrt.api.generation.reasoning import ReasoningSplitter
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.generation.tool_parser import SettledText
from logitrt.api.inputs.vocabulary import Vocabulary
from logitrt.api.outputs import CompletionOutput
from logitrt.api.server.protocol.generation import ChatCompletionRequest

_REASONING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name today, and the one that most clients read


class MessageWriter:
    """Gives out what is new in one sample. The parts of a stream add up to the message that is not streamed."""

    def __init__(
        self, request: ChatCompletionRequest, tools: Tools, vocabulary: Vocabulary, *, prompt: str, echoed: str
    ) -> None:
        self._request = request
        self._tools = tools
        self._vocabulary = vocabulary
        self._prompt = prompt
        self._echoed = echoed
        self._splitter = ReasoningSplitter(tools.reasoning) if tools.reasoning else None
        has_calls_in_text = tools.finds_calls and not tools.channels
        self._settled = SettledText("" if tools.reasoning else prompt) if has_calls_in_text else None
        self._num_characters_sent = 0  # of the content
        self._num_reasoning_sent = 0  # with channels

    def advance(self, output: CompletionOutput, is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "refusal": None} if is_first else {}
        echoed = self._echoed if is_first else ""
        if not self._tools.is_active:
            message["content"] = echoed + output.text_diff
            return message

        has_reasoning = bool(self._splitter or self._tools.channels)
        reasoning, answer = self._part(output)
        if not self._request.include_reasoning:
            reasoning = ""
        if has_reasoning and (reasoning or is_first):
            message |= dict.fromkeys(_REASONING_FIELDS, reasoning or None)

        content = echoed + self._new_content(output, answer)
        calls = output.tool_calls
        if content or not (calls or has_reasoning):
            message["content"] = content
        elif is_first or not has_reasoning:
            message["content"] = None
        if calls and self._request.stream:
            message["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _part(self, output: CompletionOutput) -> tuple[str, str]:
        """The reasoning that is new, and all the answer so far."""
        if self._splitter:
            reasoning, answer = self._splitter.advance(output.text, is_final=output.finish_reason is not None)
            return self._shown(reasoning), answer
        reasoning = (output.reasoning or "")[self._num_reasoning_sent :]
        self._num_reasoning_sent += len(reasoning)
        return reasoning, output.text

    def _new_content(self, output: CompletionOutput, answer: str) -> str:
        """Text that may be part of a call is held back. The calls are sent whole, in the choice's last chunk."""
        if self._settled is None:
            new_content = answer[self._num_characters_sent :]
            self._num_characters_sent = len(answer)
            return self._shown(new_content)

        if output.finish_reason:
            content = self._tools.split(output.text, self._prompt)[0] if output.tool_calls else answer
            new_content = self._shown(content)[self._num_characters_sent :]
        elif self._tools.forces_call:
            new_content = ""
        else:
            new_content = self._shown(self._settled.advance(answer))
        self._num_characters_sent += len(new_content)
        return new_content

    def _shown(self, text: str) -> str:
        if self._request.skip_special_tokens:
            return self._tools.part_without_special_markers(text, self._vocabulary)
        return text
