"""Bad input gets an error that names the cause, before any work, and harms nothing else."""

import numpy as np
import pytest

from logitrt import LLM, EngineError, KvCacheConfig, SamplingParams
from logitrt.runtime.backends import select as backends
from support.checkpoints import POSITIONS, VOCAB, edit_weights
from support.reference import assert_matches, random_ids


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5, VOCAB], {}, f"prompt 1 has token id {VOCAB}, out of range"),
        ([5, -1], {}, "token id -1"),
        ([5, 2**70], {}, "out of range"),
        (np.array([5, 2**32 + 5]), {}, "out of range"),
        ([5, 1.0], {}, "must hold token ids"),
        ([5, True], {}, "must hold token ids"),
        ("", {}, "prompt 1 is empty"),
        ([], {}, "prompt 1 is empty"),
        ({"prompt_token_ids": []}, {}, "prompt 1 is empty"),
        (None, {}, "prompt 1 must be a list of token ids"),
        (b"Hi", {}, "prompt 1 must be"),
        ({"prompt": "Hi", "multi_modal_data": 1}, {}, "multi_modal_data"),
        ("a\ud83e", {}, "lone surrogate at index 1"),
        ([5] * (POSITIONS + 1), {}, "prompt 1 has 321 tokens, but this model holds 320; shorten it or set truncate_"),
        ([5], {"stop_token_ids": [VOCAB]}, "stop_token_ids has token id 411"),
        ([5], {"stop_token_ids": [-1]}, "stop_token_ids has token id -1"),
        ([5], {"end_id": VOCAB}, "end_id has token id 411"),
        ([5], {"logprobs": VOCAB + 1}, "logprobs=412 is more than"),
        ([5], {"prompt_logprobs": VOCAB + 1}, "prompt_logprobs=412"),
    ],
)
def test_a_bad_prompt_stops_the_call_before_any_work(llm, prompt, settings, message):
    before = llm.stats()
    with pytest.raises(ValueError, match=message):
        llm.generate(["fine", prompt], [SamplingParams(), SamplingParams(**settings)])
    llm.generate([5], SamplingParams(max_tokens=0))
    assert llm.stats()["prompt_tokens"] == before["prompt_tokens"] + 1


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"temperature": -0.1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": "hot"},
        {"top_p": 1.1},
        {"top_k": -2},
        {"n": 0},
        {"seed": "x"},
        {"logprobs": -1},
        {"prompt_logprobs": 1.5},
        {"logprobs_mode": "logits"},
        {"stop": [""]},
        {"stop": [5]},
        {"stop": "x", "detokenize": False},
        {"ignore_eos": "no"},
        {"truncate_prompt_tokens": 0},
        {"min_tokens": 33},
        {"min_p": 1.1},
        {"best_of": 2, "n": 3},
        {"repetition_penalty": 0},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "1"},
        {"logit_bias": {-1: 1.0}},
        {"logit_bias": {5: float("inf")}},
        {"logit_bias": [5]},
        {"bad": ""},
        {"guided_decoding": "a"},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(llm, settings):
    name = next(iter(settings))
    with pytest.raises(ValueError, match=name):
        SamplingParams(**settings)
    changed = SamplingParams()
    vars(changed).update(settings)
    with pytest.raises(ValueError, match=name):
        llm.generate("Hi", changed)


def test_settings_that_ask_for_nothing_are_accepted(llm):
    neutral = {"min_tokens": 0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "logit_bias": {}, "best_of": 1}
    sampling = SamplingParams(temperature=0, top_k=-1, top_p=1, stop=[], **neutral)
    assert llm.generate("Hi", sampling).outputs[0].token_ids == llm.generate("Hi").outputs[0].token_ids


