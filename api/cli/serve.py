"""`logitrt serve`."""

from dataclasses import fields
from typing import Any

import click

from logitrt.api.cli import serve_values
from logitrt.api.cli.common import POSITIVE, option, plain_errors, served_engine_flags
from logitrt.api.cli.serve_flags import ServeCommand
from logitrt.api.compat.model_defaults import read_chat_template
from logitrt.api.engine.loading import llm_arguments
from logitrt.api.generation.harmony.channels import PARSER_NAME
from logitrt.api.generation.reasoning import PARSERS
from logitrt.utils.extras import needs_extra


@click.command(cls=ServeCommand)
@click.argument("model", envvar="LOGITRT_MODEL")
@option("--host", default="127.0.0.1", show_default=True, metavar="H")
@option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="P", help="0 picks one.")
@option("--api-key", metavar="KEY", help="Required of every request but /health. The variable keeps it out of ps.")
@option("--served-model-name", metavar="NAME", help="Default: MODEL as typed.")
@option("--served-model-alias", multiple=True, metavar="NAME", help="Another name that requests may use.")
@option("--max-queue", type=POSITIVE, default=16384, show_default=True, metavar="N", help="Sequences in progress.")
@option(
    "--shutdown-timeout",
    type=click.FloatRange(0, 86400),
    default=30,
    show_default=True,
    metavar="S",
    help="How long running requests get after SIGTERM.",
)
@option(
    "--client-timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=60,
    show_default=True,
    metavar="S",
    help="How long a client may leave its answer unread, or take to send a MiB.",
)
@option(
    "--stall-timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=600,
    show_default=True,
    metavar="S",
    help="/health fails when the engine has work but has made no progress for this long.",
)
@option("--allow-weight-updates", is_flag=True, help="Serve the routes that change weights or state. Needs --api-key.")
@option("--lora-modules", multiple=True, metavar="NAME=PATH", help="Adapters to load at the start.")
@option(
    "--logprobs-mode",
    type=click.Choice(["raw", "processed", "raw_logprobs", "processed_logprobs"]),
    default="raw",
    show_default=True,
    help="The default of each request. With processed, temperature also applies to prompt_logprobs.",
)
@option("--max-logprobs", type=click.IntRange(min=-1), default=-1, metavar="N", help="Lowers the limit of 1,024.")
@option("--return-tokens-as-token-ids/--no-return-tokens-as-token-ids", help="The default of each request.")
@option("--enable-tokenizer-info-endpoint/--no-enable-tokenizer-info-endpoint", help="Serve /tokenizer_info.")
@option(
    "--reasoning-parser",
    type=click.Choice(sorted([*PARSERS, PARSER_NAME])),
    help="Return reasoning apart from a chat's content.",
)
@option("--chat-template", metavar="FILE", help="A Jinja file, or the template itself, in place of the model's.")
@option("--default-chat-template-kwargs", metavar="JSON", help="The template's variables, unless a request sets them.")
@option(
    "--generation-config",
    default="none",
    show_default=True,
    metavar="FOLDER",
    help="Take sampling defaults from the generation_config.json there. auto is the model's; vllm means none.",
)
@option("--override-generation-config", metavar="JSON", help="Sampling defaults that go before those.")
@served_engine_flags
@plain_errors
def serve(
    model: str,
    served_model_name: str | None,
    served_model_alias: tuple[str, ...],
    lora_modules: tuple[str, ...],
    logprobs_mode: str,
    max_logprobs: int,
    chat_template: str | None,
    default_chat_template_kwargs: str | None,
    generation_config: str,
    override_generation_config: str | None,
    **flags: Any,
) -> None:
    """Serve MODEL over an OpenAI-compatible HTTP API.

    The common flags of `vllm serve` and `trtllm-serve` work too, and any flag may be spelled with underscores.
    """
    with needs_extra("the server", "server"):
        from logitrt.api.server.launch import run_server
        from logitrt.api.server.limits import MAX_TOP_LOGPROBS
        from logitrt.api.server.settings import ServerSettings
    if lora_modules and not flags["enable_lora"]:
        raise ValueError("--lora-modules needs --enable-lora")
    settings = ServerSettings(
        served_model_names=tuple(dict.fromkeys([served_model_name or model, *served_model_alias])),
        lora_modules=serve_values.lora_modules(lora_modules),
        logprobs_mode="processed" if logprobs_mode.startswith("processed") else "raw",
        max_logprobs=MAX_TOP_LOGPROBS if max_logprobs == -1 else max_logprobs,
        chat_template=read_chat_template("--chat-template", chat_template),
        template_kwargs=serve_values.json_object("--default-chat-template-kwargs", default_chat_template_kwargs),
        sampling_defaults=serve_values.sampling_defaults(
            generation_config, override_generation_config, model, flags["revision"]
        ),
        **{field.name: flags.pop(field.name) for field in fields(ServerSettings) if field.name in flags},
    )
    run_server(model, settings, **llm_arguments(**flags))
