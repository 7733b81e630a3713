"""The GPU back ends' own logic (buffers, buckets, tables, launch order), on host kernels and on a GPU."""

import logging

import numpy as np
import pytest

from logitrt import KvCacheConfig, SamplingParams
from logitrt.runtime.backends.gpu import lm_head
from logitrt.runtime.backends.gpu.mixers import slot_table
from support import reference as references
from support.checkpoints import CONFIGS
from support.marks import long_except
from support.reference import (
    assert_as_close_as_transformers,
    assert_matches,
    assert_score,
    random_ids,
    reference,
    reference_logits,
)

on_host = pytest.mark.host_kernels


def params(**changes):
    return SamplingParams(**{"max_tokens": 5, "logprobs": 3, "prompt_logprobs": 2, "ignore_eos": True, **changes})


@pytest.mark.parametrize("name", CONFIGS)
def test_families_match_transformers(open_gpu, open_float32, tiny, name):
    llm = open_gpu(tiny(name))
    if open_float32.is_half:
        assert_as_close_as_transformers(llm, tiny(name), "float16")
        if "num_experts_per_tok" in CONFIGS[name]:
            return  # no tolerance covers a token whose routing was nearly tied
    for result in llm.generate([random_ids(140), random_ids(1), [*random_ids(140)[:70], 5]], params()):
        assert_matches(tiny(name), result, top=3, prompt_top=2)


def test_preemption_stops_and_cache_hits_with_the_host_running_ahead(open_gpu, open_float32, tiny, llm, monkeypatch):
    monkeypatch.setattr(slot_table, "MAX_TABLE_EDITS", 16)
    gpu = open_gpu(tiny(), pool=70, max_num_tokens=17)
    prompts = [random_ids(20) + random_ids(6, seed) for seed in range(1, 6)]
    sampling = params(max_tokens=24, temperature=0.8, top_p=0.9, seed=1, stop_token_ids=list(range(3, 411, 45)))
    results = gpu.generate(prompts, sampling)
    assert gpu.stats()["preemptions"] > 0 and gpu.stats()["cached_tokens"] > 0
    assert {result.outputs[0].finish_reason for result in results} == {"stop", "length"}
    for result, on_cpu in zip(results, llm.generate(prompts, sampling), strict=True):
        assert result.outputs[0].token_ids == on_cpu.outputs[0].token_ids or open_float32.is_half
        assert_matches(tiny(), result, top=3, prompt_top=2)


def test_more_rows_and_words_than_a_tile_or_the_staging_holds(open_gpu, tiny, monkeypatch):
    monkeypatch.setattr(slot_table, "MAX_TABLE_EDITS", 16)
    llm, ids = open_gpu(tiny(), max_num_tokens=400), random_ids(300)
    few = llm.generate(ids, params(max_tokens=1))
    assert len(ids) > lm_head.LM_HEAD_TILE_ROWS
    assert_matches(tiny(), few, top=3, prompt_top=2)
    wide = llm.generate(ids, params(max_tokens=2, return_context_logits=True, logprobs=411, logprobs_mode="processed"))
    np.testing.assert_allclose(wide.context_logits, reference_logits(tiny(), ids), atol=references.TOLERANCE)
    assert [len(position) for position in wide.outputs[0].logprobs] == [1, 1]


def test_graphs_change_nothing(open_gpu, tiny):
    prompts, sampling = [random_ids(n, n) for n in (3, 20, 70)], params(temperature=1.0, top_k=30, seed=3, n=2)
    graphed, plain = (open_gpu(tiny(), use_cuda_graph=on).generate(prompts, sampling) for on in (True, False))
    for one, other in zip(graphed, plain, strict=True):
        assert one.prompt_logprobs == other.prompt_logprobs
        assert [output.logprobs for output in one.outputs] == [output.logprobs for output in other.outputs]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", long_except(["llama", "gpt2", "gemma2", "opt-norm-after-projected"], "llama", "gpt2"))
def test_half_precision_is_as_close_as_transformers_and_logits_are_not_rounded(open_gpu, tiny, name, dtype):
    import ml_dtypes  # noqa: F401  (names bfloat16)

    model, ids = tiny(name, dtype=dtype), random_ids(150)
    logits = open_gpu(model, dtype=dtype).generate(ids, params(max_tokens=0, return_context_logits=True)).context_logits
    assert (logits.astype(dtype) != logits).mean() > 0.9
    ours = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    exact = reference(model, ids)
    assert np.abs(ours - exact).mean() <= 1.25 * np.abs(reference(model, ids, dtype=dtype) - exact).mean()


@on_host
@pytest.mark.parametrize(
    ("faults", "chosen", "said"),
    [
        ({"full": True}, "an engine with the logprob plugin", []),
        ({"full": True, "plugin_is_broken": True}, "its TensorRT plan", [logging.WARNING]),
        ({}, "its TensorRT plan", []),
        ({"rounds_logits": True}, "cuBLASLt", [logging.INFO]),
    ],
)
def test_the_head_is_checked_at_load(rig, open_llm, tiny, caplog, faults, chosen, said):
    rig(**faults)
    llm = open_llm(tiny(), backend="tensorrt", max_num_tokens=64, kv_cache_config=KvCacheConfig(max_tokens=99))
    assert llm.engine.executor.lm_head.option.name == chosen
    assert [record.levelno for record in caplog.records if "the head will not" in record.message] == said
    assert_matches(tiny(), llm.generate(random_ids(9), params(temperature=1.0)), top=3, prompt_top=2, tolerance=0.05)


def test_the_rig_uses_only_names_that_tensorrt_has():
    host_tensorrt = pytest.importorskip("support.emulator.tensorrt")
    for name in ("IRuntimeCache", "IRuntimeConfig", "ICudaEngine", "IExecutionContext"):
        ours = {member for member in vars(getattr(host_tensorrt, name)) if not member.startswith("_")}
        assert ours and ours <= set(dir(getattr(host_tensorrt.real, name)))


def test_every_scoring_field_comes_from_the_logprob_kernel(open_gpu, tiny):
    llm, sequences = open_gpu(tiny(), max_num_tokens=400), [random_ids(270), random_ids(9), random_ids(30, 1)]
    chosen = [np.random.default_rng(0).integers(0, 411, (len(ids) - 1, 3)) for ids in sequences]
    asked = {"top_logprobs": 2, "entropy": True, "full": True, "temperature": 0.7}
    for score, ids in zip(llm.score(sequences, token_ids=chosen, **asked), chosen, strict=True):
        assert_score(tiny(), score, token_ids=ids, **asked)
    np.testing.assert_allclose(
        llm.next_token_logprobs([5, 6], [9, 3]), reference(tiny(), [5, 6])[-1, [9, 3]], atol=references.TOLERANCE
    )


def test_many_short_tails_on_shared_prefixes(open_gpu, tiny):
    llm = open_gpu(tiny(), max_num_tokens=400, max_batch_size=40)
    contexts = [random_ids(260 - 120 * (n % 2), n % 2) for n in range(24)]
    for score in llm.score([random_ids(5, n) for n in range(24)], context=contexts):
        assert_score(tiny(), score)


@pytest.mark.parametrize("name", ["mistral-awq", "mixtral-gptq"])
def test_custom_gemms_in_half_precision_are_as_close_as_transformers(open_gpu, tiny, name):
    assert_as_close_as_transformers(open_gpu(tiny(name), dtype="float16"), tiny(name), "float16")
