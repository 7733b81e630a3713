"""The task for callers that cut and join tokens by rules of their own, as lm-eval does."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from logitrt.api.inputs import validation
from logitrt.api.inputs.join import Join
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.scopes import CallScopes
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.base import partial_failure

TokenPair: TypeAlias = tuple[Sequence[int], Sequence[int]]  # a context and its continuation


class TokenPairsTask:
    """A pair may be one token longer than the model, because its last token is scored but never computed."""

    def __init__(self, model_info: ModelInfo, pairs: Sequence[TokenPair], scopes: CallScopes) -> None:
        self._scopes = scopes.of_each("request", pairs)
        self._joins = []
        for index, (context, continuation) in enumerate(pairs):
            name = f"request {index}"
            context_ids = validation.token_ids(name, context, model_info.vocab_size)
            scored_ids = validation.token_ids(name, continuation, model_info.vocab_size)
            if not context_ids or not scored_ids:
                raise ValueError(f"{name} needs at least one token of context and one to score")
            num_computed = len(context_ids) + len(scored_ids) - 1
            model_info.check_length(name, num_computed, "shorten it")
            model_info.check_pool(name, num_computed, "shorten it")
            self._joins.append(Join(context_ids, scored_ids))

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        yield [ScoreBatch(self._joins, scopes=self._scopes)]

    def result(self, states: Sequence[BatchState]) -> list[Score]:
        (state,) = states
        scores = state.scores()
        if errors := state.errors():
            raise partial_failure("request", scores, errors)
        return scores
