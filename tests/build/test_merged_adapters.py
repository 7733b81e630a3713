"""An adapter given as the model, against PEFT's own forward pass."""

import json
import shutil

import numpy as np
import pytest
import transformers

from logitrt import SamplingParams
from logitrt.build.builder import build_engine, open_model
from logitrt.build.weights import hub
from support import checkpoints
from support.adapters import base_model, edit_adapter, peft_logprobs, peft_model, save_adapter
from support.checkpoints import VOCAB, edit_json
from support.reference import TOLERANCE, random_ids
from support.vision_models import VISION_MODELS

IDS = [5, 9, 400, *random_ids(20)]
long = pytest.mark.long
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, r"layers\.1\..*_proj": 7},
    "alpha_pattern": {"v_proj": 1.5, r"^model\.layers\.2\.mlp\.up_proj": 20},
}
CHOSEN_LAYERS = {
    "target_modules": ["q_proj", "down_proj", "model.layers.1.mlp.up_proj"],
    "layers_to_transform": [0, 2],
    "layers_pattern": "layers",
    "exclude_modules": ["2.self_attn.q_proj"],
}
TIED = "llama-biased-tied"
CASES = {
    "patterns": ("llama", PATTERNS),
    "chosen layers": ("llama", CHOSEN_LAYERS),
    "DoRA on Conv1D": ("gpt2", {"use_dora": True, "bias": "all"}),
    "DoRA on interleaved heads": ("falcon-new-decoder", {"use_dora": True}),
    "DoRA on a scaled, tied embedding": ("gemma3", {"use_dora": True, "target_modules": [*ENDS, "q_proj"]}),
    "biases": ("neox", {"lora_bias": True, "bias": "lora_only"}),
    "a tied embedding alone": (TIED, {"target_modules": ["embed_tokens"]}),
    "a tied embedding with its head": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "copies of norms and a tied head": ("gemma2", {"modules_to_save": ["lm_head", "norm", "classifier"]}),
    "a copy of a tied embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "copies that stay tied": (TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "a copy of part of a fused linear": ("llama", {"modules_to_save": ["k_proj", "mlp"]}),
    "tied tokens": (TIED, {"trainable_token_indices": [9, 400]}),
    "tokens by module": (TIED, {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [7]}}),
    "positions and projections": (
        "opt-norm-after-projected",
        {"target_modules": ["project_in", "project_out", "fc1"], "modules_to_save": ["embed_positions"]},
    ),
    "learned positions": ("gpt2", {"target_modules": ["wpe", "wte", "c_fc"]}),
    "experts": ("mixtral", {"target_parameters": [*STACKS, "gate.weight"], "rank_pattern": {"down_proj": 3}}),
    "one stack of experts": ("qwen3-moe-dense-layers", {"target_parameters": STACKS[:1]}),
    "all-linear on experts": ("mixtral", {"target_modules": "all-linear"}),
    "act-order": ("qwen2-gptq", {"use_dora": True}),
    "AWQ's divisors": ("neox-awq", {}),
    "4-bit experts": ("mixtral-gptq", {"target_parameters": STACKS}),
    "VeLoRA": ("llama", {"velora_config": {"num_groups": 4}}),
    "Monteclora": ("llama", {"monteclora_config": {}}),
    "MiCA": ("llama", {"init_lora_weights": "mica"}),
}
QUICK = ("DoRA on Conv1D", "a copy of a tied embedding", "4-bit experts")


