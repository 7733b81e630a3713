"""The families whose layers differ, through `LLM` on the CPU, against transformers in fp32."""

import numpy as np
import pytest

from logitrt import KvCacheConfig, LoRARequest, SamplingParams
from logitrt.runtime.config import EngineOptions
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.checkpoints import random_model, save_checkpoint
from support.marks import long_except
from support.new_families import NEW_CONFIGS
from support.reference import TOLERANCE, assert_matches, assert_score, random_ids
from support.same_bits import assert_same_bits_everywhere

PARAMS = SamplingParams(max_tokens=6, temperature=1.0, seed=0, ignore_eos=True, logprobs=2, prompt_logprobs=2)
PLAIN_PARAMS = SamplingParams(max_tokens=30, temperature=1.0, seed=0, ignore_eos=True, logprobs=2)
WINDOWED = ("olmo3", "gemma4", "gemma4-shared-kv", "gpt-oss")
HYBRIDS = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
# Each of the other families has a quick case of another test.
QUICK = ("smollm3", "olmo3", "ministral3", "gemma4-moe", "gpt-oss", "deepseek-v3")
PUBLISHED_HEADS = {
    "gemma4": {"head_dim": 256, "global_head_dim": 512},
    "qwen3-next": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "glm4-moe-lite": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256},
}


def check(model, results):
    for result in results:
        assert_matches(model, result, top=2, prompt_top=2)


def growth(llm, counter, work):
    """What `work` returns, and how much it adds to one of the engine's counters."""
    before = llm.stats()[counter]
    result = work()
    return result, llm.stats()[counter] - before


def limit_memory(monkeypatch, tokens, states=0):
    """Leaves the pools the memory of this many tokens in every layer, and this many states."""
    fit_pools = EngineOptions.fit_pools

    def fit(options, requested, free_bytes, sizes):
        budget = tokens * sizes.whole_token_bytes + states * sizes.state_bytes
        return fit_pools(options, requested, int(budget / options.memory_fraction) + 2, sizes)

    monkeypatch.setattr(EngineOptions, "fit_pools", fit)


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, *QUICK))
def test_chunked_and_branched_from_the_cache(open_llm, tiny, name):
    llm = open_llm(tiny(name), max_num_tokens=50)
    ids = random_ids(150)
    branches = [ids, ids[:100] + random_ids(9, 1), ids[:70], ids[:1]]
    results = llm.generate(branches, PARAMS)
    results.append(llm.generate(ids + results[0].outputs[0].token_ids + [5], PARAMS))
    assert llm.stats()["cached_tokens"] >= 150
    check(tiny(name), results)


@pytest.mark.long
@pytest.mark.parametrize("name", NEW_CONFIGS)
def test_alone_in_one_step_and_then_from_stored_logprobs(open_llm, tiny, name):
    llm = open_llm(tiny(name))
    ids = random_ids(290)
    check(tiny(name), [llm.generate(ids, PARAMS)])
    again, stored = growth(llm, "cached_logprobs", lambda: llm.generate(ids + random_ids(5, 1), PARAMS))
    assert stored >= 270  # a hybrid's last snapshot is a little before the prompt's end
    check(tiny(name), [again, llm.generate(ids[:200] + random_ids(5, 1), PARAMS)])
    assert_score(tiny(name), llm.score(ids[:120], top_logprobs=2), top_logprobs=2)
    assert_score(tiny(name), llm.score(ids[:120], full=True), full=True)  # more than is stored


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, "qwen3.5-moe"))
def test_continuations_compute_their_context_once(open_llm, tiny, name):
    llm = open_llm(tiny(name), max_num_tokens=64)
    continuations = [random_ids(count, count) for count in (1, 2, 5, 9)]
    scores, computed = growth(llm, "computed_tokens", lambda: llm.score(continuations, context=random_ids(100)))
    assert computed < 130
    for score in scores:
        assert_score(tiny(name), score)


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, "qwen3-next"))
def test_preempted(open_llm, tiny, name):
    llm = open_llm(tiny(name), max_num_tokens=23, kv_cache_config=KvCacheConfig(max_tokens=130))
    for result in llm.generate([random_ids(30 + seed, seed) for seed in range(4)], PLAIN_PARAMS):
        assert_matches(tiny(name), result, top=2)
    assert llm.stats()["preemptions"] > 0


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, "glm4-moe-lite"))
def test_after_new_weights_and_after_sleep(open_llm, tiny, name):
    llm = open_llm(tiny(name), max_num_tokens=50)
    ids = random_ids(70)
    llm.generate(ids, PARAMS)
    llm.update_weights(random_model(NEW_CONFIGS[name], seed=1).state_dict())
    check(tiny(name, seed=1), [llm.generate(ids, PARAMS)])
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(tiny(name))
    check(tiny(name), [llm.generate(ids, PARAMS)])


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, "qwen3.5-moe", "gemma4-shared-kv", "gpt-oss", "deepseek-v3"))
def test_bits_are_the_same_generated_and_rescored(open_llm, tiny, name):
    assert_same_bits_everywhere(lambda **options: open_llm(tiny(name), deterministic=True, **options), crowd=3)


