"""Scores a folder with `--ray`. Importing this needs the `ray` extra.

Only this process touches the files. It sends the rows to the cluster, saves each block of results as it comes back, and
at the end joins the results to the inputs.
"""

import itertools
import json
import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitrt.api.adapters import PinnedLoRARequest
from logitrt.api.bulk import cluster
from logitrt.api.bulk.batches import check_takes_images
from logitrt.api.bulk.progress.bar import rows_bar
from logitrt.api.bulk.progress.blocks import COUNTS_KEY, BlockStore
from logitrt.api.bulk.progress.conditions import CHAT_TEMPLATE, chat_conditions, model_conditions
from logitrt.api.bulk.progress.note import run_identity
from logitrt.api.bulk.progress.recount import recount, recount_row, saved_results
from logitrt.api.bulk.progress.released import check_released_run, released_settings
from logitrt.api.bulk.rows import Row, beside
from logitrt.api.bulk.run_folder import FolderInput, FolderPlan, plan_folder
from logitrt.api.bulk.settings import Files, Settings
from logitrt.api.bulk.summary import Counts
from logitrt.api.bulk.writers.parquet import ParquetWriter
from logitrt.api.bulk.writers.select import warn_of_two_contexts
from logitrt.api.engine.loading import read_model
from logitrt.api.inputs.model_info import model_fingerprint
from logitrt.api.inputs.tokenizer import Tokenizer
from logitrt.build.adapters.load import read_adapter
from logitrt.build.engine.manifest import Manifest
from logitrt.build.options import check_backend_and_dtype
from logitrt.utils.files import digest

logger = logging.getLogger("logitrt")


def score_on_ray(
    folders: Files, settings: Settings, model: str, llm_options: dict[str, Any], num_workers: int | None
) -> Counts:
    plan = plan_folder(folders, settings)
    with plan.owning_output():
        # The model is read here too, so that a bad one or another one is refused before the cluster starts.
        manifest, tokenizer = read_model(model, revision=llm_options["revision"], tokenizer=llm_options["tokenizer"])
        check_takes_images(manifest.spec, settings.columns)
        if lora := settings.lora:  # the workers get its weights, and need not see its folder
            adapter = read_adapter(manifest, lora.lora_path, max_rank=llm_options["max_lora_rank"])
            settings = replace(settings, lora=PinnedLoRARequest(lora.name, lora.adapter_id, lora.path, adapter=adapter))
        store = _open_store(plan, folders, settings, manifest, tokenizer, llm_options)
        if store.note.released_columns:
            settings = released_settings(settings, plan.input_names)
        else:
            warn_of_two_contexts(settings.columns, plan.input_names)
        if store.note.is_released and (done := store.done_mask() | bool(store.complete_outputs)).any():
            done_rows = itertools.compress(_all_rows(plan.inputs), done)
            check_released_run(store.note, done_rows, tokenizer, manifest.spec.vocab_size, settings, folders.quoting)
        if store.final_counts is not None:
            logger.info("%s is already complete", plan.output_folder)
            if not store.lacks_totals:
                return store.final_counts
            results = (result for each in plan.inputs for result in saved_results(each.output, "parquet"))
            return recount(_all_rows(plan.inputs), results, tokenizer, settings)
        store.mark_unfinished()

        if llm_options["tokenizer"]:
            llm_options = llm_options | {"tokenizer": _absolute_if_local(llm_options["tokenizer"])}
        config = cluster.WorkerConfig(
            _absolute_if_local(model), llm_options, settings, manifest.spec.vision is not None
        )
        with cluster.connected():
            _score_remaining_rows(plan.inputs, store, config, num_workers)
            return _write_outputs(plan, store, settings, tokenizer)


def _open_store(
    plan: FolderPlan,
    folders: Files,
    settings: Settings,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    llm_options: dict[str, Any],
) -> BlockStore:
    hashes = [(each.output.relative_to(plan.output_folder).as_posix(), each.snapshot.hexdigest) for each in plan.inputs]
    identity = run_identity(
        input_hash=digest(hashes),
        model_fingerprint=model_fingerprint(manifest, tokenizer),
        settings=settings,
        file_flags=[folders.input_format, folders.encoding],
    )
    max_seq_len = llm_options["max_seq_len"] or manifest.spec.max_positions
    longest = min(max_seq_len, settings.kv_cache_tokens or max_seq_len)
    if settings.window and settings.window > longest:
        raise ValueError(f"the window has {settings.window:,} tokens, and the limit is {longest:,}; use a shorter one")
    conditions = model_conditions(manifest, tokenizer, settings, max_seq_len) | {"--quoting": folders.quoting}
    outputs = [each.output for each in plan.inputs]
    num_rows = sum(each.survey.num_rows for each in plan.inputs)
    store = BlockStore(plan.output_folder, outputs, num_rows, identity, conditions, overwrite=folders.overwrite)

    # The workers report their back end and dtype with each block. Those that were named can be checked sooner.
    dtype = check_backend_and_dtype(llm_options["backend"], llm_options["dtype"])
    named = {"--backend": llm_options["backend"], "--dtype": dtype}
    store.note.check_conditions({flag: value for flag, value in named.items() if value not in (None, "auto")})
    if store.note.has_condition(CHAT_TEMPLATE):
        store.note.check_conditions(chat_conditions(manifest, tokenizer))
    return store


def _absolute_if_local(name: str) -> str:
    """A path is made absolute, because workers have a working directory of their own. A hub name stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def _all_rows(inputs: list[FolderInput], *, locates_images: bool = False) -> Iterator[Row]:
    for each in inputs:
        with each.open() as reader:
            yield from beside(each.path, reader.rows()) if locates_images else reader.rows()


def _score_remaining_rows(
    inputs: list[FolderInput], store: BlockStore, config: cluster.WorkerConfig, num_workers: int | None
) -> None:
    done = store.done_mask()
    num_done = int(done.sum())
    num_remaining = len(done) - num_done
    if num_remaining == 0:
        return
    all_rows = _all_rows(inputs, locates_images=config.takes_images)
    rows = cluster.keyed_rows(all_rows, config.settings.columns, done, config.takes_images)
    with rows_bar(len(done), num_done) as show_progress:
        for block in cluster.scored_blocks(rows, num_remaining, config, num_workers):
            if len(block):
                store.save(block)
            num_done += len(block)
            show_progress(num_done)


def _write_outputs(plan: FolderPlan, store: BlockStore, settings: Settings, tokenizer: Tokenizer | None) -> Counts:
    plan.check_unchanged()
    store.check_complete()
    counts = Counts()

    def counted_lines() -> Iterator[bytes]:
        nonlocal counts
        rows = _all_rows(plan.inputs) if settings.released_columns else itertools.repeat(Row({}))
        for line, row in zip(cluster.results_in_order(store.paths()), rows, strict=False):
            result = json.loads(line)
            if COUNTS_KEY not in result:
                counts += recount_row(row, result, tokenizer, settings)
            else:
                own = Counts(*result[COUNTS_KEY])
                counts += own if own.sum is not None else replace(own, sum=-math.inf)  # JSON has no infinity
            yield line

    complete = store.complete_outputs
    result_lines = counted_lines()
    for each in plan.inputs:
        if each.output in complete:
            deque(itertools.islice(result_lines, each.survey.num_rows), maxlen=0)
            continue
        each.output.parent.mkdir(parents=True, exist_ok=True)
        with each.open() as reader:
            ParquetWriter(reader, each.survey.names, settings).join(result_lines, each.output)
    plan.check_unchanged()
    store.finish(counts)
    return counts
