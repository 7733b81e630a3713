"""The task behind `LLM.score_chat`."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from logitrt.api.inputs.images.join import make_joiner
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.scopes import CallScopes, repeated
from logitrt.api.scoring.chat import ChatScore, TurnJoiner
from logitrt.api.scoring.options import ScoreOptions
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.tasks.base import partial_failure
from logitrt.api.scoring.tasks.score import JoinedScoreTask
from logitrt.api.scoring.windows import checked_windows


class ChatTask:
    def __init__(
        self,
        model_info: ModelInfo,
        conversations: Sequence[Mapping[str, Any]],
        turns: str,
        options: ScoreOptions,
        scopes: CallScopes,
    ) -> None:
        """`options.token_ids` is one flat list, or else has an entry for each scored turn of the call, in order."""
        own_scopes = scopes.of_each("conversation", conversations)
        windows = checked_windows(model_info, options.window, options.stride)
        window = windows.length if windows else None
        joiner = TurnJoiner(model_info, turns, make_joiner(model_info, options.add_special_tokens, window=window))
        joins = [joiner.joins(f"conversation {index}", item) for index, item in enumerate(conversations)]
        self._bounds = [0, *accumulate(map(len, joins))]
        flat = [join for own in joins for join in own]
        self._turns = JoinedScoreTask(model_info, flat, options, repeated(own_scopes, list(map(len, joins))))

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        return self._turns.pieces()

    def result(self, states: Sequence[BatchState]) -> list[ChatScore]:
        scores, errors = self._turns.scores_and_errors(states)
        results = [ChatScore(scores[start:stop]) for start, stop in pairwise(self._bounds)]
        if errors:
            failures = {bisect_right(self._bounds, index) - 1: error for index, error in errors.items()}
            raise partial_failure("conversation", results, failures)
        return results
