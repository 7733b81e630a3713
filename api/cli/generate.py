"""`logitrt generate`."""

import json
import unicodedata
from typing import Any

import click

from logitrt.api.cli.common import engine_flags, open_llm, plain_errors
from logitrt.api.outputs import CompletionOutput, RequestOutput
from logitrt.api.params import SamplingParams


@click.command()
@click.argument("model")
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@click.option("--max-tokens", type=click.IntRange(min=0), default=32, show_default=True, metavar="N")
@click.option("--logprobs", type=click.IntRange(min=0), metavar="K", help="Show each token's logprob and the top K.")
@click.option("--temperature", type=float, metavar="T", help="Greedy unless this, --top-k or --top-p is given.")
@click.option("--top-k", type=int, metavar="K")
@click.option("--top-p", type=float, metavar="P")
@click.option("--seed", type=int, metavar="N")
@click.option("--stop", multiple=True, metavar="TEXT", help="Stop at this text. May be repeated.")
@click.option("--chat", is_flag=True, help="Send each prompt as a user message, through the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each prompt.")
@engine_flags
@plain_errors
def generate(model: str, prompts: tuple[str, ...], chat: bool, as_json: bool, **options: Any) -> None:
    """Continue each PROMPT with MODEL: a hub name, a checkpoint folder or an engine folder."""
    names = ("max_tokens", "logprobs", "temperature", "top_k", "top_p", "seed", "stop")
    params = SamplingParams(**{name: options.pop(name) for name in names})
    with open_llm(model, options) as llm:
        if chat:
            results = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params)
        else:
            results = llm.generate(list(prompts), params)
    for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        output = result.outputs[0]
        if as_json:
            click.echo(json.dumps(_as_json(result), allow_nan=False))
            continue
        click.echo("\n" * (index > 0) + ("" if chat else click.style(prompt, dim=True)) + output.text)
        if output.logprobs:
            click.echo("\n" + _table(output, params.logprobs or 0))


def _as_json(result: RequestOutput) -> dict[str, Any]:
    output = result.outputs[0]
    fields = {name: getattr(result, name) for name in ("prompt", "prompt_token_ids")}
    fields |= {name: getattr(output, name) for name in ("text", "token_ids", "finish_reason", "stop_reason")}
    if output.logprobs is not None:
        fields["cumulative_logprob"] = output.cumulative_logprob
        fields["token_logprobs"] = [
            at[token].logprob for token, at in zip(output.token_ids, output.logprobs, strict=True)
        ]
        fields["logprobs"] = [
            [{"token_id": t, "token": e.decoded_token, "logprob": e.logprob, "rank": e.rank} for t, e in at.items()]
            for at in output.logprobs
        ]
    return fields


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _table(output: CompletionOutput, top: int) -> str:
    """Tokens are quoted, so that spaces and line breaks show."""
    rows = [["token", "logprob", "rank", *(cell for rank in range(top) for cell in (f"top {rank + 1}", ""))]]
    for token, position in zip(output.token_ids, output.logprobs or [], strict=True):
        own = position[token]
        rows.append([repr(own.decoded_token), f"{own.logprob:.4f}", str(own.rank)])
        for entry in list(position.values())[:top]:
            rows[-1] += [repr(entry.decoded_token), f"{entry.logprob:.3f}"]
    widths = [max(_width(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]

    def pad(column: int, cell: str) -> str:
        space = " " * (widths[column] - _width(cell))
        is_token = column == 0 or (column > 2 and column % 2)
        return "   " * (column > 0) + cell + space if is_token else " " * (1 + (column < 3)) + space + cell

    return "\n".join("".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in rows)
