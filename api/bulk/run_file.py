"""Scores one file. The input and the outputs are checked before the model is loaded."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from logitrt.api.bulk.batches import score_in_batches, with_pinned_adapter
from logitrt.api.bulk.progress.bar import rows_bar
from logitrt.api.bulk.progress.conditions import (
    CHAT_TEMPLATE,
    PoolUse,
    batch_conditions,
    chat_conditions,
    engine_conditions,
)
from logitrt.api.bulk.progress.journal import Journal
from logitrt.api.bulk.progress.note import ProgressNote, run_identity
from logitrt.api.bulk.progress.ownership import hidden_beside, is_taken, owning
from logitrt.api.bulk.progress.recount import recount, saved_results
from logitrt.api.bulk.progress.released import check_released_run, released_settings
from logitrt.api.bulk.readers.base import Reader
from logitrt.api.bulk.readers.detect import check_quoting, open_reader
from logitrt.api.bulk.readers.streams import open_input
from logitrt.api.bulk.results import count
from logitrt.api.bulk.rows import Row, beside
from logitrt.api.bulk.settings import Files, Settings
from logitrt.api.bulk.snapshot import Snapshot
from logitrt.api.bulk.summary import Counts, is_summary
from logitrt.api.bulk.writers.base import Writer
from logitrt.api.bulk.writers.html import HtmlWriter, is_our_page
from logitrt.api.bulk.writers.select import choose_output_format, make_writer, writer_for
from logitrt.api.bulk.writers.sink import HTML, ROWS, Sink, StreamSink
from logitrt.api.engine.handle import EngineHandle
from logitrt.utils.files import utf8

logger = logging.getLogger("logitrt")

OpenEngine = Callable[[], EngineHandle]


def score_file(files: Files, settings: Settings, open_engine: OpenEngine, snapshot: Snapshot | None = None) -> Counts:
    """A file of a folder comes with the `snapshot` that was taken when the folder was checked."""
    _check_paths(files)
    if files.output is None:
        return _score_to_stdout(files, settings, open_engine)
    return _score_to_file(files, files.output, settings, open_engine, snapshot)


def _check_paths(files: Files) -> None:
    paths = [path for path in (files.input, files.output, files.html) if path]
    for one, other in itertools.combinations(paths, 2):
        if one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other)):
            raise ValueError("the input, the output and the HTML file must be different files")
    for path in filter(None, (files.output, files.html)):
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"cannot write {path}: it must be a plain file, in a folder that exists")


def check_summary_path(files: Files) -> None:
    """For a run over a file or a folder."""
    if files.summary is None:
        return
    path = files.summary.resolve()
    others = [other.resolve() for other in (files.input, files.output, files.html) if other]
    if path in others or (files.input and path.is_relative_to(files.input.resolve())):
        raise ValueError("the summary must be a file of its own, outside the input")
    is_among_outputs = files.input and files.input.is_dir() and path.parent in others  # that folder may not exist yet
    if is_among_outputs and path.suffix == ".parquet":
        raise ValueError("the summary is JSON, and cannot be among the outputs under the name of one")
    if not (path.parent.is_dir() or is_among_outputs) or (path.exists() and not path.is_file()):
        raise ValueError(f"cannot write {files.summary}: it must be a plain file, in a folder that exists")
    if is_taken(path) and not files.overwrite and not is_summary(path):
        raise ValueError(f"{files.summary} already exists; name another file, or add --overwrite")


def _take_snapshot(stream: BinaryIO, files: Files) -> Snapshot:
    return Snapshot(stream, files.input if files.input and files.input.is_file() else None)


def _check_page(files: Files) -> None:
    if files.html and files.html.exists() and not files.overwrite and not is_our_page(files.html):
        raise ValueError(f"{files.html} already exists; name another file, or add --overwrite")


def _warn_of_unused_flags(settings: Settings, first_names: list[str]) -> None:
    """Later rows of a pipe may have other columns."""
    try:
        settings.check_used(first_names)
    except ValueError as error:
        logger.warning("in the first rows, %s", error)


def _score_to_stdout(files: Files, settings: Settings, open_engine: OpenEngine) -> Counts:
    output_format = choose_output_format(files)
    if output_format == "parquet":
        raise ValueError("Parquet needs a file; name one with -o")
    # JSONL has no header to name every column, so rows from a pipe can be scored as they arrive.
    is_piped = files.input is None or not files.input.is_file()
    single_pass = is_piped and output_format == "jsonl"

    with ExitStack() as stack:
        stream = stack.enter_context(open_input(files.input, single_pass=single_pass))
        snapshot = None if single_pass else _take_snapshot(stream, files)
        reader = open_reader(snapshot.checked(stream) if snapshot else stream, files, settings.columns)
        check_quoting(files, [reader.input_format])
        names, num_rows = (reader.names, None) if single_pass else reader.survey()
        if num_rows:
            settings.check_used(names)
        elif single_pass:
            _warn_of_unused_flags(settings, names)
        writers = {ROWS: make_writer(output_format, reader, names, settings)}
        _check_page(files)
        if files.html:
            stack.enter_context(owning(files.html))
        # A single pass knows what it had to assume only at its end.
        if single_pass:
            stack.callback(reader.log_warnings)
        else:
            reader.log_warnings()

        engine = open_engine()
        settings = with_pinned_adapter(engine, settings)
        _check_page(files)  # loading may have taken minutes
        streams = {ROWS: sys.stdout.buffer}
        if files.html:
            writers[HTML] = HtmlWriter(settings.columns)
            streams[HTML] = stack.enter_context(files.html.open("wb"))
        sink = StreamSink(streams)
        _score_remaining_rows(engine, settings, _rows(engine, reader, files), writers, sink, num_rows, snapshot)
        return sink.counts


def _score_to_file(
    files: Files, output: Path, settings: Settings, open_engine: OpenEngine, folder_snapshot: Snapshot | None
) -> Counts:
    output_format = choose_output_format(files)
    with ExitStack() as stack:
        stream = stack.enter_context(open_input(files.input))
        snapshot = folder_snapshot or _take_snapshot(stream, files)
        reader = open_reader(snapshot.checked(stream), files, settings.columns)
        if folder_snapshot is None:
            check_quoting(files, [reader.input_format])
        names, num_rows = reader.survey()
        if folder_snapshot is None:
            reader.log_warnings()
            if num_rows:
                settings.check_used(names)
        writers = {ROWS: make_writer(output_format, reader, names, settings)}
        paths = {ROWS: writers[ROWS].append_path(output)}
        if files.html:
            writers[HTML] = HtmlWriter(settings.columns)
            paths[HTML] = files.html
        for path in filter(None, (output, files.html)):
            stack.enter_context(owning(path))

        engine = open_engine()
        settings = with_pinned_adapter(engine, settings)
        identity = run_identity(
            input_hash=snapshot.hexdigest,
            model_fingerprint=engine.model_info.fingerprint,
            settings=settings,
            file_flags=[output_format, reader.input_format, files.encoding],
        )
        quoting = files.quoting if reader.input_format in ("csv", "tsv") else "auto"
        conditions = engine_conditions(engine, settings) | {"--quoting": quoting}
        note = ProgressNote(hidden_beside(output, "progress"), output, identity, conditions)
        snapshot.check()
        journal = Journal(note, paths, num_rows, overwrite=files.overwrite)
        if note.is_released and not journal.finished and writers[ROWS].count_rows(paths[ROWS]) != journal.counts.rows:
            raise note.damaged()  # which no checksum showed, since the release wrote none
        info = engine.model_info
        if note.has_condition(CHAT_TEMPLATE):
            note.check_conditions(chat_conditions(info.manifest, info.tokenizer))
        if note.released_columns:
            settings = released_settings(settings, names)
            writers[ROWS] = writer_for(output_format, reader, names, settings)
        if note.is_released and journal.counts.rows:
            done_rows = itertools.islice(reader.rows(), journal.counts.rows)
            check_released_run(note, done_rows, info.tokenizer, info.vocab_size, settings, quoting)
        if journal.lacks_totals:
            is_waiting = output_format == "parquet" and not journal.finished
            results = saved_results(paths[ROWS], "jsonl") if is_waiting else saved_results(output, output_format)
            journal.counts = recount(reader.rows(), results, info.tokenizer, settings)
        if journal.finished:
            logger.info("%s is already complete", output)
            return journal.counts
        if journal.counts.rows:
            logger.info("resuming after row %d", journal.counts.rows)

        _score_remaining_rows(engine, settings, _rows(engine, reader, files), writers, journal, num_rows, snapshot)
        journal.check_complete()
        writers[ROWS].finish(output)
        snapshot.check()
        journal.finish()
        return journal.counts


def _rows(engine: EngineHandle, reader: Reader, files: Files) -> Iterator[Row]:
    return beside(files.input, reader.rows()) if engine.model_info.placeholder else reader.rows()


def _score_remaining_rows(
    engine: EngineHandle,
    settings: Settings,
    rows: Iterator[Row],
    writers: Mapping[str, Writer],
    sink: Sink,
    num_rows: int | None,
    snapshot: Snapshot | None,
) -> None:
    if sink.is_empty:
        headers = {key: utf8(writer.header()) for key, writer in writers.items()}
        sink.append(headers, Counts(), PoolUse())

    remaining = itertools.islice(rows, sink.counts.rows, None)
    with rows_bar(num_rows, sink.counts.rows) as show_progress:
        for batch in score_in_batches(engine, settings, remaining):
            chunks = {key: utf8(writer.encode(batch, sink.counts.rows)) for key, writer in writers.items()}
            sink.add_conditions(batch_conditions(engine, batch))
            sink.append(chunks, count(batch), PoolUse.of_batch(engine, batch))
            show_progress(sink.counts.rows)
            if snapshot:
                snapshot.check()
