"""`logitrt generate`."""

import json
from typing import Any

import click
from tabulate import tabulate

from logitrt.api.adapters import arguments_for_adapter
from logitrt.api.cli.common import engine_flags, lora_flag, open_llm, plain_errors
from logitrt.api.logprobs import Position
from logitrt.api.lora import request_for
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
@lora_flag
@engine_flags
@plain_errors
def generate(
    model: str,
    prompts: tuple[str, ...],
    max_tokens: int,
    logprobs: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    stop: tuple[str, ...],
    chat: bool,
    as_json: bool,
    lora: str | None,
    **engine_options: Any,
) -> None:
    """Continue each PROMPT with MODEL: a hub name, a checkpoint folder or an engine folder."""
    params = SamplingParams(
        max_tokens=max_tokens,
        logprobs=logprobs,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=list(stop),
    )
    lora_request = request_for(lora)
    with open_llm(model, engine_options | arguments_for_adapter(lora)) as llm:
        if chat:
            conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
            results = llm.chat(conversations, params, lora_request=lora_request)
        else:
            results = llm.generate(list(prompts), params, lora_request=lora_request)

    for index, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        if as_json:
            click.echo(json.dumps(_as_json(result), allow_nan=False))
            continue
        if index > 0:
            click.echo()
        if not chat:
            click.secho(prompt, dim=True, nl=False)
        output = result.outputs[0]
        if output.reasoning:
            click.secho(output.reasoning, dim=True)
        click.echo(output.text)
        if output.logprobs:
            click.echo()
            click.echo(_logprob_table(output, num_top=logprobs or 0))


def _as_json(result: RequestOutput) -> dict[str, Any]:
    output = result.outputs[0]
    fields: dict[str, Any] = {
        "prompt": result.prompt,
        "prompt_token_ids": result.prompt_token_ids,
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
    }
    if output.reasoning is not None:
        fields["reasoning"] = output.reasoning
    if output.logprobs is not None:
        fields["cumulative_logprob"] = output.cumulative_logprob
        fields["token_logprobs"] = [
            position[token_id].logprob for token_id, position in zip(output.token_ids, output.logprobs, strict=True)
        ]
        fields["logprobs"] = [_position_as_json(position) for position in output.logprobs]
    return fields


def _position_as_json(position: Position) -> list[dict[str, Any]]:
    return [
        {"token_id": token_id, "token": entry.decoded_token, "logprob": entry.logprob, "rank": entry.rank}
        for token_id, entry in position.items()
    ]


def _logprob_table(output: CompletionOutput, num_top: int) -> str:
    """A row for each generated token. Tokens are quoted, so that spaces and line breaks show."""
    headers = ["token", "logprob", "rank"]
    alignments = ["left", "right", "right"]
    for rank in range(1, num_top + 1):
        headers += [f"top {rank}", ""]
        alignments += ["left", "right"]

    rows = []
    for token_id, position in zip(output.token_ids, output.logprobs or [], strict=True):
        sampled = position[token_id]
        row = [repr(sampled.decoded_token), f"{sampled.logprob:.4f}", str(sampled.rank)]
        for entry in list(position.values())[:num_top]:
            row += [repr(entry.decoded_token), f"{entry.logprob:.3f}"]
        rows.append(row + [""] * (len(headers) - len(row)))  # fewer tokens than `num_top` may be possible
    return tabulate(rows, headers, tablefmt="plain", colalign=alignments, disable_numparse=True)
