"""Checks the arguments of `score` and `next_token_logprobs`, and turns them into tasks."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from logitrt.api import checks
from logitrt.api.model import Model
from logitrt.api.prompts import as_batch, read_prompts
from logitrt.api.scoring.job import Task
from logitrt.api.scoring.join import Join, Joiner, Pair
from logitrt.api.scoring.score import Score
from logitrt.plugins.arrays import Array
from logitrt.plugins.records import Full, Wants
from logitrt.runtime.messages import Scoring

Sound = TypeVar("Sound")


def sound(results: Sequence[Sound | ValueError]) -> list[Sound]:
    """Raises the first error among them."""
    for result in results:
        if isinstance(result, ValueError):
            raise result
    return [result for result in results if not isinstance(result, ValueError)]


def question(join: Join, wants: Wants, chosen_ids: Array | None = None) -> tuple[Array, Scoring]:
    return join.ids, Scoring(len(join.context), wants, chosen_ids)


def score_task(
    model: Model, name: str, join: Join, wants: Wants, chosen_ids: Array | None = None, entropy: bool = False
) -> Task[Score]:
    if chosen_ids is not None:
        if chosen_ids.ndim == 2 and len(chosen_ids) != len(join.scored):
            raise ValueError(
                f"token_ids has {len(chosen_ids)} positions for {name}, which has {len(join.scored)} to score"
            )
        wants = wants._replace(chosen=chosen_ids.shape[-1])
    return Task(name, [question(join, wants, chosen_ids)], lambda got: Score(join, got[0], model.vocabulary, entropy))


def checked_wants(model: Model, top_logprobs: Any = 0, full: Any = False, temperature: Any = 1.0) -> Wants:
    top = checks.optional_integer("top_logprobs", top_logprobs, 0) or 0
    model.check_alternatives("top_logprobs", top)
    if not np.float32(checks.number("temperature", temperature, 0)) > 0:
        raise ValueError(f"temperature must be above 0, not {temperature!r}")
    return Wants(top, full=Full.LOGPROBS if checks.flag("full", full) else Full.NONE, temperature=float(temperature))


def _chosen(model: Model, given: Any, *, per_position: bool) -> Array:
    """[n], or [positions, n]."""
    rows, flat = as_batch("token_ids", given)
    if not flat and rows and not per_position:
        raise ValueError("token_ids must be one flat list of ids")
    checked = [checks.token_ids("token_ids", row, model.vocab_size) for row in rows]
    widths = {len(row) for row in checked}
    if len(widths) != 1 or not 0 < min(widths) <= model.vocab_size:
        raise ValueError(f"token_ids needs from 1 to {model.vocab_size:,} ids, and as many at every position")
    return checked[0] if flat else np.stack(checked)


def _chosen_for_each(model: Model, token_ids: Any, count: int, single: bool) -> Sequence[Array | None]:
    if token_ids is None:
        return [None] * count
    entries, flat = as_batch("token_ids", token_ids)
    if flat or not entries:
        return [_chosen(model, entries[0] if flat else [], per_position=False)] * count
    if single and as_batch("token_ids", entries[0])[1]:
        entries = [entries]  # one sequence's own [positions, n]
    if len(entries) != count:
        raise ValueError(
            f"token_ids must be one list of ids, or an array [positions, n] for each of the {count} sequences"
        )
    return [_chosen(model, entry, per_position=True) for entry in entries]


def score_tasks(
    model: Model,
    sequences: Any,
    context: Any = None,
    top_logprobs: Any = 0,
    token_ids: Any = None,
    entropy: Any = False,
    full: Any = False,
    temperature: Any = 1.0,
    add_special_tokens: Any = True,
) -> tuple[list[Task[Score]], bool]:
    """The tasks, and whether there was just one sequence, outside any list."""
    wants, entropy = checked_wants(model, top_logprobs, full, temperature), checks.flag("entropy", entropy)
    items, single = as_batch("sequences", sequences)
    contexts, shared = ([None], True) if context is None else as_batch("context", context)
    if shared or not contexts:
        contexts = (contexts or [[]]) * len(items)
    elif len(contexts) != len(items):
        raise ValueError(f"there are {len(items)} sequences but {len(contexts)} contexts; give one, or one each")
    chosen = _chosen_for_each(model, token_ids, len(items), single)
    pairs = [Pair(f"sequence {index}", *sides) for index, sides in enumerate(zip(contexts, items, strict=True))]
    joins = sound(Joiner(model, add_special_tokens).join_all(pairs))
    return [
        score_task(model, pair.name, join, wants, ids, entropy)
        for pair, join, ids in zip(pairs, joins, chosen, strict=True)
    ], single


def next_token_tasks(
    model: Model, items: list[Any], token_ids: Any, temperature: Any, add_special_tokens: Any
) -> tuple[list[Task[Array]], int]:
    """The tasks, and the width of their rows."""
    chosen = None if token_ids is None else _chosen(model, token_ids, per_position=False)
    wants = checked_wants(model, 0, chosen is None, temperature)._replace(chosen=0 if chosen is None else len(chosen))
    field, special = "full" if chosen is None else "chosen", checks.flag("add_special_tokens", add_special_tokens)
    tasks = []
    for index, prompt in enumerate(read_prompts(model, items, [special] * len(items))):
        name = f"prompt {index}"
        model.check_length(name, len(prompt.ids), "shorten it")
        model.check_pool(name, len(prompt.ids), "shorten it")
        # Any token will do as the target: a last token is scored, but never computed.
        asked = (np.append(prompt.ids, np.int32(0)), Scoring(len(prompt.ids), wants, chosen))
        tasks.append(Task(name, [asked], lambda got: got[0][field][0]))
    return tasks, wants.chosen or model.vocab_size
