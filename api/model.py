"""A loaded model as the API sees it: its limits, its tokenizer, and the client that runs it."""

from dataclasses import dataclass

from logitrt.api.client import Client
from logitrt.api.tokenizer import NO_TOKENIZER, Tokenizer
from logitrt.build.manifest import Manifest


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    tokenizer: Tokenizer | None
    client: Client

    @property
    def vocab_size(self) -> int:
        return self.manifest.spec.vocab_size

    @property
    def end_ids(self) -> frozenset[int]:
        """Chat models often name their end of turn only in the tokenizer."""
        eos = self.tokenizer and self.tokenizer.eos_id
        return frozenset([*self.manifest.end_ids, *([eos] if isinstance(eos, int) and eos < self.vocab_size else [])])

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(NO_TOKENIZER)
        return self.tokenizer

    def check_alternatives(self, name: str, top: int | None) -> None:
        if top is not None and top > self.vocab_size:
            raise ValueError(f"{name}={top} is more than this model's vocabulary of {self.vocab_size:,}")

    def check_length(self, name: str, tokens: int, advice: str) -> None:
        if tokens > (most := self.client.limits.max_seq_len):
            holder = "this model holds" if most == self.manifest.spec.max_positions else "max_seq_len is"
            raise ValueError(f"{name} has {tokens:,} tokens, but {holder} {most:,}; {advice}")

    def check_pool(self, name: str, tokens: int, advice: str) -> None:
        if tokens > (pool := self.client.limits.kv_tokens):
            raise ValueError(
                f"{name} needs {tokens:,} tokens of K/V cache, but the pool holds {pool:,}; "
                f"{advice}, or raise KvCacheConfig's max_tokens"
            )
