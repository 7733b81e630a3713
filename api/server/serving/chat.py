"""`/v1/chat/completions`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from logitrt.api.engine.generation_job import GenerationJob
from logitrt.api.generation.harmony.channels import channels_of
from logitrt.api.generation.reasoning import PARSERS, Reasoning
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs.chat import RenderedChat, chat_prompt
from logitrt.api.inputs.conversation import as_parts, read_conversation
from logitrt.api.inputs.prompts import PromptInput
from logitrt.api.logprobs import Position
from logitrt.api.outputs import CompletionOutput, RequestOutput
from logitrt.api.params import SamplingParams
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.generation import ChatCompletionRequest
from logitrt.api.server.protocol.images import image_urls
from logitrt.api.server.protocol.messages import ChatFields, ConversationLimits, Messages
from logitrt.api.server.serving.answers.message import MessageWriter
from logitrt.api.server.serving.generation import GenerationResponse, start_generation, wire_logprob
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.pieces import list_of
from logitrt.api.server.serving.preparing import errors_in_own_words, num_kept_tokens, sampling_params, truncated_ids
from logitrt.api.server.transport import Reply

_VALUES_PER_ENTRY = 8  # a token, its logprob and its bytes


async def create_chat_completion(model: ServedModel, request: ChatCompletionRequest, cleanup: ExitStack) -> Reply:
    chat = await model.prepare(partial(_prepare, model, request), image_urls(request.messages), cleanup)
    results = start_generation(
        model, chat.job, cleanup, returns_prompt=request.return_token_ids, prompt_logprobs=request.prompt_logprobs
    )
    return await ChatResponse(model, request, results, chat.tools, chat.echoed).reply()


class _PreparedChat(NamedTuple):
    job: GenerationJob
    tools: Tools
    echoed: str  # what `echo` puts before each content

    @property
    def image_sizes(self) -> dict[bytes, int]:
        return self.job.image_sizes


def _prepare(model: ServedModel, request: ChatCompletionRequest) -> _PreparedChat:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true", param="top_logprobs")
    tools = Tools(request.tools, request.tool_choice, request.parallel_tool_calls)
    prompt = render_messages(model, request.messages, request)
    text = prompt if isinstance(prompt, str) else prompt["prompt"]
    limits.check_text_sizes("messages", [text], max_seq_len=model.max_seq_len, repeats=request.num_samples)
    params = sampling_params(model, request)

    with errors_in_own_words(request):
        tools.use_channels(channels_of(model.tokenizer.vocabulary, [text]))
        parser = model.settings.reasoning_parser
        if parser in PARSERS and not tools.channels:
            is_continued = request.template_kwargs().get("continue_final_message")
            tools.reasoning = Reasoning(PARSERS[parser], text, _last_text(request) if is_continued else "")
            if params.guided_decoding:
                params.guided_decoding = tools.reasoning.then(params.guided_decoding)
        job = model.engine.prepare_generate(
            [_truncated(model, request, prompt, params)],
            params,
            streaming=request.stream,
            tools=tools,
            lora_request=model.lora_request(request.model),
            cache_salt=request.cache_salt,
        )
    return _PreparedChat(job, tools, _echoed_text(request))


def _truncated(
    model: ServedModel, request: ChatCompletionRequest, prompt: str | RenderedChat, params: SamplingParams
) -> PromptInput:
    """A prompt with images is left whole, and `params` are set to cut it once they have their tokens."""
    count = num_kept_tokens(model, request, params)
    if count is None:
        return prompt
    side = request.truncation_side
    if isinstance(prompt, RenderedChat) and prompt["images"]:
        if side == "right":
            raise ApiError(400, 'truncation_side "right" is not supported with images', param="truncation_side")
        params.truncate_prompt_tokens = count
        return prompt
    text = prompt if isinstance(prompt, str) else prompt["prompt"]
    add_special_tokens = request.add_special_tokens or isinstance(prompt, RenderedChat)
    ids = truncated_ids(model, text, count, side=side, add_special_tokens=add_special_tokens)
    return prompt if ids is None else {"prompt": text, "prompt_token_ids": ids}


def _echoed_text(request: ChatCompletionRequest) -> str:
    """As in vLLM, the last message is echoed only if the answer is in the same role."""
    if not request.echo:
        return ""
    kwargs = request.template_kwargs()
    opens_turn = kwargs.get("add_generation_prompt", not kwargs.get("continue_final_message"))
    if opens_turn and request.messages[-1]["role"] != "assistant":
        return ""
    return _last_text(request)


def _last_text(request: ChatCompletionRequest) -> str:
    (message,) = read_conversation(request.messages[-1:])
    return "\n".join(part["text"] for part in as_parts(message.get("content", "")) if "text" in part)


def render_messages(model: ServedModel, messages: Messages, request: ChatFields) -> str | RenderedChat:
    ConversationLimits("messages", model.max_seq_len).add(messages, request)
    request.check_template_reads(str(model.tokenizer.hf_tokenizer.chat_template))
    try:
        return chat_prompt(
            model.engine.model_info,
            messages,
            tools=request.tools or (),
            template_kwargs=request.template_kwargs(),
            refuse_unread_fields=True,
        )
    except ValueError as error:
        raise ApiError(400, str(error), param="messages") from None


class ChatResponse(GenerationResponse):
    _request: ChatCompletionRequest

    def __init__(
        self,
        model: ServedModel,
        request: ChatCompletionRequest,
        results: list[RequestOutput],
        tools: Tools,
        echoed: str,
    ) -> None:
        object_name = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(model, request, results, id_prefix="chatcmpl", object_name=object_name)
        self._vocabulary = model.tokenizer.vocabulary
        self._count_reasoning: Callable[[Sequence[int]], int] | None = None
        if tools.channels:
            self._count_reasoning = tools.channels.count_tokens
        elif tools.reasoning:
            self._count_reasoning = partial(tools.reasoning.count_tokens, self._vocabulary)
        prompt = results[0].prompt or ""
        self._writers = [  # by sample
            MessageWriter(request, tools, self._vocabulary, prompt=prompt, echoed=echoed) for _ in range(request.n)
        ]

    def first_chunk_fields(self) -> dict[str, Any]:
        """A chat has one prompt, so what belongs to it is sent once, and not with each choice."""
        result = self._results[0]
        fields: dict[str, Any] = {"prompt_logprobs": self._prompt_logprobs(0)}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        if self._request.return_prompt_text:
            fields["prompt_text"] = result.prompt
        return fields

    def choice_fields(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> dict[str, Any]:
        key = "delta" if self._request.stream else "message"
        return {key: self._writers[output.index].advance(output, is_first), "logprobs": self._logprobs(output)}

    def usage_details(self) -> dict[str, object]:
        if self._count_reasoning is None:
            return {}
        outputs = self._results[0].outputs
        count = sum(self._count_reasoning(output.token_ids) for output in outputs)
        return {"completion_tokens_details": {"reasoning_tokens": count}}

    def _logprobs(self, output: CompletionOutput) -> dict[str, Any] | None:
        if output.logprobs_diff is None:
            return None
        entries = map(self._position_entry, output.logprobs_diff, output.token_ids_diff)
        num_values = _VALUES_PER_ENTRY * (1 + (self._request.top_logprobs or 0))
        return {"content": list_of(entries, count=len(output.token_ids_diff), values_each=num_values), "refusal": None}

    def _position_entry(self, position: Position, token_id: int) -> dict[str, Any]:
        top_ids = list(position)[: self._request.top_logprobs or 0]
        top_logprobs = [self._logprob_entry(position, top_id) for top_id in top_ids]
        return self._logprob_entry(position, token_id) | {"top_logprobs": top_logprobs}

    def _logprob_entry(self, position: Position, token_id: int) -> dict[str, Any]:
        return {
            "token": self._spellings[token_id],
            "logprob": wire_logprob(position, token_id),
            "bytes": list(self._vocabulary.bytes_of(token_id)),
        }
