"""Real checkpoints against transformers."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from huggingface_hub import constants, try_to_load_from_cache

from logitrt import LLM, KvCacheConfig, SamplingParams
from support.checkpoints import GPT2, PYTHIA, SMOL, TEXT, TOLERANCE
from support.marks import long_except
from support.reference import assert_matches, assert_score, random_ids, reference
from support.same_bits import assert_same_bits_everywhere

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("tensorrt", "cublas")]
BACKENDS = ["onnxruntime", *GPU_BACKENDS]


@pytest.fixture(scope="module", params=long_except([SMOL, GPT2, PYTHIA], SMOL))
def built(request, tmp_path_factory):
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(request.param, "config.json"):
        pytest.skip(f"{request.param} is not in the cache, and HF_HUB_OFFLINE is set")
    folder = tmp_path_factory.mktemp("engine")
    program = "from logitrt.api.cli.build_engine import main; main()"
    subprocess.run([sys.executable, "-P", "-c", program, request.param, "-o", folder], check=True)
    yield request.param, folder
    (folder / "weights.safetensors").unlink()


def assert_error_is_at_most_a_quarter_more_than_transformers(model, results, dtype, device="cpu"):
    ours, theirs = [], []
    for result in results:
        ids = result.prompt_token_ids + result.outputs[0].token_ids
        positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        exact, half = (
            reference(model, ids, dtype=kind, device=device)[np.arange(len(ids) - 1), ids[1:]]
            for kind in ("float32", dtype)
        )
        ours += np.abs([at[token].logprob for token, at in zip(ids[1:], positions, strict=True)] - exact).tolist()
        theirs += np.abs(half - exact).tolist()
    assert np.mean(ours) <= 1.25 * np.mean(theirs)


def test_an_eos_that_the_tokenizer_appends_is_not_scored(open_llm, built):
    import tokenizers
    import transformers

    model, folder = built
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    plain_ids = tokenizer.encode("The capital of France is Paris")
    eos = (tokenizer.eos_token, tokenizer.eos_token_id)
    appends_eos = tokenizers.processors.TemplateProcessing(["$A", eos[0]], special_tokens=[eos])
    tokenizer.backend_tokenizer.post_processor = appends_eos
    score = open_llm(folder, tokenizer=tokenizer).score(" Paris", context="The capital of France is")
    assert score.sum == pytest.approx(reference(model, plain_ids)[-2, plain_ids[-1]], abs=TOLERANCE.get(model, 1e-3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_alone_batched_chunked_cached_and_preempted(open_float32, built, backend):
    model, folder = built
    llm = open_float32(folder, model, backend=backend, max_num_tokens=16, kv_cache_config=KvCacheConfig(max_tokens=90))
    tolerance = None if open_float32.is_half else TOLERANCE.get(model)
    sampling = SamplingParams(
        max_tokens=16, temperature=0.8, top_p=0.9, seed=0, ignore_eos=True, logprobs=5, prompt_logprobs=5
    )
    prompts = [TEXT, "Hi 🦊", "The capital of France is", TEXT[:90], "1 + 1 =", "A"]
    results = [llm.generate(TEXT, sampling), *llm.generate(prompts, sampling)]
    assert llm.stats()["preemptions"] > 0 and llm.stats()["cached_tokens"] > 0
    assert [result.prompt_token_ids for result in results[1:]] == llm.tokenizer(prompts)["input_ids"]
    for result in results:
        assert_matches(model, result, top=5, prompt_top=5, tolerance=tolerance)
        assert result.outputs[0].text == llm.tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
    if open_float32.is_half:
        assert_error_is_at_most_a_quarter_more_than_transformers(model, results, "float16")


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_gpu_error_is_at_most_a_quarter_more_than_transformers(open_llm, built, backend):
    model, folder = built
    llm = open_llm(folder, backend=backend, max_num_tokens=384)  # both of TensorRT's profiles, with little to compile
    dtype = "bfloat16" if model == SMOL else "float16"
    sampling = SamplingParams(max_tokens=200, temperature=1.0, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    results = llm.generate([TEXT[start:] for start in range(0, 100, 10)], sampling)
    assert sum(len(result.outputs[0].token_ids) for result in results) >= 2000
    assert_error_is_at_most_a_quarter_more_than_transformers(model, results, dtype, device="cuda")


def test_the_tensorrt_llm_example(monkeypatch):
    monkeypatch.setattr("logitrt.runtime.backends.select.gpu_unavailable_reason", lambda: "the tolerance is the CPU's")
    llm = LLM(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        max_batch_size=2,
        use_cuda_graph=False,
        kv_cache_config=KvCacheConfig(enable_block_reuse=False),
        enable_trtllm_sampler=True,
    )
    params = SamplingParams(max_tokens=9, temperature=0.0, add_special_tokens=False, logprobs=True)
    for out in llm.generate(["The future of AI is", "The president of the United States is"], params):
        assert [[entry.rank for entry in position.values()] for position in out.outputs[0].logprobs] == [[1]] * 9
        assert_matches(SMOL, out, top=0)
    answer = llm.chat([{"role": "user", "content": "What is the capital of France?"}]).outputs[0]
    assert "Paris" in answer.text and (answer.finish_reason, answer.token_ids[-1]) == ("stop", 2)


def test_gpt2s_bytes_and_long_positions(open_llm):
    llm = open_llm(GPT2)
    result = llm.generate("Hi 🦊", SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=50257))
    spelled = [at[token].decoded_token for token, at in zip([12520, 99, 232], result.prompt_logprobs[1:], strict=True)]
    assert spelled == ["bytes:\\x20\\xf0\\x9f", "bytes:\\xa6", "bytes:\\x8a"]
    assert len({entry.decoded_token for entry in result.outputs[0].logprobs[0].values()}) == 50257
    full = llm.generate(random_ids(1024, vocab=5000), SamplingParams(prompt_logprobs=0, logprobs=0))
    assert_matches(GPT2, full, top=0, prompt_top=0)


def test_pythias_softmax_covers_its_whole_head_in_memory_that_does_not_grow_with_the_prompt(open_llm):
    llm = open_llm(PYTHIA, max_num_tokens=2048, kv_cache_config=KvCacheConfig(max_tokens=2048))
    whole = llm.generate("Hi", SamplingParams(max_tokens=1, logprobs=50304)).outputs[0].logprobs[0]
    assert sum(np.exp(entry.logprob) for entry in whole.values()) == pytest.approx(1, abs=1e-5)
    assert whole[50300].decoded_token == "token_id:50300"
    rows, head = [], llm.engine.executor.network.lm_head
    run, head.run = head.run, lambda names, feed: rows.append(len(feed["hidden"])) or run(names, feed)
    tracemalloc.start()
    llm.generate(random_ids(2048), SamplingParams(max_tokens=0, prompt_logprobs=20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sum(rows), max(rows)) == (2047, 128) and peak < 2048 * 50304 * 4 / 4


def test_scores_at_real_joins(open_llm, built):
    model, folder = built
    llm, asked = open_llm(folder), {"top_logprobs": 5, "entropy": True}
    contexts = ["The capital of France is", "I saw some", "The capital is ", llm.tokenizer.eos_token, "", None]
    texts = [" Paris", "thing", "Paris", "Paris", "Paris", "Paris is large"]
    for scores in [llm.score(texts, context=contexts, **asked) for _ in ("cold", "warm")]:
        assert [score.tokens for score in scores[:3]] == [[" Paris"], [" something"], [" Paris"]]
        for score in scores:
            assert_score(model, score, tolerance=TOLERANCE.get(model, 1e-3), **asked)


@pytest.mark.parametrize("backend", ["onnxruntime", GPU_BACKENDS[1]])
def test_deterministic_keeps_every_bit(open_llm, built, backend):
    assert_same_bits_everywhere(
        lambda **options: open_llm(built[1], backend=backend, deterministic=True, **options), crowd=4
    )
