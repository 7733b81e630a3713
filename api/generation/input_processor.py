"""Turns prompts and their `SamplingParams` into requests for the engine core."""

import random
import secrets
from collections.abc import Callable, Sequence

from logitrt.api.generation.output_processor import RequestState
from logitrt.api.generation.resolved_params import ResolvedParams
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.prompts import Prompt, PromptInput, read_prompts
from logitrt.api.params import SamplingParams
from logitrt.api.scopes import CallScopes, Scope
from logitrt.plugins.sampling.cpu import random_stream
from logitrt.runtime.messages import Request

_MAX_CACHED_PARAMS = 64
_IMMUTABLE_TYPES = {type(None), bool, int, float, str}


class InputProcessor:
    """An engine has one, which every thread shares."""

    def __init__(
        self,
        model_info: ModelInfo,
        new_request_id: Callable[[], int],
        cancel: Callable[[list[int]], None],
        seed: int | None,
    ) -> None:
        """`seed` is for the requests that have none, which get their random streams in the order of their arrival."""
        self._random_bits = secrets.randbits if seed is None else random.Random(str(seed)).getrandbits
        self._model_info = model_info
        self._new_request_id = new_request_id
        self._cancel = cancel
        self._cached_params: dict[object, ResolvedParams] = {}

    def process(
        self,
        inputs: Sequence[PromptInput],
        params: SamplingParams | Sequence[SamplingParams] | None,
        *,
        logprobs: bool | int | None,
        streaming: bool,
        tools: Tools | None,
        has_special_tokens: bool,
        scopes: CallScopes,
    ) -> list[RequestState]:
        """A state for each input, holding its requests. Nothing is submitted here, so a bad input stops them all."""
        resolved_params = self._resolve_for_each(params, len(inputs), logprobs, tools)
        own_scopes = scopes.of_each("prompt", inputs) or [Scope()] * len(inputs)
        if has_special_tokens:
            add_special_tokens = [False] * len(inputs)
        else:
            add_special_tokens = [resolved.params.add_special_tokens for resolved in resolved_params]
        num_kept = [resolved.params.truncate_prompt_tokens for resolved in resolved_params]
        advice = "shorten it or set truncate_prompt_tokens"
        prompts = read_prompts(self._model_info, inputs, add_special_tokens, num_kept, advice)

        states = []
        for index, prompt in enumerate(prompts):
            resolved = resolved_params[index]
            if streaming and resolved.num_samples > resolved.params.n:
                raise ValueError("best_of above n cannot be streamed: the best is known only at the end")
            max_tokens = resolved.params.max_tokens
            if max_tokens is None or len(prompt.ids) + max_tokens > self._model_info.longest_sequence:
                max_tokens = self._max_tokens_that_fit(f"prompt {index}", len(prompt.ids), max_tokens)
            requests = self._make_requests(resolved, prompt, max_tokens, own_scopes[index])
            states.append(RequestState(resolved, prompt, max_tokens, requests, streaming, self._cancel))
        return states

    def _resolve_for_each(
        self, params: object, num_inputs: int, logprobs: bool | int | None, tools: Tools | None
    ) -> list[ResolvedParams]:
        if params is None:
            params = SamplingParams()
        if not isinstance(params, list | tuple):
            return [self._resolve(params, logprobs, tools)] * num_inputs
        if len(params) != num_inputs:
            raise ValueError(f"there are {num_inputs} inputs but {len(params)} sampling_params; give one, or one each")
        return [self._resolve(each, logprobs, tools) for each in params]

    def _resolve(self, params: object, logprobs: bool | int | None, tools: Tools | None) -> ResolvedParams:
        """Most callers repeat their parameters, so those with only immutable values are resolved once."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams or a list of them, not {params!r}")
        if type(params) is not SamplingParams or tools is not None:
            return ResolvedParams(self._model_info, params, logprobs, tools)
        values = (logprobs, *vars(params).values())
        types = tuple(map(type, values))
        if not _IMMUTABLE_TYPES.issuperset(types):
            return ResolvedParams(self._model_info, params, logprobs, tools)

        key = (values, types)  # with the types, because True equals 1 but logprobs=True is not logprobs=1
        resolved = self._cached_params.get(key)
        if resolved is None:
            if len(self._cached_params) >= _MAX_CACHED_PARAMS:
                self._cached_params.clear()
            resolved = ResolvedParams(self._model_info, params, logprobs, tools)
            self._cached_params[key] = resolved
        return resolved

    def _max_tokens_that_fit(self, name: str, prompt_length: int, requested: int | None) -> int:
        """Generation ends at the model's length. A request that would outgrow the K/V pool is refused instead."""
        limits = self._model_info.limits
        # The last generated token never goes through the model. So it needs no K/V, and one token always fits.
        if requested is None:
            requested = max(1, limits.kv_tokens - prompt_length + 1)
        max_tokens = min(requested, max(1, limits.max_seq_len - prompt_length))
        self._model_info.check_pool(name, prompt_length + max(max_tokens - 1, 0), "shorten it or lower max_tokens")
        return max_tokens

    def _make_requests(self, resolved: ResolvedParams, prompt: Prompt, max_tokens: int, scope: Scope) -> list[Request]:
        """One for each sample. Samples share the prompt through the cache, and only the first scores it."""
        params = resolved.params
        if not max_tokens and params.return_context_logits:
            max_tokens = 1  # the logits at the prompt's last position come only with a sampled token
        processors = resolved.logits_processors(len(prompt.ids)) if resolved.has_logits_processors else None
        requests = []
        for index in range(resolved.num_samples):
            sampling_spec = resolved.sampling_spec
            if sampling_spec.temperature:  # greedy decoding uses no random numbers
                stream = self._random_bits(64) if params.seed is None else random_stream(params.seed, index)
                sampling_spec = sampling_spec._replace(stream=stream)
            request = Request(
                id=self._new_request_id(),
                prompt=prompt.ids,
                max_tokens=max_tokens,
                stop_ids=resolved.stop_ids,
                sampling_spec=sampling_spec,
                logprob_spec=resolved.logprob_spec,
                first_logprob_spec=resolved.first_logprob_spec,
                grammar=resolved.grammar,
                extra_keys=scope.extra_keys,
                images=prompt.images,
                adapter=scope.adapter,
            )
            if resolved.scores_prompt and index == 0:
                request.prompt_logprob_spec = resolved.prompt_logprob_spec
            if processors is not None:
                request.processors = processors
            requests.append(request)
        return requests