def assert_like_peft(llm, model, ids=IDS):
    ours = llm.score(ids, full=True).distribution
    np.testing.assert_allclose(ours, peft_logprobs(model, ids[:-1]), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("case", [case if case in QUICK else pytest.param(case, marks=long) for case in CASES])
def test_each_setting_is_honoured(open_llm, tiny, tmp_path, case):
    name, settings = CASES[case]
    adapter = save_adapter(tiny(name), tmp_path, **settings)
    assert_like_peft(open_llm(adapter), peft_model(tiny(name), adapter))


@long
@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_every_family(open_llm, tiny, tmp_path, name):
    adapter = save_adapter(tiny(name), tmp_path)
    assert_like_peft(open_llm(adapter), peft_model(tiny(name), adapter))


@long
@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_vision_tower_is_merged_too(vision_checkpoint, tmp_path, name):
    base = vision_checkpoint(name)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    by_peft = shutil.copytree(base, tmp_path / "merged", ignore=shutil.ignore_patterns("model*"))
    peft_model(base, adapter).merge_and_unload().save_pretrained(by_peft)
    ours = open_model(adapter)
    theirs = open_model(by_peft)
    assert ours.spec == theirs.spec
    for weight, tensor in theirs.weights.items():
        np.testing.assert_allclose(ours.weights[weight].map(), tensor.map(), atol=1e-5, err_msg=weight)
    for file in theirs.manifest.files.keys() - {"weights.safetensors"}:
        assert ours.read(file) == open_model(base).read(file)


def test_over_bf16_nothing_is_rounded_and_a_gpu_still_takes_bf16(open_llm, tiny, tmp_path):
    base = shutil.copytree(tiny(dtype="bfloat16"), tmp_path / "base")
    edit_json(base / "config.json", remove=["dtype"])
    adapter = save_adapter(base, tmp_path / "adapter", dtype="bfloat16", saving={"safe_serialization": False})
    engine = build_engine(adapter, tmp_path / "engine", backend="onnxruntime")
    assert_like_peft(open_llm(engine), peft_model(base, adapter))
    assert open_model(engine).manifest.dtype == "bfloat16"
    assert open_model(engine).weights["embedding.weight"].code == "BF16"


@long
def test_a_tied_head_is_copied_only_when_it_must_be(tiny, tmp_path):
    for case, is_tied in {"tied tokens": True, "copies that stay tied": True, "a tied embedding alone": False}.items():
        adapter = save_adapter(tiny(TIED), tmp_path / case, **CASES[case][1])
        assert open_model(adapter).spec.tied_head == is_tied


def test_dequantising_is_announced(tiny, tmp_path, caplog):
    adapter = save_adapter(tiny("mistral-awq"), tmp_path)
    for _ in ("built", "from the cache"):
        caplog.clear()
        assert not open_model(adapter).spec.four_bit_group
        assert "dequantises" in caplog.text


@long
def test_experts_that_were_trained_as_linears_of_their_own(open_llm, tiny, tmp_path):
    """Before transformers 5 they were. PEFT converts such an adapter as it loads it."""
    adapter = save_adapter(tiny("mixtral"), tmp_path, target_modules=["q_proj"])
    random = np.random.default_rng(0)

    def add_experts(tensors):
        for layer, expert in np.ndindex(3, 5):
            for module, (outputs, inputs) in {"w1": (80, 48), "w2": (48, 80), "w3": (80, 48)}.items():
                name = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{module}"
                tensors[f"{name}.lora_A.weight"] = random.normal(0, 0.1, (4, inputs)).astype(np.float32)
                tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.1, (outputs, 4)).astype(np.float32)

    edit_adapter(adapter, add_experts, target_modules=["q_proj", "w1", "w2", "w3"])
    assert_like_peft(open_llm(adapter), peft_model(tiny("mixtral"), adapter))


def add_tokens(model):
    model.resize_token_embeddings(VOCAB + 5, mean_resizing=False)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        pytest.param(TIED, {"target_modules": ["embed_tokens"]}, marks=long),
        pytest.param(TIED, {"modules_to_save": ["embed_tokens"]}, marks=long),
        pytest.param(TIED, {"trainable_token_indices": [VOCAB, VOCAB + 4]}, marks=long),
    ],
)
def test_a_larger_vocabulary_with_the_adapters_own_tokenizer(open_llm, tiny, tmp_path, name, settings):
    adapter = save_adapter(tiny(name), tmp_path, prepare=add_tokens, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(name))
    tokenizer.add_tokens([f"<new{index}>" for index in range(VOCAB + 5 - len(tokenizer))])
    tokenizer.save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    edit_json(adapter / "tokenizer_config.json", chat_template="<new0>{{ messages[0].content }}")
    llm = open_llm(adapter)
    assert_like_peft(llm, peft_model(tiny(name), adapter, prepare=add_tokens), [VOCAB, VOCAB + 4, *IDS])
    prompt = llm.chat([{"role": "user", "content": "Paris"}], SamplingParams(max_tokens=1)).prompt_token_ids
    assert prompt == tokenizer.encode("<new0>Paris")


