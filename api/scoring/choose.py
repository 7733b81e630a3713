"""Picks one of several continuations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import numpy as np

from logitrt.api.model import Model
from logitrt.api.prompts import as_batch
from logitrt.api.scoring.job import Task
from logitrt.api.scoring.join import Join, Joiner, Pair
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks import question, sound
from logitrt.plugins.arrays import Array
from logitrt.plugins.records import Wants

METHODS = (
    "token_length_normalized",
    "sum",
    "character_length_normalized",
    "unconditional_likelihood_normalized",
    "greedy_token_selection",
)


@dataclass(eq=False)
class Choice:
    index: int
    choice: Any
    probs: Array  # the softmax of the method's values
    scores: list[Score]

    @property
    def weight_version(self) -> int:
        return self.scores[0].weight_version

    def _repr_html_(self) -> str:
        captions = [f"{prob:.1%}" for prob in self.probs]
        captions[self.index] += f": <b>chose {escape(repr(self.choice))}</b>"
        return "".join(f"{s._repr_html_()}<div>{text}</div>" for s, text in zip(self.scores, captions, strict=True))


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method={method!r} is not supported; choose from {', '.join(METHODS)}")


def choice_task(model: Model, joiner: Joiner, context: Any, choices: Any, method: str, wants: Wants) -> Task[Choice]:
    check_method(method)
    if context is None:
        raise ValueError('choosing needs a context; give "" for none')
    items, single = as_batch("choices", choices)
    if single or not items:
        raise ValueError("choices must be a list of at least one text or list of ids")

    def joined_to(before: Any) -> list[Join]:
        return sound(joiner.join_all([Pair(f"choice {index}", before, item) for index, item in enumerate(items)]))

    joins = joined_to(context)
    alone = joined_to("") if method == "unconditional_likelihood_normalized" else []
    characters = [_characters(model, item) for item in items] if method == "character_length_normalized" else []
    displaced = [Join(join.context, join.displaced, join.displaced[:0]) for join in joins]
    for join in displaced:
        model.check_length("the context", len(join.ids), "shorten it")
        model.check_pool("the context", len(join.ids), "shorten it")
    # Equal token sequences are scored once, so they tie exactly.
    distinct = {_key(join): join for join in (*joins, *alone, *displaced) if len(join.scored)}

    def read(got: list[Array]) -> Choice:
        records = dict(zip(distinct, got, strict=True))
        score = partial(Score, vocabulary=model.vocabulary, entropy=False)
        scores = [score(join, records[_key(join)]) for join in joins]
        logprobs = [each.logprobs.astype(np.float64) for each in scores]
        for own, join in zip(logprobs, displaced, strict=True):
            if len(join.scored):  # so that every choice is measured from the whole context
                own[0] -= score(join, records[_key(join)]).sum
        values = np.array([own.sum() if method == "sum" or characters else own.mean() for own in logprobs])
        if characters:
            values /= characters
        if alone:
            values -= [score(join, records[_key(join)]).mean for join in alone]
        index = _greedy_index(joins, logprobs) if method == "greedy_token_selection" else int(values.argmax())
        weights = np.exp(values - values.max())
        return Choice(index, items[index], weights / weights.sum(), scores)

    return Task("the choice", [question(join, wants) for join in distinct.values()], read)


def _key(join: Join) -> tuple[bytes, bytes]:
    return join.context.tobytes(), join.scored.tobytes()


def _characters(model: Model, choice: Any) -> int:
    if not isinstance(choice, str):
        vocabulary = model.require_tokenizer().vocabulary
        choice = b"".join(vocabulary.bytes_of(int(token)) for token in choice).decode(errors="replace")
    return max(len(choice), 1)


def _greedy_index(joins: Sequence[Join], logprobs: Sequence[Array]) -> int:
    remaining = list(range(len(joins)))
    for at in range(max(map(len, logprobs))):
        values = {i: logprobs[i][at] if at < len(logprobs[i]) else logprobs[i].mean() for i in remaining}
        # Choices with the same tokens so far stay together, even if different batches rounded their values apart.
        paths = {i: (len(joins[i].context), joins[i].scored[: at + 1].tobytes()) for i in remaining}
        best = max(values.values())
        leading = {paths[i] for i in remaining if values[i] == best}
        remaining = [i for i in remaining if paths[i] in leading]
    return remaining[0]
