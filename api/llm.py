"""The Python entry point."""

import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, overload

import numpy as np

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.engine.loading import engine_options, open_engine
from logitrt.api.engine.other_arguments import check_other_arguments
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs import validation
from logitrt.api.inputs.chat import RenderedChat, chat_prompt
from logitrt.api.inputs.conversation import Conversation, as_conversations
from logitrt.api.inputs.images.sources import strings_as_paths
from logitrt.api.inputs.prompts import PromptInput, TextOrIds, as_batch
from logitrt.api.lora import LoRARequest, LoRARequests
from logitrt.api.outputs import RequestOutput
from logitrt.api.params import KvCacheConfig, SamplingParams
from logitrt.api.scopes import CacheSalts
from logitrt.api.scoring.chat import ChatScore
from logitrt.api.scoring.choose import Choice
from logitrt.api.scoring.options import ScoreOptions, SelectedIds
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.choose import as_contexts
from logitrt.api.scoring.tasks.next_token import ids_of_tokens
from logitrt.api.scoring.tasks.score import Contexts, Sequences
from logitrt.build.builder import save_engine
from logitrt.runtime.config import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS
from logitrt.utils.arrays import Array
from logitrt.utils.log import set_up_logging

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None  # one for all the prompts, or one each
_Array1D: TypeAlias = np.ndarray[tuple[int], Any]
_Array2D: TypeAlias = np.ndarray[tuple[int, int], Any]


