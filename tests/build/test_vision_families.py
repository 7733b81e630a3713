"""Each vision-language family and setting, proved on numbers; and the configs and tensors that must be refused."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from logitrt.build.builder import open_model
from logitrt.build.families import describe
from logitrt.runtime.backends.cpu.executor import OnnxRuntimeExecutor
from support import four_bit
from support.checkpoints import edit_json, edit_weights
from support.reference import TOLERANCE
from support.vision_models import VISION_MODELS, VOCAB, picture, save_vision_checkpoint, vision_config
from support.vision_steps import cpu_executor, image_prompt, run_steps

long = pytest.mark.long
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


def check(folder, image=None, cuts=(), **options):
    prompt = image_prompt(folder, image or picture())
    with cpu_executor(folder, **options) as executor:
        features = executor.image_features.rows(prompt.image, np.arange(len(prompt.features)))
        np.testing.assert_allclose(features, prompt.features, atol=1e-5 * np.abs(prompt.features).max(), rtol=0)
        np.testing.assert_allclose(run_steps(executor, prompt, cuts), prompt.logprobs, atol=TOLERANCE, rtol=0)


@pytest.fixture
def copy_of(vision_checkpoint, tmp_path):
    return lambda name: shutil.copytree(vision_checkpoint(name), tmp_path / "copy")


@pytest.mark.parametrize("name", VISION_MODELS)
def test_features_and_logprobs_match_transformers(vision_checkpoint, name):
    cuts = (2, -3, -2) if name == "gemma3" else (2, 7, -3, -2)  # Gemma's image must lie in one step
    check(vision_checkpoint(name), cuts=cuts)


@long
@pytest.mark.parametrize("size", [(9, 9), (16, 16), (23, 61), (90, 17), (64, 64)])
@pytest.mark.parametrize("name", ["llava-next", "idefics3", "smolvlm", "qwen2.5-vl", "qwen3-vl"])
def test_an_image_of_any_shape_matches(vision_checkpoint, name, size):
    check(vision_checkpoint(name), picture(*size))


@pytest.mark.parametrize(("name", "lost"), [("gemma3", "last_visible"), ("qwen3-vl", "rope_positions")])
def test_the_tiny_models_show_a_wrong_mask_or_position(vision_checkpoint, name, lost):
    prompt = image_prompt(vision_checkpoint(name), picture())
    with cpu_executor(vision_checkpoint(name)) as executor:
        assert np.abs(run_steps(executor, replace(prompt, **{lost: None})) - prompt.logprobs).max() > 0.01


def test_bits_do_not_depend_on_the_step_that_an_image_token_is_in(vision_checkpoint):
    folder = vision_checkpoint("qwen3-vl")
    prompt = image_prompt(folder, picture())
    with cpu_executor(folder, deterministic=True) as executor:
        whole = run_steps(executor, prompt)
        executor.image_features.clear()
        np.testing.assert_array_equal(run_steps(executor, prompt, cuts=(6, 7, 11)), whole)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"image_token_index": VOCAB + 40}),
        ("llava", {"vision_feature_layer": 1, "projector_hidden_act": "relu", "tie_word_embeddings": True}),
        pytest.param("llava", {"vision_feature_select_strategy": "full", "vision_feature_layer": -1}, marks=long),
        pytest.param("llava", {"vision_config": {"hidden_act": "gelu", "layer_norm_eps": 0.3}}, marks=long),
        pytest.param("llava", {"text_config": {"model_type": "mixtral", "num_local_experts": 3}}, marks=long),
        pytest.param("llava-siglip", {"vision_feature_select_strategy": "default"}, marks=long),
        pytest.param("llava-next", {"vision_feature_layer": [-3, 3], "multimodal_projector_bias": False}, marks=long),
        pytest.param("idefics3", {"vision_config": {"image_size": 28}, "tie_word_embeddings": True}, marks=long),
        pytest.param("gemma3", {"mm_tokens_per_image": 4, "tie_word_embeddings": False}, marks=long),
        pytest.param("gemma3", {"vision_config": {"vision_use_head": True, "layer_norm_eps": 0.3}}, marks=long),
        pytest.param("qwen2.5-vl", {"vision_config": {"window_size": 24, "fullatt_block_indexes": []}}, marks=long),
        pytest.param(
            "qwen2.5-vl",
            {"text_config": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}},
            marks=long,
        ),
        pytest.param("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [2]}}, marks=long),
        pytest.param("qwen3-vl", {"vision_config": {"rope_parameters": {"rope_theta": 7.0}}}, marks=long),
        pytest.param("qwen3-vl", {"text_config": {"attention_bias": True}, "tie_word_embeddings": False}, marks=long),
        pytest.param("qwen3-vl-moe", {"text_config": {"mlp_only_layers": [1]}}, marks=long),
    ],
)
def test_a_setting_is_applied_as_in_transformers(tmp_path, name, changes):
    check(save_vision_checkpoint(tmp_path, name, **changes))


@pytest.mark.parametrize(
    "name", [name if name in ("llava-next", "qwen2.5-vl") else pytest.param(name, marks=long) for name in VISION_MODELS]
)
def test_the_names_that_weights_have_in_memory(tmp_path, name):
    saving = {"save_original_format": False, "max_shard_size": "100KB"}
    check(save_vision_checkpoint(tmp_path, name, dtype="bfloat16", saving=saving))


def test_llava_as_it_was_published(copy_of):
    def rename(weights):
        for name in list(weights):
            published = name.removeprefix("model.")  # some versions of transformers save it
            published = re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", published)
            weights[published] = weights.pop(name)
        weights["vision_tower.vision_model.embeddings.position_ids"] = np.arange(17)[None]
        assert {"language_model.model.norm.weight", "language_model.lm_head.weight"} <= weights.keys()

    folder = copy_of("llava")
    edit_weights(folder, rename)
    check(folder)


def test_qwen3_experts_as_they_were_published(copy_of):
    def transpose(weights):
        for name, stack in weights.items():
            if name.endswith(("gate_up_proj", "experts.down_proj")):
                assert (stack.shape[1] == 64) == name.endswith("down_proj")  # as transformers holds them
                weights[name] = np.ascontiguousarray(stack.swapaxes(1, 2))

    folder = copy_of("qwen3-vl-moe")
    edit_weights(folder, transpose)
    check(folder)


def test_qwen2_5_with_the_flat_config_that_it_was_published_with(copy_of, vision_checkpoint):
    folder = copy_of("qwen2.5-vl")
    config = vision_config("qwen2.5-vl")
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    config["vision_config"] |= {"in_chans": 3, "spatial_patch_size": 4, "tokens_per_second": 2}
    config |= text | {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
        "sliding_window": 32,
        "use_sliding_window": False,
        "max_window_layers": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    check(folder)
    # Later versions of transformers saved the decoder's settings at both levels.
    saved = json.loads((vision_checkpoint("qwen2.5-vl") / "config.json").read_text())
    assert describe(config | saved) == describe(saved)


def test_a_sparse_config_gets_transformers_defaults():
    """LLaVA 1.5's and Gemma 3's published configs leave out every size that has its default value."""
    clip = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14, "num_hidden_layers": 24}
    llava = describe({"model_type": "llava", "text_config": {"vocab_size": 32064}, "vision_config": clip})
    assert (llava.hidden_size, llava.num_layers, llava.tied_head) == (4096, 32, False)
    assert (llava.vision.num_layers, llava.vision.activation, llava.vision.image_token_id) == (23, "quick_gelu", 32000)

    siglip = {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14}
    text = {"hidden_size": 2560, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    gemma = describe({"model_type": "gemma3", "text_config": text, "vision_config": siglip})
    assert (gemma.vocab_size, gemma.head_dim, gemma.tied_head, gemma.vision.merge_size) == (262208, 256, True, 4)
    assert (gemma.rope_frequencies[0], gemma.window_frequencies[0], gemma.window) == (1 / 8, 1, 1024)


@pytest.mark.parametrize("name", ["qwen3-vl", pytest.param("gemma3", marks=long), pytest.param("llava", marks=long)])
def test_a_four_bit_decoder_with_a_tower_in_floats(copy_of, monkeypatch, name):
    folder = copy_of(name)
    tower = ("self_attn.out_proj", "fc1", "fc2")
    tower += tuple(f"encoder.layers.{layer}.self_attn.{part}_proj" for layer in range(3) for part in "qkv")
    four_bit.quantise(folder, AWQ | {"modules_to_not_convert": tower})
    staged_steps = []
    in_stages = OnnxRuntimeExecutor.run_in_stages
    monkeypatch.setattr(
        OnnxRuntimeExecutor,
        "run_in_stages",
        lambda self, batch, *inputs: staged_steps.append(len(batch.tokens)) or in_stages(self, batch, *inputs),
    )
    cuts = [2, 5, -9, -2, -1] if name == "gemma3" else [2, 5, 7, -9, -2, -1]
    check(folder, cuts=cuts)
    assert len(staged_steps) == len(cuts) - 3  # the four short steps of text ran as one graph


def test_a_four_bit_tower_is_refused_by_name(copy_of):
    folder = copy_of("idefics3")
    four_bit.quantise(folder, AWQ | {"modules_to_not_convert": ["fc1", "fc2"]})
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.q_proj in 4 bits; a quantised vision tower"):
        open_model(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("llava", "layers.1.mlp.fc1.bias", None, "lacks the tensor vision_tower.encoder.layers.1.mlp.fc1.bias"),
        ("llava", "layers.1.mlp.fc1.weight", np.transpose, r"fc1.weight \[32, 56\], but its config calls for \[56, 32"),
        ("llava", "class_embedding", lambda row: row.astype(np.int32), "class_embedding is int32"),
        ("llava-next", "image_newline", None, "lacks the tensor image_newline"),
        ("gemma3", "patch_embedding.weight", lambda kernel: np.moveaxis(kernel, 1, -1), "with the channels first"),
    ],
)
def test_a_missing_or_misshapen_tensor_of_the_tower_is_refused(copy_of, name, tensor, change, message):
    def edit(weights):
        (found,) = (name for name in weights if name.endswith(tensor))
        old = weights.pop(found)
        if change:
            weights[found] = np.ascontiguousarray(change(old))

    folder = copy_of(name)
    edit_weights(folder, edit)
    with pytest.raises(ValueError, match=message):
        open_model(folder)


@pytest.mark.parametrize(
    ("name", "changes", "tensor"),
    [
        ("llava", {"vision_config": {"num_hidden_layers": 2}, "vision_feature_layer": 1}, "encoder.layers.2."),
        ("llava", {"multimodal_projector_bias": False}, "linear_1.bias"),
        ("llava-next", {"model_type": "llava"}, "image_newline"),
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [0]}}, "deepstack_merger_list.1."),
    ],
)
def test_a_tensor_that_the_config_has_no_use_for_is_refused(copy_of, name, changes, tensor):
    folder = copy_of(name)
    edit_json(folder / "config.json", **vision_config(name, **changes))
    with pytest.raises(ValueError, match=f"{tensor}.* no use for"):
        open_model(folder)


def _rope(**settings):
    return {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, **settings}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llava", {"model_type": "paligemma"}, "'paligemma' is a vision-language model.* llava_next"),
        ("llava", {"architectures": ["LlavaForSequenceClassification"]}, "LlavaForSequenceClassification"),
        ("llava", {"text_config": {"model_type": "granite"}}, "text_config's model_type 'granite'"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "vision_config's model_type 'pixtral'"),
        ("llava", {"text_config": {"attention_chunk_size": 16}}, "attention_chunk_size"),
        ("llava", {"text_config": {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}}, "per_layer_config"),
        ("llava", {"text_config": {"quantization_config": AWQ}}, "quantization_config"),
        ("llava", {"vision_config": {"use_qk_norm": True}}, "use_qk_norm"),
        ("llava", {"vision_config": {"hidden_act": "mish"}}, "hidden_act='mish'"),
        ("llava", {"vision_config": {"patch_size": [4, 8]}}, "patch_size"),
        ("llava", {"vision_config": {"image_size": 3}}, "image_size=3"),
        ("llava", {"projector_hidden_act": "tanh"}, "projector_hidden_act='tanh'"),
        ("llava", {"vision_feature_layer": -5}, "vision_feature_layer=-5"),
        ("llava", {"vision_feature_layer": []}, "vision_feature_layer"),
        ("llava", {"vision_feature_select_strategy": "cls"}, "vision_feature_select_strategy"),
        ("llava", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llava-next", {"vision_feature_select_strategy": "full"}, "vision_feature_select_strategy='full'"),
        ("llava-next", {"image_grid_pinpoints": [[16, 24]]}, "image_grid_pinpoints"),
        ("llava-next", {"image_grid_pinpoints": [16, 32]}, "image_grid_pinpoints"),
        ("idefics3", {"scale_factor": 0}, "merge_size"),
        ("gemma3", {"mm_tokens_per_image": 16}, "mm_tokens_per_image=16"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("qwen2.5-vl", _rope(mrope_section=[2, 2, 2]), "mrope_section"),
        ("qwen2.5-vl", _rope(mrope_section=[4, 4]), "mrope_section"),
        ("qwen2.5-vl", _rope(mrope_section=[2, 3, 3], mrope_interleaved=True), "mrope_interleaved"),
        ("qwen2.5-vl", {"text_config": {"head_dim": 32}}, "head_dim"),
        ("qwen2.5-vl", {"vision_config": {"window_size": 4}}, "window_size"),
        ("qwen2.5-vl", {"vision_config": {"out_hidden_size": 32}}, "out_hidden_size"),
        ("qwen3-vl", _rope(mrope_section=[4, 2, 2], mrope_interleaved=False), "mrope_interleaved"),
        ("qwen3-vl", {"text_config": {"sliding_window": 8}}, "sliding_window"),
        ("qwen3-vl", {"vision_config": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}}, "linear"),
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [1, 0]}}, "deepstack_visual_indexes"),
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}}, "deepstack_visual_indexes"),
        ("qwen3-vl", {"vision_config": {"num_position_embeddings": 24}}, "num_position_embeddings"),
        ("qwen3-vl-moe", {"text_config": {"norm_topk_prob": False}}, "norm_topk_prob"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        describe(vision_config(name, **changes))
