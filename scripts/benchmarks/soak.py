"""Mixed traffic and aborts against a server with a tiny pool, with answers checked and memory watched."""

import queue
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np
import psutil
import torch
import transformers

from benchmarks.server import Server, serving

MOST_GROWTH, WARM_UP = 0.05, 0.2
_WORDS = ["the", "river", "rose", "in", "spring", "and", "fell", "über", "日本", "42", "🙂", ".", "\n", "Paris"]
_STEMS = [" ".join(random.Random(seed).choices(_WORDS, k=20)) for seed in range(8)]
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "n": 3},
    {"top_k": 20, "best_of": 2, "stop": ["e "]},
    {"min_p": 0.1, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {"50": 3}},
    {"guided_decoding": {"regex": "[a-z ]{1,40}"}},
]
Answer = tuple[list[int], list[float]]  # a sequence, and the logprobs of its last so many tokens


def _text(rng: random.Random) -> str:
    return " ".join([rng.choice(_STEMS), *rng.choices(_WORDS, k=rng.randint(1, 25))])


def _request(rng: random.Random) -> tuple[str, str, dict[str, Any]]:
    """Its kind, route and body."""
    kind = rng.choice(["complete", "complete", "score", "choose", "chat", "abort", "abort", "bad"])
    if kind == "score":
        return kind, "/v1/score", {"context": rng.choice(_STEMS), "sequences": [f" {_text(rng)}" for _ in range(2)]}
    if kind == "choose":
        return kind, "/v1/choose", {"context": _text(rng), "choices": [" Paris", " the river"]}
    if kind == "chat":
        schema = {"type": "object", "properties": {f"key{rng.random()}": {"type": "integer"}}}
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        messages = [{"role": "user", "content": _text(rng)}]
        return kind, "/v1/chat/completions", {"messages": messages, "max_tokens": 10, "response_format": wanted}
    body = {
        "prompt": _text(rng),
        "max_tokens": rng.randint(1, 40),
        "logprobs": rng.choice([0, 5]),
        "echo": rng.random() < 0.5,
    }
    body |= {"return_token_ids": True, **rng.choice(_SAMPLING)}
    if kind == "bad":
        body |= rng.choice([{"prompt": [-1]}, {"max_tokens": 10**9, "n": 0}, {"guided_decoding": {"regex": "("}}])
    if kind == "abort":
        body |= {"stream": True, "max_tokens": 150, "ignore_eos": True, "best_of": None}
    return kind, "/v1/completions", body


def _answers(kind: str, reply: dict[str, Any]) -> list[Answer]:
    if kind == "complete":
        pairs = (
            (each["prompt_token_ids"] + each["token_ids"], each["logprobs"]["token_logprobs"])
            for each in reply["choices"]
        )
        return [(ids, [value for value in values if value is not None]) for ids, values in pairs]
    return [
        (each["context_token_ids"] + each["token_ids"], each["logprobs"])
        for each in reply.get("data") or reply.get("scores") or []
    ]


def _client(url: str, seed: int, deadline: float, to_check: queue.Queue[Answer]) -> Counter[str]:
    rng, seen = random.Random(seed), Counter[str]()
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        while time.monotonic() < deadline:
            kind, route, body = _request(rng)
            seen[kind] += 1
            with http.stream("POST", route, json=body) as response:
                if response.status_code != (400 if kind == "bad" else 200):
                    seen["unexpected status"] += 1
                    click.echo(f"{kind}: {response.status_code} {response.read()[:200]!r}", err=True)
                elif kind == "abort":
                    lines = [line for _, line in zip(range(rng.randint(0, 12)), response.iter_lines(), strict=False)]
                    seen["unexpected status"] += any(line.startswith('data: {"error"') for line in lines)
                elif response.read() and kind != "bad":
                    for answer in _answers(kind, response.json()):
                        if to_check.qsize() < 4:  # as many as the reference keeps up with
                            to_check.put(answer)
    return seen


