"""`/v1/completions`."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any

from logitrt.api.engine.generation_job import GenerationJob
from logitrt.api.inputs.prompts import as_batch
from logitrt.api.logprobs import LogprobList, Position
from logitrt.api.outputs import CompletionOutput, RequestOutput
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.generation import CompletionRequest
from logitrt.api.server.serving.generation import GenerationResponse, start_generation, wire_logprob
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.offsets import OffsetCounter, prompt_offsets, text_of
from logitrt.api.server.serving.pieces import list_of
from logitrt.api.server.serving.preparing import (
    errors_in_own_words,
    num_kept_tokens,
    sampling_params,
    spells_ids,
    truncated_ids,
)
from logitrt.api.server.transport import Reply
from logitrt.utils.cancellation import run_in_thread
from logitrt.utils.files import LOGPROB_FLOOR

_BITS_PER_ENTRY = 32  # `allowed_token_ids` becomes a bitmask over the vocabulary


async def create_completion(model: ServedModel, request: CompletionRequest, cleanup: ExitStack) -> Reply:
    job = await run_in_thread(prepare_completion, model, request)
    hidden_ids = job.hidden_ids
    returns_prompt = request.echo or request.return_token_ids
    results = start_generation(
        model, job, cleanup, returns_prompt=returns_prompt, prompt_logprobs=request.prompt_logprobs
    )
    return await CompletionResponse(model, request, results, hidden_ids).reply()


def prepare_completion(model: ServedModel, request: CompletionRequest) -> GenerationJob:
    prompts, _ = as_batch("prompt", request.prompt)
    if not prompts:
        raise ApiError(400, "prompt is empty", param="prompt")
    limits.check("the number of prompts times n", len(prompts) * request.num_samples, limits.MAX_SEQUENCES, param="n")
    limits.check_text_sizes("prompt", prompts, max_seq_len=model.max_seq_len, repeats=request.num_samples)
    num_entries = request.num_processor_entries
    if request.allowed_token_ids is not None:
        num_entries += model.engine.model_info.vocab_size // _BITS_PER_ENTRY
    what = (
        "the number of prompts times the size of logit_bias, bad, bad_token_ids, allowed_token_ids and stop_token_ids"
    )
    limits.check(what, len(prompts) * num_entries, limits.MAX_PROCESSOR_ENTRIES, param="prompt")

    params = sampling_params(model, request)
    if count := num_kept_tokens(model, request, params):
        truncate = partial(
            truncated_ids, model, side=request.truncation_side, add_special_tokens=request.add_special_tokens
        )
        prompts = [truncate(prompt, count) or prompt for prompt in prompts]
    with errors_in_own_words(request):
        job = model.engine.prepare_generate(
            prompts,
            params,
            streaming=request.stream,
            lora_request=model.lora_request(request.model),
            cache_salt=request.cache_salt,
        )
    if request.echo:  # only now are the ids known to be valid
        vocabulary = model.tokenizer.vocabulary
        num_bytes = request.n * sum(vocabulary.num_bytes(ids) for ids in prompts if not isinstance(ids, str))
        limits.check("the size of the echoed text in bytes", num_bytes, limits.MAX_DECODED_BYTES, param="echo")
    return job


class CompletionResponse(GenerationResponse):
    _request: CompletionRequest

    def __init__(
        self, model: ServedModel, request: CompletionRequest, results: list[RequestOutput], hidden_ids: frozenset[int]
    ) -> None:
        super().__init__(
            model,
            request,
            results,
            id_prefix="cmpl",
            object_name="text_completion",
            echoes_prompt=request.echo,
        )
        self._hidden_ids = hidden_ids
        self._spells_ids = spells_ids(model, request)
        self._tokenizer = model.tokenizer
        self._vocabulary = model.tokenizer.vocabulary
        self._prompt_texts: dict[int, str] = {}  # by prompt
        self._prompt_offsets: dict[int, list[int]] = {}  # of the latest prompt only
        self._offset_counters: dict[tuple[int, int], OffsetCounter] = {}  # by prompt and sample

    def choice_fields(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> dict[str, Any]:
        text = output.text_diff
        if self._request.echo and is_first:
            text = self._prompt_text(prompt_index) + text
        fields: dict[str, Any] = {"text": text, "logprobs": self._logprobs(prompt_index, output, is_first)}
        if self._request.return_token_ids and is_first:
            fields["prompt_token_ids"] = self._results[prompt_index].prompt_token_ids
        if is_first:
            fields["prompt_logprobs"] = self._prompt_logprobs(prompt_index)
        return fields

    def _prompt_text(self, prompt_index: int) -> str:
        result = self._results[prompt_index]
        if result.prompt is not None:
            return result.prompt
        if prompt_index not in self._prompt_texts:
            self._prompt_texts[prompt_index] = text_of(self._tokenizer, result.prompt_token_ids)
        return self._prompt_texts[prompt_index]

    def _logprobs(self, prompt_index: int, output: CompletionOutput, is_first: bool) -> dict[str, Any] | None:
        if output.logprobs_diff is None:
            return None
        request = self._request
        if is_first:
            start = len(self._prompt_text(prompt_index))
            counter = OffsetCounter(self._vocabulary, start, self._hidden_ids)
            self._offset_counters[prompt_index, output.index] = counter

        token_ids = output.token_ids_diff
        positions: Iterable[Position | None] = output.logprobs_diff
        logprobs = output.logprobs_diff.of_actual_tokens()
        offsets = self._offset_counters[prompt_index, output.index].advance(token_ids)
        if request.echo and is_first:
            result = self._results[prompt_index]
            prompt_ids = result.prompt_token_ids
            if prompt_index not in self._prompt_offsets:
                self._prompt_offsets = {prompt_index: prompt_offsets(self._tokenizer, result.prompt, prompt_ids)}
            token_ids = prompt_ids + token_ids
            # A request that was aborted may not have scored its prompt.
            scored = result.prompt_logprobs or LogprobList([[None] * len(prompt_ids)], 0, None)
            positions = chain(scored, positions)
            logprobs = scored.of_actual_tokens() + logprobs
            offsets = self._prompt_offsets[prompt_index] + offsets

        spellings = self._spellings
        count = len(token_ids)
        num_top = 1 + (request.logprobs or 0)
        return {
            "tokens": list_of((spellings[token_id] for token_id in token_ids), count=count),
            "token_logprobs": list_of((LOGPROB_FLOOR if each == -math.inf else each for each in logprobs), count=count),
            "top_logprobs": list_of(map(self._top_logprobs, positions, token_ids), count=count, values_each=num_top),
            "text_offset": list_of(offsets, count=count),
        }

    def _top_logprobs(self, position: Position | None, token_id: int) -> dict[str, float] | None:
        if position is None:  # the prompt's first token, which nothing predicts
            return None
        spellings = self._spellings
        # With `prompt_logprobs`, a prompt's position may hold more than `logprobs` asks for.
        top_ids = islice(position, self._request.logprobs)
        ids = (token_id, *top_ids) if self._spells_ids else (*top_ids, token_id)  # vLLM's order, or OpenAI's
        return {spellings[each]: wire_logprob(position, each) for each in ids}
