"""A checkpoint's weights are read as their writer meant, or refused."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from logitrt import SamplingParams
from logitrt.build.families import describe
from logitrt.build.weights.checkpoint import Checkpoint
from logitrt.build.weights.formats.awq_gptq import FourBitMatrix
from logitrt.build.weights.quantization import read_quantization
from logitrt.build.weights.tensors import ArrayTensor
from support.checkpoints import CONFIGS, edit_json, edit_weights, random_model, save_checkpoint
from support.four_bit import words
from support.reference import assert_matches, random_ids

PARAMS = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, ignore_eos=True)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
BY_GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
MOE = CONFIGS["qwen3-moe-dense-layers"]
# The dense MLP is so wide that its reordered inputs need more room than the experts'.
WIDE_MOE = MOE | {"hidden_size": 64, "intermediate_size": 224, "moe_intermediate_size": 64, "num_experts": 4}


def check(llm, folder):
    assert_matches(folder, llm.generate(random_ids(40), PARAMS), top=2, prompt_top=2)


def with_tensors(source, tmp_path, tensors):
    folder = shutil.copytree(source, tmp_path / "model")
    edit_weights(folder, lambda weights: weights.update(tensors))
    return folder


def read_zeros(zero_words, settings):
    """With every nibble 0 and every scale 1, a weight is minus its zero point."""
    outputs = 8 * zero_words.shape[1]
    arrays = {
        "qweight": np.zeros((4, outputs), np.int32),
        "qzeros": zero_words,
        "scales": np.ones((1, outputs), np.float16),
        "g_idx": np.zeros(32, np.int32),
    }
    matrix = FourBitMatrix(lambda kind: ArrayTensor(kind, arrays[kind]), 32, read_quantization(settings), 32)
    zeros = (-matrix.tensor("weight").map()[:, 0]).tolist()
    assert matrix.tensor("zeros").map()[:, 0].tolist() == zeros
    return zeros


@pytest.mark.parametrize(
    ("zeros", "settings"),
    [
        ([7, 0, 8, 8, 0, 1, 9, 8], GPTQ),
        (np.random.default_rng(0).integers(16, size=8000).tolist(), GPTQ),
        ([8, 8, 8, 8, 8, 0, 1, 1], BY_GPTQMODEL),  # AutoGPTQ could have written this word too
    ],
    ids=["two zeros", "random", "named writer"],
)
def test_gptq_zero_points_stored_as_a_word_less_one_in_each_nibble(zeros, settings):
    assert read_zeros(words(np.array([zeros])) - 0x11111111, settings) == zeros


def test_zero_points_that_autogptq_overwrote_are_read_as_it_reads_them():
    stored = np.zeros((1, 1), np.uint32)
    for place, zero in enumerate([7, 9, 8, 8, 0, 6, 9, 8]):
        stored |= np.uint32(((zero - 1) << 4 * place) & 0xFFFFFFFF)
    assert read_zeros(stored.view(np.int32), GPTQ) == [7, 9, 8, 8, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["falcon-multi-query"] | {"hidden_size": 64, "ffn_hidden_size": 96, "quantization_config": AWQ},
        CONFIGS["mistral-awq"] | {"quantization_config": AWQ | {"zero_point": False, "checkpoint_format": "gemm"}},
        WIDE_MOE | {"quantization_config": AWQ | {"modules_to_not_convert": ["mlp.gate"]}},
        MOE | {"decoder_sparse_step": 1, "mlp_only_layers": [0]},
        MOE | {"mlp_only_layers": [1]},
        MOE | {"num_experts": 0},
    ],
    ids=["falcon awq", "symmetric awq", "awq dense layers", "dense first", "every layer dense", "no experts"],
)
def test_variants_match_transformers(open_llm, tmp_path, config):
    folder = save_checkpoint(tmp_path, config, tokenizer=None)
    check(open_llm(folder), folder)


@pytest.fixture(scope="module")
def dense_layers_gptq(tmp_path_factory):
    config = WIDE_MOE | {"quantization_config": GPTQ | {"desc_act": True}}
    return [save_checkpoint(tmp_path_factory.mktemp("moe"), config, tokenizer=None, seed=seed) for seed in (0, 1)]


def test_four_bit_dense_layers_on_a_gpu(open_gpu, open_float32, dense_layers_gptq):
    old, new = dense_layers_gptq
    llm = open_gpu(old)
    if open_float32.is_half:
        pytest.skip("in float16, no tolerance covers a token whose routing was nearly tied")
    check(llm, old)
    llm.update_weights(new)
    check(llm, new)


def test_dense_layers_take_updates(open_llm, tiny, dense_layers_gptq):
    llm = open_llm(tiny("qwen3-moe-dense-layers"))
    llm.update_weights(random_model(MOE, 1).state_dict())
    check(llm, tiny("qwen3-moe-dense-layers", seed=1))

    old, new = dense_layers_gptq
    llm = open_llm(old)
    llm.update_weights(load_file(new / "model.safetensors"))
    check(llm, new)


def test_activation_scales_take_updates(open_llm, tiny, tmp_path):
    name = "gpt_neox.layers.1.mlp.act.scales"
    scales = load_file(tiny("neox-awq") / "model.safetensors")[name]
    llm = open_llm(with_tensors(tiny("neox-awq"), tmp_path, {name: np.ones_like(scales)}))
    llm.update_weights({name: scales})
    check(llm, tiny("neox-awq"))


def test_activation_scales_are_in_every_layer_or_in_none(tiny, tmp_path):
    folder = shutil.copytree(tiny("neox-awq"), tmp_path / "model")
    edit_weights(folder, lambda weights: weights.pop("gpt_neox.layers.1.mlp.act.scales"))
    with pytest.raises(ValueError, match=r"lacks the tensor layers\.1\.mlp\.act\.scales"):
        Checkpoint(folder)
    edit_weights(folder, lambda weights: weights.pop("gpt_neox.layers.0.mlp.act.scales"))
    assert not Checkpoint(folder).spec.scaled_activation


def test_a_four_bit_lm_head_overrides_the_tie(open_llm, tiny, tmp_path):
    folder = shutil.copytree(tiny("neox-gptq-v2"), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    check(open_llm(folder), folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (AWQ | {"backend": "llm-awq"}, "backend='llm-awq'"),
        (AWQ | {"checkpoint_format": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"activation": {"bits": 8}}, "activation"),
        (GPTQ | {"dynamic": {"-:.*gate$": {}, ".*down_proj": {"bits": 8}}}, "dynamic"),
    ],
)
def test_a_quantisation_setting_that_is_not_applied_is_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=named):
        describe(CONFIGS["mistral-awq"] | {"quantization_config": settings})


def test_a_dynamic_rule_may_leave_the_router_in_floats(open_llm, tmp_path):
    config = WIDE_MOE | {"quantization_config": GPTQ | {"modules_to_not_convert": ["mlp.gate"]}}
    folder = save_checkpoint(tmp_path, config, tokenizer=None)
    edit_json(folder / "config.json", quantization_config=GPTQ | {"dynamic": {"-:.*mlp.gate$": {}}})
    check(open_llm(folder), folder)


def test_a_matrix_may_be_in_floats_but_not_in_an_undeclared_format(open_llm, tiny, tmp_path):
    config = CONFIGS["mistral-awq"] | {"quantization_config": AWQ | {"modules_to_not_convert": ["down_proj"]}}
    folder = save_checkpoint(tmp_path / "partly", config, tokenizer=None)
    assert [module for module, _ in Checkpoint(folder).spec.layer(1).formats] == ["qkv", "out", "up"]
    check(open_llm(folder), folder)
    edit_json(folder / "config.json", remove=["quantization_config"])
    with pytest.raises(ValueError, match=r"q_proj in 4 bits.*no quantization_config"):
        Checkpoint(folder)
    folder = with_tensors(tiny("qwen2-gptq"), tmp_path, {"model.embed_tokens.qweight": np.ones((8, 8), np.int32)})
    with pytest.raises(ValueError, match="quantised embedding"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.3.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.sinks",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.q_proj.weight_scale",
        "model.layers.0.mlp.act.scales",
        "model.layers.0.mlp.down_proj.bias",
        "model.layers.0.ln_attn.bias",  # it ends as an old buffer's name does
        "lm_head.bias",
    ],
)
def test_an_unused_tensor_is_refused_by_name(tiny, llm, tmp_path, name):
    tensors = {name: np.full(48, 0.5, np.float32)}
    with pytest.raises(ValueError, match=f"has the tensor {name}, which its config has no use for"):
        Checkpoint(with_tensors(tiny(), tmp_path, tensors))
    for source in (tensors, tmp_path / "model"):
        with pytest.raises(ValueError, match=name):
            llm.update_weights(source)


def test_biases_that_the_config_denies_are_refused(open_llm, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama-biased-tied"), tmp_path / "model")
    edit_json(folder / "config.json", mlp_bias=False)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj\.bias \(and 8 more\)"):
        open_llm(folder)


def test_a_weight_under_two_names_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match=r"has the tensor (model\.)?norm\.weight"):
        Checkpoint(with_tensors(tiny(), tmp_path, {"norm.weight": np.ones(48, np.float32)}))


def test_harmless_tensors_change_nothing(open_llm, tiny, tmp_path):
    weights = load_file(tiny("gpt2") / "model.safetensors")
    harmless = {
        "transformer.h.0.attn.bias": np.tril(np.ones((1, 1, 8, 8), np.float32)),
        "transformer.h.0.attn.masked_bias": np.array([-1e4], np.float32),
        "transformer.h.0.attn.rotary_emb.inv_freq": np.ones(8, np.float32),
        "transformer.h.0.attn.rotary_emb.cos_cached": np.ones((8, 8), np.float32),
        "transformer.h.0.attn.k_scale": np.ones(1, np.float32),
        "v_head.summary.weight": np.ones((1, 48), np.float32),
        "lm_head.weight": weights["transformer.wte.weight"],
        "lm_head.bias": np.zeros(411, np.float32),
    }
    llm = open_llm(with_tensors(tiny("gpt2"), tmp_path, harmless))
    check(llm, tiny("gpt2"))
    llm.update_weights(weights | harmless)
    check(llm, tiny("gpt2"))
