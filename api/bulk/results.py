"""Scores rows a window at a time, and says what each adds to its row."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from logitrt.api.bulk.rows import Columns, Row
from logitrt.api.model import Model
from logitrt.api.scoring.choose import Choice, choice_task
from logitrt.api.scoring.job import Job, Task
from logitrt.api.scoring.join import Joiner, Pair
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks import checked_wants, score_task

# A window's rows share prefixes in any order, but are saved only together. So windows grow while they are quick.
_FIRST_ROWS, _MOST_ROWS, _MOST_CHARACTERS, _QUICK_SECONDS = 32, 4096, 2**22, 10
_PICTURED_ALTERNATIVES = 5


@dataclass(frozen=True)
class Settings:
    """All that shapes the results."""

    columns: Columns
    method: str
    per_token: bool
    top_logprobs: int
    add_special_tokens: bool
    pictured: bool

    def score_fields(self) -> list[str]:
        fields = ["sum", "mean", "num_tokens", "perplexity", "is_greedy"]
        if self.per_token or self.top_logprobs:
            fields += ["token_ids", "tokens", "logprobs", "ranks"]
        return fields + ["top_token_ids", "top_tokens", "top_logprobs"] * bool(self.top_logprobs)

    def added_fields(self, names: Any) -> list[str]:
        """For rows with these columns."""
        scores, chooses = self.columns.kinds(names)
        choice = ["index", "choice", "probs"] + ["scores"] * bool(self.per_token or self.top_logprobs)
        return [*(self.score_fields() if scores else []), *(choice if chooses else []), "error"]


class Scored(NamedTuple):
    row: Row
    outcome: Score | Choice | Exception

    def added(self, settings: Settings) -> dict[str, Any]:
        outcome = self.outcome
        if isinstance(outcome, Exception):
            return dict.fromkeys(settings.added_fields(self.row.values)) | {"error": str(outcome)}
        if isinstance(outcome, Score):
            return _score_values(outcome, settings)
        added = {"index": outcome.index, "choice": outcome.choice, "probs": outcome.probs.tolist()}
        if settings.per_token or settings.top_logprobs:
            added["scores"] = [_score_values(score, settings) for score in outcome.scores]
        return added

    def html(self, number: int) -> str:
        outcome = self.outcome
        body = f"<div>Error: {escape(str(outcome))}</div>" if isinstance(outcome, Exception) else outcome._repr_html_()
        return f"<section><h4 style='margin-bottom:0'>Row {number}</h4>{body}</section>\n"


def _score_values(score: Score, settings: Settings) -> dict[str, Any]:
    def value(name: str) -> Any:
        if name == "num_tokens":
            return len(score.token_ids)
        if name == "top_tokens":
            return list(map(score.spell, value("top_token_ids")))
        field = getattr(score, name)
        return field.tolist() if hasattr(field, "tolist") else field

    return {name: value(name) for name in settings.score_fields()}


class _Window:
    def __init__(self, model: Model, settings: Settings, rows: list[Row]) -> None:
        top = settings.top_logprobs or min(_PICTURED_ALTERNATIVES, model.vocab_size) * settings.pictured
        wants, joiner = checked_wants(model, top), Joiner(model, settings.add_special_tokens)
        self.rows = rows
        self._outcomes: dict[int, Any] = {}
        tasks: dict[int, Task[Any]] = {}
        pairs = {}
        for index, row in enumerate(rows):
            try:
                if row.error:
                    raise ValueError(row.error)
                context, text, choices = settings.columns.question(row.values)
                if choices is None:
                    pairs[index] = Pair("the text", context, text)
                else:
                    tasks[index] = choice_task(model, joiner, context, choices, settings.method, wants)
            except ValueError as error:
                self._outcomes[index] = error.with_traceback(None)
        for index, join in zip(pairs, joiner.join_all(list(pairs.values())), strict=True):
            if isinstance(join, ValueError):
                self._outcomes[index] = join
            else:
                tasks[index] = score_task(model, "the text", join, wants)
        self._indices, self._job = list(tasks), Job(model, list(tasks.values()))

    def finish(self) -> list[Scored]:
        self._job.wait()
        # A NaN belongs to its row. Any other failure says nothing about the row, which a later run should try again.
        self._job.raise_unless_rows_are_to_blame()
        self._outcomes.update(zip(self._indices, self._job.outcomes(), strict=True))
        return [Scored(row, self._outcomes[index]) for index, row in enumerate(self.rows)]


def _take(rows: Iterator[Row], most: int) -> list[Row]:
    taken, characters = [], 0
    for row in rows:
        taken.append(row)
        characters += sum(len(v) if isinstance(v, str | bytes) else len(str(v)) for v in row.values.values())
        if len(taken) == most or characters > _MOST_CHARACTERS:
            break
    return taken


def score_together(model: Model, settings: Settings, rows: list[Row]) -> list[Scored]:
    return _Window(model, settings, rows).finish()


def score_rows(model: Model, settings: Settings, rows: Iterator[Row]) -> Iterator[list[Scored]]:
    """In input order. The next window is queued before this one is awaited, so the engine never waits for the file."""
    most, running, started = _FIRST_ROWS, None, time.monotonic()
    while True:
        taken = _take(rows, most)
        queued = _Window(model, settings, taken) if taken else None
        if running:
            yield running.finish()
            seconds, started = time.monotonic() - started, time.monotonic()
            most = min(2 * most, _MOST_ROWS) if seconds < _QUICK_SECONDS else most
        if (running := queued) is None:
            return
