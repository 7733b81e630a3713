"""Each family and setting, proved on numbers; and configs that must be refused."""

import shutil

import numpy as np
import pytest

from logitrt import SamplingParams
from logitrt.build.families import describe
from support.checkpoints import CONFIGS, edit_json, edit_weights
from support.reference import assert_matches, random_ids

PARAMS = SamplingParams(max_tokens=4, logprobs=2, prompt_logprobs=2, ignore_eos=True)


def check(open_llm, folder):
    assert_matches(folder, open_llm(folder, max_num_tokens=50).generate(random_ids(130), PARAMS), top=2, prompt_top=2)


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_transformers(open_llm, tiny, name):
    check(open_llm, tiny(name))


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("llama", {"dtype": "bfloat16", "max_shard_size": "20KB"}),
        ("gpt2", {"dtype": "float16"}),
        ("neox", {"tokenizer": None}),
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


def test_unused_tensors_are_mentioned(open_llm, tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny("llama-biased-tied"), tmp_path / "model")
    edit_json(folder / "config.json", mlp_bias=False)
    check(open_llm, folder)
    assert "no use for 9 of the checkpoint's tensors" in caplog.text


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
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "mrope_section": [2, 2]}}, "mrope_section"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"logit_scale": 0.5}, "logit_scale"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"num_key_value_heads": 3}, "key/value heads"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        describe(CONFIGS[name] | changes)
