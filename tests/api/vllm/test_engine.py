"""`LLMEngine`: a loop over `step` sees each token once, however it asks to see them."""

import pytest

from logitrt import EngineError
from logitrt.vllm import EngineArgs, LLMEngine, RequestOutputKind, SamplingParams
from support.reference import random_ids, reference

PROMPT = random_ids(5)


@pytest.fixture(scope="module")
def engine(tiny):
    engine = LLMEngine.from_engine_args(EngineArgs(model=tiny(), backend="onnxruntime", max_num_seqs=2))
    with engine.native:
        yield engine


def steps(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def test_the_three_kinds_of_output_agree(engine, tiny):
    for kind in RequestOutputKind:
        params = SamplingParams(n=2, seed=1, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=0)
        params.output_kind = kind
        engine.add_request(kind.name, PROMPT, params)
    outputs = steps(engine)
    growing, deltas, (final,) = (
        [each for each in outputs if each.request_id == kind.name] for kind in RequestOutputKind
    )
    assert [each.finished for each in growing] == [each.finished for each in deltas] == [False] * 7 + [True]
    assert [sum(len(sample.token_ids) for sample in each.outputs) for each in growing] == list(range(1, 9))
    assert len(growing[-1].prompt_logprobs) == len(final.prompt_logprobs) == len(PROMPT)
    assert sum(each.prompt_logprobs is not None for each in deltas) == 1
    for index, sample in enumerate(final.outputs):
        parts = [each.outputs[index] for each in deltas]
        whole = growing[-1].outputs[index]
        assert "".join(part.text for part in parts) == whole.text == sample.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids == sample.token_ids
        expected = reference(tiny(), PROMPT + sample.token_ids[:-1])[range(4, 8), sample.token_ids]
        for positions in (whole.logprobs, sample.logprobs, [each for part in parts for each in part.logprobs]):
            assert [next(iter(each.values())).logprob for each in positions] == pytest.approx(expected, abs=1e-3)


def test_a_request_that_fails_or_is_aborted_costs_the_others_nothing(engine):
    engine.add_request("short", PROMPT, SamplingParams(max_tokens=1))
    engine.add_request("failing", PROMPT, SamplingParams(allowed_token_ids=[2], min_tokens=1))
    engine.add_request("aborted", PROMPT, SamplingParams(max_tokens=None, ignore_eos=True))
    with pytest.raises(ValueError, match="'short' has not finished"):
        engine.add_request("short", PROMPT, SamplingParams())
    engine.abort_request(["aborted", "unknown"])
    with pytest.raises(EngineError, match="no token can be drawn"):
        engine.step()
    assert [(each.request_id, each.finished) for each in steps(engine)] == [("short", True)]
    assert engine.step() == []


def test_level_0_holds_requests_until_scheduling_wakes(engine):
    engine.sleep(level=0)
    engine.add_request("held", PROMPT, SamplingParams(max_tokens=1))
    assert engine.step() == [] and engine.has_unfinished_requests() and engine.is_sleeping()
    assert engine.wake_up(tags=["scheduling"])
    assert [each.outputs[0].finish_reason for each in steps(engine)] == ["length"]
