"""The weights of families whose layers differ, by each way that they come: files, updates and adapters."""

import copy
import logging
import pickle
import shutil

import numpy as np
import pytest

from logitrt import LoRARequest
from logitrt.build.builder import build_engine, open_model
from logitrt.build.families.wrappers import OTHER_PARTS
from logitrt.build.weights.tensors import read_pieces
from logitrt.build.weights.update import checkpoint_names, read_update
from support.adapters import base_model, peft_logprobs, peft_model, save_adapter
from support.checkpoints import CONFIGS, edit_weights, random_model, save_checkpoint
from support.marks import long_except
from support.new_families import NEW_CONFIGS
from support.reference import TOLERANCE, random_ids, reference

IDS = random_ids(45)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def logprobs(llm, **options):
    return llm.score(IDS, full=True, **options).distribution


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, "qwen3-next", "gpt-oss", "deepseek-v3", "gemma4-wrapped"))
def test_a_trainers_tensors_give_the_rows_that_the_files_give(tiny, name):
    """One at a time, as a trainer may send them. They are stacked and named as in memory, and borrowed by DLPack."""
    engine = open_model(tiny(name))
    state = base_model(tiny(name)).state_dict()
    if engine.spec.tied_head:
        del state["lm_head.weight"]
    written = {name: np.full(shape, np.nan, np.float32) for name, shape in engine.spec.weight_shapes.items()}
    for hf_name, tensor in state.items():
        for weight, pieces in read_update(engine.manifest, {hf_name: tensor}).items():
            for piece, rows in read_pieces(pieces):
                written[weight][piece.at : piece.at + len(rows)] = rows
    for weight, array in written.items():
        np.testing.assert_array_equal(array, engine.weights[weight].map(), err_msg=weight)


@pytest.mark.parametrize("name", long_except(NEW_CONFIGS, "gpt-oss", "deepseek-v3"))
def test_the_names_that_are_reported_as_missing_are_enough(tiny, name):
    from safetensors.numpy import load_file

    engine = open_model(tiny(name))
    stored = load_file(tiny(name) / "model.safetensors")
    stored |= {hf_name: tensor.numpy() for hf_name, tensor in base_model(tiny(name)).state_dict().items()}
    for weight, shape in engine.spec.weight_shapes.items():
        hf_names = checkpoint_names(engine.manifest, weight, np.ones(shape[0], bool))
        if name != "gemma4-moe" or ".experts." not in hf_names[0]:  # transformers never holds these one by one
            update = read_update(engine.manifest, {hf_name: stored[hf_name] for hf_name in hf_names})
            assert sum(len(piece.rows) for piece in update[weight]) == shape[0]
            assert pickle.loads(pickle.dumps(update)).keys() == update.keys()  # as it reaches the engine's process


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("qwen3-next", ("q_proj.weight", "in_proj_qkvz.weight", "A_log", "conv1d.weight")),
        ("gemma4", ("k_proj.weight", "layer_scalar")),
        ("gpt-oss", ("gate_up_proj", "down_proj_bias", "sinks")),
        ("deepseek-v3", ("kv_b_proj.weight", "kv_a_proj_with_mqa.weight", "e_score_correction_bias")),
    ],
)
def test_a_partial_update_takes_effect(open_llm, tiny, tmp_path, name, endings):
    new = random_model(NEW_CONFIGS[name], seed=1).state_dict()
    new = {hf_name: tensor for hf_name, tensor in new.items() if hf_name.endswith(endings)}
    model = base_model(tiny(name))
    model.load_state_dict(new, strict=False)
    model.save_pretrained(tmp_path)
    llm = open_llm(tiny(name))
    llm.update_weights(new)
    assert np.abs(logprobs(llm) - reference(tmp_path, IDS[:-1])).max() < TOLERANCE


def test_weights_for_other_layers_are_refused_by_the_layer(tiny, tmp_path):
    other = save_checkpoint(tmp_path, NEW_CONFIGS["smollm3"] | {"no_rope_layer_interval": 3}, tokenizer=None)
    with pytest.raises(ValueError, match="another model: layer 1's attention"):
        read_update(open_model(tiny("smollm3")).manifest, other)


