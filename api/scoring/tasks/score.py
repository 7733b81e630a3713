"""The task behind `LLM.score`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from logitrt.api.inputs import validation
from logitrt.api.inputs.images.join import make_joiner
from logitrt.api.inputs.images.sources import has_image_key
from logitrt.api.inputs.join import Join, group_by_context, read_context
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.prompts import PromptInput, as_batch, has_dicts, is_conversation
from logitrt.api.scopes import CallScopes, Scope, picked
from logitrt.api.scoring.options import ScoreOptions, checked_logprob_spec, checked_selected_ids
from logitrt.api.scoring.output_processor import BatchState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.base import partial_failure
from logitrt.api.scoring.windows import checked_windows
from logitrt.plugins.logprobs.records import record_dtype
from logitrt.runtime.messages import Failure
from logitrt.utils.arrays import Array

Sequences: TypeAlias = PromptInput | Sequence[PromptInput]  # a dict among them is a prompt with images
Contexts: TypeAlias = PromptInput | Sequence[PromptInput | None] | None  # one for all the sequences, or one each
PIECE_SEQUENCES = 1024  # a larger call is cut into pieces of about this size


class ScoreTask:
    """The options are checked at once. Each sequence is checked when `pieces` gets to it."""

    def __init__(
        self,
        model_info: ModelInfo,
        sequences: Sequences,
        context: Contexts,
        options: ScoreOptions,
        scopes: CallScopes | None,
    ) -> None:
        self._logprob_spec = checked_logprob_spec(
            model_info, top_logprobs=options.top_logprobs, full=options.full, temperature=options.temperature
        )
        self._with_entropy = validation.flag("entropy", options.entropy)
        self._sequences, is_single = as_batch("sequences", sequences)
        self._contexts = context_of_each(context, len(self._sequences))
        self._scopes = scopes.of_each("sequence", self._contexts, self._sequences) if scopes else None
        self._sequences = without_salts(model_info, self._sequences)
        self._selected_ids: Array | list[Array] | None = None
        if options.token_ids is not None:
            self._selected_ids = checked_selected_ids(model_info, options.token_ids, len(self._sequences), is_single)
        self._windows = checked_windows(model_info, options.window, options.stride)
        self._joiner = make_joiner(model_info, options.add_special_tokens, window=options.window)
        self._check_size = options.check_size
        self._check_windows = options.check_windows
        self._vocab_size = model_info.vocab_size
        self._num_values = 0
        self._num_windows = 0
        self._batch_indices: list[list[int]] = []  # for each batch so far, which sequences of the call it holds

    def pieces(self) -> Iterator[list[ScoreBatch]]:
        for indices in self._piece_indices():
            if indices:
                yield self._batches(indices)

    def result(self, states: Sequence[BatchState]) -> list[Score]:
        scores, errors = self.scores_and_errors(states)
        if errors:
            raise partial_failure("sequence", scores, errors)
        return scores

    def scores_and_errors(self, states: Sequence[BatchState]) -> tuple[list[Score], dict[int, Failure]]:
        scores: list[Any] = [None] * len(self._sequences)
        errors = {}
        for indices, state in zip(self._batch_indices, states, strict=True):
            for index, score in zip(indices, state.scores(self._with_entropy), strict=True):
                scores[index] = score
            for index_in_batch, error in state.errors().items():
                errors[indices[index_in_batch]] = error
        return scores, errors

    def _piece_indices(self) -> Iterator[list[int]]:
        """Cuts the call into pieces, so that sequences that share a prefix are in one piece or in neighbouring ones."""
        if len(self._sequences) <= PIECE_SEQUENCES:
            yield list(range(len(self._sequences)))
            return
        piece: list[int] = []
        for group in sorted(group_by_context(self._contexts), key=self._context_order):
            for part in self._split_group(group):
                piece += part
                if len(piece) >= PIECE_SEQUENCES:
                    yield sorted(piece)
                    piece = []
        yield sorted(piece)

    def _context_order(self, group: list[int]) -> tuple[str, bytes]:
        """Sorts texts as text, so that none has to be tokenised yet."""
        context = self._contexts[group[0]]
        if isinstance(context, str):
            return context, b""
        return "", self._joiner.context_key(f"sequence {group[0]}", context)

    def _split_group(self, group: list[int]) -> list[list[int]]:
        """A large group of texts is sorted and cut. Ids need no tokenising, so they gain too little from that."""
        if len(group) <= PIECE_SEQUENCES or not all(isinstance(self._sequences[index], str) for index in group):
            return [group]
        group = sorted(group, key=self._sequences.__getitem__)
        return [group[start : start + PIECE_SEQUENCES] for start in range(0, len(group), PIECE_SEQUENCES)]

    def _join_in_chunks(self, indices: list[int]) -> Iterator[list[Join]]:
        contexts = [self._contexts[index] for index in indices]
        sequences = [self._sequences[index] for index in indices]
        return self._joiner.join_in_chunks(contexts, sequences, lambda index: f"sequence {indices[index]}")

    def _batches(self, indices: list[int]) -> list[ScoreBatch]:
        joins: list[Join] = []
        for chunk in self._join_in_chunks(indices):
            if self._windows and self._check_windows:
                self._num_windows += sum(map(self._windows.count, chunk))
                self._check_windows(self._num_windows)
            if self._check_size:
                self._num_values += sum(map(self._count_values, indices[len(joins) :], chunk))
                self._check_size(self._num_values)
            joins += chunk
        if isinstance(self._selected_ids, list):
            return self._batches_by_width(indices, joins, self._selected_ids)
        width = 0 if self._selected_ids is None else len(self._selected_ids)
        self._batch_indices.append(indices)
        logprob_spec = self._logprob_spec._replace(selected=width)
        return [
            ScoreBatch(joins, logprob_spec, self._selected_ids, self._windows, scopes=picked(self._scopes, indices))
        ]

    def _count_values(self, index: int, join: Join) -> int:
        selected_ids = self._selected_ids[index] if isinstance(self._selected_ids, list) else self._selected_ids
        spec = self._logprob_spec._replace(selected=0 if selected_ids is None else selected_ids.shape[-1])
        num_context_tokens = len(join.context)
        if self._windows and not self._windows.fits(join):
            num_context_tokens += len(join.scored) * self._windows.length // self._windows.stride - len(join.scored)
        return num_context_tokens + len(join.scored) * record_dtype(spec, self._vocab_size).itemsize // 4

    def _batches_by_width(self, indices: list[int], joins: list[Join], selected_ids: list[Array]) -> list[ScoreBatch]:
        """All the records of a request are equally long, so each number of selected ids needs a batch of its own."""
        joins_by_width: dict[int, dict[int, Join]] = defaultdict(dict)
        for index, join in zip(indices, joins, strict=True):
            selected_ids[index] = _ids_at_each_position(index, selected_ids[index], join)
            width = selected_ids[index].shape[1]
            joins_by_width[width][index] = join
        batches = []
        for width, join_of in joins_by_width.items():
            logprob_spec = self._logprob_spec._replace(selected=width)
            own_ids = [selected_ids[index] for index in join_of]
            scopes = picked(self._scopes, list(join_of))
            batches.append(ScoreBatch(list(join_of.values()), logprob_spec, own_ids, self._windows, scopes=scopes))
            self._batch_indices.append(list(join_of))
        return batches


class JoinedScoreTask(ScoreTask):
    """For sequences that have been joined and checked already."""

    def __init__(
        self, model_info: ModelInfo, joins: Sequence[Join], options: ScoreOptions, scopes: list[Scope] | None
    ) -> None:
        super().__init__(model_info, [join.scored for join in joins], [join.context for join in joins], options, None)
        self._scopes = scopes
        self._joins = joins

    def _context_order(self, group: list[int]) -> tuple[str, bytes]:
        return "", b"".join(self._joins[group[0]].context_key())

    def _join_in_chunks(self, indices: list[int]) -> Iterator[list[Join]]:
        yield [self._joins[index] for index in indices]


def context_of_each(context: Contexts, num_sequences: int) -> list[Any]:
    if context is None:
        return [None] * num_sequences
    contexts, is_single = as_batch("context", context)
    if not contexts:  # an empty list is one context, of no ids
        return [[]] * num_sequences
    if is_single or (len(contexts) == 1 and isinstance(context, Mapping)):  # a tokenizer's tensors are always a batch
        return contexts * num_sequences
    if len(contexts) != num_sequences:
        raise ValueError(f"there are {num_sequences} sequences but {len(contexts)} contexts; give one, or one each")
    return contexts


def without_salts(model_info: ModelInfo, sequences: Sequence[Any]) -> list[Any]:
    """A joiner takes a sequence that has no images only as text or ids, so one with a salt is taken out of its dict."""
    plain = list(sequences)
    if not has_dicts(plain):
        return plain
    for index, item in enumerate(sequences):
        if isinstance(item, Mapping) and "cache_salt" in item and not has_image_key(item) and not is_conversation(item):
            plain[index], _ = read_context(model_info, f"sequence {index}", item)
    return plain


def _ids_at_each_position(index: int, ids: Array, join: Join) -> Array:
    """The caller gives none for an image's own positions, but the engine needs some there too."""
    if ids.ndim == 1:
        return np.broadcast_to(ids, (len(join.scored), len(ids)))
    is_text = join.text_mask()
    num_positions = len(join.scored) if is_text is None else int(is_text.sum())
    if len(ids) != num_positions:
        raise ValueError(f"token_ids has {len(ids)} positions for sequence {index}, which has {num_positions} to score")
    return ids if is_text is None else ids[is_text.cumsum() - 1]
