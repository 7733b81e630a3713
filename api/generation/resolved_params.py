"""Checks `SamplingParams` against a model, and works out what they mean for it."""

from copy import copy
from functools import cached_property

import numpy as np

from logitrt.api.generation.bad_words import bad_token_sequences
from logitrt.api.generation.guided import checked_grammar
from logitrt.api.generation.stop_strings import StopStrings
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs import validation
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.params import SamplingParams
from logitrt.plugins.logprobs.records import Full, LogprobSpec, SamplingSpec, record_dtype
from logitrt.plugins.sampling.logits_processors import PROCESSORS_HEADER, bitmask_of, pack_logits_processors
from logitrt.runtime.messages import Grammar
from logitrt.utils.arrays import Array

_NO_PENALTIES = (1.0, 0.0, 0.0)


class ResolvedParams:
    """One `SamplingParams` for one model. It never changes, so all prompts with those parameters can share it."""

    def __init__(
        self, model_info: ModelInfo, params: SamplingParams, logprobs: bool | int | None, tools: Tools | None
    ) -> None:
        """`logprobs`, unless it is None, overrides the parameter of that name."""
        # The caller may have changed the fields since they were checked, and may change them again while we run.
        params = copy(params)
        if logprobs is not None:
            params.logprobs = logprobs
        params.__post_init__()

        self._model_info = model_info
        self.params = params
        self.num_samples = params.best_of or params.n
        self.sampling_spec = _sampling_spec(params, model_info.vocab_size)
        self.vocabulary = model_info.vocabulary if params.detokenize else None  # None: results have no text
        self.tools = tools if tools and tools.is_active else None
        self.channels = tools.channels if tools else None
        self._resolve_logprobs()
        self._resolve_stops()
        if self.tools and self.tools.finds_calls and not self.vocabulary:
            raise ValueError("tools need detokenize=True")
        self._resolve_logits_processors()
        self.hidden_ids = self._hidden_ids()

    def _resolve_logprobs(self) -> None:
        params = self.params
        # How many top logprobs each position shows, or None if it shows no logprobs at all.
        self.num_logprobs = validation.num_logprobs("logprobs", params.logprobs)
        self.num_prompt_logprobs = validation.num_logprobs("prompt_logprobs", params.prompt_logprobs)
        self._model_info.check_top_logprobs("logprobs", self.num_logprobs)
        self._model_info.check_top_logprobs("prompt_logprobs", self.num_prompt_logprobs)
        self.shows_records = self.num_logprobs is not None or params.return_generation_logits
        self.scores_prompt = self.num_prompt_logprobs is not None or params.return_context_logits
        self.shows_processed = self.num_logprobs is not None and params.logprobs_mode == "processed"

        top = self.num_logprobs or 0
        generation_logits = Full.LOGITS if params.return_generation_logits else Full.NONE
        context_logits = Full.LOGITS if params.return_context_logits else Full.NONE
        if self.shows_processed:
            self.logprob_spec = LogprobSpec(processed_top=top, full=generation_logits)
        else:
            self.logprob_spec = LogprobSpec(top=top, full=generation_logits)
        self.prompt_logprob_spec = LogprobSpec(
            top=self.num_prompt_logprobs or 0, full=context_logits, temperature=params.prompt_logprobs_temperature
        )
        # The first token is sampled at the prompt's last position, so its record holds what either one asks for.
        self.first_logprob_spec = self.logprob_spec._replace(
            top=max(self.logprob_spec.top, self.prompt_logprob_spec.top),
            full=max(generation_logits, context_logits),
        )

        vocab_size = self._model_info.vocab_size
        self.record_dtype = record_dtype(self.logprob_spec, vocab_size)
        self.first_record_dtype = record_dtype(self.first_logprob_spec, vocab_size)
        self.prompt_record_dtype = record_dtype(self.prompt_logprob_spec, vocab_size)
        self.no_records = np.empty(0, self.record_dtype)

    def _resolve_stops(self) -> None:
        params = self.params
        vocab_size = self._model_info.vocab_size
        # A grammar may end at these even with ignore_eos.
        self._grammar_end_ids = self._model_info.end_ids
        if params.end_id is not None:
            self._grammar_end_ids = validation.token_id_set("end_id", [params.end_id], vocab_size)
        elif self.channels:  # many checkpoints list only one of them
            self._grammar_end_ids |= self.channels.end_ids
        self.end_ids = frozenset() if params.ignore_eos else self._grammar_end_ids
        self.stop_ids = self.end_ids | validation.token_id_set("stop_token_ids", params.stop_token_ids, vocab_size)

        stop_strings = validation.strings("stop", params.stop)
        if stop_strings:
            self._model_info.require_tokenizer()
        if self.channels:
            self.channels.check_stop_strings(stop_strings)
        if self.vocabulary and not params.ignore_eos:
            stop_strings += self._model_info.manifest.stop_strings
        self.stop_strings = StopStrings(stop_strings) if stop_strings else None

    def _hidden_ids(self) -> frozenset[int]:
        """The tokens that are left out of the text. Those that a tool call or the grammar is made of never are."""
        if not self.vocabulary or not self.params.skip_special_tokens:
            return frozenset()
        hidden_ids = self.vocabulary.special_ids
        if self.tools:
            hidden_ids -= self.vocabulary.special_ids_named(self.tools.markers)
        if self.grammar:
            hidden_ids -= self.grammar.spelled_ids
        return hidden_ids

    def _resolve_logits_processors(self) -> None:
        params = self.params
        if params.logit_bias:
            validation.token_ids("logit_bias", list(params.logit_bias), self._model_info.vocab_size)
        self._bad_sequences = bad_token_sequences(self._model_info, params)
        self._allowed = self._allowed_bitmask()
        self.grammar = self._checked_grammar()
        self._min_tokens = min(params.min_tokens or 0, self._model_info.limits.max_seq_len)
        self._penalties = (
            params.repetition_penalty or 1.0,
            params.presence_penalty or 0.0,
            params.frequency_penalty or 0.0,
        )
        has_penalties = self._penalties != _NO_PENALTIES
        has_allowed_ids = self._allowed is not None
        self.has_logits_processors = any(
            (has_penalties, params.logit_bias, self._min_tokens, self._bad_sequences, has_allowed_ids, self.grammar)
        )

    def _allowed_bitmask(self) -> Array | None:
        if self.params.allowed_token_ids is None:
            return None
        vocab_size = self._model_info.vocab_size
        allowed_ids = validation.token_ids("allowed_token_ids", self.params.allowed_token_ids, vocab_size)
        if not allowed_ids:
            raise ValueError("allowed_token_ids must not be empty; use None to allow every token")
        return bitmask_of(allowed_ids, vocab_size)

    def _checked_grammar(self) -> Grammar | None:
        name = "guided_decoding"
        guided = self.params.guided_decoding
        if self.tools and self.tools.forces_call:
            if guided is not None:
                raise ValueError("a tool_choice that forces a call cannot go with guided_decoding or response_format")
            name = "a schema in tools"
            guided = self.tools.guided_decoding()
        elif self.tools and guided is not None:
            guided = self.tools.in_final_channel(guided)
        if guided is None:
            return None
        return checked_grammar(
            self._model_info,
            name,
            guided,
            end_ids=self._grammar_end_ids,
            stop_ids=self.stop_ids,
            marker_ids=frozenset(self.channels.markers if self.channels else ()),
        )

    def logits_processors(self, prompt_length: int) -> Array:
        """Packed for a `Request`. Only needed if `has_logits_processors`."""
        packed = self._packed_for_no_prompt.copy()
        header = np.frombuffer(packed, PROCESSORS_HEADER, count=1)
        header["prompt_length"] += prompt_length
        header["min_length"] += prompt_length
        return packed

    @cached_property
    def _packed_for_no_prompt(self) -> Array:
        return pack_logits_processors(
            0,
            self._penalties,
            self.params.logit_bias,
            self._min_tokens,
            self.stop_ids,
            self._bad_sequences,
            self._allowed,
        )


def _sampling_spec(params: SamplingParams, vocab_size: int) -> SamplingSpec:
    temperature = params.temperature
    if temperature is None:  # greedy, unless another setting only makes sense when sampling
        has_filter = params.top_k is not None or params.top_p is not None or params.min_p is not None
        temperature = 1.0 if has_filter else 0.0
    top_k = max(params.top_k or 0, 0)  # -1 means off, as 0 does
    return SamplingSpec(
        temperature=temperature,
        top_k=min(top_k, vocab_size),
        top_p=1.0 if params.top_p is None else params.top_p,
        min_p=params.min_p or 0.0,
    )