def test_forms_of_input(llm):
    assert llm.generate([]) == []
    assert llm.generate(np.array([5, 6])).prompt_token_ids == llm.generate((np.int64(5), 6)).prompt_token_ids == [5, 6]
    assert [result.prompt_token_ids for result in llm.generate(np.array([[5], [6]]))] == [[5], [6]]
    assert [result.prompt for result in llm.generate(iter(["b", [5], {"prompt": "a"}]))] == ["b", None, "a"]
    assert llm.generate([*range(400)], SamplingParams(truncate_prompt_tokens=3)).prompt_token_ids == [397, 398, 399]
    for call, message in [
        (lambda: llm.generate(["a", "b"], [SamplingParams()]), "2 inputs but 1 sampling_params"),
        (lambda: llm.generate("a", {"max_tokens": 1}), "must be a SamplingParams"),
        (lambda: llm.generate(5), "inputs must be"),
        (lambda: llm.generate_async(["a", "b"]), "takes one prompt"),
        (lambda: llm.generate_async([]), "empty"),
        (lambda: llm.chat([]), "at least one message"),
        (lambda: llm.chat([{"role": "user"}]), "content of message 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_request_larger_than_the_pool_is_refused_and_one_that_fills_it_runs(open_llm, tiny):
    llm = open_llm(tiny(), kv_cache_config=KvCacheConfig(max_tokens=40, tokens_per_block=32), max_seq_len=60)
    running = llm.generate_async(random_ids(10), SamplingParams(max_tokens=31, ignore_eos=True, logprobs=0))
    with pytest.raises(ValueError, match="needs 41 tokens of K/V cache, but the pool holds 40"):
        llm.generate(random_ids(10), SamplingParams(max_tokens=32))
    with pytest.raises(ValueError, match="61 tokens, but max_seq_len is 60"):
        llm.generate(random_ids(61))
    assert running.result().outputs[0].length == 31
    assert_matches(tiny(), running, top=0)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.5}, {"max_tokens": 0, "prompt_logprobs": 1}])
def test_a_nan_fails_only_the_request_that_met_it(open_llm, tiny, checkpoint, sampling):
    edit_weights(checkpoint, lambda weights: weights["model.embed_tokens.weight"].__setitem__(0, np.nan))
    llm, shared = open_llm(checkpoint), random_ids(12)
    valid = SamplingParams(max_tokens=2, logprobs=1, prompt_logprobs=1)
    with pytest.raises(EngineError, match=r"prompt 0 failed: .*NaN") as failure:
        llm.generate([[*shared, 0, 5], [*shared, 7]], [SamplingParams(**sampling), valid])
    assert_matches(tiny(), failure.value.outputs[1], top=1, prompt_top=1)
    assert_matches(tiny(), llm.generate([*shared, 8], valid), top=1, prompt_top=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tensorrt"}, "backend='tensorrt' is not available: no GPU here"),
        ({"backend": "cublas"}, "backend='cublas' is not available: no GPU here"),
        ({"dtype": "int8"}, "int8"),
        ({"dtype": "bfloat16"}, "dtype='bfloat16' needs a GPU"),
        ({"dtype": "half", "backend": "onnxruntime"}, "float32 only"),
        ({"deterministic": "yes"}, "deterministic"),
        ({"backend": "vulkan"}, "vulkan"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_seq_len": POSITIONS + 1}, "max_seq_len is 321"),
        ({"revision": "main"}, "revision"),
        ({"kv_cache_config": 0.5}, "kv_cache_config"),
        ({"tokenizer": 5}, "tokenizer=5"),
    ],
)
def test_bad_engine_options(tiny, monkeypatch, options, message):
    monkeypatch.setattr(backends, "gpu_unavailable_reason", lambda: "no GPU here")
    with pytest.raises(ValueError, match=message):
        LLM(tiny(), **options)


def test_auto_says_which_back_end_and_why(open_llm, tiny, monkeypatch, caplog):
    monkeypatch.setattr(backends, "gpu_unavailable_reason", lambda: "no GPU here")
    assert open_llm(tiny(), backend="auto", dtype="float32").backend == "onnxruntime"
    assert caplog.messages.count("using the onnxruntime back end: no GPU here") == 1
