"""What inputs are checked against: a model's vocabulary, tokenizer and limits."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from logitrt.api.inputs.images.placeholders import Placeholder
from logitrt.api.inputs.images.preprocessor import ImagePreprocessor
from logitrt.api.inputs.tokenizer import Tokenizer, count_input_ids
from logitrt.build.engine.manifest import WEIGHTS, Manifest
from logitrt.build.engine.processor import PROCESSOR_FILES
from logitrt.runtime.backends.base import Limits
from logitrt.utils.files import digest


def model_fingerprint(manifest: Manifest, tokenizer: Tokenizer | None) -> str:
    """Equal for a checkpoint and any engine built from it, wherever they lie. Progress notes store it."""
    not_default = {}
    for field in fields(manifest.spec):
        value = getattr(manifest.spec, field.name)
        if value != field.default:
            not_default[field.name] = value
    if manifest.spec.vision:
        not_default["processor"] = [manifest.files.get(name) for name in PROCESSOR_FILES]
    return digest(not_default, manifest.files[WEIGHTS], tokenizer and tokenizer.fingerprint)


class ContextLengthError(ValueError):
    """A prompt has more tokens than the model holds."""


def prefixed(prefix: str, error: ValueError) -> ValueError:
    """The error with the name of its input before it. It stays a `ContextLengthError`, if it is one."""
    kind = ContextLengthError if isinstance(error, ContextLengthError) else ValueError
    return kind(f"{prefix}: {error}")


class ModelInfo:
    """The facts about a loaded model that never change while it runs."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer | None,
        limits: Limits,
        processor_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.manifest = manifest
        self.tokenizer = tokenizer
        self.limits = limits
        self.vocab_size = manifest.spec.vocab_size
        self.num_input_ids = count_input_ids(manifest.spec)
        self.vocabulary = tokenizer.vocabulary if tokenizer else None
        # A sequence of this many tokens fits both the model and the K/V pool.
        self.longest_sequence = min(limits.max_seq_len, limits.kv_tokens)

        self.end_ids = frozenset(manifest.end_ids)
        # Chat models often name their end of turn only in the tokenizer.
        if tokenizer and isinstance(tokenizer.eos_id, int) and tokenizer.eos_id < self.vocab_size:
            self.end_ids |= {tokenizer.eos_id}

        # Both are None if the model reads only text.
        self.placeholder: Placeholder | None = None
        self.image_preprocessor: ImagePreprocessor | None = None
        if vision := manifest.spec.vision:
            self.placeholder = Placeholder(vision, tokenizer, self.vocab_size)
            self.image_preprocessor = ImagePreprocessor(vision, processor_config, self.placeholder.token_text)

    @property
    def fingerprint(self) -> str:
        return model_fingerprint(self.manifest, self.tokenizer)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer; pass tokenizer=, or give token ids")
        return self.tokenizer

    def prefix_token_id(self, name: str) -> int:
        """The token that stands before a text whose every token is scored: BOS, or else EOS."""
        candidates = [self.manifest.bos_id, *self.manifest.end_ids]
        if self.tokenizer:
            candidates = [self.tokenizer.bos_id, self.tokenizer.eos_id, *candidates]
        for token in candidates:
            if token is not None and 0 <= token < self.vocab_size:
                return token
        raise ValueError(f"{name} starts at the very first token, and this model has no BOS or EOS to put before it")

    def check_top_logprobs(self, name: str, count: int | None) -> None:
        if count is not None and count > self.vocab_size:
            raise ValueError(f"{name}={count} is more than this model's vocabulary of {self.vocab_size:,}")

    def check_length(self, name: str, num_tokens: int, advice: str) -> None:
        if num_tokens > self.limits.max_seq_len:
            raise self._too_long(name, f"{num_tokens:,}", advice)

    def cannot_fit(self, text: str) -> bool:
        """Finds a text that is far too long without tokenising all of it. One that passes may still be too long."""
        return self.require_tokenizer().surely_exceeds(text, self.limits.max_seq_len)

    def cannot_fit_error(self, name: str, advice: str) -> ValueError:
        return self._too_long(name, f"more than {self.limits.max_seq_len:,}", advice)

    def _too_long(self, name: str, amount: str, advice: str) -> ValueError:
        max_seq_len = self.limits.max_seq_len
        limit = "this model holds" if max_seq_len == self.manifest.spec.max_positions else "max_seq_len is"
        return ContextLengthError(f"{name} has {amount} tokens, but {limit} {max_seq_len:,}; {advice}")

    def check_pool(self, name: str, num_tokens: int, advice: str) -> None:
        if num_tokens > self.limits.kv_tokens:
            raise ValueError(
                f"{name} needs {num_tokens:,} tokens of K/V cache, but the pool holds {self.limits.kv_tokens:,}; "
                f"{advice}, or raise KvCacheConfig's max_tokens"
            )
