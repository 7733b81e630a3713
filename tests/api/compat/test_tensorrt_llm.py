"""TensorRT-LLM's configs are honoured, and a wrong name's error says what to write."""

import copy
import dataclasses

import numpy as np
import pytest

from logitrt.llmapi import LLM, BuildConfig, GuidedDecodingParams, KvCacheConfig, LoraConfig, SamplingParams


def test_configs_give_the_limits(open_llm, tiny):
    build_config = BuildConfig(max_seq_len=40, lora_config=LoraConfig(lora_dir=["unread"], max_loras=3))
    build_config.max_batch_size = 5
    build_config.plugin_config.use_paged_context_fmha = True
    llm = open_llm(
        tiny(), build_config=build_config, max_seq_len=40, max_num_tokens=32, kv_cache_config={"max_tokens": 99}
    )
    limits = llm.engine.limits
    assert (limits.max_seq_len, limits.max_batch_size, limits.max_num_tokens, limits.kv_tokens) == (40, 5, 32, 99)
    assert (limits.max_loras, limits.max_lora_rank) == (3, 64)
    assert open_llm(tiny(), lora_config={"max_lora_rank": 8}, backend="pytorch").engine.limits.max_lora_rank == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_model_len": 8}, "unexpected keyword argument 'max_model_len'; did you mean max_seq_len"),
        ({"max_batchsize": 8}, "did you mean max_batch_size"),
        ({"tensor_paralel_size": 1}, "did you mean tensor_parallel_size"),
        ({"tensor_parallel_size": 2}, "cannot honour tensor_parallel_size=2: a model runs on one device"),
        ({"max_seq_len": 8, "build_config": BuildConfig(max_seq_len=9)}, "max_seq_len is 8, but build_config's is 9"),
        ({"lora_config": BuildConfig()}, "is not a LoraConfig"),
    ],
)
def test_a_bad_argument_is_refused_before_the_model_is_looked_for(arguments, message):
    with pytest.raises(TypeError, match=message):
        LLM("/no/such/folder", **arguments)


def test_sampling_params_suggest_our_names_and_stay_a_dataclass():
    with pytest.raises(TypeError, match="did you mean max_tokens"):
        SamplingParams(max_new_tokens=3)
    with pytest.raises(ValueError, match="embedding_bias"):
        SamplingParams(embedding_bias=np.zeros(4))
    params = SamplingParams(n=2, pad_id=0, beam_width=np.int64(1))
    assert copy.deepcopy(params) == dataclasses.replace(SamplingParams(), n=2)


def test_a_refused_field_is_refused_when_it_is_set_later_too(llm, tiny):
    params = SamplingParams()
    llm.generate([5], params)
    params.use_beam_search = True
    with pytest.raises(ValueError, match="use_beam_search"):
        llm.generate([5], params)
    guided = GuidedDecodingParams(regex="a")
    guided.structural_tag = "{}"
    with pytest.raises(ValueError, match="structural_tag"):
        llm.generate([5], SamplingParams(guided_decoding=guided))
    cache = KvCacheConfig()
    cache.dtype = "fp8"
    with pytest.raises(ValueError, match="dtype='fp8'"):
        LLM(tiny(), kv_cache_config=cache)
