"""Joins a context and its continuation into tokens, and finds where scoring starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitrt.api import checks
from logitrt.api.model import Model
from logitrt.plugins.arrays import Array

_ENCODED_TOGETHER = 1024


class Pair(NamedTuple):
    name: str  # for messages
    context: Any  # text, ids or None
    sequence: Any  # text or ids


@dataclass(frozen=True, slots=True)
class Join:
    context: Array  # all that comes before the scored tokens; sequences with one context share the array
    scored: Array
    displaced: Array  # the context's own tokens from the join on, which the whole text does not have

    @property
    def ids(self) -> Array:
        return np.concatenate([self.context, self.scored])


class Joiner:
    def __init__(self, model: Model, add_special_tokens: bool) -> None:
        self._model, self._special = model, checks.flag("add_special_tokens", add_special_tokens)
        self._contexts: dict[object, tuple[object, Array]] = {}

    def join_all(self, pairs: Sequence[Pair]) -> list[Join | ValueError]:
        """A bad pair gives its error, so that bulk work can go on."""
        joins: list[Join | ValueError] = []
        for start in range(0, len(pairs), _ENCODED_TOGETHER):
            some = pairs[start : start + _ENCODED_TOGETHER]
            texts = {index: text for index, pair in enumerate(some) if (text := _whole_text(pair)) is not None}
            tokenizer = self._model.tokenizer
            wholes = (
                dict(zip(texts, tokenizer.encode([*texts.values()], self._special), strict=True)) if tokenizer else {}
            )
            for index, pair in enumerate(some):
                try:
                    joins.append(self._join(pair, wholes.get(index)))
                except ValueError as error:
                    joins.append(error.with_traceback(None))
        return joins

    def _ids(self, name: str, given: Any) -> Array:
        return checks.token_ids(name, given, self._model.vocab_size)

    def _context_ids(self, name: str, context: Any) -> Array:
        key = context if isinstance(context, str) else id(context)
        if key not in self._contexts:
            name, ids = f"the context of {name}", context
            if isinstance(context, str):
                ids = self._model.require_tokenizer().encode_beginning(checks.text(name, context), self._special)
            self._contexts[key] = (context, self._ids(name, ids))  # kept, so that no other object gets its id
        return self._contexts[key][1]

    def _join(self, pair: Pair, whole: list[int] | None) -> Join:
        name, context, sequence = pair
        own = np.empty(0, np.int32) if context is None else self._context_ids(name, context)
        if isinstance(sequence, str) and not checks.text(name, sequence):
            raise ValueError(f"{name} is empty, so there is nothing to score")
        if whole is not None:
            ids = self._ids(name, whole)
            shared = min(len(own), len(ids))
            differs = np.flatnonzero(own[:shared] != ids[:shared])
            start = int(differs[0]) if len(differs) else shared
        else:
            if isinstance(sequence, str):
                (sequence,) = self._model.require_tokenizer().encode([sequence], False)
            if isinstance(context, str) and not context:
                own = own[:0]  # BOS is put first below, unless these ids bring their own
            ids, start = np.concatenate([own, self._ids(name, sequence)]), len(own)

        if start:
            join = Join(own if start == len(own) else own[:start], ids[start:].copy(), own[start:])
        elif context is None:
            join = Join(ids[:1], ids[1:], own)
        else:
            opener = self._model.opening_id(name)
            join = Join(np.array([opener], np.int32), ids[int(ids[:1].tolist() == [opener]) :], own)
        if not len(join.scored):
            advice = (
                '; its first token is only context, unless you give context=""' if context is None and len(ids) else ""
            )
            raise ValueError(f"{name} leaves no token to score{advice}")
        length, name = len(join.context) + len(join.scored), name if context is None else f"{name} with its context"
        self._model.check_length(name, length, "shorten it, or score it in windows")
        self._model.check_pool(name, length, "shorten it")
        return join


def _whole_text(pair: Pair) -> str | None:
    """The text to tokenise as a whole, if both sides are sound text."""
    if not isinstance(pair.sequence, str) or not isinstance(pair.context, str | None):
        return None
    try:
        return checks.text(pair.name, (pair.context or "") + pair.sequence)
    except ValueError:
        return None  # reported, with its side, when the pair is joined
