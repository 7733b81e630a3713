"""`allowed_token_ids`, alone and with every other logits processor, and the temperature of prompt logprobs."""

import re

import numpy as np
import pytest

from logitrt import EngineError, GuidedDecodingParams, SamplingParams
from support.checkpoints import VOCAB
from support.processors import SETTINGS, processed_by_transformers
from support.reference import assert_matches, assert_position, random_ids, reference, reference_logits

ALLOWED = [2, 5, 7, 11, 31, 32, 63, 64, 200, 201, VOCAB - 1]  # with the end token, and both ends of a bitmask's words


def test_allowed_ids_combine_with_the_other_processors_and_leave_raw_values_alone(open_anywhere, tiny):
    llm = open_anywhere(tiny(), pool=300)
    prompt = random_ids(6)
    settings = [{}, SETTINGS["all"] | {"top_p": 0.999, "min_p": 1e-4}, SETTINGS["greedy"]]
    common = {"allowed_token_ids": ALLOWED, "bad_token_ids": [200], "max_tokens": 6, "seed": 1, "logprobs": 12}
    params = [SamplingParams(**{"temperature": 1.0} | each | common, logprobs_mode="processed") for each in settings]
    raw_params = [SamplingParams(temperature=1.0, **common), SamplingParams(max_tokens=6, logprobs=12)]
    *results, raw, free = llm.generate([prompt] * 5, params + raw_params)

    is_allowed = np.isin(np.arange(VOCAB), ALLOWED)
    for result, each in zip(results, settings, strict=True):
        (output,) = result.outputs
        rows = reference_logits(tiny(), prompt + output.token_ids)[len(prompt) - 1 :]
        for step, position in enumerate(output.logprobs):
            expected = processed_by_transformers(rows[step], prompt, output.token_ids[:step], each, [[200]], is_allowed)
            assert sorted(position) == np.flatnonzero(expected > -np.inf).tolist()
            assert [entry.logprob for entry in position.values()] == pytest.approx(expected[list(position)], abs=1e-3)
    assert raw.outputs[0].token_ids == results[0].outputs[0].token_ids
    assert not set(free.outputs[0].token_ids) <= set(ALLOWED)
    assert_matches(tiny(), raw, top=12)
    assert_matches(tiny(), free, top=12)


def test_a_token_must_suit_both_the_list_and_the_grammar(open_anywhere, tiny):
    llm = open_anywhere(tiny(), pool=300)
    allowed = [*llm.tokenizer.convert_tokens_to_ids(["1", "7", "x"]), llm.tokenizer.eos_token_id]
    digits = GuidedDecodingParams(regex=r"\d{4}")
    params = SamplingParams(allowed_token_ids=allowed, guided_decoding=digits, temperature=5.0, n=4, seed=0)
    assert all(re.fullmatch("[17]{4}", output.text) for output in llm.generate("Say:", params).outputs)
    params.allowed_token_ids = allowed[2:]
    with pytest.raises(EngineError, match="no token can be drawn"):
        llm.generate("Say:", params)


@pytest.mark.parametrize("ids", [[], [VOCAB], [-1], [1.5], [True], "12", 5])
def test_bad_allowed_ids_are_named(llm, ids):
    with pytest.raises(ValueError, match="allowed_token_ids"):
        llm.generate([5], SamplingParams(allowed_token_ids=ids))


def test_the_prompts_temperature_reaches_no_other_value_nor_the_cache(llm, tiny):
    prompt = random_ids(9, seed=4)
    plain = SamplingParams(max_tokens=2, logprobs=3, prompt_logprobs=3)
    scaled = SamplingParams(**vars(plain) | {"prompt_logprobs_temperature": 0.6})
    rows = reference(tiny(), prompt, 0.6)
    for _ in range(2):  # the second time, the raw values are in the cache
        result = llm.generate(prompt, scaled)
        for position, token, row in zip(result.prompt_logprobs[1:], prompt[1:], rows[:-1], strict=True):
            assert_position(position, token, row, 3, 1e-3)
        result.prompt_logprobs = None
        assert_matches(tiny(), result, top=3)
        assert_matches(tiny(), llm.generate(prompt, plain), top=3, prompt_top=3)
    scaled.return_context_logits = True
    np.testing.assert_allclose(llm.generate(prompt, scaled).context_logits, reference_logits(tiny(), prompt), atol=1e-3)


@pytest.mark.parametrize("temperature", [0, 1e-50, -1, np.nan, None, "1"])
def test_a_bad_temperature_for_the_prompt_is_named(temperature):
    with pytest.raises(ValueError, match="prompt_logprobs_temperature"):
        SamplingParams(prompt_logprobs_temperature=temperature)