@pytest.mark.parametrize("name", long_except(PUBLISHED_HEADS, "gemma4"))
def test_bits_are_the_same_with_heads_as_large_as_the_published_ones(open_llm, tmp_path, name):
    folder = save_checkpoint(tmp_path, NEW_CONFIGS[name] | PUBLISHED_HEADS[name])
    assert_same_bits_everywhere(lambda **options: open_llm(folder, deterministic=True, **options), crowd=3)
    check(folder, [open_llm(folder, deterministic=True).generate(random_ids(150), PARAMS)])


@pytest.mark.parametrize("name", long_except(WINDOWED, "gemma4-shared-kv"))
def test_sliding_windows_in_a_pool_shorter_than_the_sequence(open_llm, tiny, monkeypatch, name):
    options = {"max_num_tokens": 16, "max_batch_size": 3, "deterministic": True}
    ids = random_ids(280)
    prompts = [ids, ids[:90] + random_ids(20, 1), ids[:270], random_ids(40, 2)]
    roomy = open_llm(tiny(name), **options).generate(prompts, PARAMS)
    limit_memory(monkeypatch, tokens=220)
    llm = open_llm(tiny(name), **options)
    assert 0 < llm.engine.executor.limits.window_tokens < len(ids)
    results = llm.generate(prompts, PARAMS)
    check(tiny(name), results)
    for ours, theirs in zip(results, roomy, strict=True):
        assert (ours.prompt_logprobs, ours.outputs[0].logprobs) == (theirs.prompt_logprobs, theirs.outputs[0].logprobs)
    for score in llm.score([[5, 6], [7, 8, 9]], context=ids[:200]):
        assert_score(tiny(name), score)


def test_a_four_bit_models_step_graph_reads_the_sliding_windows_pool(open_llm, tiny, monkeypatch):
    limit_memory(monkeypatch, tokens=80)
    llm = open_llm(tiny("mistral-awq"), max_num_tokens=16, max_batch_size=2)
    executor = llm.engine.executor
    assert executor.network.step_graph and 0 < executor.limits.window_tokens < 100
    check(tiny("mistral-awq"), llm.generate([random_ids(120), random_ids(100, 1)], PARAMS))


@pytest.mark.parametrize("name", long_except(HYBRIDS, "qwen3.5-moe"))
def test_a_hybrid_with_room_for_two_states(open_llm, tiny, monkeypatch, name):
    limit_memory(monkeypatch, tokens=70, states=2)
    llm = open_llm(tiny(name), max_num_tokens=16, deterministic=True)
    assert llm.engine.executor.limits.state_slots == 2
    ids = random_ids(50)
    check(tiny(name), llm.generate([ids, [*ids[:30], 5], ids[:9]], PARAMS))
    for score in llm.score([[5, 6], [7, 8, 9]], context=ids[:40]):
        assert_score(tiny(name), score)


@pytest.mark.long
@pytest.mark.parametrize("name", NEW_CONFIGS)
def test_an_adapter_beside_the_base_model(open_llm, tiny, tmp_path, name):
    layer_linears = r"(q|k|v|o|q_a|q_b|out)_proj|kv_a_proj_with_mqa|in_proj_\w+"
    targets = rf".*(?<!encoder)\.layers\.\d+\.(self_attn|linear_attn)\.({layer_linears})"
    folder = save_adapter(tiny(name), tmp_path / "adapter", target_modules=targets)
    llm = open_llm(tiny(name), enable_lora=True, max_num_tokens=23, deterministic=True)
    ids = random_ids(50)
    adapted, plain = llm.generate([ids, ids], PARAMS, lora_request=[LoRARequest("adapter", 1, folder), None])
    check(tiny(name), [plain])
    output = adapted.outputs[0]
    rows = peft_logprobs(peft_model(tiny(name), folder), ids + output.token_ids)[len(ids) - 1 : -1]
    np.testing.assert_allclose(output.token_logprobs, rows[range(len(rows)), output.token_ids], atol=TOLERANCE)
