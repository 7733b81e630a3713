"""The methods of `LLM` that generate."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, overload

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.engine.other_arguments import check_generate_arguments
from logitrt.api.generation.harmony.channels import channels_of
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs import validation
from logitrt.api.inputs.chat import RenderedChat, chat_prompt
from logitrt.api.inputs.conversation import Conversation, as_conversations
from logitrt.api.inputs.images.sources import strings_as_paths
from logitrt.api.inputs.prompts import Array1D, Array2D, PromptInput, as_batch
from logitrt.api.lora import LoRARequest, LoRARequests
from logitrt.api.outputs import RequestOutput
from logitrt.api.params import SamplingParams
from logitrt.api.scopes import CacheSalts

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None  # one for all the prompts, or one each


class GenerationMethods:
    _engine: EngineHandle

    @overload
    def generate(
        self,
        inputs: str | Sequence[int] | Array1D | Mapping[str, Any],
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
        **other: Any,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[PromptInput] | Array2D,
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
        **other: Any,
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        inputs: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
        **other: Any,
    ) -> RequestOutput | list[RequestOutput]:
        """Continues each prompt, and waits for all of them. One prompt gives one result, and a list gives a list.

        Args:
            inputs: A prompt is text, token ids, `{"prompt": …}`, `{"prompt_token_ids": …}` or `{"messages": …}`. The
                dicts may also have "images", or vLLM's `"multi_modal_data": {"image": …}`.
            sampling_params: One for all the prompts, or one each. The default is 32 greedy tokens.
            logprobs: Overrides `SamplingParams.logprobs`.
            use_tqdm: Whether to show a progress bar. By default there is one for several prompts on a terminal.
            other: TensorRT-LLM's other arguments, each ignored or refused as those of `LLM` are.

        Raises:
            EngineError: A prompt failed. The others still finish, and the error's `outputs` holds every result.
        """
        check_generate_arguments(other)
        prompts, is_single = as_batch("inputs", inputs)
        with strings_as_paths():
            job = self._engine.prepare_generate(
                prompts, sampling_params, logprobs=logprobs, lora_request=lora_request, cache_salt=cache_salt
            )
        outputs = job.run(use_tqdm)
        return outputs[0] if is_single else outputs

    def generate_async(
        self,
        input: PromptInput,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        lora_request: LoRARequest | None = None,
        cache_salt: str | None = None,
        **other: Any,
    ) -> RequestOutput:
        """Starts one prompt, and returns at once. Wait for the result with `result()` or `await`.

        With `streaming`, `for` and `async for` over the result yield it again after each token.
        """
        check_generate_arguments(other)
        prompts, is_single = as_batch("input", input)
        if not prompts:  # an empty list is one prompt of no ids, which gets its own error
            prompts = [[]]
        elif not is_single:
            raise ValueError("generate_async takes one prompt; call it once for each, or use generate")
        streaming = validation.flag("streaming", streaming)
        with strings_as_paths():
            job = self._engine.prepare_generate(
                prompts, sampling_params, streaming=streaming, lora_request=lora_request, cache_salt=cache_salt
            )
        (output,) = job.start(owner=self)
        return output

    @overload
    def chat(
        self,
        messages: Conversation,
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> RequestOutput: ...

    @overload
    def chat(
        self,
        messages: Sequence[Conversation],
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]: ...

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> RequestOutput | list[RequestOutput]:
        """`generate`, after the model's chat template. One conversation gives one result, and a list gives a list.

        Args:
            messages: A conversation is a list of dicts, each with a "role" and a "content": a string, or a list of
                text and image parts.
            chat_template_kwargs: More arguments for transformers' `apply_chat_template`.
            tools: The functions that the model may call, in OpenAI's shape. Calls come back in `tool_calls`.
            tool_choice: "auto" (the default), "none", "required", or one function in OpenAI's shape.
        """
        conversations, is_single = as_conversations(messages)
        checked_tools = Tools(tools, tool_choice)
        prompts = chat_prompts(self._engine, conversations, is_single, checked_tools.definitions, chat_template_kwargs)
        texts = (prompt if isinstance(prompt, str) else prompt["prompt"] for prompt in prompts)
        checked_tools.use_channels(channels_of(self._engine.model_info.require_tokenizer().vocabulary, texts))
        with strings_as_paths():
            job = self._engine.prepare_generate(
                prompts,
                sampling_params,
                logprobs=logprobs,
                tools=checked_tools,
                has_special_tokens=True,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        outputs = job.run(use_tqdm)
        return outputs[0] if is_single else outputs


def chat_prompts(
    engine: EngineHandle,
    conversations: Sequence[object],
    is_single: bool,
    tools: Sequence[Mapping[str, Any]],
    template_kwargs: Mapping[str, Any] | None,
) -> list[str | RenderedChat]:
    engine.check_process()
    engine.model_info.require_tokenizer()
    prompts: list[str | RenderedChat] = []
    for index, conversation in enumerate(conversations):
        try:
            prompts.append(chat_prompt(engine.model_info, conversation, tools=tools, template_kwargs=template_kwargs))
        except ValueError as error:
            if is_single:
                raise
            raise ValueError(f"conversation {index}: {error}") from None
    return prompts
