"""The parameter objects. Their fields may be changed after they are made, so they are checked again on use."""

from dataclasses import dataclass
from typing import Any, Literal

from logitrt.api import checks

# Settings of the API that are not implemented, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "min_tokens": (0,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "bad": ([], ()),
    "bad_token_ids": ([], ()),
    "guided_decoding": (),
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


@dataclass(kw_only=True)
class GuidedDecodingParams:
    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None
    json_object: bool = False


@dataclass(kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float | None = 0.9
    max_tokens: int | None = None
    tokens_per_block: int | None = None  # the pool has a slot per token, so this changes nothing

    def __post_init__(self) -> None:
        checks.flag("enable_block_reuse", self.enable_block_reuse)
        fraction = self.free_gpu_memory_fraction
        if fraction is not None and checks.number("free_gpu_memory_fraction", fraction, 0, 1) == 0:
            raise ValueError("free_gpu_memory_fraction must be above 0")
        self.max_tokens = checks.optional_integer("KvCacheConfig's max_tokens", self.max_tokens, 1)
        checks.optional_integer("tokens_per_block", self.tokens_per_block, 1)


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate, and what to return. Greedy unless `temperature`, `top_k`, `top_p` or `min_p` is set."""

    max_tokens: int | None = 32  # None: as many as fit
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

    def __post_init__(self) -> None:
        for name, neutral in _UNSUPPORTED.items():
            value = getattr(self, name)
            if value is not None and ((hasattr(value, "shape") and value.shape) or value not in neutral):
                raise ValueError(f"{name} is not supported; leave it out")
        self.n = checks.integer("n", self.n, 1)
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported; leave it out")
        self.max_tokens = checks.optional_integer("max_tokens", self.max_tokens, 0)
        self.top_k = checks.optional_integer("top_k", self.top_k, -1)
        self.seed = checks.optional_integer("seed", self.seed)
        self.end_id = checks.optional_integer("end_id", self.end_id, 0)
        self.truncate_prompt_tokens = checks.optional_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if self.temperature is not None:
            self.temperature = checks.number("temperature", self.temperature, 0)
        if self.top_p is not None:
            self.top_p = checks.number("top_p", self.top_p, 0, 1)
        for name in _FLAGS:
            checks.flag(name, getattr(self, name))
        for name in ("logprobs", "prompt_logprobs"):
            alternatives(name, getattr(self, name))
        if self.logprobs_mode not in ("raw", "processed"):
            raise ValueError(f"logprobs_mode must be 'raw' or 'processed', not {self.logprobs_mode!r}")
        if stop_strings(self.stop) and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids instead")


def alternatives(name: str, value: bool | int | None) -> int | None:
    """The k of a `logprobs` setting, or None if it is off. 0 is not off."""
    if isinstance(value, bool):
        return 0 if value else None
    return checks.optional_integer(name, value, 0)


def stop_strings(stop: object) -> list[str]:
    strings = [] if stop is None else stop if isinstance(stop, list | tuple) else [stop]
    if "" in strings:
        raise ValueError("a stop string must not be empty")
    return [checks.text("stop", string) for string in strings]
