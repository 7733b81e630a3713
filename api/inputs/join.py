"""Joins a context and its continuation into tokens, and finds where scoring starts.

Two texts get the tokens of the whole text, as the model saw text in training. Scoring starts at the first token that
differs from the context's own. Ids are never changed, so if either side is ids, the two sides are put end to end.
"""

import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from logitrt.api.inputs import validation
from logitrt.api.inputs.images.placeholders import images_key
from logitrt.api.inputs.images.sources import has_image_key
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.prompts import has_dicts, is_conversation, read_prompt
from logitrt.api.inputs.tokenizer import BATCH_CHARACTERS, batches
from logitrt.runtime.messages import PromptImage
from logitrt.utils.arrays import Array, Ints, as_array, as_ints, common_length
from logitrt.utils.cancellation import stop_if_cancelled

_CHUNK_SIZE = 1024  # how many pairs are tokenised and checked in one call
_NO_IDS = array("i")
_ADVICE = "shorten it, or set window to score it in windows"


class Join(NamedTuple):
    """One sequence to score.

    Joining "I saw some" and "thing" gives the context "I saw", the scored " something" and the displaced " some".
    """

    context: Ints  # everything before the scored tokens; those with one context and its images share the object
    scored: Ints
    displaced: Ints = _NO_IDS  # the context's own last tokens, where the whole text has others
    # Their positions count from the start of the context. Those that lie in `scored` are left out of its `Score`.
    images: Sequence[PromptImage] = ()

    def context_key(self) -> tuple[bytes, bytes]:
        """Equal for sequences that have one context, and the same images."""
        return images_key(self.images) if self.images else b"", self.context.tobytes()

    def text_mask(self) -> Array | None:
        """Which of `scored` are not an image's own positions. None if that is all of them."""
        if not self.images or self.images[-1].positions[-1] < len(self.context):
            return None
        mask = np.ones(len(self.context) + len(self.scored), bool)
        for _, positions in self.images:
            mask[positions] = False
        return mask[len(self.context) :]

    def after(self, prefix: Sequence[int]) -> "Join":
        """With more ids before its context."""
        if not prefix:
            return self
        images = [image._replace(positions=image.positions + len(prefix)) for image in self.images]
        return self._replace(context=array("i", prefix) + self.context, images=images)

    def without_image_positions(self) -> "Join":
        """As its `Score` has it."""
        mask = self.text_mask()
        return self if mask is None else self._replace(scored=as_ints(as_array(self.scored)[mask]))


class _Context:
    """A context, tokenised once for all its continuations."""

    def __init__(self, source: object, ids: Ints, suffix: str = "", suffix_ids: Ints = _NO_IDS) -> None:
        self.source = source  # as the caller gave it; holding it stops Python from reusing its `id`
        self.ids = ids
        # A text's end, which is all that is tokenised again with each continuation: see `Tokenizer.unstable_suffix`.
        self.suffix = suffix
        self.suffix_ids = suffix_ids
        self._splits = {len(ids): (ids, _NO_IDS)}

    def split(self, length: int) -> tuple[Ints, Ints]:
        """The first `length` ids, and the rest. The same length gives the same objects."""
        if length not in self._splits:
            self._splits[length] = (self.ids[:length], self.ids[length:])
        return self._splits[length]


def group_by_context(contexts: Sequence[object]) -> list[list[int]]:
    """The indices of the contexts, in groups that are equal texts or else one object."""
    groups = defaultdict(list)
    for index, context in enumerate(contexts):
        groups[context if isinstance(context, str) else id(context)].append(index)
    return list(groups.values())


def read_context(model_info: ModelInfo, name: str, item: Mapping[str, Any]) -> tuple[object, Sequence[object]]:
    """Its ids or else its text, and its images."""
    text, ids, images = read_prompt(model_info, name, item)
    if isinstance(ids, str | Mapping) or (text is None and ids is None):
        raise ValueError(f"{name} must hold text or a list of token ids")
    return text if ids is None else ids, images


