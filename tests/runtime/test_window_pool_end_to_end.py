"""Older families with sliding windows, on a CPU whose memory is too short for every layer to keep every token."""

import pytest

from logitrt import SamplingParams
from logitrt.runtime.config import EngineOptions
from support.marks import long_except
from support.reference import assert_matches, random_ids

PARAMS = SamplingParams(max_tokens=20, temperature=1.0, seed=0, ignore_eos=True, logprobs=2, prompt_logprobs=2)
AFFORDABLE_TOKENS = 150


@pytest.mark.parametrize("name", long_except(["mistral", "gemma2", "mistral-awq"], "mistral"))
def test_a_sequence_fits_that_an_undivided_pool_could_not_hold(open_llm, tiny, monkeypatch, name):
    def fit_in_little_memory(options, requested, free_bytes, sizes):
        free_bytes = int(AFFORDABLE_TOKENS * sizes.whole_token_bytes / options.memory_fraction)
        return fit_pools(options, requested, free_bytes, sizes)

    fit_pools = EngineOptions.fit_pools
    monkeypatch.setattr(EngineOptions, "fit_pools", fit_in_little_memory)
    llm = open_llm(tiny(name), max_num_tokens=16)
    ids = random_ids(AFFORDABLE_TOKENS + 50)
    results = llm.generate([ids, ids[:90] + random_ids(5, 1)], PARAMS)
    results.append(llm.generate(ids[:60], PARAMS))
    assert 0 < llm.engine.limits.window_tokens <= AFFORDABLE_TOKENS
    for result in results:
        assert_matches(tiny(name), result, top=2, prompt_top=2)
