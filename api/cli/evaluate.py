"""`logitrt lm-eval`."""

import sys

import click


@click.command("lm-eval", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def evaluate(arguments: tuple[str, ...]) -> None:
    """Run lm-eval's own command, with --model logitrt available."""
    try:
        from lm_eval.__main__ import cli_evaluate

        import logitrt.api.lm_eval  # noqa: F401  (importing registers it)
    except ModuleNotFoundError as error:
        raise click.ClickException(f"this needs {error.name}; install logitrt's `lm-eval` extra") from None
    sys.argv = ["lm-eval", *arguments]
    cli_evaluate()