class Joiner:
    """Serves one call, and remembers the contexts that it has seen. A context is None, or any form of prompt.

    It reads no images. `make_joiner` gives a joiner that does, if the model takes them.
    """

    def __init__(self, model_info: ModelInfo, add_special_tokens: bool, *, check_length: bool = True) -> None:
        """Without `check_length`, it is for the caller to cut a sequence that is too long for the model."""
        self._model_info = model_info
        self._longest = model_info.longest_sequence if check_length else sys.maxsize
        self.check_length = check_length
        self._far_too_long: set[str] = set()
        self._add_special_tokens = validation.flag("add_special_tokens", add_special_tokens)
        self._no_context = _Context(None, _NO_IDS)
        self._dict_contexts: dict[int, tuple[object, Joiner, object]] = {}  # by the `id` of the first of the three
        self._text_contexts: dict[str, _Context] = {}
        self._id_contexts: dict[int, _Context] = {}  # by the `id` of the caller's object, which is quicker than its ids

    def join_all(self, contexts: Sequence[Any], sequences: Sequence[Any], name_of: Callable[[int], str]) -> list[Join]:
        """Raises the error of the first bad pair. `name_of` gives what an error calls the pair at an index."""
        joins: list[Join] = []
        for chunk in self.join_in_chunks(contexts, sequences, name_of):
            joins += chunk
        return joins

    def join_in_chunks(
        self, contexts: Sequence[Any], sequences: Sequence[Any], name_of: Callable[[int], str]
    ) -> Iterator[list[Join]]:
        """Like `join_all`, for a caller that may not want the rest."""
        for chunk, has_texts in self._chunks(contexts, sequences):
            joins = self._join_chunk(contexts[chunk], sequences[chunk], name_of, chunk.start, has_texts, raises=True)
            yield cast(list[Join], joins)

    def try_join_all(
        self, contexts: Sequence[Any], sequences: Sequence[Any], name_of: Callable[[int], str]
    ) -> list[Join | ValueError]:
        """Like `join_all`, but a bad pair gets its error in the list, and the others are still joined."""
        joins: list[Join | ValueError] = []
        for chunk, has_texts in self._chunks(contexts, sequences):
            joins += self._join_chunk(contexts[chunk], sequences[chunk], name_of, chunk.start, has_texts, raises=False)
        return joins

    def _chunks(self, contexts: Sequence[Any], sequences: Sequence[Any]) -> Iterator[tuple[slice, bool]]:
        """Each comes with whether its sequences may be texts. A chunk of texts is also kept to a bounded size."""
        for start in range(0, len(sequences), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            kinds = set(map(type, sequences[chunk]))
            if not self._model_info.tokenizer or not any(issubclass(kind, str) for kind in kinds):
                yield chunk, False
                continue
            sizes = self._text_sizes(contexts[chunk], sequences[chunk])
            if sum(sizes) <= BATCH_CHARACTERS:
                yield chunk, True
                continue
            for batch in batches(sizes):
                yield slice(start + batch.start, start + batch.stop), True

    def _text_sizes(self, contexts: Sequence[Any], sequences: Sequence[Any]) -> list[int]:
        """About how many characters each pair has to tokenise. After its first use, a context adds only its suffix."""
        tokenizer = self._model_info.require_tokenizer()
        sizes = [len(text) if isinstance(text, str) else 0 for text in sequences]
        for first, *others in group_by_context(contexts):
            if isinstance(context := contexts[first], str):
                sizes[first] += len(context)
                suffix_length = len(tokenizer.unstable_suffix(context)) if others else 0
                for index in others:
                    sizes[index] += suffix_length
        return sizes

    def context_key(self, name: str, context: object) -> bytes:
        """Sorting by it makes neighbours of contexts that share a prefix."""
        joiner, source = self._unwrap(name, context)
        return joiner._context(name, source).ids.tobytes()

    @cached_property
    def _chat_joiner(self) -> "Joiner":
        """A chat template writes the special tokens itself."""
        return Joiner(self._model_info, add_special_tokens=False, check_length=self.check_length)

    def _unwrap(self, name: str, context: object) -> tuple["Joiner", object]:
        """The joiner for a context, and its text or ids."""
        if not isinstance(context, Mapping):
            return self, context
        if id(context) not in self._dict_contexts:
            source, images = read_context(self._model_info, f"the context of {name}", context)
            assert not images
            joiner = self._chat_joiner if is_conversation(context) else self
            self._dict_contexts[id(context)] = (context, joiner, source)
        return self._dict_contexts[id(context)][1:]

    def _join_unwrapped(
        self, contexts: Sequence[Any], sequences: Sequence[Any], name_of: Callable[[int], str], raises: bool
    ) -> list[Join | ValueError]:
        joins: dict[int, Join | ValueError] = {}
        sources_of: dict[Joiner, dict[int, object]] = defaultdict(dict)
        for index, context in enumerate(contexts):
            stop_if_cancelled()
            try:
                joiner, source = self._unwrap(name_of(index), context)
                sources_of[joiner][index] = source
            except ValueError as error:
                if raises:
                    raise
                joins[index] = error.with_traceback(None)
        for joiner, sources in sources_of.items():
            join_all = joiner.join_all if raises else joiner.try_join_all
            names = list(map(name_of, sources))
            own_joins = join_all(list(sources.values()), [sequences[index] for index in sources], names.__getitem__)
            joins.update(zip(sources, own_joins, strict=True))
        return [joins[index] for index in range(len(contexts))]

    def _join_chunk(
        self,
        contexts: Sequence[Any],
        sequences: Sequence[Any],
        name_of: Callable[[int], str],
        first_index: int,
        has_texts: bool,
        raises: bool,
    ) -> list[Join | ValueError]:
        if has_dicts(contexts):
            return self._join_unwrapped(contexts, sequences, lambda index: name_of(first_index + index), raises)
        sequences = list(sequences)
        with_suffix: dict[int, list[int]] = {}
        if has_texts:
            with_suffix = self._tokenize_text_pairs(contexts, sequences)
            after_ids = self._tokenize_after_ids(contexts, sequences)
            for index, ids in (with_suffix | after_ids).items():
                sequences[index] = ids
        checked = validation.try_id_lists(sequences, self._model_info.num_input_ids)
        longest = self._longest

        joins: list[Join | ValueError] = []
        for index, source in enumerate(contexts):
            # The quick way, for valid ids after ids that were seen before. Most pairs of a large call take it.
            context = self._id_contexts.get(id(source))
            if checked and context and context.ids and 0 < len(checked[index]) <= longest - len(context.ids):
                joins.append(Join(context.ids, checked[index]))
                continue
            name = name_of(first_index + index)
            try:
                context = self._context(name, source)
                own_ids = checked[index] if checked else self._sequence_ids(name, sequences[index])
                joins.append(self._join(name, context, own_ids, includes_suffix=index in with_suffix))
            except ValueError as error:
                if raises:
                    raise
                joins.append(error.with_traceback(None))
        return joins

    def _can_tokenize(self, text: Any) -> bool:
        return validation.is_text(text) and not (len(text) > self._longest and self._cannot_fit(text))

    def _cannot_fit(self, text: str) -> bool:
        if self.check_length and text not in self._far_too_long and self._model_info.cannot_fit(text):
            self._far_too_long.add(text)
        return text in self._far_too_long

    def _tokenize_text_pairs(self, contexts: Sequence[Any], sequences: Sequence[Any]) -> dict[int, list[int]]:
        """For each valid text after a valid text or no context: the ids of the context's suffix and that text.

        Invalid pairs are passed over here. They get their errors, by name, when they are joined.
        """
        tokenizer = self._model_info.require_tokenizer()
        self._add_text_contexts(contexts)
        texts = {}
        for index, (source, sequence) in enumerate(zip(contexts, sequences, strict=True)):
            if not validation.is_text(sequence) or not sequence:
                continue
            if len(sequence) > self._longest and self._cannot_fit(sequence):
                continue
            if source is None:
                texts[index] = sequence
            elif isinstance(source, str) and source in self._text_contexts:
                texts[index] = self._text_contexts[source].suffix + sequence
        encoded = tokenizer.encode(list(texts.values()), self._add_special_tokens)
        return dict(zip(texts, encoded, strict=True))

    def _tokenize_after_ids(self, contexts: Sequence[Any], sequences: Sequence[Any]) -> dict[int, list[int]]:
        """The ids of each valid text after valid ids."""
        tokenizer = self._model_info.require_tokenizer()
        encoded: dict[int, list[int]] = {}
        for group in group_by_context(contexts):
            source = contexts[group[0]]
            if source is None or isinstance(source, str):
                continue
            texts = {index: sequences[index] for index in group if self._can_tokenize(sequences[index])}
            texts = {index: text for index, text in texts.items() if text}
            try:
                context = self._context("", source)
            except ValueError:
                continue
            encoded.update(zip(texts, tokenizer.encode_after(context.ids, list(texts.values())), strict=True))
        return encoded

    def _add_text_contexts(self, contexts: Sequence[object]) -> None:
        """Tokenises the valid texts that are new, and their suffixes, in one batch."""
        tokenizer = self._model_info.require_tokenizer()
        distinct = dict.fromkeys([context for context in contexts if isinstance(context, str)])
        texts = [text for text in distinct if text not in self._text_contexts and self._can_tokenize(text)]
        suffixes = [tokenizer.unstable_suffix(text) for text in texts]
        batch = list(dict.fromkeys(texts + suffixes))
        ids_of = dict(zip(batch, tokenizer.encode(batch, self._add_special_tokens), strict=True))
        for text, suffix in zip(texts, suffixes, strict=True):
            if max(ids_of[text], default=0) < self._model_info.num_input_ids:
                self._text_contexts[text] = _Context(text, array("i", ids_of[text]), suffix, array("i", ids_of[suffix]))

    def _context(self, name: str, source: object) -> _Context:
        """Checks and tokenises a context the first time that it is seen."""
        if source is None:
            return self._no_context
        if isinstance(source, str):
            if source not in self._text_contexts:
                name = f"the context of {name}"
                if source in self._far_too_long or self._cannot_fit(text := validation.text(name, source)):
                    raise self._model_info.cannot_fit_error(name, _ADVICE)
                (encoded,) = self._model_info.require_tokenizer().encode([text], self._add_special_tokens)
                ids = validation.token_ids(name, encoded, self._model_info.num_input_ids)
                self._text_contexts[source] = _Context(source, ids, suffix=text, suffix_ids=ids)
            return self._text_contexts[source]
        if id(source) not in self._id_contexts:
            ids = validation.token_ids(f"the context of {name}", source, self._model_info.num_input_ids)
            self._id_contexts[id(source)] = _Context(source, ids)
        return self._id_contexts[id(source)]

    def _sequence_ids(self, name: str, sequence: object) -> Ints:
        if is_conversation(sequence):
            raise ValueError(f"{name} is a conversation; use score_chat, or give it as the context")
        if has_image_key(sequence):
            raise ValueError(f"{name} has images, but this model reads only text")
        if isinstance(sequence, str):
            text = validation.text(name, sequence)
            if not text:
                raise ValueError(f"{name} is empty, so there is nothing to score")
            if self._cannot_fit(text):
                raise self._model_info.cannot_fit_error(name, _ADVICE)
            (sequence,) = self._model_info.require_tokenizer().encode([text], add_special_tokens=False)
        return validation.token_ids(name, sequence, self._model_info.num_input_ids)

    def _join(self, name: str, context: _Context, ids: Ints, includes_suffix: bool) -> Join:
        """`ids` are the sequence's own or, with `includes_suffix`, those of the context's suffix and the sequence."""
        has_context = context.source is not None
        num_kept = len(context.ids)  # how many of the context's own ids the joined sequence starts with
        scored = ids
        if includes_suffix:
            num_unchanged = common_length(context.suffix_ids, ids)
            num_kept -= len(context.suffix_ids) - num_unchanged
            scored = ids[num_unchanged:]
        elif isinstance(context.source, str) and not context.source:
            # The empty text may have been tokenised to a BOS, but the ids may bring their own. One is put first below.
            context = self._no_context
            num_kept = 0
        context_ids, displaced = context.split(num_kept)

        # The model needs at least one token before the first that it scores.
        if not context_ids and has_context:
            context_ids = array("i", [self._model_info.prefix_token_id(name)])
            if scored[:1] == context_ids:
                scored = scored[1:]
        elif not context_ids:
            context_ids = scored[:1]
            scored = scored[1:]

        if not scored:
            message = f"{name} leaves no token to score"
            if context_ids and not has_context:
                message += '; its first token is only context, unless you give context=""'
            raise ValueError(message)
        length = len(context_ids) + len(scored)
        if length > self._longest:
            if has_context:
                name += " with its context"
            self._model_info.check_length(name, length, _ADVICE)
            self._model_info.check_pool(name, length, "shorten it")
        return Join(context_ids, scored, displaced)
