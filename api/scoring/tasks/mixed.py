"""The task behind bulk scoring: texts and choices in one request, where a bad one fails alone."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from logitrt.api.errors import EngineError
from logitrt.api.inputs.images.join import make_joiner
from logitrt.api.inputs.join import Join
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.prompts import salt_of
from logitrt.api.scopes import CallScopes, picked
from logitrt.api.scoring.chat import ChatScore, TurnJoiner
from logitrt.api.scoring.choose import Choice, MultipleChoice, checked_end
from logitrt.api.scoring.options import ScoreOptions, checked_logprob_spec
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.windows import checked_windows
from logitrt.runtime.messages import NAN_ERROR, ErrorCode

MixedResult: TypeAlias = Score | Choice | ChatScore | Exception


class Query(NamedTuple):
    """A text to score or, if `choices` is not None, a choice to make. The values need not have been checked."""

    context: Any
    text: Any
    choices: Any = None
    is_chat: bool = False  # `context` is a conversation, whose assistant turns are what is scored


def _with_checked_salts(query: Query | ValueError) -> Query | ValueError:
    try:
        if not isinstance(query, ValueError):
            salt_of("the context", query.context)
            salt_of("the text", query.text)
    except ValueError as error:
        return error
    return query


class MixedTask:
    """The result has an entry for each query: its `Score`, `Choice`, `ChatScore` or error.

    A caller that could not read a query may give a `ValueError` in its place, and gets that back as its result.

    The queries' images are all held until it ends, and no query is refused for the others' images. So it is for the
    caller to keep their number small.
    """

    def __init__(
        self,
        model_info: ModelInfo,
        queries: Sequence[Query | ValueError],
        options: ScoreOptions,
        *,
        method: str,
        end: str | None,
        turns: str,
        scopes: CallScopes,
    ) -> None:
        """`options` may not have `token_ids`."""
        assert options.token_ids is None
        self._logprob_spec = checked_logprob_spec(
            model_info, top_logprobs=options.top_logprobs, full=options.full, temperature=options.temperature
        )
        self._with_entropy = options.entropy
        self._windows = checked_windows(model_info, options.window, options.stride)
        end = checked_end(end)
        self._num_queries = len(queries)
        queries = list(map(_with_checked_salts, queries))
        pairs = [(None, None) if isinstance(query, ValueError) else query for query in queries]
        self._scopes = scopes.of_each("input", [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        self._joins: list[Join] = []
        # The keys of these are the indices of the queries.
        self._invalid: dict[int, ValueError] = {}
        self._questions: dict[int, MultipleChoice] = {}
        self._join_ranges: dict[int, range] = {}
        self._chats: set[int] = set()

        new_joiner = partial(make_joiner, model_info, window=options.window, check_bytes=False)
        joiner = new_joiner(options.add_special_tokens)
        turn_joiner = TurnJoiner(model_info, turns, new_joiner(add_special_tokens=False))
        text_queries = {}
        for index, query in enumerate(queries):
            if isinstance(query, ValueError):
                self._invalid[index] = query
            elif query.choices is None and not query.is_chat:
                text_queries[index] = query
            else:
                try:
                    if query.is_chat:
                        self._add_joins(index, turn_joiner.joins("the conversation", query.context))
                        self._chats.add(index)
                    else:
                        question = MultipleChoice(model_info, joiner, query.context, query.choices, method, end)
                        self._questions[index] = question
                except ValueError as error:
                    self._invalid[index] = error

        contexts = [query.context for query in text_queries.values()]
        texts = [query.text for query in text_queries.values()]
        for index, join in zip(text_queries, joiner.try_join_all(contexts, texts, lambda _: "the text"), strict=True):
            if isinstance(join, ValueError):
                self._invalid[index] = join
            else:
                self._add_joins(index, [join])
        for index, question in self._questions.items():
            self._add_joins(index, question.joins)

    def _add_joins(self, index: int, joins: Sequence[Join]) -> None:
        start = len(self._joins)
        self._joins += joins
        self._join_ranges[index] = range(start, len(self._joins))

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        scopes = picked(self._scopes, [index for index, joins in self._join_ranges.items() for _ in joins])
        yield [ScoreBatch(self._joins, self._logprob_spec, windows=self._windows, scopes=scopes)]

    def result(self, states: Sequence[BatchState]) -> list[MixedResult]:
        (state,) = states
        errors = state.errors()
        # A NaN belongs to its query. Any other failure says nothing about the query, which is worth trying again.
        for error in errors.values():
            if error.code != ErrorCode.NAN_LOGITS:
                raise EngineError.from_failure(error)

        scores = state.scores(self._with_entropy)
        results: list[MixedResult] = []
        for index in range(self._num_queries):
            if index in self._invalid:
                results.append(self._invalid[index].with_traceback(None))  # a traceback would keep the inputs alive
                continue
            joins = self._join_ranges[index]
            question = self._questions.get(index)
            if errors and not errors.keys().isdisjoint(joins):
                results.append(EngineError.from_failure(NAN_ERROR, "the choice" if question else "the text"))
            elif question:
                results.append(question.choose(scores[joins.start : joins.stop]))
            elif index in self._chats:
                results.append(ChatScore(scores[joins.start : joins.stop]))
            else:
                results.append(scores[joins.start])
        return results