def test_new_weights_at_an_old_path_get_a_new_engine(open_llm, checkpoint, tiny, tmp_path):
    adapter = save_adapter(checkpoint, tmp_path / "adapter")
    engines = [open_model(adapter)]
    assert open_model(shutil.copytree(adapter, tmp_path / "copy")).path == engines[0].path
    save_adapter(checkpoint, adapter, seed=1)
    engines.append(open_model(adapter))
    edit_adapter(adapter, lora_alpha=3)
    engines.append(open_model(adapter))
    shutil.copy(tiny(seed=1) / "model.safetensors", checkpoint)
    engines.append(open_model(adapter))
    assert len({json.dumps(engine.manifest.files["weights.safetensors"]) for engine in engines}) == 4
    assert_like_peft(open_llm(adapter), peft_model(checkpoint, adapter))


def test_an_adapter_that_changes_during_the_build_is_not_cached(tiny, tmp_path, monkeypatch):
    adapter = save_adapter(tiny(), tmp_path, seed=77)

    def save_meanwhile(tokenizer, manifest, draft):
        edit_adapter(adapter, lora_alpha=1)
        return manifest

    with monkeypatch.context() as patch:
        patch.setattr("logitrt.build.builder._save_tokenizer", save_meanwhile)
        with pytest.raises(ValueError, match="changed while it was being merged"):
            open_model(adapter)


@long
def test_an_adapter_is_a_weight_update(open_llm, tiny, tmp_path):
    llm = open_llm(tiny())
    adapter = save_adapter(tiny(), tmp_path, use_dora=True)
    llm.update_weights(adapter)
    assert_like_peft(llm, peft_model(tiny(), adapter))


@long
def test_pissa_works_once_it_is_converted(open_llm, tiny, tmp_path):
    import peft

    model = peft.get_peft_model(base_model(tiny()), peft.LoraConfig(init_lora_weights="pissa", task_type="CAUSAL_LM"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = "pissa"
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 0.5
    model.save_pretrained(tmp_path / "as trained")
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    with pytest.raises(ValueError, match=r"init_lora_weights='pissa'.*path_initial_model_for_weight_conversion"):
        open_model(tmp_path / "as trained")
    assert_like_peft(open_llm(tmp_path / "converted"), model.eval())


def test_the_base_is_found_at_its_revision(tiny, tmp_path, monkeypatch):
    adapter = save_adapter(tiny(), tmp_path)
    expected = open_model(adapter).manifest
    edit_adapter(adapter, revision="v2")
    assert open_model(adapter).manifest == expected  # as in transformers, a local folder has no revisions
    edit_adapter(adapter, base_model_name_or_path="someone/base")
    snapshots = {("someone/base", "v2"): (tiny(), None)}
    monkeypatch.setattr(hub, "_download", lambda name, revision, *_, **__: snapshots[name, revision])
    assert open_model(adapter).manifest == expected


def test_what_merging_refuses(tiny, tmp_path):
    good = save_adapter(tiny(), tmp_path / "good", prepare=add_tokens)
    head = "base_model.model.lm_head.weight"
    refusals = [
        ("names no base model", None, {"base_model_name_or_path": None}),
        ("base model cannot be loaded.*does not exist", None, {"base_model_name_or_path": str(tmp_path / "gone")}),
        ("is not a checkpoint", None, {"base_model_name_or_path": str(good)}),
        ("is not a checkpoint", None, {"base_model_name_or_path": str(open_model(tiny()).path)}),
        ("for another model", None, {"base_model_name_or_path": str(tiny("gpt2"))}),
        ("resizes the vocabulary to 416, but does not hold the lm_head", lambda tensors: tensors.pop(head), {}),
        ("modules_to_save has input_layernorm, but it lacks", None, {"modules_to_save": ["input_layernorm"]}),
    ]
    for index, (said, change, settings) in enumerate(refusals):
        adapter = shutil.copytree(good, tmp_path / str(index))
        edit_adapter(adapter, change, **settings)
        with pytest.raises(ValueError, match=f"cannot use the adapter .*{said}"):
            open_model(adapter)
    with pytest.raises(ValueError, match=r"lora_bias is not supported for .* no bias"):
        open_model(save_adapter(tiny(), tmp_path / "biased", lora_bias=True))
