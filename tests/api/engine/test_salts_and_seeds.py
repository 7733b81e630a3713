"""A salt keeps a prompt apart in the cache, and an engine's seed is for the requests that have none."""

import numpy as np
import pytest

from logitrt import SamplingParams, compare
from logitrt.api.scoring.options import ScoreOptions
from logitrt.api.scoring.tasks.mixed import Query

IDS = list(range(10, 40))
TEXT = "The river is wide, and the capital of the country lies on it."
QUESTION = [{"role": "user", "content": TEXT}]
ANSWER = [{"role": "assistant", "content": "It is"}]
ONE_TOKEN = SamplingParams(max_tokens=1)
CALLS = {
    "generate": lambda llm, salt: llm.generate({"prompt": TEXT, "cache_salt": salt}, ONE_TOKEN),
    "generate with ids": lambda llm, salt: llm.generate({"input_ids": [IDS], "cache_salt": salt}, ONE_TOKEN),
    "generate_async": lambda llm, salt: llm.generate_async(IDS, ONE_TOKEN, cache_salt=salt).result(),
    "messages": lambda llm, salt: llm.generate({"messages": QUESTION, "cache_salt": salt}, ONE_TOKEN),
    "chat": lambda llm, salt: llm.chat(QUESTION, ONE_TOKEN, cache_salt=salt),
    "context": lambda llm, salt: llm.score([5, 6], context={"prompt_token_ids": IDS, "cache_salt": salt}),
    "sequence": lambda llm, salt: llm.score({"prompt": TEXT, "cache_salt": salt}),
    "windows": lambda llm, salt: llm.score(IDS[:8], context=IDS, window=34, cache_salt=salt),
    "score_chat": lambda llm, salt: llm.score_chat(QUESTION + ANSWER, cache_salt=salt),
    "choose": lambda llm, salt: llm.choose({"messages": QUESTION, "cache_salt": salt}, ["yes", "no"]),
    "next token": lambda llm, salt: llm.next_token_logprobs({"prompt": TEXT, "cache_salt": salt}),
}


def computed(llm, call, *arguments):
    before = llm.stats()["computed_tokens"]
    call(llm, *arguments)
    return llm.stats()["computed_tokens"] - before


@pytest.mark.parametrize("name", CALLS)
def test_only_equal_salts_share_the_cache(llm, name):
    CALLS[name](llm, None)
    first, again, other = (computed(llm, CALLS[name], f"{name} {salt}") for salt in "aab")
    assert again < first - 10
    assert other == first


def test_equal_contexts_of_one_call_are_kept_apart(llm):
    def score(llm, salts):
        scores = llm.score([[5, 6]] * 4, context=[{"prompt_token_ids": IDS, "cache_salt": salt} for salt in salts])
        np.testing.assert_allclose([each.logprobs for each in scores], [plain.logprobs] * 4, atol=1e-4)

    plain = llm.score([5, 6], context=IDS)
    assert computed(llm, score, "pqpr") // len(IDS) == 3
    assert computed(llm, lambda llm: llm.score([[5, 6]] * 2, context=IDS, cache_salt=["q", "r"])) < 10


def test_compare_keeps_the_salt(llm):
    def run(llm, salt):
        compare(llm, llm, [5, 6], context={"prompt_token_ids": IDS, "cache_salt": salt})

    assert min(computed(llm, run, salt) for salt in ("compare a", "compare b")) >= len(IDS)


@pytest.mark.parametrize("salt", ["", 7, b"a", ["a", "b"]])
def test_a_bad_salt_is_refused(llm, salt):
    for name in ("generate", "chat", "context", "choose"):
        with pytest.raises(ValueError, match="cache_salt"):
            CALLS[name](llm, salt)
    queries = [Query({"prompt": TEXT, "cache_salt": each}, " a") for each in (salt, "good")]
    bad, good = llm.engine.prepare_mixed(queries, ScoreOptions(), method="sum").run()
    assert "cache_salt" in str(bad)
    assert good.num_tokens


def test_the_engines_seed(open_llm, tiny):
    def samples(llm, seed=None):
        params = SamplingParams(max_tokens=8, temperature=2, n=2, ignore_eos=True, seed=seed)
        results = [*llm.generate([IDS] * 2, params), llm.generate(IDS, params)]
        return [tuple(output.token_ids) for result in results for output in result.outputs]

    first, same, other = (open_llm(tiny(), seed=seed, deterministic=True) for seed in (3, 3, -3))
    # Neither a greedy request nor one with its own seed uses up anything.
    same.generate(IDS, ONE_TOKEN)
    assert samples(same, seed=3) == samples(other, seed=3)
    drawn = samples(first)
    assert drawn == samples(same)
    assert len({*drawn, *samples(other)}) == 12
