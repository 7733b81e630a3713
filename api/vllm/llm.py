"""vLLM's `LLM`."""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from logitrt.api import outputs as native_outputs
from logitrt.api import params as native_params
from logitrt.api.compat import reasons, vllm
from logitrt.api.compat.model_defaults import read_chat_template, sampling_defaults
from logitrt.api.compat.rules import ArgumentError, check_arguments
from logitrt.api.inputs.conversation import Conversation, as_conversations
from logitrt.api.inputs.images.sources import strings_as_paths
from logitrt.api.inputs.prompts import as_batch
from logitrt.api.lora import LoRARequests
from logitrt.api.methods.generation import chat_prompts
from logitrt.api.vllm.engine import LLMEngine
from logitrt.api.vllm.engine_args import EngineArgs
from logitrt.api.vllm.inputs import PromptType, native_messages, native_prompt
from logitrt.api.vllm.outputs import RequestOutput, latest_part
from logitrt.api.vllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None  # one for all the prompts, or one each
_SHARED_KEYWORDS = ("sampling_params", "use_tqdm", "lora_request", "tokenization_kwargs")
_CHAT_KEYWORDS = ("chat_template", "add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs")
_ONLY_TEXT = "only models that generate text are run"
REFUSED_METHODS = {
    "beam_search": reasons.NO_BEAM_SEARCH,
    "collective_rpc": "there are no workers to call; llm.native.update_weights loads new weights",
    "apply_model": "the model does not run in torch; llm.native.update_weights loads new weights",
    "score": f"{_ONLY_TEXT}; llm.native.score gives the logprobs of a text",
    "get_metrics": "llm.native.stats() has the engine's counters",
    **dict.fromkeys(("embed", "encode", "classify", "reward"), _ONLY_TEXT),
    **dict.fromkeys(("start_profile", "stop_profile"), "there is no built-in profiler"),
}


class LLM:
    """A model that is loaded and running. The other keywords are those of `EngineArgs`.

    Attributes:
        native: The `logitrt.LLM` underneath, which also scores and updates weights.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | os.PathLike[str] | None = None, **engine_args: Any
    ) -> None:
        args = EngineArgs(model, **engine_args)
        self._chat_template = read_chat_template("chat_template", chat_template)
        overrides = args.override_generation_config or {}
        self._sampling_defaults = sampling_defaults(args.generation_config, overrides, model, args.revision)
        self._request_ids = count()
        self.llm_engine = LLMEngine(args)
        self.native = self.llm_engine.native
        self.model_config = self.llm_engine.model_config

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of a call that gives none. They come from `generation_config`."""
        return SamplingParams(**self._sampling_defaults)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: object = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **other: Any,
    ) -> list[RequestOutput]:
        """Continues each prompt, and gives a list even for one. `prompt_token_ids` is older vLLM's keyword for ids."""
        check_arguments("generate", other, vllm.REQUEST_RULES, ("prompts", "prompt_token_ids", *_SHARED_KEYWORDS))
        if (prompts is None) == (prompt_token_ids is None):
            raise ValueError("give prompts or prompt_token_ids, and not both")
        items, _ = as_batch("prompts", prompt_token_ids if prompts is None else prompts)
        results = self.native.generate(
            [native_prompt(item) for item in items],
            self._native_params(sampling_params, tokenization_kwargs),
            use_tqdm=bool(use_tqdm),
            lora_request=lora_request,
        )
        return self._outputs(results, lora_request)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: object = True,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **other: Any,
    ) -> list[RequestOutput]:
        """`generate`, after the chat template. `tools` are only shown to the model: its calls stay in the text."""
        check_arguments("chat", other, vllm.REQUEST_RULES, ("messages", *_CHAT_KEYWORDS, *_SHARED_KEYWORDS))
        if (tokenization_kwargs or {}).get("add_special_tokens"):
            raise ArgumentError("chat cannot honour add_special_tokens=True: the template writes the special tokens")
        template_kwargs = {
            "chat_template": chat_template or self._chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        conversations: Sequence[Any] = as_conversations(native_messages(messages))[0]
        params = self._native_params(sampling_params, tokenization_kwargs)
        # Not `native.chat`, which would take gpt-oss's reasoning and calls out of the text.
        engine = self.native.engine
        prompts = chat_prompts(engine, conversations, False, (), template_kwargs)
        with strings_as_paths():
            job = engine.prepare_generate(prompts, params, has_special_tokens=True, lora_request=lora_request)
        return self._outputs(job.run(bool(use_tqdm)), lora_request)

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Level 1 frees the device, 2 also drops the weights, and 0 only pauses."""
        self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether the engine is awake, which needs both "weights" and "kv_cache", or no tags at all."""
        return self.llm_engine.wake_up(tags)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self.llm_engine.reset_prefix_cache(reset_running_requests, reset_connector)

    def _native_params(
        self, params: Params, tokenization_kwargs: Mapping[str, Any] | None
    ) -> native_params.SamplingParams | list[native_params.SamplingParams]:
        if params is None:
            params = self.get_default_sampling_params()
        if isinstance(params, list | tuple):
            return [self.llm_engine.native_params(each, tokenization_kwargs) for each in params]
        return self.llm_engine.native_params(params, tokenization_kwargs)

    def _outputs(self, results: Sequence[native_outputs.RequestOutput], adapters: LoRARequests) -> list[RequestOutput]:
        if not isinstance(adapters, Sequence):
            adapters = [adapters] * len(results)
        pairs = zip(results, adapters, strict=True)
        return [latest_part(str(next(self._request_ids)), result, adapter) for result, adapter in pairs]

    def __repr__(self) -> str:
        return f"LLM(model={self.model_config.model!r})"

    if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

        def __getattr__(self, name: str) -> NoReturn:
            reason = f": {REFUSED_METHODS[name]}" if name in REFUSED_METHODS else ""
            raise AttributeError(f"logitrt.vllm's LLM has no {name}{reason}")
