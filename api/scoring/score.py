"""The result of scoring one sequence."""

import math
from typing import Any

import numpy as np

from logitrt.api.scoring.join import Join
from logitrt.api.scoring.picture import picture
from logitrt.api.vocabulary import Vocabulary
from logitrt.plugins.arrays import Array


class Score:
    """T scored tokens, each given all the tokens before it. What was not asked for is None."""

    def __init__(self, join: Join, records: Array, vocabulary: Vocabulary | None, entropy: bool) -> None:
        def asked(name: str) -> Array | None:
            return np.ascontiguousarray(records[name]) if records.dtype[name].itemsize else None

        self._context, self._vocabulary = join.context, vocabulary
        self.weight_version = 0
        self.token_ids: list[int] = join.scored.tolist()
        self.logprobs: Array = records["logprob"].copy()  # [T]
        self.ranks: Array = records["rank"].copy()  # [T]
        self.top_token_ids, self.top_logprobs = asked("top_ids"), asked("top_logprobs")  # [T, k]
        self.selected_logprobs = asked("chosen")  # [T, n]
        self.entropy = asked("entropy") if entropy else None  # [T], in nats
        self.distribution = asked("full")  # [T, vocabulary]

    @property
    def context_token_ids(self) -> list[int]:
        return self._context.tolist()

    @property
    def tokens(self) -> list[str]:
        return self.spell(self.token_ids)

    def spell(self, token_ids: list[int]) -> list[str]:
        """Any of this model's ids, spelled as `tokens` are."""
        if self._vocabulary is None:
            return [f"token_id:{token}" for token in token_ids]
        return list(map(self._vocabulary.spellings.__getitem__, token_ids))

    @property
    def sum(self) -> float:
        return float(self.logprobs.sum(dtype=np.float64))

    @property
    def mean(self) -> float:
        return self.sum / len(self.token_ids)

    @property
    def perplexity(self) -> float:
        return math.exp(-self.mean) if self.mean > -709 else math.inf

    @property
    def is_greedy(self) -> bool:
        """Whether no token had a likelier alternative."""
        return bool((self.ranks == 1).all())

    def __repr__(self) -> str:
        names = ("tokens", "sum", "mean", "perplexity", "is_greedy")
        return f"Score({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _repr_html_(self) -> str:
        return picture(self, self._vocabulary)

    def as_json(self) -> dict[str, Any]:
        """Every field that was asked for, as plain lists and numbers."""
        names = "token_ids tokens logprobs ranks sum mean perplexity is_greedy context_token_ids"
        names += " top_token_ids top_logprobs selected_logprobs entropy distribution"
        values = {name: getattr(self, name) for name in names.split()}
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in values.items() if v is not None}