@pytest.mark.parametrize(
    ("name", "spare", "not_spare"),
    [
        ("deepseek-v3", "model.layers.3.eh_proj.weight", "model.layers.4.eh_proj.weight"),
        ("qwen3.5-wrapped", "mtp.layers.0.mlp.up_proj.weight", "model.audio_tower.weight"),
        ("gemma4-shared-kv", "model.layers.2.self_attn.k_proj.weight", "model.layers.2.self_attn.sinks"),
    ],
)
def test_only_tensors_that_no_logit_depends_on_are_passed_over(tiny, tmp_path, name, spare, not_spare):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_weights(folder, lambda weights: weights.update({spare: np.ones(3, np.float32)}))
    assert open_model(folder).manifest.files == open_model(tiny(name)).manifest.files
    edit_weights(folder, lambda weights: weights.update({not_spare: np.ones(3, np.float32)}))
    with pytest.raises(ValueError, match=f"has the tensor {not_spare}"):
        open_model(folder)


def test_a_wrapped_model_says_that_it_reads_only_text(open_llm, tiny, caplog):
    with caplog.at_level(logging.INFO, "logitrt"):
        llm = open_llm(tiny("ministral3-wrapped"))
    assert "only the text model of this mistral3 checkpoint is loaded" in caplog.text
    with pytest.raises(ValueError, match="has images, but this model reads only text"):
        llm.generate({"prompt": "A river", "images": [np.zeros((8, 8, 3), np.uint8)]})


_HYBRID = NEW_CONFIGS["qwen3.5"] | {"tie_word_embeddings": False}
_QWEN2 = CONFIGS["llama"] | {"model_type": "qwen2", "head_dim": 12}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2]}
OWN_DECODERS = {
    "gemma4": NEW_CONFIGS["gemma4-moe"],
    "gemma4_unified": NEW_CONFIGS["gemma4"] | {"model_type": "gemma4_unified_text", "num_kv_shared_layers": 2},
    "granite_speech": CONFIGS["granite"],
    "granite_speech_plus": CONFIGS["granite"],
    "kimi_k25": NEW_CONFIGS["deepseek-v3"],
    "minicpm_ocr": _HYBRID,
    "minicpmv4_6": _HYBRID,
    "minicpmv4_7": _HYBRID,
    "qwen2_vl": _QWEN2 | {"model_type": "qwen2_vl_text", "rope_parameters": _MROPE},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": NEW_CONFIGS["qwen3.5-moe"],
}
OWN_SETTINGS = {
    "fast_vlm": {"vision_config": {"model_type": "siglip_vision_model"}},  # its own tower needs timm
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 48, "intermediate_size": 12}},
    "llava_onevision1_5": {"vision_config": {"out_hidden_size": 48}},
}


def random_decoder(text_config):
    """Its two parts. Qwen2-VL's decoder has no class of its own with an lm_head."""
    import transformers

    if text_config.model_type != "qwen2_vl_text":
        model = random_model(text_config.to_dict())
        return model.model, model.lm_head
    plain = random_model(_QWEN2)
    decoder = transformers.Qwen2VLTextModel(text_config)
    decoder.load_state_dict(plain.model.state_dict())
    return decoder, plain.lm_head


def wrapped_model(model_type, text_config):
    """Its towers have their usual names, but are cut down to a few zeros."""
    import torch
    import transformers

    settings = {"text_config": text_config, **OWN_SETTINGS.get(model_type, {})}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    with torch.device("meta"):
        model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, torch.nn.Parameter(torch.zeros([min(size, 6) for size in tensor.shape])))
    decoder, model.lm_head = random_decoder(config.text_config)  # some wrappers give it defaults of their own
    setattr(model.model, "text_model" if model_type == "idefics2" else "language_model", decoder)
    return model.eval()


