"""The task behind `LLM.choose`."""

from collections.abc import Iterator, Sequence, Sized
from itertools import accumulate, pairwise
from typing import Any

from logitrt.api.errors import EngineError
from logitrt.api.inputs.images.join import make_joiner
from logitrt.api.inputs.model_info import ModelInfo, prefixed
from logitrt.api.inputs.prompts import as_batch
from logitrt.api.scopes import CallScopes, repeated
from logitrt.api.scoring.choose import Choice, MultipleChoice, check_method, checked_end
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch


def as_contexts(context: object) -> tuple[list[Any], bool]:
    """Returns the contexts of a call to `choose`, and whether there was a single one rather than a list of them."""
    if context is None:
        return [None], True
    contexts, is_single = as_batch("context", context)
    if not contexts:  # an empty list is one context, of no ids
        return [[]], True
    return contexts, is_single


def choices_of_each(choices: object, num_contexts: int) -> list[Any]:
    """`choices` is one list for all the contexts, or a list of those with one for each."""
    items, is_single = as_batch("choices", choices)
    first = items[0] if items else ""
    if is_single:
        return [choices] * num_contexts  # which is refused
    if not isinstance(first, Sized) or not len(first) or as_batch("choices", first)[1]:  # the first is one choice
        return [items] * num_contexts
    if len(items) != num_contexts:
        raise ValueError(f"there are {num_contexts} contexts but {len(items)} lists of choices; give one, or one each")
    return items


class ChooseTask:
    def __init__(
        self,
        model_info: ModelInfo,
        contexts: Sequence[Any],
        choices: object,
        method: str,
        end: str | None,
        add_special_tokens: bool,
        scopes: CallScopes,
    ) -> None:
        check_method(method)
        end = checked_end(end)
        own_scopes = scopes.of_each("context", contexts)
        joiner = make_joiner(model_info, add_special_tokens)
        self._questions = []
        for index, own_choices in enumerate(choices_of_each(choices, len(contexts))):
            try:
                self._questions.append(MultipleChoice(model_info, joiner, contexts[index], own_choices, method, end))
            except ValueError as error:
                if len(contexts) == 1:
                    raise
                raise prefixed(f"context {index}", error) from None
        counts = [len(question.joins) for question in self._questions]
        self._bounds = [0, *accumulate(counts)]
        self._scopes = repeated(own_scopes, counts)

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        yield [ScoreBatch([join for question in self._questions for join in question.joins], scopes=self._scopes)]

    def result(self, states: Sequence[BatchState]) -> list[Choice]:
        (state,) = states
        errors = state.errors()
        scores = state.scores()
        results: list[Any] = []
        for index, (start, stop) in enumerate(pairwise(self._bounds)):
            if failure := next((errors[at] for at in range(start, stop) if at in errors), None):
                name = "the choice" if len(self._questions) == 1 else f"the choice for context {index}"
                results.append(EngineError.from_failure(failure, name))
            else:
                results.append(self._questions[index].choose(scores[start:stop]))
        if failed := [result for result in results if isinstance(result, EngineError)]:
            raise EngineError.of_some(list(map(str, failed)), results, failed[0].code)
        return results
