"""The parameter objects. Their fields may be changed after they are made, so they are checked again on use.

Each also takes TensorRT-LLM's other fields. Those that cannot change a result are dropped, and the rest are refused.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from logitrt.api.compat import tensorrt_llm
from logitrt.api.compat.rules import check_attributes, takes_other_arguments
from logitrt.api.inputs import validation

_MAX_PENALTY = 1e9  # also the largest bias; no logit overflows with it
_NUMBER_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1 / _MAX_PENALTY, _MAX_PENALTY),
    "presence_penalty": (-_MAX_PENALTY, _MAX_PENALTY),
    "frequency_penalty": (-_MAX_PENALTY, _MAX_PENALTY),
}
_FLAGS = (
    "ignore_eos",
    "include_stop_str_in_output",
    "add_special_tokens",
    "skip_special_tokens",
    "detokenize",
    "return_context_logits",
    "return_generation_logits",
)


@takes_other_arguments(tensorrt_llm.GUIDED_RULES)
@dataclass(kw_only=True)
class GuidedDecodingParams:
    """What the generated text must match. Set exactly one field.

    Attributes:
        json: A JSON schema, as a dict, as text or as a pydantic model.
        regex: A regular expression for the whole text.
        grammar: A grammar in Lark or GBNF.
        choice: The text must be one of these strings.
        json_object: Whether the text must be a JSON object, of any shape.
    """

    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None
    json_object: bool = False


@takes_other_arguments(tensorrt_llm.KV_CACHE_RULES)
@dataclass(kw_only=True)
class KvCacheConfig:
    """The size and use of the K/V cache.

    Attributes:
        enable_block_reuse: Whether a prefix that requests share is computed only once.
        free_gpu_memory_fraction: The most that the cache may take of the memory that is free after loading.
        max_tokens: The most tokens that the cache may hold.
        tokens_per_block: Accepted for TensorRT-LLM's scripts. It changes nothing: the cache has a slot for each token.
    """

    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float | None = 0.9
    max_tokens: int | None = None
    tokens_per_block: int | None = None

    def __post_init__(self) -> None:
        validation.flag("enable_block_reuse", self.enable_block_reuse)
        fraction = self.free_gpu_memory_fraction
        if fraction is not None and validation.number("free_gpu_memory_fraction", fraction, 0, 1) == 0:
            raise ValueError("free_gpu_memory_fraction must be above 0")
        self.max_tokens = validation.optional_integer("KvCacheConfig's max_tokens", self.max_tokens, 1)
        validation.optional_integer("tokens_per_block", self.tokens_per_block, 1)


@takes_other_arguments(tensorrt_llm.SAMPLING_RULES, tensorrt_llm.OUR_SAMPLING_NAME_FOR)
@dataclass(kw_only=True)
class SamplingParams:
    """How to generate, and what to return. Decoding is greedy unless `temperature`, `top_k`, `top_p` or `min_p` is set.

    Attributes:
        max_tokens: The most tokens to generate. 0 only scores the prompt, and None is as many as fit.
        min_tokens: Until there are this many, end and stop tokens are banned and stop strings are ignored.
        temperature: Divides the logits. 0 is greedy. It is 1 if only `top_k`, `top_p` or `min_p` is set.
        top_k: Samples among the k likeliest tokens. 0 and -1 turn it off.
        top_p: Samples among the likeliest tokens whose probabilities add up to this.
        min_p: Samples among the tokens with at least this share of the likeliest token's probability.
        seed: With it, a sample's random numbers depend only on the seed, the sample's index and the position.
        n: How many samples to return for each prompt.
        best_of: Generates this many, and returns the `n` with the highest sum of logprobs. It cannot be streamed.
        repetition_penalty: As in transformers, over the prompt and the output.
        presence_penalty, frequency_penalty: As OpenAI defines them, over the output alone.
        logit_bias: What to add to the logits of these token ids. Minus infinity bans a token.
        bad: Strings that may not be generated, as they are tokenised with and without a leading space.
        bad_token_ids: Tokens that may not be generated.
        allowed_token_ids: The only tokens that may be generated. An end token is allowed only if it is listed.
        stop: Strings that end the text.
        stop_token_ids: Tokens that end the text, besides the end tokens.
        end_id: An end token to use in place of the model's.
        ignore_eos: Whether to go on past end tokens, and past the stop strings of the model's generation config.
        include_stop_str_in_output: Whether the text keeps the stop string or stop token.
        add_special_tokens: Whether a text prompt gets the tokenizer's special tokens, such as BOS. Ids never do.
        skip_special_tokens: Whether the text leaves out special tokens.
        detokenize: Whether to make text at all. Without it, results hold only ids and numbers.
        truncate_prompt_tokens: Keeps only this many tokens from the prompt's end. Otherwise a long prompt is refused.
        guided_decoding: A schema, regex, grammar or list of choices that the text must match.
        return_context_logits: Whether to return the raw logits at each position of the prompt.
        return_generation_logits: Whether to return the raw logits behind each generated token.
        logprobs: True or 0 gives each generated token's logprob and rank. A number k adds the k likeliest tokens.
        prompt_logprobs: The same for the prompt's tokens.
        logprobs_mode: "raw" gives the model's own distribution, which no setting above changes. "processed" gives the
            distribution that was really sampled from. It does not apply to the prompt.
        prompt_logprobs_temperature: Divides the logits behind `prompt_logprobs`, as `score`'s `temperature` does.
    """

    max_tokens: int | None = 32
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    best_of: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    end_id: int | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None
    guided_decoding: GuidedDecodingParams | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    logprobs: bool | int | None = None
    prompt_logprobs: bool | int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    prompt_logprobs_temperature: float = 1.0

    def __post_init__(self) -> None:
        """Makes the checks that need no model. `generation/resolved_params.py` makes the others."""
        check_attributes(self, tensorrt_llm.SAMPLING_RULES)
        self._check_integers()
        self._check_logits_settings()
        self._check_output_settings()

    def _check_integers(self) -> None:
        self.n = validation.integer("n", self.n, minimum=1)
        self.best_of = validation.optional_integer("best_of", self.best_of, minimum=self.n)
        self.max_tokens = validation.optional_integer("max_tokens", self.max_tokens, minimum=0)
        self.min_tokens = validation.optional_integer("min_tokens", self.min_tokens, minimum=0)
        if self.min_tokens and self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        self.top_k = validation.optional_integer("top_k", self.top_k, minimum=-1)
        self.seed = validation.optional_integer("seed", self.seed)
        self.end_id = validation.optional_integer("end_id", self.end_id, minimum=0)
        self.truncate_prompt_tokens = validation.optional_integer(
            "truncate_prompt_tokens", self.truncate_prompt_tokens, minimum=1
        )

    def _check_logits_settings(self) -> None:
        for name, (low, high) in _NUMBER_RANGES.items():
            value = getattr(self, name)
            if value is not None:
                setattr(self, name, validation.number(name, value, low, high))
        if self.logit_bias is not None:
            self.logit_bias = validation.logit_bias(self.logit_bias, _MAX_PENALTY)
        validation.strings("bad", self.bad)
        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise ValueError(f"guided_decoding must be a GuidedDecodingParams, not {self.guided_decoding!r:.80}")

    def _check_output_settings(self) -> None:
        for name in _FLAGS:
            validation.flag(name, getattr(self, name))
        validation.num_logprobs("logprobs", self.logprobs)
        validation.num_logprobs("prompt_logprobs", self.prompt_logprobs)
        temperature = validation.number("prompt_logprobs_temperature", self.prompt_logprobs_temperature, 0)
        if np.float32(temperature) == 0:  # the kernels divide by it as a float32
            raise ValueError(f"prompt_logprobs_temperature must be above 0, not {temperature!r}")
        self.prompt_logprobs_temperature = temperature
        if self.logprobs_mode not in ("raw", "processed"):
            raise ValueError(f"logprobs_mode must be 'raw' or 'processed', not {self.logprobs_mode!r}")
        if validation.strings("stop", self.stop) and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids instead")