@pytest.mark.long
@pytest.mark.parametrize("model_type", OTHER_PARTS)
def test_the_text_model_of_each_wrapper(open_llm, tmp_path, model_type):
    model = wrapped_model(model_type, OWN_DECODERS.get(model_type, CONFIGS["qwen2"]))
    # Kimi's tower is reshaped on its way to the published layout, which a few zeros cannot be.
    model.save_pretrained(tmp_path, save_original_format=model_type != "kimi_k25")
    llm = open_llm(tmp_path)
    expected = peft_logprobs(model, IDS[:-1])
    assert np.abs(logprobs(llm) - expected).max() < TOLERANCE
    llm.update_weights(model.state_dict())
    assert np.abs(logprobs(llm) - expected).max() < TOLERANCE


MERGED = {
    "gates and interleaved heads": ("qwen3-next", {"use_dora": True, "target_modules": r".*attn\.\w*proj\w*"}),
    "all-linear on a hybrid with experts": ("qwen3.5-moe", {"target_modules": "all-linear"}),
    "all-linear with a tower": ("qwen3.5-wrapped", {"target_modules": "all-linear"}),
    "keys that are values": ("gemma4", {"use_dora": True}),
    "embeddings by layer": ("gemma4-shared-kv", {"target_modules": r".*(proj|projection|gate|tokens_per_layer)"}),
    "Gemma's experts": ("gemma4-moe", {"target_parameters": STACKS}),
    "transposed experts": ("gpt-oss", {"target_parameters": STACKS}),
    "latent attention": ("deepseek-v3", {}),
    "all-linear on latent attention": ("deepseek-v3-direct-queries", {"target_modules": "all-linear"}),
}


@pytest.mark.parametrize("case", long_except(MERGED, "transposed experts", "latent attention"))
def test_a_merged_adapter_matches_peft(open_llm, tiny, tmp_path, case):
    name, settings = MERGED[case]
    adapter = save_adapter(tiny(name), tmp_path / "adapter", **settings)
    expected = peft_logprobs(peft_model(tiny(name), adapter), IDS[:-1])
    assert np.abs(expected - reference(tiny(name), IDS[:-1])).max() > 0.1
    assert np.abs(logprobs(open_llm(adapter)) - expected).max() < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "module"),
    [("deepseek-v3", "kv_b_proj"), ("qwen3.5-moe", "shared_expert_gate"), ("gemma4-shared-kv", "per_layer_input_gate")],
)
def test_what_only_merging_can_change_is_refused_per_request(open_llm, tiny, tmp_path, name, module):
    adapter = save_adapter(tiny(name), tmp_path / "adapter", target_modules=[module])
    with pytest.raises(ValueError, match=f"{module}.weight cannot be applied per request"):
        logprobs(open_llm(tiny(name), enable_lora=True), lora_request=LoRARequest("tuned", 1, str(adapter)))


@pytest.mark.long
def test_dora_on_the_latents_expansion_is_refused(tiny, tmp_path):
    adapter = save_adapter(tiny("deepseek-v3"), tmp_path / "adapter", target_modules=["kv_b_proj"], use_dora=True)
    with pytest.raises(ValueError, match=r"use_dora is not supported for .*kv_b_proj"):
        build_engine(adapter, tmp_path / "engine", backend="onnxruntime")


WIDE = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
FOUR_BIT = {
    "qwen3-next": ({}, AWQ | {"modules_to_not_convert": ["mlp.gate", "shared_expert_gate"]}),
    "qwen3.5": ({}, GPTQ),
    "gemma4": ({}, GPTQ),
    "deepseek-v3": ({"q_lora_rank": 32}, GPTQ),
}


@pytest.mark.parametrize("name", long_except(FOUR_BIT, "qwen3-next"))
def test_awq_and_gptq(open_llm, tmp_path, name):
    sizes, quantization = FOUR_BIT[name]
    folder = save_checkpoint(tmp_path, NEW_CONFIGS[name] | WIDE | sizes | {"quantization_config": quantization})
    assert all(layer.linear_format("out").kind == "int4" for layer in open_model(folder).spec.layers)
    assert np.abs(logprobs(open_llm(folder)) - reference(folder, IDS[:-1])).max() < TOLERANCE
