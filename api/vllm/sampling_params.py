"""vLLM's parameter objects, and what they are in ours."""

from copy import deepcopy
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, Self

from logitrt.api import params as native
from logitrt.api.compat import vllm
from logitrt.api.compat.rules import check_attributes, takes_other_arguments
from logitrt.api.inputs import validation

ALL = -1  # as a number of logprobs, the whole vocabulary; as a number of prompt tokens, as many as fit
_NO_SEED = -1


class RequestOutputKind(Enum):
    """What `LLMEngine.step` gives of a request: all of it so far, only what is new, or nothing until it ends."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@takes_other_arguments(vllm.STRUCTURED_RULES)
@dataclass
class StructuredOutputsParams:
    """What the generated text must match. Set exactly one field; they are those of `logitrt.GuidedDecodingParams`."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def to_native(self) -> native.GuidedDecodingParams:
        check_attributes(self, vllm.STRUCTURED_RULES)
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        return native.GuidedDecodingParams(**{name: value for name, value in given.items() if value is not None})


@takes_other_arguments(vllm.SAMPLING_RULES, {"max_new_tokens": "max_tokens", "bad": "bad_words"})
@dataclass
class SamplingParams:
    """vLLM's fields and defaults: 16 tokens, sampled at temperature 1. Most are as in `logitrt.SamplingParams`.

    Attributes:
        seed: -1 is no seed.
        logprobs, prompt_logprobs: How many of the likeliest tokens to add to the actual one. -1 is all of them.
        structured_outputs: A schema, regex, grammar or list of choices. `guided_decoding` is its older name.
        bad_words: Strings that may not be generated.
        truncate_prompt_tokens: Keeps only this many tokens from the prompt's end. -1 is the model's length.
        output_kind: Only `LLMEngine` reads it.
    """

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    best_of: int | None = None
    truncate_prompt_tokens: int | None = None
    guided_decoding: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        # Scripts append to these.
        self.stop = validation.strings("stop", self.stop)
        self.bad_words = validation.strings("bad_words", self.bad_words)
        if self.stop_token_ids is None:
            self.stop_token_ids = []
        self.to_native(vocab_size=1, max_seq_len=1)  # makes the checks that need no model

    @classmethod
    def from_optional(cls, **arguments: Any) -> Self:
        """None stands for a field's default, except that `max_tokens=None` is still as many as fit."""
        return cls(**{name: value for name, value in arguments.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        return deepcopy(self)

    def to_native(self, vocab_size: int, max_seq_len: int) -> native.SamplingParams:
        check_attributes(self, vllm.SAMPLING_RULES)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise ValueError(f"output_kind must be a RequestOutputKind, not {self.output_kind!r:.80}")
        return native.SamplingParams(
            n=self.n,
            best_of=self.best_of,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            temperature=1.0 if self.temperature is None else self.temperature,  # to ours, None is greedy
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=None if self.seed == _NO_SEED else self.seed,
            # An empty list becomes None, because parameters that hold no list are resolved only once.
            stop=self.stop or None,
            stop_token_ids=None
            if isinstance(self.stop_token_ids, list) and not self.stop_token_ids
            else self.stop_token_ids,
            bad=validation.strings("bad_words", self.bad_words) or None,
            ignore_eos=self.ignore_eos,
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            logprobs=_num_logprobs("logprobs", self.logprobs, vocab_size),
            prompt_logprobs=_num_logprobs("prompt_logprobs", self.prompt_logprobs, vocab_size),
            detokenize=self.detokenize,
            skip_special_tokens=self.skip_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
            guided_decoding=self._guided_decoding(),
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids,
            truncate_prompt_tokens=max_seq_len if self.truncate_prompt_tokens == ALL else self.truncate_prompt_tokens,
        )

    def _guided_decoding(self) -> native.GuidedDecodingParams | None:
        if self.structured_outputs is not None and self.guided_decoding is not None:
            raise ValueError("give structured_outputs or guided_decoding, not both")
        structured = self.guided_decoding if self.structured_outputs is None else self.structured_outputs
        if structured is None:
            return None
        if not isinstance(structured, StructuredOutputsParams):
            raise ValueError(f"structured_outputs must be a StructuredOutputsParams, not {structured!r:.80}")
        return structured.to_native()


def _num_logprobs(name: str, count: int | None, vocab_size: int) -> int | None:
    if isinstance(count, bool):  # to vLLM, these are 1 and 0
        return int(count)
    count = validation.optional_integer(name, count, ALL)
    return vocab_size if count == ALL else count
