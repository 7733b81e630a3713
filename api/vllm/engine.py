"""`LLMEngine`, for scripts that add requests one at a time and then call `step` in a loop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from logitrt.api import outputs as native_outputs
from logitrt.api import params as native_params
from logitrt.api.compat import vllm
from logitrt.api.compat.rules import check_arguments
from logitrt.api.inputs import validation
from logitrt.api.lora import LoRARequest
from logitrt.api.vllm.engine_args import EngineArgs, open_native
from logitrt.api.vllm.inputs import PromptType, native_prompt
from logitrt.api.vllm.outputs import RequestOutput, latest_part, prepend
from logitrt.api.vllm.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens")
_MEMORY_TAGS = frozenset(("weights", "kv_cache"))
_WAKE_TAGS = _MEMORY_TAGS | {"scheduling"}


class _Request:
    """A streamed request, as `step` reports it."""

    def __init__(
        self,
        request_id: str,
        result: native_outputs.RequestOutput,
        kind: RequestOutputKind,
        lora_request: LoRARequest | None,
    ) -> None:
        self.result = result
        self._id = request_id
        self._kind = kind
        self._lora_request = lora_request
        self._updates = iter(result)
        self._last: RequestOutput | None = None
        self._has_prompt_logprobs = False

    def advance(self) -> RequestOutput:
        """Waits for the next token."""
        part = latest_part(
            self._id, next(self._updates), self._lora_request, with_prompt_logprobs=not self._has_prompt_logprobs
        )
        self._has_prompt_logprobs |= part.prompt_logprobs is not None
        if self._last is not None and self._kind is not RequestOutputKind.DELTA:
            prepend(self._last, part)
        self._last = part
        return part

    @property
    def shows_every_step(self) -> bool:
        return self._kind is not RequestOutputKind.FINAL_ONLY


class LLMEngine:
    """A running model. Requests start when they are added, and `step` only reads how far they have come.

    Attributes:
        native: The `logitrt.LLM` underneath, which also scores and updates weights.
        model_config: Has `model`, `dtype` and `max_model_len`.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        self._makes_text = not validation.flag("skip_tokenizer_init", engine_args.skip_tokenizer_init)
        self._is_processed = engine_args.logprobs_mode == "processed_logprobs"
        self.native = open_native(engine_args)
        self.model_config = SimpleNamespace(
            model=engine_args.model, dtype=self.native.engine.dtype, max_model_len=self.native.max_seq_len
        )
        self._requests: dict[str, _Request] = {}
        self._unread: list[RequestOutput] = []  # what a step that raised had collected
        self._woken_tags: set[str] = set()  # since the last sleep

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        return self.native.engine.model_info.require_tokenizer().hf_tokenizer

    def native_params(
        self, params: object, tokenization_kwargs: Mapping[str, Any] | None = None
    ) -> native_params.SamplingParams:
        """Ours, with the settings that vLLM keeps elsewhere."""
        if not isinstance(params, SamplingParams):
            raise ValueError(
                f"sampling_params must be logitrt.vllm's SamplingParams, or a list of them, not {params!r:.80}"
            )
        tokenization = tokenization_kwargs or {}
        check_arguments("tokenization_kwargs", tokenization, {}, TOKENIZATION_KEYS)
        if "truncate_prompt_tokens" in tokenization:
            params = replace(params, truncate_prompt_tokens=tokenization["truncate_prompt_tokens"])
        native = params.to_native(self.native.engine.model_info.vocab_size, self.native.max_seq_len)
        native.add_special_tokens = tokenization.get("add_special_tokens", True)
        native.detokenize = native.detokenize and self._makes_text
        native.logprobs_mode = "processed" if self._is_processed else "raw"
        return native

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **other: Any,
    ) -> str:
        check_arguments("add_request", other, vllm.REQUEST_RULES, ("lora_request", "tokenization_kwargs"))
        if validation.text("request_id", request_id) in self._requests:
            raise ValueError(f"the request {request_id!r} has not finished, so its id cannot be used again")
        native = self.native_params(params, tokenization_kwargs)
        is_streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY
        result = self.native.generate_async(native_prompt(prompt), native, is_streamed, lora_request=lora_request)
        self._requests[request_id] = _Request(request_id, result, params.output_kind, lora_request)
        return request_id

    def step(self) -> list[RequestOutput]:
        """Waits for the next token of each request, and returns them as their `output_kind` says.

        Raises:
            EngineError: A request failed, and is dropped. The others go on at the next call, and lose nothing.
        """
        requests = self._requests
        # One that shows only its end is waited for just when there is nothing else to report.
        due = [name for name, each in requests.items() if each.shows_every_step or each.result.finished]
        if not self._unread and not self.is_sleeping():  # asleep, no token would ever come
            for request_id in due or list(requests)[:1]:
                request = requests.pop(request_id)
                self._unread.append(request.advance())
                if not self._unread[-1].finished:
                    requests[request_id] = request
        outputs = self._unread
        self._unread = []
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They are not reported again. An id that is not running is passed over."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if request := self._requests.pop(request_id, None):
                request.result.abort()

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests) + sum(output.finished for output in self._unread)

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """As `logitrt.LLM.sleep`, but level 0 pauses the engine and frees nothing."""
        if level == 0:
            self.native.pause(mode)
        else:
            self.native.sleep(level, mode)
            self._woken_tags.clear()

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether the engine is awake.

        vLLM wakes "weights" first so that they can be written while the cache takes no memory. Weights can be written
        during sleep here, so the memory comes back only once both "weights" and "kv_cache" have been named.
        """
        if tags is not None and (isinstance(tags, str) or not _WAKE_TAGS.issuperset(tags)):
            raise ValueError(f"tags must be a list of some of {', '.join(sorted(_WAKE_TAGS))}, not {tags!r:.80}")
        self._woken_tags.update(tags or _WAKE_TAGS)
        if self.native.is_sleeping and not self._woken_tags >= _MEMORY_TAGS:
            return False
        self.native.wake_up()
        self.native.resume()
        self._woken_tags.clear()
        return True

    def is_sleeping(self) -> bool:
        return self.native.is_sleeping or self.native.is_paused

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """It always succeeds: requests under way compute their K/V again, and there is no connector."""
        return self.native.reset_prefix_cache()
