"""Reading an adapter for requests: where its matrices go, what identifies it, and what is refused."""

import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest

from logitrt.build.adapters import config
from logitrt.build.adapters.load import read_adapter
from logitrt.build.builder import open_model
from support import checkpoints
from support.adapters import edit_adapter, peft_model, save_adapter
from support.vision_models import VISION_MODELS

Q = "base_model.model.model.layers.1.self_attn.q_proj"
A = f"{Q}.lora_A.weight"
B = f"{Q}.lora_B.weight"
QUICK = ("llama", "falcon-new-decoder")
FLOAT_MODELS = [name for name, settings in checkpoints.CONFIGS.items() if "quantization_config" not in settings]


def read(checkpoint, adapter, max_rank=8):
    return read_adapter(open_model(checkpoint).manifest, adapter, max_rank=max_rank)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    return save_adapter(tiny(), tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def assert_parts_are_pefts_change(base, adapter, scratch):
    by_peft = shutil.copytree(base, scratch / "merged", ignore=shutil.ignore_patterns("model*"))
    peft_model(base, adapter).merge_and_unload().save_pretrained(by_peft)
    weights = {name: tensor.map().astype(np.float64) for name, tensor in open_model(base).weights.items()}
    for linear, parts in read(base, adapter).linears.items():
        assert len(parts) <= 3
        for at, a, b in parts:
            weights[f"{linear}.weight"][at : at + len(b)] += b @ a
    for name, tensor in open_model(by_peft).weights.items():
        np.testing.assert_allclose(weights[name], tensor.map(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in FLOAT_MODELS]
)
def test_parts_lie_on_the_fused_linears(tiny, tmp_path, name):
    patterns = {"rank_pattern": {r"1\..*": 7, "k_proj": 2}, "alpha_pattern": {r"2\..*": 1}, "use_rslora": True}
    assert_parts_are_pefts_change(tiny(name), save_adapter(tiny(name), tmp_path / "adapter", **patterns), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_vision_models_tower_may_have_only_an_untrained_adapter(vision_checkpoint, tmp_path, name):
    base = vision_checkpoint(name)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    with pytest.raises(ValueError, match="cannot be applied per request"):
        read(base, adapter)

    def train_on_text_alone(tensors):
        for key in tensors:
            if "lora_B" in key and not re.search(r"(language|text)_model\.layers\.\d+\.(self_attn|mlp\.\w+_proj)", key):
                tensors[key][:] = 0

    edit_adapter(adapter, train_on_text_alone)
    assert read(base, adapter).linears
    assert_parts_are_pefts_change(base, adapter, tmp_path)


def rename(old, new):
    def change(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return change


def test_the_digest_is_of_what_decides_the_results(tiny, saved, adapter, tmp_path):
    digest = read(tiny(), saved).digest
    edit_adapter(adapter, rename("layers.1.", "layers.1._checkpoint_wrapped_module."), lora_dropout=0.5, later_key=None)
    edit_adapter(adapter, rename(".weight", ".default.weight"), base_model_name_or_path="elsewhere")
    assert read(tiny(), adapter).digest == digest
    assert read(tiny(), save_adapter(tiny(), tmp_path / "bin", saving={"safe_serialization": False})).digest == digest
    edit_adapter(adapter, alpha_pattern={"2.mlp.up_proj": 7})
    assert len({digest, read(tiny(), adapter).digest, read(tiny(), save_adapter(tiny(), adapter, seed=1)).digest}) == 3


def test_what_was_read_outlives_its_file(tiny, saved, adapter):
    kept = read(tiny(), adapter)
    weight_file = adapter / "adapter_model.safetensors"
    weight_file.write_bytes(bytes(weight_file.stat().st_size))
    np.testing.assert_equal(kept.linears, read(tiny(), saved).linears)


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("neox", {"lora_bias": True}, "lora_bias"),
        ("neox", {"bias": "lora_only"}, r"copy of .*\.bias"),
        ("llama", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("llama", {"trainable_token_indices": [4]}, "trainable_token_indices"),
        ("llama", {"target_modules": ["lm_head"], "saving": {"save_embedding_layers": False}}, "change to lm_head"),
        ("gpt2", {"target_modules": ["wte"]}, "change to transformer.wte"),
        ("mixtral", {"target_parameters": ["experts.down_proj"]}, "change to .*experts.down_proj"),
    ],
)
def test_what_only_merging_honours(tiny, tmp_path, name, settings, said):
    with pytest.raises(ValueError, match=f"{said}.* cannot be applied per request. Merging honours it"):
        read(tiny(name), save_adapter(tiny(name), tmp_path, **settings))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, [1]) for key in config.REFUSED],
        *[("init_lora_weights", init) for init in ("pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga")],
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("task_type", "SEQ_CLS"),
        ("a_later_variant", True),
        ("r", "4"),
        ("r", True),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 10**400),
        ("use_rslora", "false"),
        ("rank_pattern", {"(": 4}),
        ("rank_pattern", {"q_proj": 8}),
        ("alpha_pattern", {"q_proj": None}),
        ("target_modules", ["k_proj"]),
        ("target_modules", [3]),
        ("exclude_modules", ".*q_proj"),
        ("trainable_token_indices", [3]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_setting_is_refused_by_name(tiny, adapter, key, value):
    edit_adapter(adapter, **{key: value})
    with pytest.raises(ValueError, match=f"cannot use the adapter .*: .*{key}"):
        read(tiny(), adapter)


def test_every_key_of_peft_is_known_and_documented(adapter):
    keys = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    manual = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text()
    assert not [key for key in keys if f"`{key}`" not in manual]
    for key in keys - {*config.WITHOUT_EFFECT, *config.REFUSED}:
        edit_adapter(adapter, **{key: 0.5 if key != "lora_alpha" else "many"})
        with pytest.raises(ValueError, match=f"{key} in adapter_config.json cannot be"):
            config.AdapterConfig(adapter)
        edit_adapter(adapter, **{key: "LORA" if key == "peft_type" else None})


def put(name, value):
    return lambda tensors: tensors.update({name: value})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (dict.clear, "holds no tensors"),
        (lambda tensors: tensors.pop(B), "lacks the lora_B of model.layers.1.self_attn.q_proj"),
        (put(f"{Q}.lora_magnitude_vector", np.ones(64, np.float32)), "lora_magnitude_vector, but no use"),
        (put(f"{Q}.lora_A.default.weight", np.ones((4, 48), np.float32)), "twice"),
        (put("base_model.model.score.weight", np.ones((2, 48), np.float32)), "score.weight"),
        (put(A, np.full((4, 48), np.nan, np.float32)), "lora_A.weight has values that are not finite"),
        (put(B, np.full((64, 4), 3e38, np.float32)), "times its scale, has values that are not finite"),
        (put(A, np.ones((4, 48), np.int32)), "must be F32, F16 or BF16"),
        (put(A, np.ones(0, np.float32)), "gather the parameters"),
        (put(B, np.ones((64, 5), np.float32)), "cannot be multiplied"),
        (put(A, np.ones((4, 40), np.float32)), r"another model.*q_proj.weight to be \[64, 40\], not \[64, 48\]"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tiny, adapter, change, said):
    edit_adapter(adapter, change)
    with pytest.raises(ValueError, match=said):
        read(tiny(), adapter)


def test_other_refusals(tiny, adapter, tmp_path):
    with pytest.raises(ValueError, match=r"rank 4 for .* max_lora_rank is 3"):
        read(tiny(), adapter, max_rank=3)
    edit_adapter(adapter, rename("layers.1.", "layers.3."))
    with pytest.raises(ValueError, match=r"another model.*no weight named model.layers.3"):
        read(tiny(), adapter)
    with pytest.raises(ValueError, match="is not a folder"):
        read(tiny(), str(tmp_path / "gone"))
    with pytest.raises(ValueError, match=r"has no adapter_config\.json"):
        read(tiny(), tiny())
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"neither adapter_model\.safetensors nor"):
        read(tiny(), adapter)
