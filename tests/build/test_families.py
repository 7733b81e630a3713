"""Each family and setting, proved on numbers; and configs that must be refused."""

import re
import shutil
from dataclasses import MISSING, fields, replace

import numpy as np
import pytest

from logitrt import EngineError, SamplingParams
from logitrt.build.builder import build_engine
from logitrt.build.families import describe
from logitrt.build.model.spec import ModelSpec
from support.checkpoints import CONFIGS, POSITIONS, edit_json, edit_weights
from support.new_families import NEW_CONFIGS
from support.reference import assert_matches, random_ids, reference
from support.same_bits import assert_same_bits_everywhere

PARAMS = SamplingParams(max_tokens=4, logprobs=2, prompt_logprobs=2, ignore_eos=True)
IMAGE_SETTINGS = ("rope_axes", "bidirectional_images", "num_deepstack_layers", "vision")  # these have their own tests
FORMAT_SETTINGS = ("four_bit_group", "four_bit_reordered")  # without these, each linear's tensors give its format


def check(open_llm, folder):
    assert_matches(folder, open_llm(folder, max_num_tokens=50).generate(random_ids(130), PARAMS), top=2, prompt_top=2)


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_transformers_in_chunks_and_from_the_cache(open_llm, tiny, name):
    llm = open_llm(tiny(name), max_num_tokens=50)
    ids = random_ids(300)
    results = [llm.generate(ids, PARAMS), *llm.generate([ids[:200] + random_ids(9, 1), ids[:1], ids[:70]], PARAMS)]
    assert llm.stats()["cached_tokens"] > 200
    for result in results:
        assert_matches(tiny(name), result, top=2, prompt_top=2)


@pytest.mark.parametrize(
    "setting",
    [
        field
        for field in fields(ModelSpec)
        if field.default is not MISSING and field.name not in IMAGE_SETTINGS + FORMAT_SETTINGS
    ],
    ids=lambda field: field.name,
)
def test_switching_off_any_setting_is_noticed(open_llm, tiny, tmp_path, monkeypatch, setting):
    configs = CONFIGS | NEW_CONFIGS
    name = next(name for name in configs if getattr(describe(configs[name]), setting.name) != setting.default)
    spec = describe(configs[name])
    off = {setting.name: setting.default}
    monkeypatch.setattr("logitrt.build.weights.checkpoint.describe", lambda config: replace(spec, **off))
    try:
        engine = build_engine(tiny(name), tmp_path / "engine", backend="onnxruntime")
    except ValueError as error:
        assert re.search("checkpoint (has|lacks)|sliding_window|of 5 experts|dense_mlp_size", str(error))
    else:
        ids = random_ids(130)
        logprobs = open_llm(engine).score(ids, full=True).distribution
        assert np.abs(logprobs - reference(tiny(name), ids[:-1])).max() > 0.01


@pytest.mark.parametrize("name", ["gemma2", "olmo2", "falcon-alibi", "qwen3-moe-normalised", "mixtral-gptq"])
def test_bits_are_the_same_in_any_batch(open_llm, tiny, name):
    assert_same_bits_everywhere(lambda **options: open_llm(tiny(name), deterministic=True, **options), crowd=3)


def test_longrope_stops_at_its_original_length(open_llm, tiny):
    with pytest.raises(ValueError, match=f"this model holds {POSITIONS}"):
        open_llm(tiny("phi3-longrope")).generate(random_ids(POSITIONS + 1))


def test_yarn_at_a_real_models_sizes_has_transformers_frequencies_and_the_longer_length():
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1e6}
    config = CONFIGS["qwen3"] | {"head_dim": 128, "max_position_embeddings": 40960, "rope_parameters": yarn}
    spec = describe(config)
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.for_model(**config))
    np.testing.assert_allclose(spec.rope_frequencies, frequencies, rtol=1e-6)
    assert spec.rope_scale == pytest.approx(scale) and spec.max_positions == 131072


