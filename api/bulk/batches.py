"""Sends rows to the engine, a batch at a time."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from logitrt.api.adapters import PinnedLoRARequest
from logitrt.api.bulk.results import ScoredRow, scores_of
from logitrt.api.bulk.rows import MAX_BATCH_CHARACTERS, Columns, Row, take_batch
from logitrt.api.bulk.settings import Settings
from logitrt.api.bulk.summary import count_scored_bytes
from logitrt.api.engine.handle import EngineHandle
from logitrt.api.inputs.images.limits import MAX_BATCH_IMAGES
from logitrt.api.scoring.options import ScoreOptions
from logitrt.api.scoring.tasks.mixed import MixedResult, Query
from logitrt.api.scoring.windows import checked_windows
from logitrt.build.model.spec import ModelSpec

# The rows of a batch share prefixes in any order, so large batches compute less. But a batch is saved only once all of
# it is done, so a kill loses more. Batches therefore start small, and double for as long as they are quick.
_FIRST_BATCH_ROWS = 32
_MAX_BATCH_ROWS = 4096
_QUICK_SECONDS = 10

_HTML_TOP_LOGPROBS = 5  # the page shows these on hover, unless --top-logprobs gives a number


class _RunningBatch:
    def __init__(self, engine: EngineHandle, settings: Settings, rows: list[Row]) -> None:
        top_logprobs = settings.top_logprobs
        if settings.pictured and not top_logprobs:
            top_logprobs = min(_HTML_TOP_LOGPROBS, engine.model_info.vocab_size)
        self._rows = rows
        self._vocabulary = engine.model_info.vocabulary
        self._num_texts = len(settings.prefixes)
        takes_images = engine.model_info.placeholder is not None
        self._queries = [
            _query_or_error(row, columns, takes_images) for row in rows for columns in settings.columns.for_each_text
        ]
        options = ScoreOptions(
            top_logprobs=top_logprobs,
            entropy=settings.entropy,
            temperature=settings.temperature,
            add_special_tokens=settings.add_special_tokens,
            window=settings.window,
            stride=settings.stride,
        )
        self._job = engine.prepare_mixed(
            self._queries,
            options,
            method=settings.method,
            end=settings.end,
            turns=settings.turns,
            lora_request=settings.lora,
        )
        self._job.start()

    def wait(self) -> list[ScoredRow]:
        outcomes = self._job.result()
        num_bytes = list(map(self._count_bytes, self._queries, outcomes))
        has_conversation = list(map(_has_conversation, self._queries))
        scored_rows = []
        for index, row in enumerate(self._rows):
            own = slice(index * self._num_texts, (index + 1) * self._num_texts)
            scored_rows.append(ScoredRow(row, outcomes[own], sum(num_bytes[own]), any(has_conversation[own])))
        return scored_rows

    def _count_bytes(self, query: Query | ValueError, outcome: MixedResult) -> int:
        if isinstance(query, ValueError) or query.choices is not None:
            return 0
        return sum(
            count_scored_bytes(self._vocabulary, query, score._context_ids[-1], score._scored_ids)
            for score in scores_of(outcome)
        )


def check_model(engine: EngineHandle, settings: Settings, top_logprobs_name: str) -> None:
    """Raises if the settings ask for more than this model has."""
    engine.model_info.check_top_logprobs(top_logprobs_name, settings.top_logprobs)
    checked_windows(engine.model_info, settings.window, settings.stride)
    check_takes_images(engine.model_info.manifest.spec, settings.columns)


def with_pinned_adapter(engine: EngineHandle, settings: Settings) -> Settings:
    """A trainer may write to the adapter's folder while the run goes on."""
    if settings.lora is None or isinstance(settings.lora, PinnedLoRARequest):
        return settings
    return replace(settings, lora=engine.pin_adapter(settings.lora.name, settings.lora.lora_path))


def check_takes_images(spec: ModelSpec, columns: Columns) -> None:
    if columns.image and spec.vision is None:
        raise ValueError(f"the column {columns.image!r} is named as images, but this model reads only text")


def score_block(engine: EngineHandle, settings: Settings, rows: list[Row]) -> Iterator[list[ScoredRow]]:
    """For rows that are saved together. They make one batch, unless that would take too much memory."""
    remaining = iter(rows)
    while next_rows := _take_rows(engine, settings, remaining, len(rows)):
        yield _RunningBatch(engine, settings, next_rows).wait()


def _take_rows(engine: EngineHandle, settings: Settings, rows: Iterator[Row], max_rows: int) -> list[Row]:
    if engine.model_info.placeholder:
        rows = _until_many_images(rows, settings.columns)
    return take_batch(rows, max_rows, _max_characters(settings))


def _until_many_images(rows: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """A path is a few characters, and its image may take tens of megabytes once it is preprocessed."""
    different = set()
    for row in rows:
        yield row
        for each in columns.for_each_text:
            with suppress(ValueError):  # which becomes the row's error when it is scored
                different.update(each.query_with_images(row)[1])
        if len(different) >= MAX_BATCH_IMAGES:
            return


def _max_characters(settings: Settings) -> int:
    """A request holds each token once for every window that it is in."""
    if settings.window and settings.stride:
        return MAX_BATCH_CHARACTERS * settings.stride // settings.window
    return MAX_BATCH_CHARACTERS // 2 if settings.window else MAX_BATCH_CHARACTERS


def score_in_batches(engine: EngineHandle, settings: Settings, rows: Iterator[Row]) -> Iterator[list[ScoredRow]]:
    """In input order. Each batch is queued before the one ahead of it is awaited, so the engine is never idle."""
    max_rows = _FIRST_BATCH_ROWS
    ahead: _RunningBatch | None = None
    started = time.monotonic()
    while next_rows := _take_rows(engine, settings, rows, max_rows):
        queued = _RunningBatch(engine, settings, next_rows)
        if ahead is not None:
            yield ahead.wait()
            now = time.monotonic()
            if now - started < _QUICK_SECONDS:
                max_rows = min(2 * max_rows, _MAX_BATCH_ROWS)
            started = now
        ahead = queued
    if ahead is not None:
        yield ahead.wait()


def _has_conversation(query: Query | ValueError) -> bool:
    return isinstance(query, Query) and isinstance(query.context, dict) and "messages" in query.context


def _query_or_error(row: Row, columns: Columns, takes_images: bool) -> Query | ValueError:
    if row.error:
        return ValueError(row.error)
    try:
        if takes_images:
            return columns.query_with_images(row)[0]
        return columns.query(row.values, row.from_arrow)
    except ValueError as error:
        return error
