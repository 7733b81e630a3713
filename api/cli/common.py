"""What the commands share: the engine's flags, and errors that are one line instead of a traceback."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from logitrt.api.engine.loading import llm_arguments
from logitrt.api.llm import LLM
from logitrt.runtime.config import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS
from logitrt.utils.log import set_up_logging

Command = Callable[..., None]
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
POSITIVE = click.IntRange(min=1)


def plain_errors(command: Command) -> Command:
    """Reports bad input, or a failure that the user can act on, as one line and exit status 1."""

    @wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            set_up_logging()
            command(*arguments, **options)
        except (BrokenPipeError, click.exceptions.Exit, click.Abort):
            raise  # click handles these itself, but they are subclasses of the errors below
        except (ValueError, OSError, MemoryError, RuntimeError) as error:
            one_line = " ".join(str(error).split())
            raise click.ClickException(one_line or type(error).__name__) from None

    return run


def option(name: str, **settings: Any) -> Callable[[Command], Command]:
    """A flag that can also be set by a variable: `--max-queue` by `LOGITRT_MAX_QUEUE`."""
    flag, _, _negation = name.partition("/")
    variable = "LOGITRT_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(name, envvar=variable, show_envvar=True, **settings)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several flags as one decorator. `--help` lists them in this order."""

    def apply(command: Command) -> Command:
        for add_option in reversed(options):
            command = add_option(command)
        return command

    return apply


build_flags = _together(
    option("--backend", default="auto", metavar="B", help="auto, tensorrt, cublas or onnxruntime."),
    option("--dtype", default="auto", metavar="D", help="auto, float16, bfloat16 or float32."),
    option("--max-num-tokens", type=POSITIVE, metavar="N", help="The most tokens computed in one step."),
    option("--revision", metavar="R", help="A branch, tag or commit of a hub model."),
)
engine_flags = _together(
    build_flags,
    option("--tokenizer", metavar="NAME", help="A hub name or folder to take the tokenizer from."),
    option("--max-batch-size", type=POSITIVE, metavar="N", help="The most sequences that run at once."),
    option("--max-seq-len", type=POSITIVE, metavar="N", help="The longest sequence, if less than the model's."),
    option("--kv-cache-tokens", type=POSITIVE, metavar="N", help="The size of the K/V pool, in tokens."),
    option("--free-gpu-memory-fraction", type=float, metavar="F", help="The pool's share of free memory (0.9)."),
    option("--block-reuse/--no-block-reuse", default=True, help="Compute shared prefixes once."),
    option("--cuda-graph/--no-cuda-graph", default=True, help="Run GPU steps as CUDA graphs."),
    option("--deterministic", is_flag=True, help="The same bits in any batch."),
)
served_engine_flags = _together(
    engine_flags,
    option("--enable-lora", is_flag=True, help="Let each request name a LoRA adapter."),
    option(
        "--max-loras",
        type=POSITIVE,
        default=DEFAULT_MAX_LORAS,
        show_default=True,
        metavar="N",
        help="Adapters in one step.",
    ),
    option(
        "--max-lora-rank",
        type=POSITIVE,
        default=DEFAULT_MAX_LORA_RANK,
        show_default=True,
        metavar="N",
        help="Of any adapter.",
    ),
    option("--seed", type=int, metavar="N", help="Seeds the requests that have no seed, each differently."),
)
lora_flag = click.option(
    "--lora", metavar="PATH", help="Run MODEL with this PEFT LoRA adapter: a folder or a hub name."
)


def open_llm(model: str, engine_options: dict[str, Any]) -> LLM:
    return LLM(model, **llm_arguments(**engine_options))
