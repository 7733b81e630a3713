"""What `deterministic=True` promises."""

from logitrt import KvCacheConfig, SamplingParams
from support.reference import random_ids


def assert_same_bits_everywhere(open_llm, crowd):
    """Alone or in a crowd, whole or chunked, cold or cached, preempted or not, generated or scored."""
    prompt = random_ids(121)
    sampling = SamplingParams(max_tokens=14, temperature=1.0, seed=0, ignore_eos=True, logprobs=3, prompt_logprobs=3)
    roomy = open_llm(max_num_tokens=160, kv_cache_config=KvCacheConfig(max_tokens=400, enable_block_reuse=False))
    tight = open_llm(max_num_tokens=23, kv_cache_config=KvCacheConfig(max_tokens=150))
    alone = roomy.generate(prompt, sampling)
    others = [prompt[:118] + random_ids(n, n) for n in range(1, crowd)] + [[3]]
    for llm in (roomy, tight):
        among = llm.generate([*others, prompt], sampling)[-1]
        assert among.outputs[0].logprobs == alone.outputs[0].logprobs and among.prompt_logprobs == alone.prompt_logprobs
        scored = llm.score(alone.outputs[0].token_ids, context=prompt)
        assert scored.logprobs.tobytes() == alone.outputs[0].token_logprobs.tobytes()
    assert tight.stats()["preemptions"] > 0 and tight.stats()["cached_tokens"] > 0
