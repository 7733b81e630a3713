"""`LLM` with per-request adapters on the GPU back ends, against PEFT."""

from functools import cache

import numpy as np
import pytest

from logitrt import KvCacheConfig, LoRARequest, SamplingParams
from logitrt.build.builder import build_engine
from support import reference as references
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.checkpoints import CONFIGS
from support.devices import skipping_tf32
from support.image_prompts import ImageReference
from support.marks import long_except
from support.reference import assert_position, random_ids, reference
from support.vision_models import VISION_MODELS, picture

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
# More adapters than slots. The second has ranks that differ within one fused linear, and leaves layers out.
VARIANTS = [{"r": 20}, {"r": 3, "rank_pattern": {"k_proj": 17}, "exclude_modules": r".*\.0\..*"}, {"r": 16}]
BESIDE_EXPERTS = ("k_proj", "o_proj", "layers.0.mlp.up_proj", "layers.2.mlp.gate_proj", "layers.2.mlp.down_proj")
# A family for each way in which the stages use a linear's input or output.
FAMILIES = [
    "llama",
    "llama-biased-tied",
    "gpt2",
    "neox",
    "gemma2",
    "granite",
    "olmo2",
    "phi3",
    "opt-norm-after-projected",
    "falcon-new-decoder-one-norm",
    "qwen3-moe-dense-layers",
    "neox-awq",
    "qwen2-gptq",
    "mixtral-gptq",
]


@pytest.fixture(scope="module")
def requests_for(tmp_path_factory):
    """A `LoRARequest` for each variant, and then None."""

    @cache
    def make(checkpoint, **config):
        folders = [
            save_adapter(checkpoint, tmp_path_factory.mktemp("adapter"), seed, **variant | config)
            for seed, variant in enumerate(VARIANTS)
        ]
        return [*(LoRARequest(folder.name, number, str(folder)) for number, folder in enumerate(folders, 1)), None]

    return make


def expected_rows(checkpoint, request, ids):
    if request is None:
        return reference(checkpoint, ids)
    return peft_logprobs(peft_model(checkpoint, request.lora_path), ids)


def assert_generates_as_peft(llm, checkpoint, requests):
    prompts = [random_ids(21) + random_ids(number, number) for number in range(len(requests))]
    params = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, ignore_eos=True)
    for request, result in zip(requests, llm.generate(prompts, params, lora_request=requests), strict=True):
        (output,) = result.outputs
        ids = result.prompt_token_ids + output.token_ids
        positions = [*result.prompt_logprobs[1:], *output.logprobs]
        for position, token, row in zip(positions, ids[1:], expected_rows(checkpoint, request, ids[:-1]), strict=True):
            assert_position(position, token, row, 2, references.TOLERANCE)


@pytest.mark.parametrize("name", long_except(FAMILIES, "qwen2-gptq"))
def test_adapters_and_the_base_model_share_steps(open_gpu, open_float32, tiny, requests_for, name):
    llm = open_gpu(tiny(name), **LORA)
    if open_float32.is_half and "num_experts_per_tok" in CONFIGS[name]:
        pytest.skip("in half precision, no tolerance covers a token whose routing was nearly tied")
    # PEFT would take a bare "up_proj" to mean the experts' too.
    config = {"target_modules": BESIDE_EXPERTS, "exclude_modules": None} if name == "qwen3-moe-dense-layers" else {}
    assert_generates_as_peft(llm, tiny(name), requests_for(tiny(name), **config))


@pytest.mark.long
def test_a_stored_engine_takes_adapters_without_graphs_and_after_a_sleep(open_gpu, tiny, requests_for, tmp_path):
    folder = build_engine(tiny(), tmp_path / "engine", backend="onnxruntime")
    llm = open_gpu(folder, checkpoint=tiny(), use_cuda_graph=False, **LORA)
    assert_generates_as_peft(llm, tiny(), requests_for(tiny()))
    llm.sleep()
    llm.wake_up()
    assert_generates_as_peft(llm, tiny(), requests_for(tiny())[::-1])


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral-awq"])
def test_half_precision_is_as_close_as_peft(open_gpu, tiny, requests_for, name, dtype):
    import torch

    request = requests_for(tiny(name))[0]
    ids = random_ids(60)
    model = peft_model(tiny(name), request.lora_path)
    exact = peft_logprobs(model, ids[:-1])
    theirs = peft_logprobs(model.to(getattr(torch, dtype)), ids[:-1])
    ours = open_gpu(tiny(name), dtype=dtype, **LORA).score(ids, full=True, lora_request=request).distribution
    assert np.abs(ours - exact).mean() <= 1.25 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize(
    ("name", "dtype"),
    long_except([("llama", "bfloat16"), ("llama", "float32"), ("qwen2-gptq", "float16")], ("llama", "bfloat16")),
)
def test_deterministic_keeps_every_bit_whichever_adapters_share_a_step(
    somewhere, open_llm, tiny, requests_for, name, dtype
):
    def open_one(max_num_tokens, **options):
        cache = KvCacheConfig(max_tokens=300, enable_block_reuse=False)
        shared = {"backend": "cublas", "dtype": dtype, "deterministic": True, "max_batch_size": 8}
        return open_llm(tiny(name), max_num_tokens=max_num_tokens, kv_cache_config=cache, **shared, **options)

    requests = requests_for(tiny(name))
    prompt = random_ids(19)
    params = SamplingParams(max_tokens=3, temperature=1.0, seed=0, ignore_eos=True, logprobs=2, prompt_logprobs=2)
    one_slot = open_one(32, **LORA | {"max_loras": 1, "max_lora_rank": 64})
    alone = [one_slot.generate(prompt, params, lora_request=request) for request in requests[:-1]]
    alone.append(open_one(32).generate(prompt, params))

    crowded = open_one(13, **LORA | {"max_loras": 3})
    together = crowded.generate([prompt] * len(requests), params, lora_request=requests[::-1])[::-1]
    scores = crowded.score([each.outputs[0].token_ids for each in alone], context=prompt, lora_request=requests)
    for own, among, score in zip(alone, together, scores, strict=True):
        assert among.prompt_logprobs == own.prompt_logprobs
        assert among.outputs[0].logprobs == own.outputs[0].logprobs
        assert score.logprobs.tobytes() == own.outputs[0].token_logprobs.tobytes()
    assert len({score.logprobs.tobytes() for score in scores}) == len(requests)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["tensorrt", "cublas"])
def test_an_adapter_applies_beside_an_images_deepstack_features(
    somewhere, open_llm, vision_checkpoint, requests_for, backend
):
    checkpoint = vision_checkpoint("qwen3-vl")
    request = requests_for(checkpoint)[0]
    with skipping_tf32():
        cache = KvCacheConfig(max_tokens=300)
        llm = open_llm(checkpoint, backend=backend, dtype="float32", max_num_tokens=23, kv_cache_config=cache, **LORA)
    images = [picture(seed=1)]
    context = {"prompt": f"See {VISION_MODELS['qwen3-vl'].placeholder} and say", "images": images}
    score = llm.score(" what it is", context=context, lora_request=request)

    with_adapter = ImageReference(checkpoint)
    with_adapter._model = peft_model(checkpoint, request.lora_path).base_model.model
    rows = with_adapter.rows(score.context_token_ids + score.token_ids[:-1], images)[-len(score.token_ids) :]
    expected = rows[np.arange(len(rows)), score.token_ids]
    np.testing.assert_allclose(score.logprobs, expected, atol=references.TOLERANCE)
