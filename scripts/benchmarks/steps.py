"""Decode, prefill and scoring through the public API, against the floor, on each back end."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race
from logitrt import LLM, SamplingParams

Work: TypeAlias = Callable[[int], object]  # takes the round's number; round 0 warms up
DECODE_STEPS = 64
_CONTEXT_TOKENS, _OWN_TOKENS, _GROUP_SIZE = 512, 16, 100


class Targets(NamedTuple):
    decode: tuple[float, float, float]  # the most times the floor's time, for each of `decode_counts`
    prefill: float  # the least share of the floor's rate
    scoring: float | None  # the same, from ids; from text it is half of this


TARGETS = {"1b": Targets((1.35, 1.4, 1.3), 0.85, 0.7), "8b": Targets((1.15, 1.25, 1.25), 0.85, None)}


def decode_counts(bench: Bench) -> list[int]:
    return [1, bench.sized(64), bench.sized(256)]


def prefill_shapes(bench: Bench) -> list[tuple[int, int]]:
    return [(bench.sized(16), bench.sized(512)), (2, bench.sized(4096))]


def decode_work(bench: Bench, llm: LLM, count: int, logprobs: int | None = None) -> Work:
    """The warm-up round caches the prompts, so every step of the others is a decode step."""
    prompts = bench.random_ids([bench.sized(_CONTEXT_TOKENS)] * count, count)
    params = SamplingParams(max_tokens=bench.sized(DECODE_STEPS), ignore_eos=True, logprobs=logprobs, detokenize=False)
    return lambda _: llm.generate(prompts, params, use_tqdm=False)


def prefill_work(bench: Bench, llm: LLM, count: int, length: int) -> Work:
    prompts = [bench.random_ids([length] * count, length + number + 1) for number in range(bench.rounds + 1)]
    params = SamplingParams(max_tokens=1, detokenize=False)
    return lambda number: llm.generate(prompts[number], params, use_tqdm=False)


def scoring_work(bench: Bench, llm: LLM, groups: int, write: Callable[[list[int]], object]) -> Work:
    """`write` turns random ids into what is scored."""
    lengths = [bench.sized(_CONTEXT_TOKENS)] + [bench.sized(_OWN_TOKENS)] * bench.sized(_GROUP_SIZE)
    rounds = []
    for number in range(bench.rounds + 1):
        sequences: list[object] = []
        contexts: list[object] = []
        for group in range(groups):
            context, *continuations = map(write, bench.random_ids(lengths, (number + 9) * 1000 + group))
            sequences += continuations
            contexts += [context] * len(continuations)
        rounds.append((sequences, contexts))
    return lambda number: llm.score(rounds[number][0], context=rounds[number][1], use_tqdm=False)


def _seconds(bench: Bench, work: Work) -> list[float]:
    return race({"ours": work}, bench.rounds)["ours"]


def decode_seconds(bench: Bench, llm: LLM, count: int, logprobs: int | None = None) -> list[float]:
    """For one step."""
    return [each / bench.sized(DECODE_STEPS) for each in _seconds(bench, decode_work(bench, llm, count, logprobs))]


def decode_row(bench: Bench, llm: LLM, count: int, seconds: list[float], most: float) -> Row:
    """A step of `count` sequences may take at `most` so many times the floor's time."""
    floor = bench.floor
    cache_bytes = count * floor.cache_bytes(bench.sized(_CONTEXT_TOKENS + DECODE_STEPS // 2))
    least = floor.body(count) + floor.lm_head(count) + cache_bytes / floor.bandwidth
    note = f"{(floor.weight_bytes + cache_bytes) / np.median(seconds) / 1e9:,.0f} of {floor.bandwidth / 1e9:,.0f} GB/s"
    work = f"{llm.backend}: decode, {count}"
    return compare(work, seconds, "the floor", [least], (count, "tokens"), bench.target(llm, 1 / most), note)


def _decode(bench: Bench, llm: LLM) -> Iterator[Row]:
    for count, most in zip(decode_counts(bench), TARGETS[bench.shape].decode, strict=True):
        seconds = decode_seconds(bench, llm, count)
        yield decode_row(bench, llm, count, seconds, most)
    work = f"{llm.backend}: decode, {count}, logprobs=5"
    with_logprobs = decode_seconds(bench, llm, count, logprobs=5)
    yield compare(work, with_logprobs, "none", seconds, (count, "tokens"), bench.target(llm, 1 / 1.03))


def _prefill(bench: Bench, llm: LLM) -> Iterator[Row]:
    floor = bench.floor
    target = bench.target(llm, TARGETS[bench.shape].prefill)
    for count, length in prefill_shapes(bench):
        seconds = _seconds(bench, prefill_work(bench, llm, count, length))
        attention = len(floor.attention_layers) * floor.attention(count, length)
        least = floor.body(count * length) + floor.lm_head(count) + attention
        work = f"{llm.backend}: prefill, {count} x {length}"
        yield compare(work, seconds, "the floor", [least], (count * length, "tokens"), target)


def _scoring(bench: Bench, llm: LLM, share: float) -> Iterator[Row]:
    groups = bench.sized(100 if bench.quick else 1000)
    sequences = groups * bench.sized(_GROUP_SIZE)
    scored_tokens = sequences * bench.sized(_OWN_TOKENS)
    computed_tokens = groups * bench.sized(_CONTEXT_TOKENS) + scored_tokens
    body_rows = bench.sized(8192)
    lm_head_rows = body_rows // 4
    least = computed_tokens * bench.floor.body(body_rows) / body_rows
    least += scored_tokens * bench.floor.lm_head(lm_head_rows) / lm_head_rows

    # Words of one token each, so that the model's work is the same as from ids.
    vocabulary = llm.tokenizer.get_vocab()
    words = sorted(
        f" {piece[1:]}" for piece in vocabulary if piece[0] == "Ġ" and piece[1:].isascii() and piece[1:].isalpha()
    )

    def as_text(ids: list[int]) -> str:
        return "".join(words[token % len(words)] for token in ids)

    for source, write, target in (("ids", list, share), ("text", as_text, share / 2)):
        seconds = _seconds(bench, scoring_work(bench, llm, groups, write))
        work = f"{llm.backend}: score from {source}"
        yield compare(work, seconds, "the floor", [least], (sequences, "sequences"), bench.target(llm, target))


def run(bench: Bench) -> Iterator[Row]:
    count = decode_counts(bench)[-1]
    for backend in bench.backends:
        with bench.open_llm(backend) as llm:
            yield from _decode(bench, llm)
            yield from _prefill(bench, llm)
            if share := TARGETS[bench.shape].scoring:
                yield from _scoring(bench, llm, share)
            if backend == bench.backend:
                by_default = decode_seconds(bench, llm, count)
    with bench.open_llm("auto", deterministic=True) as llm:
        seconds = decode_seconds(bench, llm, count)
    yield compare(f"deterministic: decode, {count}", seconds, bench.backend, by_default, (count, "tokens"), 1 / 1.05)
