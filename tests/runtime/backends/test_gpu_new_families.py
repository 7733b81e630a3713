"""The families whose layers differ, through `LLM` on both GPU back ends, on host kernels and on a GPU."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from logitrt import KvCacheConfig, LoRARequest, SamplingParams
from logitrt.build.weights import dlpack
from logitrt.plugins.elementwise.cuda import ActivationKernels, NormKernel
from logitrt.plugins.gemm.experts import RouterKernels
from logitrt.runtime.backends.gpu.checks.stages import AccuracyError
from logitrt.runtime.backends.gpu.mixers import slot_table
from logitrt.runtime.backends.gpu.tensorrt import TensorRtStages
from logitrt.runtime.config import EngineOptions
from support import reference as references
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.checkpoints import edit_weights, random_model, save_checkpoint
from support.emulator.device import EmulatedDevice
from support.new_families import NEW_CONFIGS
from support.reference import assert_as_close_as_transformers, assert_matches, assert_score, random_ids
from support.same_bits import assert_same_bits_everywhere

PARAMS = SamplingParams(max_tokens=5, temperature=1.0, seed=0, logprobs=3, prompt_logprobs=2, ignore_eos=True)
TEXT_MODELS = [name for name, config in NEW_CONFIGS.items() if "text_config" not in config]
ONE_OF_EACH_KIND = ["qwen3-next", "gemma4-shared-kv", "gemma4-moe", "gpt-oss", "deepseek-v3"]


def assert_generates(llm, model, prompts, sampling=PARAMS):
    for result in llm.generate(prompts, sampling):
        assert_matches(model, result, top=3, prompt_top=2)


def assert_right_everywhere(llm, model):
    """`llm` holds 150 tokens, so these are chunked, branched from the cache and preempted."""
    prompt = random_ids(100)
    assert_generates(llm, model, [prompt, [7]])
    assert_generates(llm, model, [prompt[:70] + random_ids(9, 1), [*prompt, 5]])
    assert llm.stats()["cached_tokens"] > 0
    for score in llm.score([random_ids(n, n) for n in range(1, 5)], context=prompt[:90]):
        assert_score(model, score)
    assert_generates(llm, model, [random_ids(30, seed) for seed in range(2, 6)], replace(PARAMS, max_tokens=14))
    assert llm.stats()["preemptions"] > 0


@pytest.fixture
def open_cublas(somewhere, open_llm):
    return partial(open_llm, backend="cublas", dtype="float32", max_batch_size=8)


@pytest.fixture
def own_window_pool(monkeypatch):
    """Gives the sliding-window layers the least pool that holds a window and a step, as a full GPU would."""
    fit_pools = EngineOptions.fit_pools

    def fit_with_window_pool(options, requested, *arguments):
        window_tokens = requested.window + requested.max_num_tokens
        return replace(fit_pools(options, requested, *arguments), window=requested.window, window_tokens=window_tokens)

    monkeypatch.setattr(EngineOptions, "fit_pools", fit_with_window_pool)


@pytest.mark.long
@pytest.mark.parametrize("name", NEW_CONFIGS)
def test_families_match_transformers(open_gpu, open_float32, tiny, name):
    llm = open_gpu(tiny(name), pool=150, max_num_tokens=32)
    if open_float32.is_half:
        assert_as_close_as_transformers(llm, tiny(name), "float16")
    else:
        assert_right_everywhere(llm, tiny(name))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-shared-kv"])
def test_generated_and_rescored_logprobs_are_right_and_have_the_same_bits(open_cublas, tiny, name):
    cache = KvCacheConfig(max_tokens=150, enable_block_reuse=False)
    llm = open_cublas(tiny(name), max_num_tokens=16, max_seq_len=48, kv_cache_config=cache, deterministic=True)
    prompt = random_ids(40)
    result = llm.generate([[7], prompt], PARAMS)[1]
    assert_matches(tiny(name), result, top=3, prompt_top=2)
    scored = llm.score(result.outputs[0].token_ids, context=prompt)
    assert scored.logprobs.tobytes() == result.outputs[0].token_logprobs.tobytes()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, "float32") for name in TEXT_MODELS] + [(name, "bfloat16") for name in ONE_OF_EACH_KIND]
)
def test_the_same_bits_everywhere(open_cublas, tiny, name, dtype):
    assert_same_bits_everywhere(partial(open_cublas, tiny(name), dtype=dtype, deterministic=True), crowd=5)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_half_precision_is_as_close_as_transformers(open_gpu, tiny, name, dtype):
    assert_as_close_as_transformers(open_gpu(tiny(name), dtype=dtype, max_num_tokens=16), tiny(name), dtype)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "gemma4-shared-kv", "gpt-oss"])
def test_sliding_window_layers_in_a_pool_of_their_own(open_cublas, own_window_pool, tiny, monkeypatch, name):
    monkeypatch.setattr(slot_table, "MAX_TABLE_EDITS", 16)
    llm = open_cublas(tiny(name), max_num_tokens=80, kv_cache_config=KvCacheConfig(max_tokens=150))
    executor = llm.engine.executor
    assert {len(cache) for cache in executor.decoder.pools} == {150, executor.limits.window_tokens}
    prompt = random_ids(140)
    assert_generates(llm, tiny(name), [prompt, [7], prompt[:70] + random_ids(9, 1)])
    for score in llm.score([random_ids(n, n) for n in range(1, 13)], context=prompt[:135]):
        assert_score(tiny(name), score)


@pytest.mark.long
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_sleep_drops_every_pool_and_new_weights_take_effect(open_cublas, tiny, tmp_path, name):
    changed = shutil.copytree(tiny(name), tmp_path / "changed")
    edit_weights(changed, lambda weights: weights.update({name: array * 0.75 for name, array in weights.items()}))
    llm = open_cublas(tiny(name), max_num_tokens=16, kv_cache_config=KvCacheConfig(max_tokens=150))
    prompts = [random_ids(30)]
    assert_generates(llm, tiny(name), prompts)
    llm.sleep()
    executor = llm.engine.executor
    kept = {copy.address for copy in executor._offloader._host_copies}
    assert not kept & {pool.address for pool in executor.decoder.pools}
    llm.wake_up()
    assert_generates(llm, tiny(name), prompts)
    llm.update_weights(changed)
    assert_generates(llm, changed, prompts)


@pytest.mark.long
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_new_weights_from_device_memory(request, open_cublas, tiny, monkeypatch, name):
    on_gpu = request.node.get_closest_marker("gpu")
    if not on_gpu:
        monkeypatch.setattr(dlpack, "_CUDA", dlpack._CPU)  # the emulator's device memory is the host's
    llm = open_cublas(tiny(name), max_num_tokens=16, kv_cache_config=KvCacheConfig(max_tokens=150))
    llm.update_weights(random_model(NEW_CONFIGS[name], 1).to("cuda" if on_gpu else "cpu").state_dict())
    assert_generates(llm, tiny(name, seed=1), [random_ids(20)])


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "deepseek-v3"])
def test_an_adapter_matches_peft_beside_the_base_model(open_gpu, tiny, tmp_path, name):
    targets = [
        "q_proj",
        "q_a_proj",
        "q_b_proj",
        "kv_a_proj_with_mqa",
        "in_proj_qkv",
        "in_proj_z",
        "in_proj_a",
        "o_proj",
    ]
    folder = save_adapter(tiny(name), tmp_path / "adapter", target_modules=targets)
    llm = open_gpu(tiny(name), max_num_tokens=16, enable_lora=True, max_loras=1, max_lora_rank=16)
    ids = random_ids(30)
    adapted, plain = llm.score([ids, ids], full=True, lora_request=[LoRARequest("adapter", 1, str(folder)), None])
    expected = peft_logprobs(peft_model(tiny(name), folder), ids[:-1])
    np.testing.assert_allclose(adapted.distribution, expected, atol=references.TOLERANCE)
    assert_score(tiny(name), plain, full=True)


PUBLISHED_SETTINGS = {
    "gpt-oss": {"swiglu_limit": 7.0, "num_local_experts": 128, "num_experts_per_tok": 4},
    "deepseek-v3": {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
}


def _without_the_limit(activate, kernels, **arguments):
    kernels._swiglu_limit = 1e9
    activate(kernels, **arguments)


def _without_the_selection_bias(route, kernels, **arguments):
    zeros = arguments["step"][-len(arguments["selection_bias"]) :]  # a step this small leaves its buffer's end unused
    return route(kernels, **arguments | {"selection_bias": zeros.view(zeros.shape, np.float32)})


def _without_the_factor(norm, kernel, **arguments):
    norm(kernel, **arguments | {"factor": None})


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "owner", "method", "fault"),
    [
        ("gpt-oss", ActivationKernels, "activate", _without_the_limit),
        ("deepseek-v3", RouterKernels, "route", _without_the_selection_bias),
        ("gemma4", NormKernel, "__call__", _without_the_factor),
    ],
    ids=["limit", "selection bias", "layer scalar"],
)
def test_the_check_at_load_passes_rounding_and_finds_a_fault(
    open_cublas, tmp_path, monkeypatch, name, owner, method, fault
):
    model = save_checkpoint(tmp_path, NEW_CONFIGS[name] | PUBLISHED_SETTINGS.get(name, {}))
    load = partial(open_cublas, model, dtype="bfloat16", max_num_tokens=16, kv_cache_config=KvCacheConfig(max_tokens=9))
    load()
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda kernels, **arguments: fault(right, kernels, **arguments))
    with pytest.raises(AccuracyError, match="stage has a relative error"):
        load()


@pytest.mark.host_kernels
def test_a_model_that_does_not_fit_is_refused_before_its_plans(rig, open_llm, tiny, monkeypatch):
    trt = rig()
    monkeypatch.setattr(EmulatedDevice, "free_memory", lambda device: 2**18)
    monkeypatch.delattr(TensorRtStages, "__init__")
    with pytest.raises(MemoryError, match=r"needs at least 0\.\d MiB of GPU memory, .* but 0\.2 MiB are free"):
        open_llm(tiny(), backend="tensorrt", dtype="float32", max_num_tokens=16)
    assert not trt.device.holds_resources
