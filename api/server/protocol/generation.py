"""The bodies of `/v1/completions` and `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from logitrt.api.params import SamplingParams
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.base import (
    BaseRequest,
    Ignored,
    NumTopLogprobs,
    StrictModel,
    TextOrIds,
    TextOrIdsList,
    TokenIds,
)
from logitrt.api.server.protocol.fields import (
    IGNORED,
    REFUSED_IN_CHAT,
    REFUSED_IN_COMPLETIONS,
    REFUSED_IN_GENERATION,
    REFUSED_WITH_MESSAGES,
)
from logitrt.api.server.protocol.guided import (
    GuidedDecoding,
    ResponseFormat,
    StructuredOutputs,
    to_guided_decoding_params,
)
from logitrt.api.server.protocol.messages import ChatFields, Messages

StopString = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
StopStrings = StopString | Annotated[list[StopString], Field(fail_fast=True, max_length=limits.MAX_STOP_STRINGS)]
ListedIds = Annotated[TokenIds, Field(max_length=limits.MAX_LISTED_IDS)]
NumLogprobs = NumTopLogprobs | Literal[-1]  # -1 is the whole vocabulary
Label = Annotated[str, Field(min_length=1, max_length=1024)]


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class SamplingFields(StrictModel):
    """The fields that go to `SamplingParams` unchanged."""

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_SAMPLES)] = 1
    best_of: Annotated[int, Field(le=limits.MAX_SAMPLES)] | None = None
    stop: StopStrings | None = None
    stop_token_ids: ListedIds | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=limits.MAX_LISTED_IDS)] | None = None
    bad: StopStrings | None = None
    bad_token_ids: ListedIds | None = None
    allowed_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs_mode: Literal["raw", "processed"] = "raw"


class GenerationRequest(BaseRequest, SamplingFields):
    """The fields that both routes take."""

    refused_fields = REFUSED_IN_GENERATION
    logprob_count_fields: ClassVar[tuple[str, ...]] = ("prompt_logprobs",)

    stream: bool = False
    stream_options: StreamOptions | None = None
    do_sample: bool = True  # as in transformers: false is greedy
    bad_words: StopStrings | None = None  # vLLM's name for `bad`
    prompt_logprobs: NumLogprobs | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"  # the side that is cut off
    cache_salt: Label | None = None
    request_id: Label | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool = False
    response_format: ResponseFormat | None = None
    guided_decoding: GuidedDecoding | None = None
    structured_outputs: StructuredOutputs | None = None

    length_penalty: Ignored = None  # it is for beam search
    spaces_between_special_tokens: Ignored = None  # a text is always its tokens' bytes, joined
    stream_interval: Ignored = None
    session_id: Ignored = None
    # vLLM reads these only on other routes, or for outputs that we do not have.
    return_token_offsets: Ignored = None
    return_mm_kwargs: Ignored = None
    mm_payload: Ignored = None
    routed_experts_prompt_start: Ignored = None

    @property
    def num_samples(self) -> int:
        """How many sequences run for each prompt."""
        return max(self.n, self.best_of or 0)

    @property
    def num_processor_entries(self) -> int:
        """A bad string counts as its characters."""
        lists = (self.logit_bias, self.bad_token_ids, self.stop_token_ids, *self._bad_strings())
        return sum(len(entries or ()) for entries in lists)

    def to_sampling_params(self) -> SamplingParams:
        """Each route's request adds its own fields."""
        return SamplingParams(prompt_logprobs=self.prompt_logprobs, **self._shared_params())

    def _bad_strings(self) -> list[str]:
        if self.bad and self.bad_words:
            raise ApiError(400, "give bad or bad_words, not both", param="bad_words")
        bad = self.bad_words or self.bad
        return [bad] if isinstance(bad, str) else bad or []

    def _shared_params(self) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed; leave out stream", param="prompt_logprobs")
        params = {name: getattr(self, name) for name in SamplingFields.model_fields}
        params["bad"] = self._bad_strings() or None
        if not self.do_sample:
            params["temperature"] = 0.0
        params["guided_decoding"] = to_guided_decoding_params(
            self.response_format, self.guided_decoding, self.structured_outputs
        )
        return params


class CompletionRequest(GenerationRequest):
    refused_fields = REFUSED_IN_GENERATION | REFUSED_IN_COMPLETIONS
    logprob_count_fields = ("logprobs", "prompt_logprobs")

    prompt: TextOrIds | TextOrIdsList
    max_tokens: int = 16
    logprobs: NumLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
    suffix: Literal[""] | None = None

    def to_sampling_params(self) -> SamplingParams:
        prompt_counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return SamplingParams(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in prompt_counts if count is not None), default=None),
            add_special_tokens=self.add_special_tokens,
            **self._shared_params(),
        )


class ChatCompletionRequest(GenerationRequest, ChatFields):
    max_json_values = limits.MAX_JSON_VALUES_WITHOUT_IDS
    refused_fields = REFUSED_IN_GENERATION | REFUSED_WITH_MESSAGES | REFUSED_IN_CHAT
    logprob_count_fields = ("top_logprobs", "prompt_logprobs")

    messages: Messages
    max_tokens: int | None = None
    max_completion_tokens: int | None = None  # OpenAI's newer name for `max_tokens`
    logprobs: bool = False
    top_logprobs: NumLogprobs | None = None
    add_special_tokens: bool = False  # the template writes its own
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    store: Literal[False] | None = None
    echo: bool = False
    include_reasoning: bool = True
    return_prompt_text: bool = False

    modalities: Annotated[Annotated[list[Literal["text"]], Field(fail_fast=True)] | None, IGNORED] = None
    prediction: Ignored = None
    prompt_cache_key: Annotated[str | None, IGNORED] = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Annotated[str | None, IGNORED] = None
    service_tier: Annotated[str | None, IGNORED] = None

    def to_sampling_params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            add_special_tokens=self.add_special_tokens,
            **self._shared_params(),
        )
