"""The task behind one round of `compare`: the whole distribution at a few positions."""

from collections.abc import Iterator, Sequence

from logitrt.api.errors import EngineError
from logitrt.api.scopes import Scope, picked
from logitrt.api.scoring.compare import Slice
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.score import Score
from logitrt.plugins.logprobs.records import Full, LogprobSpec


class SlicesTask:
    def __init__(self, slices: Sequence[Slice], scopes: Sequence[Scope] | None) -> None:
        """`scopes` are those of the sequences that the slices are of."""
        self._scopes = picked(scopes, [each.sequence_index for each in slices])
        self._slices = slices

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        joins = [each.join for each in self._slices]
        num_kept = [each.num_kept for each in self._slices]
        yield [ScoreBatch(joins, LogprobSpec(full=Full.LOGPROBS), num_kept=num_kept, scopes=self._scopes)]

    def result(self, states: Sequence[BatchState]) -> list[Score]:
        (state,) = states
        for index, failure in state.errors().items():
            raise EngineError.from_failure(failure, f"sequence {self._slices[index].sequence_index}")
        return state.scores()
