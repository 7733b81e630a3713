"""Collects the records of a `ScoreBatch` as they arrive, and makes `Score`s of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.scopes import Scope
from logitrt.api.scoring.request import ScoreBatch, build_request
from logitrt.api.scoring.score import Score
from logitrt.plugins.logprobs.records import record_dtype
from logitrt.runtime.messages import NAN_ERROR, ErrorCode, Failure, Finish, Scored
from logitrt.utils.arrays import Array

_CANCELLED = Failure(ErrorCode.CANCELLED, "it was cancelled")


class ScoreRequestState:
    """One request and what has come back for it. Sequences are numbered as in the batch, not as in the request."""

    def __init__(
        self, model_info: ModelInfo, request_id: int, batch: ScoreBatch, scope: Scope, on_finish: Callable[[], None]
    ) -> None:
        self._joins = batch.joins
        self._vocabulary = model_info.vocabulary
        self._notify_finished = on_finish
        self.request, self._index_in_request, self._bounds = build_request(request_id, batch, scope)
        self.record_dtype = record_dtype(batch.logprob_spec, model_info.vocab_size)

        num_tokens = len(self.request.tokens)
        # An array over all the scored tokens for each field of the records that was asked for.
        self.fields: dict[str, Array] = {}
        for name in self.record_dtype.names or ():
            if name != "token" and self.record_dtype[name].itemsize:
                self.fields[name] = np.empty(num_tokens, self.record_dtype[name])
        self._has_arrived = np.zeros(num_tokens, bool)

        self.num_scored = 0  # sequences, for the progress bar
        self.cached_tokens = 0
        self.weight_version = 0
        self.finish: Finish | None = None

    def on_scored(self, scored: Scored, weight_version: int) -> None:
        """Called from the dispatcher's thread, as is `on_finish`."""
        records = scored.records.reshape(-1).view(self.record_dtype)
        stop = scored.start + len(records)
        for name, values in self.fields.items():
            values[scored.start : stop] = records[name]
        self._has_arrived[scored.start : stop] = True
        self.num_scored = int(self.request.bounds.searchsorted(stop, "right")) - 1
        self.cached_tokens += scored.cached_tokens
        self.weight_version = weight_version

    def on_finish(self, finish: Finish) -> None:
        self.finish = finish
        self._notify_finished()

    def starts(self) -> Array:
        """Where each sequence's tokens start in the `fields`."""
        return self._bounds[self._index_in_request]

    def errors(self) -> dict[int, Failure]:
        """The reason for each sequence that failed. Call this only once the request has finished."""
        assert self.finish is not None
        with_nan = self._sequences_with(np.isnan(self.fields["logprob"]))
        incomplete = self._sequences_with(~self._has_arrived)
        # The values that never arrived are uninitialised and may look like NaN, so that reason comes last and wins.
        return dict.fromkeys(with_nan, NAN_ERROR) | dict.fromkeys(incomplete, self.finish.error or _CANCELLED)

    def _sequences_with(self, token_mask: Array) -> list[int]:
        sequence_mask = np.logical_or.reduceat(token_mask, self._bounds[:-1])
        return np.flatnonzero(sequence_mask[self._index_in_request]).tolist()

    def scores(self, with_entropy: bool = False) -> list[Score]:
        """One for each sequence. Those of the sequences in `errors` hold nothing of use."""
        fields = dict(self.fields)
        if not with_entropy:  # every record has it, but a `Score` shows only what was asked for
            del fields["entropy"]
        vocabulary = self._vocabulary
        weight_version = self.weight_version
        scores = [
            Score(join, fields, start, vocabulary, weight_version)
            for join, start in zip(self._joins, self.starts().tolist(), strict=True)
        ]
        if self.request.images:
            for index, (join, start) in enumerate(zip(self._joins, self.starts().tolist(), strict=True)):
                if (is_text := join.text_mask()) is not None:
                    own = {name: values[start : start + len(is_text)][is_text] for name, values in fields.items()}
                    scores[index] = Score(join.without_image_positions(), own, 0, vocabulary, weight_version)
        return scores


class BatchState:
    """A request for each scope of a batch. So whatever merges equal contexts within a request cannot cross scopes."""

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