def test_four_bit_weights_stay_four_bit(tiny, tmp_path):
    engine = build_engine(tiny("mistral-awq"), tmp_path / "engine", backend="onnxruntime")
    assert (engine / "weights.safetensors").stat().st_size <= (tiny("mistral-awq") / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("settings", "tensor", "change", "message"),
    [
        ({"group_size": 32}, "scales", np.copy, "group_size=32 calls for"),
        ({"desc_act": False}, "scales", np.copy, "g_idx does not agree"),
        ({"quant_method": "awq"}, "scales", np.copy, "but awq with"),
        ({}, "qweight", lambda words: words.astype(np.float32), "k_proj.qweight float32"),
        ({}, "g_idx", lambda groups: groups + 1, "k_proj.g_idx does not agree"),
    ],
)
def test_four_bit_tensors_that_contradict_their_config_are_refused(
    open_llm, tiny, tmp_path, settings, tensor, change, message
):
    folder = shutil.copytree(tiny("qwen2-gptq"), tmp_path / "model")
    name = f"model.layers.1.self_attn.k_proj.{tensor}"
    edit_json(folder / "config.json", quantization_config=CONFIGS["qwen2-gptq"]["quantization_config"] | settings)
    edit_weights(folder, lambda weights: weights.update({name: change(weights[name])}))
    with pytest.raises(ValueError, match=message):
        open_llm(folder)


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("llama", {"dtype": "bfloat16", "max_shard_size": "20KB"}),
        ("gpt2", {"dtype": "float16"}),
        ("neox", {"tokenizer": None}),
        ("gemma3", {"dtype": "bfloat16"}),
        ("mixtral", {"save_original_format": False}),
    ],
)
def test_other_ways_of_saving(open_llm, tiny, name, saving):
    folder = tiny(name, **saving)
    assert (len(list(folder.glob("*.safetensors"))) > 3) == ("max_shard_size" in saving)
    check(open_llm, folder)


def test_tensors_of_mixed_types_are_joined_without_loss(open_llm, checkpoint):
    name = "model.layers.1.self_attn.k_proj.weight"
    edit_weights(checkpoint, lambda weights: weights.update({name: weights[name].astype(np.float16)}))
    check(open_llm, checkpoint)


def test_a_stored_head_that_differs_overrides_the_tie(open_llm, checkpoint):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    check(open_llm, checkpoint)


def test_a_tied_matrix_may_be_stored_as_the_head(open_llm, checkpoint):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    edit_weights(checkpoint, lambda weights: weights.pop("model.embed_tokens.weight"))
    check(open_llm, checkpoint)


def test_old_and_new_spellings_of_rope_agree():
    base = {key: value for key, value in CONFIGS["llama"].items() if key != "rope_parameters"}
    new = describe(base | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 77.0}})
    assert new == describe(base | {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}})
    assert new != describe(base | {"rope_theta": 77.0}) != describe(base)
    neox = describe(CONFIGS["neox"] | {"rotary_pct": 0.5, "rotary_emb_base": 77})
    assert neox == describe(CONFIGS["neox"] | {"rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 77}})


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not a supported family"),
        ("llama", {"model_type": None}, "model_type None"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"rope_scaling": {"rope_type": "proportional", "factor": 2.0}}, "proportional"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "mrope_section": [2, 2]}}, "mrope_section"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"logit_scale": 0.5}, "logit_scale"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"quantization_config": {"quant_method": "fbgemm_fp8"}}, "quantization_config"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"num_key_value_heads": 3}, "key/value heads"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_layers"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 8}}, "bits=8"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "marlin"),
        ("llama", {"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "gemv"),
        ("llama", {"quantization_config": {"quant_method": "awq", "group_size": 16}}, "multiples of 32"),
        ("llama", {"model_type": "mllama", "vision_config": {}}, "'mllama' is a vision-language model"),
        ("gemma3", {"vision_config": {}}, "'gemma3_text' is a vision-language model"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("mixtral", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("falcon-new-decoder", {"parallel_attn": False}, "parallel_attn"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        describe(CONFIGS[name] | changes)


@pytest.mark.parametrize("length", [1, 9])
def test_a_nan_in_four_bit_weights_is_reported(open_llm, tiny, tmp_path, length):
    folder = shutil.copytree(tiny("mistral-awq"), tmp_path / "model")
    edit_weights(folder, lambda weights: weights["model.layers.1.mlp.up_proj.scales"].put(5, np.nan))
    with pytest.raises(EngineError, match="NaN"):
        open_llm(folder).generate(random_ids(length))
