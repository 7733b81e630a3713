"""`/inference/v1/generate`: ids go in and ids come out, so that no text stands between a trainer and its policy."""

from contextlib import ExitStack
from typing import Any, Literal

from pydantic import model_validator

from logitrt.api.logprobs import Position
from logitrt.api.outputs import CompletionOutput, RequestOutput
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.base import BaseRequest, TokenIds
from logitrt.api.server.protocol.generation import (
    CompletionRequest,
    Label,
    NumLogprobs,
    SamplingFields,
    StopStrings,
    StreamOptions,
)
from logitrt.api.server.protocol.guided import StructuredOutputs
from logitrt.api.server.request_log import current_request
from logitrt.api.server.serving.completion import prepare_completion
from logitrt.api.server.serving.generation import GenerationResponse, start_generation, wire_logprob
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.pieces import list_of
from logitrt.api.server.transport import Reply
from logitrt.utils.cancellation import run_in_thread

_VALUES_PER_ENTRY = 4


class TokenSampling(SamplingFields):
    """vLLM's `SamplingParams`, as JSON."""

    max_tokens: int | None = None  # as many as fit
    logprobs: NumLogprobs | None = None
    prompt_logprobs: NumLogprobs | None = None
    bad_words: StopStrings | None = None
    structured_outputs: StructuredOutputs | None = None
    # These are accepted and ignored: the answer has no text, and `stream` decides how it comes.
    detokenize: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class TokensRequest(BaseRequest):
    token_ids: TokenIds
    sampling_params: TokenSampling
    cache_salt: Label | None = None
    request_id: Label | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False  # the prompt's; those of the choices always come
    output_mode: Literal["tokens"] = "tokens"
    priority: Literal[0] = 0

    def as_completion(self) -> CompletionRequest:
        """The same work. Its fields have been checked as this request's."""
        fields: dict[str, Any] = {}
        for source in (self, self.sampling_params):
            fields |= {name: getattr(source, name) for name in source.model_fields_set}
        fields = {name: value for name, value in fields.items() if name in CompletionRequest.model_fields}
        fields |= {
            "prompt": self.token_ids,
            "max_tokens": self.sampling_params.max_tokens,
            "request_id": self.request_id or current_request.get().id,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        return CompletionRequest.model_construct(**fields)


async def generate_tokens(model: ServedModel, request: TokensRequest, cleanup: ExitStack) -> Reply:
    if not request.token_ids:
        raise ApiError(400, "token_ids is empty", param="token_ids")
    completion = request.as_completion()
    job = await run_in_thread(prepare_completion, model, completion)
    returns_prompt = request.return_token_ids
    results = start_generation(
        model, job, cleanup, returns_prompt=returns_prompt, prompt_logprobs=completion.prompt_logprobs
    )
    return await TokensResponse(model, completion, results, returns_prompt).reply()


class TokensResponse(GenerationResponse):
    _request: CompletionRequest

    def __init__(
        self, model: ServedModel, request: CompletionRequest, results: list[RequestOutput], returns_prompt: bool
    ) -> None:
        super().__init__(model, request, results, id_prefix="generate", object_name="generation")
        self._returns_prompt = returns_prompt
        self._shared_fields["request_id"] = request.request_id

    def first_chunk_fields(self) -> dict[str, Any]:
        prompt_ids = self._results[0].prompt_token_ids if self._returns_prompt else None
        return {"prompt_token_ids": prompt_ids, "prompt_logprobs": self._prompt_logprobs(0)}

    def choice_fields(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> dict[str, Any]:
        if output.logprobs_diff is None:
            return {"logprobs": None}
        entries = map(self._position_entry, output.logprobs_diff, output.token_ids_diff)
        num_values = _VALUES_PER_ENTRY * (2 + (self._request.logprobs or 0))
        return {"logprobs": {"content": list_of(entries, count=len(output.token_ids_diff), values_each=num_values)}}

    def _position_entry(self, position: Position, token_id: int) -> dict[str, Any]:
        top_ids = dict.fromkeys([token_id, *position])  # as in vLLM, the sampled token comes first
        return _entry(position, token_id) | {"top_logprobs": [_entry(position, top_id) for top_id in top_ids]}


def _entry(position: Position, token_id: int) -> dict[str, Any]:
    """Clients read `token` from vLLM before 0.32, and `token_id` since."""
    return {
        "token": f"token_id:{token_id}",
        "token_id": token_id,
        "logprob": wire_logprob(position, token_id),
        "rank": position[token_id].rank,
    }
