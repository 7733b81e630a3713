"""Requests with adapters through `LLM`, together with chunks, preemption, the cache and images, against PEFT."""

from dataclasses import replace

import numpy as np
import pytest

from logitrt import KvCacheConfig, LoRARequest, SamplingParams
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.image_prompts import ImageReference
from support.marks import long_except
from support.reference import assert_position, random_ids, reference
from support.vision_models import VISION_MODELS, picture

FAMILIES = ("llama", "gpt2", "neox", "phi3", "gemma3", "qwen3-moe", "falcon-new-decoder", "qwen2-gptq")
PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, temperature=1.0, seed=0, logprobs=2, prompt_logprobs=2)
SMALL_STEP = 11  # tokens; Gemma's image has 9
TOLERANCE = 1e-3


def save_adapters(checkpoint, folder, ranks=(3, 8, 20)):
    return [
        LoRARequest(f"rank{rank}", rank, save_adapter(checkpoint, folder / str(rank), rank, r=rank)) for rank in ranks
    ]


def crowd(adapters):
    """Every adapter, and none, meets the same prompts, so only the adapter keeps them apart in the cache."""
    start = random_ids(20)
    prompts = [start + random_ids(count, seed=count) for count in (9, 1, 4)]
    return zip(*[(prompt, adapter) for prompt in prompts for adapter in [*adapters, None]], strict=True)


def open_tight(open_llm, checkpoint, longest=29, **options):
    """There are fewer slots than adapters, and the pool holds only two sequences."""
    pool = KvCacheConfig(max_tokens=2 * longest + PARAMS.max_tokens)
    return open_llm(
        checkpoint, enable_lora=True, max_loras=2, max_num_tokens=SMALL_STEP, kv_cache_config=pool, **options
    )


def assert_result(result, rows, skipped_token=None):
    ids = result.prompt_token_ids + result.outputs[0].token_ids
    positions = [*result.prompt_logprobs, *result.outputs[0].logprobs]
    for position, token, row in zip(positions[1:], ids[1:], rows[:-1], strict=True):
        if token != skipped_token:
            assert_position(position, token, row, 2, TOLERANCE)


def generated_logprobs(result):
    output = result.outputs[0]
    return [position[token].logprob for position, token in zip(output.logprobs, output.token_ids, strict=True)]


@pytest.mark.parametrize("name", long_except(FAMILIES, "qwen2-gptq"))
def test_a_mixed_crowd_in_small_steps_and_a_small_pool_matches_peft(open_llm, tiny, tmp_path, name):
    adapters = save_adapters(tiny(name), tmp_path)
    models = {adapter: peft_model(tiny(name), adapter.path) for adapter in adapters}
    prompts, requests = map(list, crowd(adapters))
    llm = open_tight(open_llm, tiny(name))
    results = llm.generate(prompts, PARAMS, lora_request=requests)
    assert llm.stats()["preemptions"] > 0 and llm.stats()["cached_tokens"] > 0
    scores = llm.score([result.outputs[0].token_ids for result in results], context=prompts, lora_request=requests)
    for result, score, request in zip(results, scores, requests, strict=True):
        ids = result.prompt_token_ids + result.outputs[0].token_ids
        assert_result(result, peft_logprobs(models[request], ids) if request else reference(tiny(name), ids))
        np.testing.assert_allclose(score.logprobs, generated_logprobs(result), atol=TOLERANCE)


@pytest.mark.parametrize("name", long_except(FAMILIES, "gpt2"))
def test_a_deterministic_request_has_the_same_bits_alone_in_a_crowd_and_after_a_sleep(open_llm, tiny, tmp_path, name):
    prompts, requests = map(list, crowd(save_adapters(tiny(name), tmp_path)))
    fresh = KvCacheConfig(enable_block_reuse=False)
    roomy = open_llm(tiny(name), enable_lora=True, deterministic=True, kv_cache_config=fresh)
    alone = [roomy.generate(prompt, PARAMS, lora_request=each) for prompt, each in zip(prompts, requests, strict=True)]
    expected = [generated_logprobs(result) for result in alone]
    assert len({tuple(logprobs) for logprobs in expected}) == len(expected)

    tight = open_tight(open_llm, tiny(name), deterministic=True)
    for llm in (roomy, tight):
        assert [generated_logprobs(each) for each in llm.generate(prompts, PARAMS, lora_request=requests)] == expected
    assert tight.stats()["preemptions"] > 0
    tight.sleep(level=2)
    tight.update_weights(tiny(name))
    tight.wake_up()
    scores = tight.score([result.outputs[0].token_ids for result in alone], context=prompts, lora_request=requests)
    assert [list(score.logprobs) for score in scores] == expected


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", long_except(VISION_MODELS, "qwen3-vl"))
def test_prompts_with_images_match_peft(open_llm, vision_checkpoint, tmp_path, name, deterministic):
    folder = vision_checkpoint(name)
    references = {None: ImageReference(folder)}
    for adapter in save_adapters(folder, tmp_path, ranks=(3, 20)):
        references[adapter] = adapted = ImageReference(folder)
        adapted._model = peft_model(folder, adapter.path)
        adapted._model.config.vision_config.tokens_per_second = 1  # see `ImageReference`
    plain = references[None]
    prompt = {"prompt": f"Here is {VISION_MODELS[name].placeholder} and", "images": [picture()]}
    params = replace(PARAMS, bad_token_ids=list(plain.processor.tokenizer.added_tokens_decoder))
    tight = open_tight(open_llm, folder, len(plain.ids(*prompt.values())), deterministic=deterministic)
    roomy = open_llm(folder, enable_lora=True, deterministic=deterministic)
    by_engine = [llm.generate([prompt] * 3, params, lora_request=list(references)) for llm in (tight, roomy)]
    for each, *results in zip(references.values(), *by_engine, strict=True):
        for result in results:
            rows = each.rows(result.prompt_token_ids + result.outputs[0].token_ids, prompt["images"])
            assert_result(result, rows, skipped_token=plain.image_token_id)
        assert not deterministic or generated_logprobs(results[0]) == generated_logprobs(results[1])
