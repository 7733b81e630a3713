"""Greedy generation with each token's logprob and its top five, end to end, results read."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race
from logitrt import LLM, SamplingParams

TOP = 5


def ours(llm: LLM, prompts: list[list[int]], tokens: int) -> None:
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=TOP)
    results = llm.generate(prompts, params, use_tqdm=False)
    assert all(len(list(result.outputs[0].logprobs)) == tokens for result in results)


@torch.inference_mode()
def transformers_generate(bench: Bench, prompts: list[list[int]], tokens: int) -> None:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=bench.device)
    mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts], device=bench.device)
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    result = bench.peer.generate(
        ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, eos_token_id=None, pad_token_id=0, **wanted
    )
    tops = [logits.float().log_softmax(-1).topk(TOP) for logits in result.logits]
    assert len([(top.values.tolist(), top.indices.tolist()) for top in tops]) == tokens


def run(bench: Bench) -> Iterator[Row]:
    tokens = 128 if bench.on_gpu else 64
    with bench.open_llm() as llm:
        for count, target in ((1, 8), (64, 5)) if bench.on_gpu else ((1, 1.5), (16, 1.5)):
            lengths = np.linspace(8, 128, count).astype(int).tolist() if count > 1 else [32]
            prompts = [bench.random_ids(lengths, 100 * count + number) for number in range(bench.rounds + 1)]
            seconds = race(
                {
                    "ours": lambda number, prompts=prompts: ours(llm, prompts[number], tokens),
                    "peer": lambda number, prompts=prompts: transformers_generate(bench, prompts[number], tokens),
                },
                bench.rounds,
            )
            work = f"Generate, {count} prompt{'s' * (count > 1)}, logprobs={TOP}"
            yield compare(work, seconds["ours"], "transformers", seconds["peer"], (count * tokens, "tokens"), target)
