"""SmolLM3-3B's trained weights. In float32 they take 12 GiB, so the engine and transformers are never open together."""

import json

import pytest

from logitrt import LLM, KvCacheConfig, SamplingParams
from logitrt.utils import resources
from support import reference
from support.checkpoints import TEXT

MODEL = "HuggingFaceTB/SmolLM3-3B"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city now",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def _room_for_the_model():
    reference.forget_models()
    if resources.free_memory() < 18 * 2**30:
        pytest.skip(f"{MODEL} needs 18 GiB of free memory")
    yield
    reference.forget_models()


def test_logprobs_match_transformers_and_keep_their_bits():
    sampling = SamplingParams(max_tokens=12, temperature=0.8, seed=0, ignore_eos=True, logprobs=5, prompt_logprobs=5)
    cache = KvCacheConfig(max_tokens=80)
    with LLM(MODEL, backend="onnxruntime", max_num_tokens=16, kv_cache_config=cache, deterministic=True) as llm:
        alone = llm.generate(TEXT, sampling)
        among = llm.generate([TEXT, "Hi 🦊", "The capital of France is", TEXT[:90], "1 + 1 ="], sampling)
        assert llm.stats()["preemptions"] > 0 and llm.stats()["cached_tokens"] > 0
        llm.reset_prefix_cache()
        scored = llm.score(alone.outputs[0].token_ids, context=alone.prompt_token_ids)
    assert among[0].outputs[0].logprobs == alone.outputs[0].logprobs
    assert scored.logprobs.tobytes() == alone.outputs[0].token_logprobs.tobytes()
    for result in among:
        reference.assert_matches(MODEL, result, top=5, prompt_top=5)


def test_its_own_tool_call_is_read():
    question = [{"role": "user", "content": "What is the weather in Lyon?"}]
    with LLM(MODEL, backend="onnxruntime", kv_cache_config=KvCacheConfig(max_tokens=1024)) as llm:
        greedy = SamplingParams(max_tokens=60, temperature=0.0)
        result = llm.chat(question, greedy, tools=[WEATHER], chat_template_kwargs={"enable_thinking": False})
    (call,) = result.outputs[0].tool_calls
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Lyon"}
