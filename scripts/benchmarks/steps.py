"""Decode, prefill and scoring through the public API, against the floor, on each back end."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.bench import Bench
from benchmarks.floor import Floor
from benchmarks.measure import Row, compare, race
from logitrt import LLM, SamplingParams


def decode_seconds(bench: Bench, llm: LLM, count: int, logprobs: int | None = None) -> list[float]:
    """For one step. The warm-up round caches the prompts, so every step of the others is a decode step."""
    prompts, tokens = bench.random_ids([bench.sized(512)] * count, count), bench.sized(64)
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=logprobs, detokenize=False)
    seconds = race({"ours": lambda _: llm.generate(prompts, params, use_tqdm=False)}, bench.rounds)["ours"]
    return [each / tokens for each in seconds]


def _decode(bench: Bench, llm: LLM, floor: Floor) -> Iterator[Row]:
    for count in (1, bench.sized(64), bench.sized(256)):
        seconds, kv_bytes = decode_seconds(bench, llm, count), floor.kv_bytes(count * bench.sized(512 + 32))
        least = floor.body(count) + floor.head(count) + kv_bytes / floor.bandwidth
        most = {"1b": (1.35, 1.5), "8b": (1.15, 1.25)}[bench.shape][count > 1]
        note = f"{(floor.weight_bytes + kv_bytes) / np.median(seconds) / 1e9:,.0f} of {floor.bandwidth / 1e9:,.0f} GB/s"
        yield compare(
            f"{llm.backend}: decode, {count}", seconds, "the floor", [least], (count, "tokens"), 1 / most, note
        )
    with_logprobs = decode_seconds(bench, llm, count, logprobs=5)
    yield compare(
        f"{llm.backend}: decode, {count}, logprobs=5", with_logprobs, "none", seconds, (count, "tokens"), 1 / 1.03
    )


def _prefill(bench: Bench, llm: LLM, floor: Floor, count: int, length: int) -> Row:
    prompts = [bench.random_ids([length] * count, length + number + 1) for number in range(bench.rounds + 1)]
    params = SamplingParams(max_tokens=1, detokenize=False)
    seconds = race({"ours": lambda n: llm.generate(prompts[n], params, use_tqdm=False)}, bench.rounds)["ours"]
    least = floor.body(count * length) + floor.head(count) + bench.spec.num_layers * floor.attention(count, length)
    work, target = f"{llm.backend}: prefill, {count} x {length}", {"1b": 0.8, "8b": 0.85}[bench.shape]
    return compare(work, seconds, "the floor", [least], (count * length, "tokens"), target)


def _scoring(bench: Bench, llm: LLM, floor: Floor) -> Iterator[Row]:
    shared, own, size, groups = (bench.sized(number) for number in (512, 16, 100, 1000))
    work = [
        [bench.random_ids([shared] + [own] * size, (n + 9) * groups + g) for g in range(groups)]
        for n in range(bench.rounds + 1)
    ]

    def sides(write: Callable[[list[int]], object]) -> list[tuple[list[object], list[object]]]:
        written = [[list(map(write, group)) for group in each] for each in work]
        return [([t for g in each for t in g[1:]], [g[0] for g in each for _ in g[1:]]) for each in written]

    def time(rounds: list[tuple[list[object], list[object]]]) -> list[float]:
        return race({"ours": lambda n: llm.score(rounds[n][0], context=rounds[n][1], use_tqdm=False)}, bench.rounds)[
            "ours"
        ]

    from_ids, amount, rows = time(sides(list)), (groups * size, "sequences"), bench.sized(8192)
    least = groups * ((shared + size * own) * floor.body(rows) + size * own * floor.head(rows // 4) * 4) / rows
    yield compare(f"{llm.backend}: score from ids", from_ids, "the products alone", [least], amount, 0.6)
    # Words of one token each, so that the model's work is the same as from ids.
    vocabulary = llm.tokenizer.get_vocab()
    words = sorted(
        f" {piece[1:]}" for piece in vocabulary if piece[0] == "Ġ" and piece[1:].isascii() and piece[1:].isalpha()
    )
    from_text = time(sides(lambda ids: "".join(words[token % len(words)] for token in ids)))
    yield compare(f"{llm.backend}: score from text", from_text, "from ids", from_ids, amount, 0.5)


def run(bench: Bench) -> Iterator[Row]:
    count, defaults = bench.sized(256), {}
    for backend in bench.backends:
        with bench.open_llm(backend) as llm:
            yield from _decode(bench, llm, bench.floor)
            for sequences, length in ((16, 512), (2, 4096)):
                yield _prefill(bench, llm, bench.floor, bench.sized(sequences), bench.sized(length))
            if bench.shape == "1b":
                yield from _scoring(bench, llm, bench.floor)
            defaults[backend] = decode_seconds(bench, llm, count)
    with bench.open_llm("auto" if len(bench.backends) > 1 else bench.backends[0], deterministic=True) as llm:
        seconds = decode_seconds(bench, llm, count)
    best = min(defaults, key=lambda backend: np.median(defaults[backend]))
    yield compare(f"deterministic: decode, {count}", seconds, best, defaults[best], (count, "tokens"), 1 / 1.05)
