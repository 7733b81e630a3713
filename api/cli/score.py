"""`logitrt score`."""

import logging
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import click

from logitrt.api.adapters import arguments_for_adapter
from logitrt.api.bulk.batches import check_model
from logitrt.api.bulk.readers.detect import INPUT_FORMATS
from logitrt.api.bulk.rows import Columns
from logitrt.api.bulk.run_file import check_summary_path, score_file
from logitrt.api.bulk.run_folder import score_folder
from logitrt.api.bulk.settings import QUOTINGS, Files, Settings
from logitrt.api.bulk.summary import Counts, write_summary
from logitrt.api.bulk.writers.select import OUTPUT_FORMATS
from logitrt.api.cli.common import POSITIVE, engine_flags, lora_flag, open_llm, plain_errors
from logitrt.api.engine.handle import EngineHandle
from logitrt.api.engine.loading import llm_arguments
from logitrt.api.lora import request_for
from logitrt.api.scoring.chat import TURNS
from logitrt.api.scoring.choose import METHODS
from logitrt.utils.extras import needs_extra

logger = logging.getLogger("logitrt")

BAD_ROWS_STATUS = 3


@click.command()
@click.argument("model")
@click.argument("source", metavar="INPUT")
@click.option("-o", "--output", metavar="OUTPUT", help="A .jsonl, .csv or .parquet file, or a folder.")
@click.option("--per-token", is_flag=True, help="Add each token with its logprob and rank.")
@click.option("--top-logprobs", type=click.IntRange(min=0), default=0, metavar="K", help="And its top K alternatives.")
@click.option("--context-ids", is_flag=True, help="And the ids of the context.")
@click.option("--entropy", is_flag=True, help="Add the entropy at each token, and its mean.")
@click.option("--temperature", type=float, default=1.0, metavar="T", help="Divide the logits by T.")
@click.option("--window", type=int, metavar="N", help="Score texts of any length, in windows of N tokens.")
@click.option("--stride", type=int, metavar="N", help="The tokens that each later window scores. Default: half.")
@click.option("--summary", type=Path, metavar="FILE", help="Write the totals, perplexity and bits per byte as JSON.")
@click.option("--result-prefix", default="", metavar="TEXT", help="Put this before the name of each result.")
@click.option("--html", type=Path, metavar="FILE", help="Also write the text, shaded by surprise.")
@click.option("--method", type=click.Choice(METHODS), default=METHODS[0], help="How choices are compared.")
@click.option("--end", metavar="TEXT", help="Scored after every choice, so that 1 is not credited with 10.")
@click.option("--turns", type=click.Choice(TURNS), default=TURNS[0], help="Which assistant messages are scored.")
@click.option("--text-column", multiple=True, metavar="NAME", help="Default: text. Repeat it to score several.")
@click.option("--context-column", metavar="NAME", help="Default: context.")
@click.option("--choices-column", metavar="NAME", help="Default: choices.")
@click.option("--messages-column", metavar="NAME", help="Default: messages.")
@click.option("--no-messages", is_flag=True, help="Pass a messages column through, unread.")
@click.option("--image-column", metavar="NAME", help="Default: image or images, if the model takes them.")
@click.option("--no-images", is_flag=True, help="Pass an image column through, unread.")
@click.option("--input-format", type=click.Choice(INPUT_FORMATS), help="Default: from the name, else the contents.")
@click.option("--output-format", type=click.Choice(OUTPUT_FORMATS), help="Default: from the name, else JSONL.")
@click.option("--encoding", metavar="NAME", help="Of the input. UTF-8, UTF-16 and UTF-32 are recognised.")
@click.option(
    "--quoting", type=click.Choice(QUOTINGS), default="auto", help="Whether quotes enclose CSV and TSV cells."
)
@click.option("--special-tokens/--no-special-tokens", default=True, help="Let the tokenizer add BOS.")
@click.option("--overwrite", is_flag=True, help="Start again, instead of resuming or refusing.")
@click.option("--ray", is_flag=True, help="Score a folder on a Ray cluster, or on a new local one.")
@click.option("--workers", type=POSITIVE, metavar="N", help="With --ray. Default: one for each GPU, else each machine.")
@lora_flag
@engine_flags
@plain_errors
def score(
    model: str,
    source: str,
    output: str | None,
    per_token: bool,
    top_logprobs: int,
    context_ids: bool,
    entropy: bool,
    temperature: float,
    window: int | None,
    stride: int | None,
    summary: Path | None,
    result_prefix: str,
    html: Path | None,
    method: str,
    end: str | None,
    turns: str,
    text_column: tuple[str, ...],
    context_column: str | None,
    choices_column: str | None,
    messages_column: str | None,
    no_messages: bool,
    image_column: str | None,
    no_images: bool,
    input_format: str | None,
    output_format: str | None,
    encoding: str | None,
    quoting: str,
    special_tokens: bool,
    overwrite: bool,
    ray: bool,
    workers: int | None,
    lora: str | None,
    **engine_options: Any,
) -> None:
    """Score each row of INPUT (JSONL, CSV, TSV, Parquet, plain lines or a document; - is standard input) with MODEL.

    A folder of such files is scored into a folder of Parquet files. Without -o, rows go to standard output.

    A row has a text and an optional context, a context and choices, or messages. With -o, a run that was killed
    resumes when started again. A bad row gets an error value, and the exit status is then 3.
    """
    if workers and not ray:
        raise ValueError("--workers needs --ray")
    if no_messages and messages_column:
        raise ValueError("--no-messages cannot go with --messages-column")
    if no_images and image_column:
        raise ValueError("--no-images cannot go with --image-column")
    columns = Columns.from_flags(
        text_column,
        context_column,
        choices_column,
        messages="" if no_messages else messages_column,
        image="" if no_images else image_column,
    )
    files = Files(
        input=_path_or_stream(source),
        output=_path_or_stream(output),
        html=html,
        input_format=input_format,
        output_format=output_format,
        encoding=encoding,
        overwrite=overwrite,
        quoting=quoting,
        summary=summary,
    )
    check_summary_path(files)
    settings = Settings(
        columns=columns,
        method=method,
        per_token=per_token,
        top_logprobs=top_logprobs,
        add_special_tokens=special_tokens,
        pictured=html is not None,
        deterministic=engine_options["deterministic"],
        kv_cache_tokens=engine_options["kv_cache_tokens"],
        turns=turns,
        end=end,
        window=window,
        stride=stride,
        entropy=entropy,
        temperature=temperature,
        context_ids=context_ids,
        result_prefix=result_prefix,
        lora=request_for(lora),
    )
    engine_options |= arguments_for_adapter(lora)
    if ray:
        with needs_extra("--ray", "ray"):
            from logitrt.api.bulk.run_ray import score_on_ray
        counts = score_on_ray(files, settings, model, llm_arguments(**engine_options), workers)
    else:
        counts = _score_in_this_process(files, settings, model, engine_options)

    if summary:
        write_summary(summary, counts)
    if counts.warning:
        logger.warning("%s, with --end", counts.warning)
    if counts.errors:
        click.echo(f"{counts.errors:,} of {counts.rows:,} rows could not be scored; each has an error value", err=True)
    click.echo(counts.summary_line(), err=True)
    if counts.errors:
        sys.exit(BAD_ROWS_STATUS)


def _path_or_stream(name: str | None) -> Path | None:
    """None stands for standard input or output."""
    if name is None or name == "-":
        return None
    return Path(name)


def _score_in_this_process(files: Files, settings: Settings, model: str, engine_options: dict[str, Any]) -> Counts:
    with ExitStack() as stack:

        @cache  # a folder's files share one engine
        def open_engine() -> EngineHandle:
            engine = stack.enter_context(open_llm(model, engine_options)).engine
            check_model(engine, settings, "--top-logprobs")
            return engine

        if files.input and files.input.is_dir():
            return score_folder(files, settings, open_engine)
        return score_file(files, settings, open_engine)
