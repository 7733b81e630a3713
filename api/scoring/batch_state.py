"""The requests of one `ScoreBatch`, and their results in the batch's order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.scopes import Scope
from logitrt.api.scoring.output_processor import ScoreRequestState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.score import Score
from logitrt.runtime.messages import Failure
from logitrt.utils.arrays import Array


class BatchState:
    """Each scope has a request of its own, so nothing that joins equal contexts within a request can cross scopes."""

    def __init__(
        self,
        model_info: ModelInfo,
        batch: ScoreBatch,
        new_request_id: Callable[[], int],
        on_finish: Callable[[], None],
    ) -> None:
        self._size = len(batch.joins)
        self._indices: list[Sequence[int]] = [range(self._size)]  # for each request, its sequences
        parts = [(batch, Scope())]
        if batch.scopes:
            indices_of = defaultdict(list)
            for index, scope in enumerate(batch.scopes):
                indices_of[scope].append(index)
            self._indices = list(indices_of.values())
            parts = [(batch.part(indices), scope) for scope, indices in indices_of.items()]
        self.requests = [
            ScoreRequestState(model_info, new_request_id(), part, scope, on_finish) for part, scope in parts
        ]

    def errors(self) -> dict[int, Failure]:
        """The reason for each sequence that failed. Call this only once every request has finished."""
        return {
            indices[at]: error
            for indices, state in zip(self._indices, self.requests, strict=True)
            for at, error in state.errors().items()
        }

    def scores(self, with_entropy: bool = False) -> list[Score]:
        """One for each sequence. Those of the sequences in `errors` hold nothing of use."""
        if len(self.requests) == 1:
            return self.requests[0].scores(with_entropy)
        scores: list[Any] = [None] * self._size
        for indices, state in zip(self._indices, self.requests, strict=True):
            for index, score in zip(indices, state.scores(with_entropy), strict=True):
                scores[index] = score
        return scores

    def first_values(self, field: str) -> Array:
        """That field of each sequence's first record."""
        tables = [state.fields[field][state.starts()] for state in self.requests]
        if len(tables) == 1:
            return tables[0]
        return np.concatenate(tables)[np.argsort(np.concatenate(self._indices))]
