"""Greedy generation with each token's logprob and its top five, end to end, results read."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, count_of, race
from benchmarks.peers import TOP, Generate, installed
from logitrt import LLM, SamplingParams


def _generate(llm: LLM, prompts: list[list[int]], num_tokens: int) -> None:
    params = SamplingParams(max_tokens=num_tokens, ignore_eos=True, logprobs=TOP)
    for result in llm.generate(prompts, params, use_tqdm=False):
        positions = list(result.outputs[0].logprobs)  # reading them is part of the work
        assert len(positions) == num_tokens


def _target(bench: Bench, peer_name: str, num_prompts: int) -> float | None:
    if peer_name == "llama.cpp":
        return 1
    if peer_name != "transformers":
        return None
    if not bench.on_gpu:
        return 2
    return 8 if num_prompts == 1 else 5


def against(
    bench: Bench, llms: list[LLM], peer_name: str, peer: Generate, num_prompts: int, seed: int, target: float | None
) -> Iterator[Row]:
    num_tokens = bench.sized(128 if bench.on_gpu else 64)
    lengths = np.linspace(8, 128, num_prompts).astype(int).tolist() if num_prompts > 1 else [32]
    first_seed = 1000 * (seed + num_prompts)
    prompts_of_round = [bench.random_ids(lengths, first_seed + number) for number in range(bench.rounds + 1)]

    def run_round(generate: Generate, number: int) -> None:
        generate(prompts_of_round[number], num_tokens)

    contenders = {llm.backend: partial(run_round, partial(_generate, llm)) for llm in llms}
    contenders[peer_name] = partial(run_round, peer)
    seconds = race(contenders, bench.rounds)
    for llm in llms:
        yield compare(
            work=f"{llm.backend}: generate, {count_of(num_prompts, 'prompt')}, logprobs={TOP}",
            ours=seconds[llm.backend],
            peer=peer_name,
            theirs=seconds[peer_name],
            amount=(num_prompts * num_tokens, "tokens"),
            target=target,
        )


def run(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        llms = [stack.enter_context(bench.open_llm(backend, kv_tokens=2**15)) for backend in bench.backends]
        for index, (peer_name, open_peer) in enumerate(installed(bench).items()):
            with open_peer(bench) as peer:
                for num_prompts in (1, 64 if bench.on_gpu else 16):
                    target = _target(bench, peer_name, num_prompts)
                    yield from against(bench, llms, peer_name, peer, num_prompts, seed=100 * index, target=target)