@torch.no_grad()
def _error(reference: Any, answer: Answer) -> float:
    ids, logprobs = answer
    rows = reference(torch.tensor([ids[:-1]])).logits[0, -len(logprobs) :].double().log_softmax(-1)
    return float(np.abs(rows[range(len(logprobs)), ids[-len(logprobs) :]].numpy() - logprobs).max())


def _megabytes(server: Server) -> list[float]:
    """Resident, without mapped files: the system drops those at will, which could hide a leak."""
    front = psutil.Process(server.process.pid)
    sizes = [each.memory_info() for each in (front, *front.children())]
    own = [(size.rss - getattr(size, "shared", 0)) / 1e6 for size in sizes]
    return [own[0], sum(own[1:])]


def _plot(samples: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure((7, 2.8), layout="constrained").subplots()
    for column, name in ((2, "engine process"), (1, "HTTP process")):
        axes.plot(samples[:, 0] / 60, samples[:, column], label=name)
    axes.axvspan(0, WARM_UP * samples[-1, 0] / 60, color="0.92", label="warm-up")
    axes.set(xlabel="minutes", ylabel="MB, without mapped files", ylim=0)
    axes.legend(loc="lower center", ncols=3)
    axes.figure.savefig(path)


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=20.0, show_default=True)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--clients", type=click.IntRange(1), default=8, show_default=True)
@click.option("--pool", type=click.IntRange(320), default=400, show_default=True, help="Tokens of K/V cache.")
@click.option("--tolerance", default=1e-3, show_default=True, help="On a GPU, add --dtype float32 or raise this.")
@click.option("--plot", type=Path, help="Draw the memory here, as SVG or PNG.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(
    minutes: float, model: str, clients: int, pool: int, tolerance: float, plot: Path | None, flags: tuple[str, ...]
) -> None:
    """Other FLAGS go to `logitrt serve`. The status is 1 if any check fails."""
    torch.set_num_threads(1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    to_check, errors, samples = queue.Queue[Answer](), [], []
    with serving(model, "--kv-cache-tokens", pool, *flags) as server, ThreadPoolExecutor(clients) as threads:
        start = time.monotonic()
        running = [threads.submit(_client, server.url, seed, start + 60 * minutes, to_check) for seed in range(clients)]
        while not all(each.done() for each in running):
            samples.append([time.monotonic() - start, *_megabytes(server)])
            if not to_check.empty():
                errors.append(_error(reference, to_check.get()))
            time.sleep(min(1, minutes))
        seen = sum((each.result() for each in running), Counter[str]())
        for _ in range(100):  # the last aborts are still on their way
            if not (held := sum(map(server.metric, ("kv_tokens_used", "running", "queue_waiting")))):
                break
            time.sleep(0.1)
        failures = seen.pop("unexpected status", 0) + sum(
            server.metric(f'errors_total{{status="{s}"}}') for s in (500, 503)
        )
        preemptions = server.metric("preemptions_total")

    memory = np.array(samples)
    tenths = [np.median(each) for each in np.array_split(memory[:, 1:].sum(axis=1), 10)]
    growth, worst = tenths[-1] / tenths[int(10 * WARM_UP)] - 1, np.max(errors) if errors else np.nan
    if plot:
        _plot(memory, plot)
    click.echo(f"{seen.total():,} requests in {minutes:g} minutes {dict(seen)}, {preemptions:,.0f} preemptions")
    verdicts = {
        f"5xx or other unexpected answers: {failures:.0f}": not failures,
        f"largest error in {len(errors):,} answers checked: {worst:.1e}": worst <= tolerance,
        f"memory growth after warm-up: {growth:.1%} (to {tenths[-1]:,.0f} MB)": growth < MOST_GROWTH,
        f"slots and requests held at the end: {held:.0f}": not held,
    }
    for line, passed in verdicts.items():
        click.echo(f"{'ok' if passed else 'FAILED'}: {line}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main(prog_name="scripts/soak")
