"""Greedy generation with each token's logprob and its top five, end to end, results read."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race
from benchmarks.peers import TOP, Generate, installed
from logitrt import LLM, SamplingParams


def ours(llm: LLM, prompts: list[list[int]], tokens: int) -> None:
    results = llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=TOP), use_tqdm=False)
    assert all(len(list(result.outputs[0].logprobs)) == tokens for result in results)


def _against(bench: Bench, llms: list[LLM], name: str, peer: Generate, count: int, seed: int) -> Iterator[Row]:
    tokens = bench.sized(128 if bench.on_gpu else 64)
    lengths = np.linspace(8, 128, count).astype(int).tolist() if count > 1 else [32]
    prompts = [bench.random_ids(lengths, 1000 * (seed + count) + number) for number in range(bench.rounds + 1)]
    engines = {llm.backend: partial(ours, llm) for llm in llms} | {name: peer}
    seconds = race({key: lambda n, run=run: run(prompts[n], tokens) for key, run in engines.items()}, bench.rounds)
    target = {"transformers": (8 if count == 1 else 5) if bench.on_gpu else 2, "llama.cpp": 1}.get(name)
    for llm in llms:
        work = f"{llm.backend}: generate, {count} prompt{'s' * (count > 1)}, logprobs={TOP}"
        yield compare(work, seconds[llm.backend], name, seconds[name], (count * tokens, "tokens"), target)


def run(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        llms = [stack.enter_context(bench.open_llm(backend, kv_tokens=2**15)) for backend in bench.backends]
        for index, (name, open_peer) in enumerate(installed(bench).items()):
            with open_peer(bench) as peer:
                for count in (1, 64 if bench.on_gpu else 16):
                    yield from _against(bench, llms, name, peer, count, seed=100 * index)
