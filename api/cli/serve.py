"""`logitrt serve`."""

from typing import Any

import click

from logitrt.api.cli.common import POSITIVE, engine_flags, option, plain_errors
from logitrt.api.engine.loading import llm_arguments
from logitrt.utils.extras import needs_extra


@click.command()
@click.argument("model", envvar="LOGITRT_MODEL")
@option("--host", default="127.0.0.1", show_default=True, metavar="H")
@option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="P", help="0 picks one.")
@option("--api-key", metavar="KEY", help="Required of every request but /health. The variable keeps it out of ps.")
@option("--served-model-name", metavar="NAME", help="Default: MODEL as typed.")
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
@option("--allow-weight-updates", is_flag=True, help="Serve /v1/update_weights. Needs --api-key.")
@engine_flags
@plain_errors
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    served_model_name: str | None,
    max_queue: int,
    shutdown_timeout: float,
    client_timeout: float,
    stall_timeout: float,
    allow_weight_updates: bool,
    **engine_options: Any,
) -> None:
    """Serve MODEL over an OpenAI-compatible HTTP API."""
    with needs_extra("the server", "server"):
        from logitrt.api.server.launch import run_server
        from logitrt.api.server.settings import ServerSettings
    settings = ServerSettings(
        served_model_names=(served_model_name or model,),
        host=host,
        port=port,
        api_key=api_key,
        max_queue=max_queue,
        shutdown_timeout=shutdown_timeout,
        client_timeout=client_timeout,
        stall_timeout=stall_timeout,
        allow_weight_updates=allow_weight_updates,
    )
    run_server(model, settings, **llm_arguments(**engine_options))