class LLM:
    """A model that is loaded and running. Use it in a `with` block, or call `shutdown`, to free the device.

    It is safe to call from several threads, whose requests share batches and the cache. It cannot be pickled, or used
    in a forked child. In every method, bad input raises `ValueError`, and a request that fails while it runs raises
    `EngineError`.

    If the model takes images, a prompt or a context may be `{"prompt": "… <image> …", "images": […]}`, with the model's
    own placeholder once for each image, and a message may have the parts `{"type": "image", "image": …}` and
    `{"type": "image_url", "image_url": {"url": …}}`. An image is a Pillow image, a path, a file's bytes, a uint8 array
    or a `data:` URL. No other URL is fetched.

    Every method that runs inputs takes `lora_request` and `cache_salt`: one for all the inputs, or a list with one or
    None for each. A `LoRARequest` names an adapter. A salt is a string, which a prompt's dict may also hold as
    "cache_salt". Inputs share the cache only if they have the same adapter and the same salt.

    Args:
        model: A hub name, a checkpoint folder or an engine folder.
        tokenizer: A hub name, a folder or a transformers tokenizer, to use in place of the model's own.
        revision: A branch, tag or commit of a hub model.
        backend: "auto", "tensorrt", "cublas" or "onnxruntime", which runs on the CPU.
        dtype: "auto", "float16", "bfloat16" or "float32".
        max_batch_size: The most sequences that generate at once; more wait. It does not limit scoring.
        max_num_tokens: The most tokens computed in one step. A longer prompt is split over several.
        max_seq_len: The longest sequence, if it should be less than the model's.
        kv_cache_config: The size of the K/V cache, and whether prefixes are reused.
        use_cuda_graph: Whether GPU steps run as CUDA graphs. It changes only the speed.
        deterministic: Whether each result has the same bits in any batch.
        enable_lora: Whether requests may have a `lora_request`.
        max_loras: The most different adapters in one step; requests with others wait.
        max_lora_rank: The highest rank that an adapter may have.
        seed: Seeds the requests that have no seed of their own, each differently, in the order that they are made.
        enable_trtllm_sampler, enable_chunked_prefill: Accepted for TensorRT-LLM's scripts. They change nothing.
        other: TensorRT-LLM's other arguments. One that cannot change a result is ignored, and the rest are refused by
            name.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerFast | None" = None,
        revision: str | None = None,
        backend: str = "auto",
        dtype: object = "auto",
        max_batch_size: int | None = None,
        max_num_tokens: int | None = None,
        max_seq_len: int | None = None,
        kv_cache_config: KvCacheConfig | None = None,
        use_cuda_graph: bool = True,
        deterministic: bool = False,
        enable_lora: bool = False,
        max_loras: int = DEFAULT_MAX_LORAS,
        max_lora_rank: int = DEFAULT_MAX_LORA_RANK,
        seed: int | None = None,
        enable_trtllm_sampler: bool = False,
        enable_chunked_prefill: bool = True,
        **other: Any,
    ) -> None:
        set_up_logging()
        arguments = check_other_arguments(
            other,
            backend=backend,
            dtype=dtype,
            max_batch_size=max_batch_size,
            max_num_tokens=max_num_tokens,
            max_seq_len=max_seq_len,
            kv_cache_config=kv_cache_config,
            use_cuda_graph=use_cuda_graph,
            deterministic=deterministic,
            enable_lora=enable_lora,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            seed=seed,
        )
        self._options = engine_options(**arguments)
        self._overrides_tokenizer = tokenizer is not None
        self._engine = open_engine(model, self._options, revision=revision, tokenizer=tokenizer)
        self._finalizer = weakref.finalize(self, self._engine.shutdown)

    @property
    def engine(self) -> EngineHandle:
        """The handle for logitrt's own commands, tests and benchmarks. It is not released API, and may change."""
        return self._engine

    @property
    def backend(self) -> str:
        """The back end in use: "tensorrt", "cublas" or "onnxruntime"."""
        return self._engine.backend

    @property
    def tokenizer(self) -> "PreTrainedTokenizerFast | None":
        """The transformers tokenizer, or None if the model has none."""
        tokenizer = self._engine.model_info.tokenizer
        return None if tokenizer is None else tokenizer.hf_tokenizer

    @overload
    def generate(  # type: ignore[overload-overlap]  # to a type checker, a string is also a sequence of strings
        self,
        inputs: str | Sequence[int] | _Array1D | Mapping[str, Any],
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[PromptInput] | _Array2D,
        sampling_params: Params = None,
        *,
        logprobs: bool | int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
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
    ) -> RequestOutput | list[RequestOutput]:
        """Continues each prompt, and waits for all of them. One prompt gives one result, and a list gives a list.

        Args:
            inputs: A prompt is text, token ids, `{"prompt": …}`, `{"prompt_token_ids": …}` or `{"messages": …}`. The
                dicts may also have "images", or vLLM's `"multi_modal_data": {"image": …}`.
            sampling_params: One for all the prompts, or one each. The default is 32 greedy tokens.
            logprobs: Overrides `SamplingParams.logprobs`.
            use_tqdm: Whether to show a progress bar. By default there is one for several prompts on a terminal.

        Raises:
            EngineError: A prompt failed. The others still finish, and the error's `outputs` holds every result.
        """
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
    ) -> RequestOutput:
        """Starts one prompt, and returns at once. Wait for the result with `result()` or `await`.

        With `streaming`, `for` and `async for` over the result yield it again after each token.
        """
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
        self._engine.check_process()
        model_info = self._engine.model_info
        model_info.require_tokenizer()
        conversations, is_single = as_conversations(messages)
        checked_tools = Tools(tools, tool_choice)
        render = partial(chat_prompt, model_info, tools=checked_tools.definitions, template_kwargs=chat_template_kwargs)
        prompts: list[str | RenderedChat] = []
        for index, conversation in enumerate(conversations):
            try:
                prompts.append(render(conversation))
            except ValueError as error:
                if is_single:
                    raise
                raise ValueError(f"conversation {index}: {error}") from None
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

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        sequences: str | Sequence[int] | _Array1D | Mapping[str, Any],
        *,
        context: Contexts = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Score: ...

    @overload
    def score(
        self,
        sequences: Sequence[PromptInput] | _Array2D,
        *,
        context: Contexts = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[Score]: ...

    def score(
        self,
        sequences: Sequences,
        *,
        context: Contexts = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Score | list[Score]:
        """The logprobs of given text or ids. One sequence gives a `Score`, and a list gives a list.

        A context and its sequence are tokenised as one text, and scoring starts at the first token that differs from
        the context's own. Shared text is computed once, so one large call is the fastest way to score.

        Args:
            sequences: Each is text, token ids, or a prompt with images, whose own positions are left out.
            context: What comes before, and is not scored: one for all the sequences, or one each. With None, a
                sequence's first token is its context. With "", BOS is put first and every token is scored.
            top_logprobs: How many of the likeliest tokens to return at each position.
            token_ids: Ids whose logprobs to return: one list for every position, or [positions, n] for each sequence.
            entropy: Whether to return the entropy at each position.
            full: Whether to return the whole distribution at each position.
            temperature: Divides the logits first, and so changes every value. It must be above 0.
            add_special_tokens: Whether text gets the special tokens that the tokenizer adds, such as BOS.
            window: Scores a sequence of any length in windows of this many tokens, each token once. One with images
                must fit in a window.
            stride: How many tokens each window after the first scores. The default is half the window.
            use_tqdm: Whether to show a progress bar. By default there is one for several sequences on a terminal.

        Raises:
            EngineError: A sequence failed. The error's `outputs` has a `Score` or an error for each sequence.
        """
        options = ScoreOptions(
            top_logprobs=top_logprobs,
            token_ids=token_ids,
            entropy=entropy,
            full=full,
            temperature=temperature,
            add_special_tokens=add_special_tokens,
            window=window,
            stride=stride,
        )
        items, is_single = as_batch("sequences", sequences)
        with strings_as_paths():
            scores = self._engine.score(
                items[0] if is_single else items,
                context,
                options,
                use_tqdm,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        return scores[0] if is_single else scores

    @overload
    def score_chat(
        self,
        messages: Conversation,
        *,
        turns: str = "all",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = False,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ChatScore: ...

    @overload
    def score_chat(
        self,
        messages: Sequence[Conversation],
        *,
        turns: str = "all",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = False,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[ChatScore]: ...

    def score_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        turns: str = "all",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        top_logprobs: int = 0,
        token_ids: SelectedIds | None = None,
        entropy: bool = False,
        full: bool = False,
        temperature: float = 1.0,
        add_special_tokens: bool = False,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ChatScore | list[ChatScore]:
        """The logprobs of the assistant's messages. One conversation gives a `ChatScore`, and a list gives a list.

        A turn's context is what the model would have seen when writing it: the earlier messages, rendered with the
        generation prompt. It is scored up to and including its end token. The other arguments are those of `chat` and
        `score`, but the template writes the special tokens, so by default none are added. A model that takes images
        always gets the BOS that its processor would add.

        Args:
            turns: "all", or "last" for only the last assistant message.
            token_ids: One list of ids for every position, or [positions, n] for each scored turn of the call, in order.
        """
        options = ScoreOptions(
            top_logprobs=top_logprobs,
            token_ids=token_ids,
            entropy=entropy,
            full=full,
            temperature=temperature,
            add_special_tokens=add_special_tokens,
            window=window,
            stride=stride,
        )
        conversations, is_single = as_conversations(messages)
        items = [
            {"messages": each, "tools": tools, "chat_template_kwargs": chat_template_kwargs} for each in conversations
        ]
        with strings_as_paths():
            job = self._engine.prepare_score_chat(
                items, turns, options, lora_request=lora_request, cache_salt=cache_salt
            )
        scores = job.run(use_tqdm)
        return scores[0] if is_single else scores

    @overload
    def choose(  # type: ignore[overload-overlap]
        self,
        context: str | Sequence[int] | _Array1D | Mapping[str, Any],
        choices: Sequence[TextOrIds],
        *,
        method: str = "token_length_normalized",
        end: str | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Choice: ...

    @overload
    def choose(
        self,
        context: Sequence[PromptInput] | _Array2D,
        choices: Sequence[TextOrIds] | Sequence[Sequence[TextOrIds]],
        *,
        method: str = "token_length_normalized",
        end: str | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[Choice]: ...

    def choose(
        self,
        context: PromptInput | Sequence[PromptInput],
        choices: Sequence[TextOrIds] | Sequence[Sequence[TextOrIds]],
        *,
        method: str = "token_length_normalized",
        end: str | None = None,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Choice | list[Choice]:
        """Picks the likeliest of several continuations of `context`. A tie goes to the first.

        A list of contexts gives a list. `choices` is then one list for all of them, or one for each. Contexts
        may have images: ask all the questions about one image in one call, and it is encoded once.

        `end` is text that is scored after every choice. Without it "1" is credited with all of "10", so there is a
        `UserWarning` if one choice's tokens begin another's.

        `method` says what is compared:
            "token_length_normalized": The mean logprob.
            "sum": The sum of the logprobs.
            "character_length_normalized": The sum, divided by the choice's length in characters.
            "unconditional_likelihood_normalized": The mean, less the mean after an empty context.
            "greedy_token_selection": One token after another, keeping only the best choices each time.
        """
        contexts, is_single = as_contexts(context)
        with strings_as_paths():
            job = self._engine.prepare_choose(
                contexts,
                choices,
                method=method,
                end=end,
                add_special_tokens=add_special_tokens,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        results = job.run(False if is_single and use_tqdm is None else use_tqdm)
        if warning := next((result.warning for result in results if result.warning), None):
            warnings.warn(warning, UserWarning, stacklevel=2)
        return results[0] if is_single else results

    def next_token_logprobs(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        token_ids: Sequence[int] | None = None,
        *,
        tokens: Sequence[str] | None = None,
        temperature: float = 1.0,
        add_special_tokens: bool = True,
        use_tqdm: bool | None = None,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> Array:
        """The logprobs of the token after each prompt, as a float32 array with a row for each prompt.

        There is a column for each of `token_ids`, or of `tokens`, which are strings of one token each. By default there
        is one for every token of the vocabulary. One prompt, outside a list, gives just its row.
        """
        if tokens is not None:
            if token_ids is not None:
                raise ValueError("give tokens or token_ids, not both")
            token_ids = ids_of_tokens(self._engine.model_info, tokens)
        items, is_single = as_batch("prompts", prompts)
        with strings_as_paths():
            job = self._engine.prepare_next_token(
                items,
                token_ids,
                temperature=temperature,
                add_special_tokens=add_special_tokens,
                lora_request=lora_request,
                cache_salt=cache_salt,
            )
        table = job.run(use_tqdm)
        return table[0] if is_single else table

    @property
    def max_seq_len(self) -> int:
        """The most tokens that one sequence may have, and so the longest window."""
        return self._engine.limits.max_seq_len

    @property
    def weight_version(self) -> int:
        """How many weight updates have taken effect. Every result carries the version that computed it."""
        return self._engine.weight_version

    def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> int:
        """Replaces some or all of the weights, empties the cache, and returns the new `weight_version`.

        Requests made before this call finish on the old weights, and later ones wait for the new. An update that is
        refused changes nothing.

        Args:
            source: A checkpoint or engine folder of the same architecture. Or a mapping from Hugging Face's names to
                NumPy or DLPack arrays, such as `model.state_dict()` or any part of it.
        """
        update = self._engine.prepare_update(source)
        return self._engine.update_weights(update).result()

    def stats(self) -> dict[str, int]:
        """Counters as of the last step.

        Totals since the start: `prompt_tokens`, `cached_tokens`, `computed_tokens`, `cached_logprobs`,
        `generated_tokens`, `encoded_tiles`, `preemptions`.
        The present state: `running`, `waiting`, `kv_tokens_used`, `kv_tokens_total`, `weight_version`.
        """
        return self._engine.stats()

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Writes an engine folder, as `build-engine` would with this LLM's `dtype` and `max_num_tokens`."""
        if self.weight_version:
            raise ValueError("save would lose what update_weights changed; run build-engine on the new checkpoint")
        return save_engine(
            self._engine.folder,
            directory,
            dtype=self._options.dtype,
            max_num_tokens=self._options.max_num_tokens,
            tokenizer=self.tokenizer if self._overrides_tokenizer else None,
        )

    def shutdown(self) -> None:
        """Cancels what is running, and frees the device. Calling it again does nothing."""
        self._finalizer()

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an LLM cannot be pickled or deep-copied, because it holds a running engine. Send the model's name and "
            "make an LLM in each worker, or share this one between threads (with datasets.map, leave num_proc out)"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
