"""Runs two engines over the same tokens, for `compare`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.errors import EngineError
from logitrt.api.inputs.images.join import make_joiner
from logitrt.api.inputs.join import Join, Joiner
from logitrt.api.inputs.prompts import as_batch, salt_of
from logitrt.api.scopes import Scope
from logitrt.api.scoring.compare import Comparison, ComparisonBuilder, Slice, rounds, shared_vocab_size
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.score import Contexts, Sequences, context_of_each, without_salts
from logitrt.api.scoring.windows import checked_windows
from logitrt.runtime.messages import ErrorCode
from logitrt.utils.arrays import as_array
from logitrt.utils.progress import progress_bar


class Comparer:
    """The models and the windows are checked at once. Text is tokenised by the reference, if it has a tokenizer."""

    def __init__(
        self,
        reference: EngineHandle,
        other: EngineHandle,
        *,
        window: int | None = None,
        stride: int | None = None,
        add_special_tokens: bool = True,
    ) -> None:
        self._engines = (reference, other)
        self._model_infos = (reference.model_info, other.model_info)
        self._vocab_size = shared_vocab_size(*self._model_infos)
        self._tokenizing = reference.model_info if reference.model_info.tokenizer else other.model_info
        for model_info in self._model_infos:
            checked_windows(model_info, window, stride)
        self._windows = checked_windows(self._tokenizing, window, stride)
        self._add_special_tokens = add_special_tokens

    def compare(self, sequences: Sequences, context: Contexts, use_tqdm: bool | None = False) -> list[Comparison]:
        """Every input is checked before any is run."""
        items, _ = as_batch("sequences", sequences)
        contexts = context_of_each(context, len(items))
        scopes = self._engines[0].scopes().of_each("sequence", contexts, items)
        joins = self._joiner().join_all(contexts, without_salts(self._tokenizing, items), "sequence {}".format)
        for index, join in enumerate(joins):
            self._check(f"sequence {index}", join)
        return self._run(joins, scopes, use_tqdm)

    def try_compare(self, sequences: Sequence[Any], contexts: Sequence[Any]) -> list[Comparison | ValueError]:
        """There is a context for each sequence. A bad pair gets its error as its result, and the rest are compared."""
        joins = self._joiner().try_join_all(contexts, sequences, lambda _: "the text")
        for index, join in enumerate(joins):
            try:
                if isinstance(join, Join):
                    self._check("the text", join)
                    salt_of("the context", contexts[index])
                    salt_of("the text", sequences[index])
            except ValueError as error:
                joins[index] = error
        valid = {index: join for index, join in enumerate(joins) if isinstance(join, Join)}
        columns = [[column[index] for index in valid] for column in (contexts, sequences)]
        scopes = self._engines[0].scopes().of_each("text", *columns)
        results = iter(self._run(list(valid.values()), scopes, use_tqdm=False))
        return [next(results) if isinstance(join, Join) else join for join in joins]

    def _joiner(self) -> Joiner:
        window = self._windows.length if self._windows else None
        return make_joiner(self._tokenizing, self._add_special_tokens, window=window)

    def _check(self, name: str, join: Join) -> None:
        """The joiner knows only one of the two models."""
        ids = np.concatenate([as_array(join.context), as_array(join.scored)])
        if join.images:
            self._check_images(name, join)
            ids = np.delete(ids, np.concatenate([positions for _, positions in join.images]))
        if ids.max() >= self._vocab_size:
            raise ValueError(f"{name} has a token id that only one of the two models has")
        if self._windows is None:
            for model_info in self._model_infos:
                length = len(join.context) + len(join.scored)
                model_info.check_length(name, length, "shorten it, or set window")
                model_info.check_pool(name, length, "shorten it, or set window")

    def _check_images(self, name: str, join: Join) -> None:
        if join.text_mask() is not None:
            raise ValueError(f"{name} has images, which compare takes only in the context")
        reference, other = (model_info.image_preprocessor for model_info in self._model_infos)
        if reference is None or other is None:
            raise ValueError(f"{name} has images, but one of the two models reads only text")
        if not reference.agrees_with(other):
            raise ValueError(f"{name} has images, but the two models differ in their vision towers or image processors")

    def _run(self, joins: Sequence[Join], scopes: list[Scope] | None, use_tqdm: bool | None) -> list[Comparison]:
        builders = [ComparisonBuilder(join) for join in joins]
        versions = [engine.weight_version for engine in self._engines]
        widest = max(model_info.vocab_size for model_info in self._model_infos)
        num_done = 0
        with progress_bar(sum(len(join.scored) for join in joins), "token", use_tqdm) as show_progress:
            for slices in rounds(joins, self._windows, widest):
                self._run_round(slices, scopes, builders, versions)
                num_done += sum(len(each.join.scored) for each in slices)
                show_progress(num_done)
        return [builder.result(self._model_infos, versions) for builder in builders]

    def _run_round(
        self, slices: list[Slice], scopes: list[Scope] | None, builders: list[ComparisonBuilder], versions: list[int]
    ) -> None:
        # One after the other, since the two may share the processors or the device.
        results = [
            _distributions(engine, slices, scopes, version)
            for engine, version in zip(self._engines, versions, strict=True)
        ]
        for each, reference, other in zip(slices, *results, strict=True):
            builders[each.sequence_index].add(each.start, reference, other, self._vocab_size)


def _distributions(
    engine: EngineHandle, slices: list[Slice], scopes: list[Scope] | None, weight_version: int
) -> list[Score]:
    scores = engine.prepare_slices(slices, scopes).run()
    if scores[0].weight_version != weight_version:
        raise EngineError("a model's weights were updated while it was being compared", code=ErrorCode.CANCELLED)
    return scores
